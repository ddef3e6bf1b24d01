import json
from xml.etree import ElementTree

import numpy as np
import pytest

import pivuq_lib as piv
from pivuq_lib.core.measurement import Status
from pivuq_lib.pipeline.stereo import reconstruct_field
from pivuq_lib.synthetic.particles import Optics
from pivuq_lib.synthetic.stereo import create_camera, render_stereo_pairs

PIXEL = 1e-4  # m
CAMERAS = create_camera(-30), create_camera(30)


def compute_flow(x, y):
    return PIXEL * np.array([2 + np.sin(y * 300), -1 + np.sin(x * 300), 1 + 50 * (x + y)])


def compute_errors(field, dt=1):
    """Errors in px of the valid vectors, shape (components, n)."""
    velocity = np.array([field[name] for name in "uvw" if name in field])
    expected = compute_flow(*np.meshgrid(field.x, field.y))[: len(velocity)]
    return (velocity * dt - expected)[:, field.valid] / PIXEL


@pytest.fixture(scope="module")
def pairs():
    return render_stereo_pairs(compute_flow, CAMERAS, optics=Optics(noise=0.1))


@pytest.fixture(scope="module")
def pixel_fields(pairs):
    return [piv.analyze(*pair) for pair in pairs]


@pytest.mark.parametrize(
    "rig", [((-45, 0), (45, 0)), ((0, 0), (40, 0)), ((0, -30), (0, 30)), ((35, 0), (145, 0))]
)
def test_analyze_stereo_recovers_three_components(rig):
    cameras = [create_camera(*angles) for angles in rig]
    field = piv.analyze_stereo(
        *render_stereo_pairs(compute_flow, cameras), cameras=cameras, dt=0.01
    )
    errors = compute_errors(field, dt=0.01)
    sigmas = np.array([field[f"sigma_{name}"] for name in "uvw"])[:, field.valid] * 0.01 / PIXEL
    assert field.valid.mean() > 0.85
    assert (errors.std(1) < 0.06).all()
    assert (abs(errors.mean(1)) < 0.02).all()
    assert (np.mean(abs(errors) < 1.96 * sigmas, 1) > 0.88).all()
    assert (field.w.units, field.x.units) == ("m/s", "m")
    assert len(json.loads(field.settings)["cameras"]) == 2


def test_covariance_matches_analytic_formula(pixel_fields):
    cameras = create_camera(0), create_camera(40)
    fields = [
        field.assign(
            u=field.u * 0, v=field.v * 0, sigma_u=field.u * 0 + 0.1, sigma_v=field.u * 0 + 0.1
        )
        for field in pixel_fields
    ]
    node = reconstruct_field(fields, cameras).sel(x=0, y=0)
    sine, cosine = np.sin(np.radians(40)), np.cos(np.radians(40))
    assert node.sigma_u == pytest.approx(0.1 * PIXEL, rel=0.01)
    assert node.sigma_v == pytest.approx(0.1 * PIXEL / 2**0.5, rel=0.01)
    assert node.sigma_w == pytest.approx(0.1 * PIXEL * np.hypot(1, cosine) / sine, rel=0.01)
    assert node.rho_uw == pytest.approx(cosine / np.hypot(1, cosine), rel=0.01)


def test_residual_rejects_disagreeing_vectors(pixel_fields):
    first, second = pixel_fields
    field = reconstruct_field([first, second.assign(v=second.v + 1.5 * (second.y < 128))], CAMERAS)
    upper, lower = (
        field.sel(x=slice(-0.01, 0.01), y=y) for y in (slice(0.002, 0.01), slice(-0.01, -0.002))
    )
    assert (upper.status == Status.OUTLIER).all()
    assert upper.w.isnull().all()
    assert upper.residual.min() > 3
    assert lower.valid.mean() > 0.99


def test_analyze_stereo_applies_each_cameras_mask(pairs):
    mask = np.zeros((256, 256), bool)
    mask[:, :100] = True
    field = piv.analyze_stereo(*pairs, cameras=CAMERAS, masks=(None, mask)).sel(y=0)
    assert field.status.sel(x=-0.008, method="nearest") == Status.MASKED
    assert field.valid.sel(x=0.005, method="nearest")


def test_method_without_sigma_gives_vectors_only(pairs):
    field = piv.analyze_stereo(*pairs, cameras=CAMERAS, method="openpiv")
    assert field.valid.mean() > 0.7
    assert compute_errors(field).std() < 0.1
    assert field.sigma_w.isnull().all()


