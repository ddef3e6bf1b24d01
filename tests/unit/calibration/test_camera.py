import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pivuq_lib as piv
from pivuq_lib.calibration.projection import invert_matrices
from pivuq_lib.synthetic.stereo import create_camera

IDEAL = create_camera(30, 10, (1024, 1024))
DISTORTED = IDEAL._replace(distortion=np.array([500, 520, 700, -0.06, 0.01, 0]))


def create_points(depths, count=9):
    axis = np.linspace(-0.04, 0.04, count)
    return np.reshape(np.meshgrid(axis, axis, depths), (3, -1)).T


def project_through_window(x, y, z):
    return IDEAL.project(x + 0.3 * y**2 + 5 * x**3, y, z)


@pytest.mark.parametrize(
    ("project", "depths", "expected_model"),
    [
        (IDEAL.project, [0], "homography"),
        (IDEAL.project, [-0.002, 0.002], "projective"),
        (DISTORTED.project, [0], "pinhole"),
        (DISTORTED.project, [-0.002, 0.002], "pinhole"),
        (project_through_window, [0], "soloff"),
        (project_through_window, [-0.002, 0.002], "soloff"),
        (project_through_window, [-0.002, 0, 0.002], "soloff"),
    ],
)
def test_calibrate_camera_selects_simplest_sufficient_model(project, depths, expected_model):
    world = create_points(depths)
    noise = np.random.default_rng(0).normal(0, 0.1, (len(world), 2))
    camera = piv.calibrate_camera(world, project(*world.T).T + noise)
    assert camera.model == expected_model
    assert camera.residual_px == pytest.approx(0.1 * 2**0.5, rel=0.25)
    between = create_points([0], count=6).T
    assert np.sqrt(np.mean((camera.project(*between) - project(*between)) ** 2)) < 0.06


def test_free_views_determine_viewing_direction():
    board = create_points([0])
    poses = [create_camera(*angles, (1024, 1024)) for angles in ((30, 10), (0, 25), (-20, -20))]
    first, *free_views = [(board, pose.project(*board.T).T) for pose in poses]
    camera = piv.calibrate_camera(*first, free_views=free_views)
    assert camera.project(0.01, 0.02, 0.003) == pytest.approx(
        IDEAL.project(0.01, 0.02, 0.003), abs=0.01
    )
    with pytest.raises(ValueError, match="must be tilted"):
        piv.calibrate_camera(*first, free_views=[first])


@pytest.mark.parametrize(
    ("select", "message"),
    [
        (lambda world, image: (world[:3], image[:3]), "too few"),
        (lambda world, image: (world[:9], image[:9]), "collinear"),
        (lambda world, image: (world[:, :2], image), r"shape \(n, 3\)"),
        (lambda world, image: (world, image * np.nan), "finite"),
        (lambda world, image: (world, np.random.default_rng(0).permutation(image)), "correspond"),
    ],
)
def test_calibrate_camera_rejects_bad_points(select, message):
    world = create_points([0])
    with pytest.raises(ValueError, match=message):
        piv.calibrate_camera(*select(world, IDEAL.project(*world.T).T))


@given(st.floats(-0.04, 0.04), st.floats(-0.04, 0.04))
def test_back_project_inverts_project(x, y):
    pixels = DISTORTED.project(x, y)[:, None]
    assert DISTORTED.back_project(pixels)[:, 0] == pytest.approx([x, y], abs=1e-7)


@pytest.mark.parametrize("size", [2, 3])
def test_invert_matrices_matches_numpy(size):
    matrices = np.random.default_rng(0).normal(size=(5, size, size))
    assert np.allclose(invert_matrices(matrices.T).T, np.linalg.inv(matrices))


def test_camera_round_trips_through_json(tmp_path):
    piv.save_camera(DISTORTED, tmp_path / "camera.json")
    loaded = piv.load_camera(tmp_path / "camera.json")
    assert all(map(np.array_equal, loaded, DISTORTED, strict=True))


@pytest.mark.parametrize(
    "change", [{"format_version": 2}, {"matrix": [1, 2]}, {"distortion": [None] * 6}]
)
def test_load_camera_rejects_invalid_file(tmp_path, change):
    path = tmp_path / "camera.json"
    piv.save_camera(IDEAL, path)
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match="is not a camera model"):
        piv.load_camera(path)
