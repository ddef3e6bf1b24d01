import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pivuq_lib.core.threads import iterate_tiles, map_in_threads, split_range


@given(st.lists(st.integers(), max_size=50), st.integers(1, 9))
def test_map_preserves_items_and_order(items, size):
    parts = map_in_threads(items.__getitem__, split_range(len(items), size))
    assert [item for part in parts for item in part] == items


def test_map_propagates_worker_errors():
    with pytest.raises(ZeroDivisionError):
        map_in_threads(lambda n: 1 / (n - 7), range(20))


def test_nested_maps_do_not_deadlock():
    table = map_in_threads(lambda n: map_in_threads(lambda k: n * k, range(9)), range(9))
    assert table == [[n * k for k in range(9)] for n in range(9)]


@given(st.integers(1, 30), st.integers(1, 30), st.integers(1, 12), st.integers(0, 5))
def test_tiles_cover_array_exactly_once(height, width, size, halo):
    values = np.arange(height * width).reshape(height, width)
    total = np.zeros_like(values)
    for tile_index, padded_index, inner_index in iterate_tiles(values.shape, size, halo):
        total[tile_index] += values[padded_index][inner_index]
    assert (total == values).all()