def test_analyze_stereo_rejects_unsuitable_rigs(pairs):
    board = np.reshape(np.meshgrid(*[np.linspace(-0.01, 0.01, 4)] * 2, 0), (3, -1))
    planar = piv.calibrate_camera(board.T, CAMERAS[1].project(*board).T)
    shifted = CAMERAS[1]._replace(transform=np.eye(4) + 0.05 * np.eye(4, k=3))
    for camera, message in [
        (planar, "camera 2 was calibrated at one depth"),
        (create_camera(-28), "nearly parallel"),
        (shifted, "no common field of view"),
    ]:
        with pytest.raises(ValueError, match=message):
            piv.analyze_stereo(*pairs, cameras=(CAMERAS[0], camera))
    with pytest.raises(ValueError, match="option scale does not apply"):
        piv.analyze_stereo(*pairs, cameras=CAMERAS, scale=1e-4)


def test_one_camera_corrects_perspective_and_distortion():
    camera = create_camera(35, 15, distance=0.08)._replace(
        distortion=np.array([128, 128, 180, -0.08, 0, 0])
    )
    (pair,) = render_stereo_pairs(
        lambda x, y: (compute_flow(x, y).T * [1, 1, 0]).T, [camera], thickness=1e-4
    )
    field = piv.analyze(*pair, camera=camera)
    errors = compute_errors(field)
    assert field.valid.mean() > 0.5
    assert np.sqrt(np.mean(errors**2)) < 0.04
    assert np.mean(abs(errors[0]) < 1.96 * field.sigma_u.values[field.valid] / PIXEL) > 0.88
    assert field.y_up


def test_one_camera_equals_scale_for_frontal_view(pairs, pixel_fields):
    field = piv.analyze(*pairs[0], camera=create_camera(0), dt=0.01)
    for name, sign in {"u": 1, "v": -1, "sigma_u": 1, "sigma_v": 1}.items():
        expected = sign * float(pixel_fields[0][name].median()) * PIXEL / 0.01
        assert field[name].median() == pytest.approx(expected, rel=0.03)


def test_self_calibrate_removes_disparity():
    sheet = 1e-3, np.tan(np.radians(1)), 0
    frames = np.array(
        [render_stereo_pairs(compute_flow, CAMERAS, sheet=sheet, seed=seed) for seed in range(3)]
    )
    # A reflection at the same pixels of both cameras must not be taken for the sheet.
    frames = np.concatenate([frames[:, :, 0], frames[:, :, 1]]) + frames[0, 0, 0, ::-1]
    # The second camera has also moved since its calibration.
    moved = (
        CAMERAS[0],
        CAMERAS[1]._replace(transform=np.eye(4) + 2 * PIXEL * np.eye(4, k=2) * [0, 0, 0, 1]),
    )
    corrected = piv.self_calibrate(frames[:, 0], frames[:, 1], cameras=moved)
    x, y = np.random.default_rng(0).uniform(-0.01, 0.01, (2, 100))
    first, second = (
        model.back_project(camera.project(x, y, sheet[0] + sheet[1] * x))
        for model, camera in zip(corrected, CAMERAS, strict=True)
    )
    assert np.hypot(*(first - second)).mean() < 0.1 * PIXEL


def test_self_calibrate_rejects_unrelated_frames(pairs):
    other = render_stereo_pairs(compute_flow, CAMERAS, seed=1)
    with pytest.raises(ValueError, match="correlate in only"):
        piv.self_calibrate(pairs[0], other[1], cameras=CAMERAS)


def test_vortex_ring_residual_is_consistent_with_sigma(external_data_directory):
    directory = external_data_directory / "samples" / "stereo_vortex_ring"
    cameras, pairs = [], []
    for number in (1, 3):
        files = sorted(directory.glob(f"points/camera_{number}_*.xml"))
        rows = [e.text.split() for f in files for e in ElementTree.parse(f).iter("PointCoord")]
        points = np.array(rows, float)
        cameras.append(piv.calibrate_camera(points[:, :3] / 100, points[:, 3:] - 1))
        pairs.append(sorted(directory.glob(f"E_camera_{number}_frame_*.png")))
    field = piv.analyze_stereo(*pairs, cameras=piv.self_calibrate(*pairs, cameras=cameras), dt=1e-3)
    residual = field.residual.values[field.residual.notnull()]
    residual_rms = np.sqrt(np.mean(residual**2))
    print(f"calibration residuals: {[round(camera.residual_px, 2) for camera in cameras]} px")
    print(f"normalized residual: RMS {residual_rms:.2f}, {np.mean(residual < 1.96):.1%} under 1.96")
    assert field.valid.mean() > 0.8
    assert 0.15 < field.u.quantile(0.99) < 0.22
    assert 0.5 < residual_rms < 2
