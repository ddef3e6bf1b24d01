import cv2
import numpy as np
import pytest

import pivuq_lib as piv
from pivuq_lib.synthetic.stereo import create_camera

SHAPE, SPACING = (300, 400), 0.004
CAMERA = create_camera(35, 10, SHAPE, distance=0.15)._replace(
    distortion=np.array([200, 150, 250, -0.05, 0, 0])
)


@pytest.fixture(scope="module")
def positions():
    """The position of each pixel on the plane z = 0, in units of SPACING."""
    pixels = np.indices(SHAPE)[::-1].reshape(2, -1)
    return CAMERA.back_project(pixels).reshape(2, *SHAPE) / SPACING


def render_dots(x, y):
    return np.clip((0.15 - np.hypot(x - x.round(), y - y.round())) * 30 + 0.5, 0, 1)


def compute_max_error(world, pixels):
    return np.hypot(*(CAMERA.project(*world.T) - pixels.T)).max()


@pytest.mark.parametrize("dark", [False, True])
def test_detect_target_indexes_unevenly_lit_dots(positions, dark):
    dots = render_dots(*positions)
    image = (1 - 0.8 * dots if dark else 0.2 + dots) * np.linspace(1, 0.5, SHAPE[1])
    image += np.random.default_rng(0).normal(0, 0.02, SHAPE)
    world, pixels = piv.detect_target(image, SPACING, origin=(203, 147))
    assert len(world) > 75
    assert compute_max_error(world, pixels) < 0.3


def test_detect_target_indexes_two_levels(positions):
    image = render_dots(*positions) + render_dots(*positions - 0.5)
    world, pixels = piv.detect_target(image, SPACING, origin=(200, 150), level_depth=-1e-9)
    assert min(np.sum(world[:, 2] < 0), np.sum(world[:, 2] == 0)) > 70
    assert np.array_equal(world[:, 2] < 0, abs(world[:, 0] / SPACING % 1 - 0.5) < 0.1)
    assert compute_max_error(world, pixels) < 0.3


def test_detect_target_rejects_two_levels_without_level_depth(positions):
    x, y = positions
    with pytest.raises(ValueError, match="give level_depth"):
        piv.detect_target(render_dots(x, y) + render_dots(x - 0.5, y - 0.5), SPACING)


def test_detect_target_mirrors_x_from_behind(positions):
    image = render_dots(*positions)[:, ::-1]
    world, pixels = piv.detect_target(image, SPACING, origin=(200, 150), from_behind=True)
    assert compute_max_error(world, pixels * [-1, 1] + [SHAPE[1] - 1, 0]) < 0.3


@pytest.mark.parametrize("pattern", ["checkerboard", "charuco"])
def test_detect_target_finds_board_corners(positions, pattern):
    markers = cv2.aruco.getPredefinedDictionary(cv2.aruco.DICT_4X4_1000)
    board = cv2.aruco.CharucoBoard((6, 4), 1, 0.75, markers).generateImage((6 * 48, 4 * 48))
    if pattern == "checkerboard":
        board = np.kron(np.indices((4, 6)).sum(0) % 2, np.full((48, 48), 255))
    column, row = (np.array([3 + positions[0] / 1.5, 2 - positions[1] / 1.5]) * 48 - 0.5).astype(
        "f4"
    )
    image = cv2.remap(board.astype("f4"), column, row, cv2.INTER_LINEAR, borderValue=255)
    world, pixels = piv.detect_target(
        image, 1.5 * SPACING, pattern, squares=(6, 4), origin=(200, 150)
    )
    assert len(world) == 15
    assert compute_max_error(world, pixels) < 0.4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"z": 0.001}, "require origin"),
        ({"origin": (216, 170)}, "no mark was found at origin"),
        ({"pattern": "checkerboard"}, "requires squares"),
        ({"pattern": "checkerboard", "squares": (6, 4)}, "found 0"),
        ({"pattern": "charuco", "squares": (6, 4)}, "found 0"),
        ({"pattern": "lines"}, "pattern must be"),
    ],
)
def test_detect_target_rejects_bad_options(positions, options, message):
    with pytest.raises(ValueError, match=message):
        piv.detect_target(render_dots(*positions), SPACING, **options)


@pytest.mark.parametrize("noise", [0, 1])
def test_detect_target_rejects_image_without_target(noise):
    with pytest.raises(ValueError, match="expected at least 6 marks"):
        piv.detect_target(np.random.default_rng(0).normal(0, noise, SHAPE), SPACING)


def test_public_targets_calibrate_within_half_pixel(external_data_directory):
    samples = external_data_directory / "samples"
    dots = piv.detect_target(samples / "dot_grid" / "0mm_cam0.tif", 0.003)
    assert len(dots[0]) == 81
    first, *free_views = (
        piv.detect_target(path, 0.008, "charuco", squares=(11, 8))
        for path in sorted((samples / "fisheye_charuco").glob("board_*"), reverse=True)
    )
    for view, others in ((dots, []), (first, []), (first, free_views)):
        camera = piv.calibrate_camera(*view, free_views=others)
        print(f"{camera.model}: {camera.residual_px:.2f} px")
        assert camera.residual_px < 0.5
