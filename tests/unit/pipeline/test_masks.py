import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.path import Path
from numpy.testing import assert_array_equal
from PIL import Image

import pivuq_lib as piv
from pivuq_lib.pipeline.preprocess import read_mask

DISK = np.hypot(*np.indices((64, 64)) - 30) < 20


@pytest.mark.parametrize("name", ["mask.png", "mask.jpg", "mask.tif"])
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_read_mask_returns_drawn_pixels(tmp_path, name, mode):
    Image.fromarray(DISK * np.uint8(255)).convert(mode).save(tmp_path / name)
    assert_array_equal(read_mask(tmp_path / name), DISK)


@pytest.mark.parametrize("name", ["mask.png", "mask.tif"])
@pytest.mark.parametrize("channel_count", [2, 4])
@pytest.mark.parametrize(
    ("level", "alpha"), [(0, 255 * DISK), (255, 255 * DISK), (9, 80 * DISK), (DISK, 255)]
)
def test_read_mask_uses_alpha_if_transparent(tmp_path, name, channel_count, level, alpha):
    pixels = np.dstack(np.broadcast_arrays(*[level] * (channel_count - 1), alpha)).astype(np.uint8)
    Image.fromarray(pixels).save(tmp_path / name)
    assert_array_equal(read_mask(tmp_path / name), DISK)
    assert_array_equal(read_mask(pixels), DISK)


@pytest.mark.parametrize("mode", ["L", "P"])
def test_read_mask_uses_transparent_color_key(tmp_path, mode):
    image = Image.fromarray(~DISK * np.uint8(255)).convert(mode)
    image.save(tmp_path / "mask.png", transparency=255)
    assert_array_equal(read_mask(tmp_path / "mask.png"), DISK)


@given(st.integers(0, 10**6), st.integers(3, 9))
def test_polygon_mask_matches_matplotlib(seed, vertex_count):
    polygons = np.random.default_rng(seed).uniform(-20, 60, (2, vertex_count, 2))
    centers = np.indices((30, 40))[::-1].reshape(2, -1).T
    first, second = (Path(polygon).contains_points(centers).reshape(30, 40) for polygon in polygons)
    assert_array_equal(piv.create_polygon_mask((30, 40), polygons), first | second)
    assert_array_equal(piv.create_polygon_mask((30, 40), polygons[0].tolist()), first)


def test_polygon_mask_accepts_no_polygons_and_distant_vertices():
    assert not piv.create_polygon_mask((3, 4), []).any()
    assert piv.create_polygon_mask((3, 4), [(-1e12, -1), (1e12, -1), (0, 1e12)]).all()


@pytest.mark.parametrize(
    ("shape", "polygons", "message"),
    [
        ((3, 4), [(0, 0), (1, 1)], "polygons"),
        ((3, 4), [0, 0, 1, 1, 2, 0], "polygons"),
        ((3, 4), [(0, 0), (1, 1), (np.nan, 2)], "finite"),
        ((3,), [], "shape"),
        ((3.5, 4), [], "shape"),
        ((10**6, 10**6), [], "limit"),
    ],
)
def test_polygon_mask_rejects_invalid_arguments(shape, polygons, message):
    with pytest.raises(ValueError, match=message):
        piv.create_polygon_mask(shape, polygons)
