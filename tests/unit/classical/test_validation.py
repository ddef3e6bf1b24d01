import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pivuq_lib.classical.validation import apply_median_test, interpolate_gaps


def test_median_test_rejects_only_the_spike():
    flow = 3 + 1e-6 * np.random.default_rng(0).standard_normal((2, 12, 12))
    assert not apply_median_test(flow).any()
    flow[0, 4, 7] += 5
    assert np.argwhere(apply_median_test(flow)).tolist() == [[4, 7]]


@pytest.mark.parametrize(("center", "rejected"), [(1.15, False), (1.25, True)])
def test_median_test_threshold_is_twice_the_noise(center, rejected):
    flow = np.stack([np.ones((3, 3)), np.zeros((3, 3))])
    flow[0, 1, 1] = center
    assert apply_median_test(flow)[1, 1] == rejected


@given(st.integers(1, 40), st.integers(1, 40), st.floats(0, 1), st.integers(0, 99))
def test_gap_interpolation_stays_within_known_values(rows, columns, gap_fraction, seed):
    rng = np.random.default_rng(seed)
    flow = rng.uniform(2, 3, (2, rows, columns)).astype(np.float32)
    gaps = rng.random((rows, columns)) < gap_fraction
    gaps[0, 0] = False
    filled = interpolate_gaps(np.where(gaps, np.nan, flow))
    assert (filled[:, ~gaps] == flow[:, ~gaps]).all()
    assert ((filled > 1.99) & (filled < 3.01)).all()
