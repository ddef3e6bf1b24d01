"""Behavior of `analyze` that every method must have."""

import pkgutil

import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import pivuq_lib as piv
from pivuq_lib import scores
from pivuq_lib.core.measurement import Status
from pivuq_lib.methods.registry import METHODS
from pivuq_lib.pipeline.preprocess import clean_pair
from pivuq_lib.synthetic import flows
from pivuq_lib.synthetic.particles import Optics, particle_pair

Y, X = np.indices((256, 256))
DISK = np.hypot(X - 128, Y - 128) < 40


@pytest.fixture(autouse=True)
def reduce_dropout_samples(request, monkeypatch):
    """Nothing here depends on the precision of the dropout spread, which takes most of the time."""
    if "method" in request.fixturenames and request.getfixturevalue("method") == "liteflownet":
        measure = pkgutil.resolve_name(METHODS["liteflownet"].entry_point)
        monkeypatch.setitem(measure.__kwdefaults__, "samples", 2)


def test_v_points_down_unless_y_up(base, method):
    down, up = (piv.analyze(*base, method=method, y_up=flag) for flag in (False, True))
    assert_allclose([down.u.median(), down.v.median(), up.v.median()], [2.3, 1.4, -1.4], atol=0.05)
    assert (down.axes, up.axes) == ("x right, y down", "x right, y up")


def test_y_up_reverses_every_variable(base, method):
    down, up = (piv.analyze(*base, method=method, mask=Y < 50, y_up=flag) for flag in (False, True))
    assert_array_equal(up.y, 255 - down.y[::-1])
    assert_array_equal(up.v, -down.v[::-1])
    for name in ("u", "sigma_v", "status"):
        assert_array_equal(up[name], down[name][::-1])
    assert (
        plt.figure()
        .subplots()
        .streamplot(*(up[name].values for name in ("x", "y", "u", "v")))
        .lines.get_segments()
    )
    plt.close()


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({"method": name}, 0.012) for name in ("bayes", "correlation", "openpiv")]
    + [({"method": "cm-bcnn", "windows": (32, 32), "samples": 16}, 0.03)],
    ids=["bayes", "correlation", "openpiv", "cm-bcnn"],
)
def test_vectors_are_anchored_at_path_midpoint(options, tolerance):
    def stretching(x, y):
        return np.stack([10 + 0.05 * (x - 128), 0.05 * (y - 128)])

    error, _ = scores.compare(piv.analyze(*particle_pair(stretching), **options), stretching, 32)
    # At the start of the path the bias would be 0.25 px; with a half-pixel offset, 0.025 px.
    assert_allclose(np.nanmean(error, (1, 2)), 0, atol=tolerance)


@pytest.mark.parametrize("name", ["correlation", "openpiv"])
def test_peak_on_map_border_is_invalid(name):
    assert not piv.analyze(
        *particle_pair(flows.uniform(16, 0)), method=name, windows=(32,)
    ).valid.any()


@pytest.mark.parametrize("frames", ["a", "b", "ab"])
def test_blank_block_is_flagged_and_nan(base, method, frames):
    block = (abs(X - 127.5) < 32) & (abs(Y - 127.5) < 32)
    a, b = (
        frame * ~block if name in frames else frame for name, frame in zip("ab", base, strict=True)
    )
    inner = piv.analyze(a, b, method=method).sel(x=slice(107, 148), y=slice(107, 148))
    assert (inner.status == Status.NO_SIGNAL).all()
    assert inner[["u", "v", "sigma_u", "sigma_v"]].to_dataarray().isnull().all()


def test_blank_frame_gives_no_vectors(base, method):
    blank = np.full((256, 256), 7, np.uint8)
    for pair in ((blank, blank), (base[0], blank), (0 * blank, base[1])):
        field = piv.analyze(*pair, method=method)
        assert (field.status == Status.NO_SIGNAL).all()
        assert "blank" in field.note


@pytest.mark.parametrize("optics", [Optics(), Optics(0.005), Optics(0.02, 6), Optics(0.2, 2), None])
def test_unrelated_frames_give_almost_no_vector(method, optics):
    pair = np.random.default_rng(0).random((2, 256, 256))
    if optics:
        pair = [particle_pair(flows.uniform(0, 0), optics=optics, seed=seed)[0] for seed in (1, 2)]
    assert piv.analyze(*pair, method=method).valid.mean() < 0.02


def test_masked_pixels_do_not_affect_result(base, method):
    field = piv.analyze(*base, method=method, mask=DISK)
    for fill_value in (np.nan, np.inf, 1e6 * np.random.default_rng(0).random(DISK.shape)):
        corrupted = [np.where(DISK, fill_value, frame).astype(np.float32) for frame in base]
        xr.testing.assert_identical(piv.analyze(*corrupted, method=method, mask=DISK), field)
    distance = np.hypot(field.y - 128, field.x - 128).values
    assert (field.status.values[distance < 39] == Status.MASKED).all()
    assert np.isnan(field.u.values[distance < 39]).all()
    assert np.nanmedian(field.u.values[(distance > 44) & (distance < 56)]) == pytest.approx(
        2.3, abs=0.05
    )


def test_full_mask_flags_every_vector(base, method):
    assert (piv.analyze(*base, method=method, mask=X >= 0).status == Status.MASKED).all()


@pytest.mark.parametrize("shape", [(70, 600), (600, 70), (32, 32), (33, 47)])
def test_narrow_and_small_frames_are_measured(method, shape):
    field = piv.analyze(*particle_pair(flows.uniform(2.3, 1.4), shape), method=method)
    assert field.valid.mean() > 0.6
    assert field.u.median() == pytest.approx(2.3, abs=0.15)


@given(
    st.integers(32, 150),
    st.integers(32, 150),
    st.integers(1, 32),
    st.sampled_from(["bayes", "correlation"]),
)
def test_grid_is_regular_and_inside_frame(height, width, spacing, name):
    field = piv.analyze(
        *particle_pair(flows.uniform(1, -1), (height, width)), method=name, spacing=spacing
    )
    for axis, length in ((field.x, width), (field.y, height)):
        assert 0 <= axis[0] <= axis[-1] <= length - 1
        assert_allclose(np.diff(axis), spacing)
    assert_array_equal(field.valid, field.status == Status.VALID)
    assert_array_equal(field.valid, np.isfinite(field.u) & (field.sigma_u > 0))


@pytest.mark.parametrize("size", [31, 32, 33])
def test_window_parity_does_not_affect_result(base, size):
    field = piv.analyze(*base, method="correlation", windows=(size,))
    assert_allclose([field.u.mean(), field.v.mean()], [2.3, 1.4], atol=0.02)


def test_units_apply_to_positions_velocities_and_sigma(base, method):
    in_pixels = piv.analyze(*base, method=method, spacing=16)
    field = piv.analyze(*base, method=method, spacing=16, scale=1e-4, dt=0.002)
    assert field.u.median() == pytest.approx(0.115, abs=0.002)
    assert_allclose(np.diff(field.x), 1.6e-3)
    assert_allclose(field.sigma_u, 0.05 * in_pixels.sigma_u, rtol=1e-5)
    assert (field.y.units, field.v.units, field.sigma_v.units) == ("m", "m/s", "m/s")
    assert (in_pixels.y.units, in_pixels.v.units) == ("px", "px/frame")


@pytest.mark.parametrize("windows", [(32,), (32, 32), (64, 32, 16), (64, 32, 16, 16, 16)])
def test_uniform_shift_is_unbiased_for_any_pass_count(windows):
    flow = flows.uniform(5, 0)
    error, _ = scores.compare(
        piv.analyze(*particle_pair(flow), method="correlation", windows=windows), flow
    )
    assert_allclose(np.nanmean(error, (1, 2)), 0, atol=0.01)
    assert scores.endpoint_error(error) < 0.05


def test_gray_scale_and_dtype_do_not_affect_result(method):
    pair = particle_pair(flows.turbulence((128, 128)), (128, 128), Optics(noise=0.1))
    levels = np.clip(np.multiply(pair, 100) + 20, 0, 255).astype(np.uint8)
    field = piv.analyze(*levels, method=method)
    exact = [levels * np.uint16(257), levels.astype(np.int64) - 2**40, levels.astype(np.float16)]
    for frames in [*exact, levels * 1e-12, levels * 1e200]:
        xr.testing.assert_allclose(piv.analyze(*frames, method=method), field, atol=1e-4)
    xr.testing.assert_allclose(
        piv.analyze(*(255 - levels), method=method, invert=True), field, atol=1e-4
    )


def test_analyze_is_deterministic_and_preserves_input(base, method):
    copies = [frame.copy() for frame in base]
    xr.testing.assert_identical(
        piv.analyze(*copies, method=method), piv.analyze(*base, method=method)
    )
    assert_array_equal(copies, base)


def test_background_subtraction_does_not_overflow():
    frame = piv.read_frame(np.array([[10, 12, 20]], np.uint8))
    cleaned, _ = clean_pair(
        (frame, frame), None, [piv.read_frame(np.full((1, 3), 12, np.uint8))] * 2
    )
    assert_allclose(cleaned, [[0, 0.2, 1]])


def test_background_subtraction_removes_bias_to_zero(base, method):
    static = 5 * particle_pair(flows.uniform(0, 0), seed=9)[0]
    field = piv.analyze(
        base[0] + static, base[1] + 2 * static, method=method, background=(static, 2 * static)
    )
    assert field.valid.mean() > 0.95
    assert field.u.mean() == pytest.approx(2.3, abs=0.03)


def test_roi_keeps_frame_coordinates(method):
    flow = flows.combine(flows.uniform(1, -1), flows.vortex(2, 40, (150, 70)))
    field = piv.analyze(*particle_pair(flow), method=method, roi=(90, 10, 220, 140))
    assert 90 <= field.x[0] < field.x[-1] < 220
    assert 10 <= field.y[0] < field.y[-1] < 140
    assert (
        np.nanmedian(
            np.hypot(
                *(field[["u", "v"]].to_dataarray() - flow(*np.meshgrid(field.x, field.y))).values
            )
        )
        < 0.15
    )


def test_roi_equals_cropping_frames_mask_and_background(base):
    static = particle_pair(flows.uniform(0, 0), seed=9)[0]
    region = np.s_[100:200, 37:165]
    inside = np.zeros(DISK.shape, bool)
    inside[region] = True
    frames = [np.where(inside, frame + static, np.nan) for frame in base]
    options = {"scale": 0.5, "y_up": True}
    field = piv.analyze(*frames, roi=(37, 100, 165, 200), mask=DISK, background=static, **options)
    cropped = piv.analyze(
        *(frame[region] for frame in frames),
        mask=DISK[region],
        background=static[region],
        **options,
    )
    expected = cropped.assign_coords(x=cropped.x + 0.5 * 37, y=cropped.y + 0.5 * (256 - 200))
    xr.testing.assert_equal(field, expected)
    assert (field.frame_height, field.frame_width) == (256, 256)
    assert field.v.median() == pytest.approx(-0.7, abs=0.02)


def test_roi_applies_to_series_and_is_checked_on_resumption(base, tmp_path):
    options = {"background": None, "progress": False}
    series = piv.analyze_series([base], tmp_path / "run.zarr", roi=(64, 0, 128, 96), **options)
    assert_array_equal(series.u[0], piv.analyze(*base, roi=(64, 0, 128, 96)).u)
    with pytest.raises(FileExistsError, match="roi"):
        piv.analyze_series([base], tmp_path / "run.zarr", roi=(0, 0, 64, 96), **options)


def test_camera_combines_with_roi_mask_and_background(base):
    world = np.reshape(np.meshgrid(*np.linspace([0, 0, -1], [256, 256, 1], 5).T), (3, -1)).T
    camera = piv.calibrate_camera(1e-3 * world, world[:, :2] + [0.1, 0] * world[:, 2:])
    static = 5 * particle_pair(flows.uniform(0, 0), seed=9)[0]
    options = {"roi": (32, 64, 200, 240), "mask": DISK, "background": static, "dt": 0.01}
    field = piv.analyze(base[0] + static, base[1] + static, camera=camera, **options)
    assert_allclose([field.u.median(), field.v.median()], [0.23, 0.14], atol=0.002)
    x, y = (1e3 * axis.values[field.valid] for axis in xr.broadcast(field.y, field.x)[::-1])
    assert_allclose([x.min(), y.min(), x.max(), y.max()], options["roi"], atol=12)
    assert np.hypot(x - 128, y - 128).min() > 39


def test_cpu_device_is_accepted_by_every_method(base, method):
    assert piv.analyze(*base, method=method, device="cpu", roi=(0, 0, 64, 64)).valid.any()


@pytest.mark.parametrize("diameter", [2, 3, 6])
def test_attributes_describe_frames(diameter):
    field = piv.analyze(
        *particle_pair(flows.uniform(3, 4), optics=Optics(0.01, diameter, noise=0.1))
    )
    assert field.particle_diameter_px == pytest.approx(diameter, rel=0.25)
    assert field.particles_per_px == pytest.approx(0.01, rel=0.45)
    assert (field.displacement_px, field.saturated_share) == (pytest.approx(5, abs=0.11), 0)
    assert "note" not in field.attrs


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"b": np.zeros((200, 256))}, "differ in size: 256 x 256 px and 256 x 200 px"),
        ({"b": np.where(X + Y == 0, np.nan, X)}, "frame b has 1 NaN"),
        ({"b": np.ma.array(X, mask=DISK)}, "frame b has .* NaN"),
        ({"b": np.zeros((256, 256), complex)}, "real numbers"),
        ({"b": np.zeros((5, 256, 256))}, "shape"),
        ({"b": None}, "not a pair"),
        ({"a": np.ones((31, 64)), "b": np.ones((31, 64))}, "at least 32 x 32"),
        ({"dt": 0}, "dt must be"),
        ({"dt": -1}, "dt must be"),
        ({"scale": np.nan}, "scale must be"),
        ({"spacing": 2.5}, "spacing must be"),
        ({"method": "magic"}, "one of bayes"),
        ({"windows": (32,)}, "windows does not apply"),
        ({"samples": 10}, "samples does not apply"),
        ({"method": "correlation", "weights": "x"}, "weights does not apply"),
        ({"method": "correlation", "windows": 32}, "windows must be"),
        ({"method": "correlation", "windows": (300,)}, "at least 300 x 300"),
        ({"method": "openpiv", "windows": (31,)}, "even windows"),
        ({"method": "openpiv", "windows": (128, 64)}, "at least 320 px"),
        ({"mask": np.zeros((5, 5))}, "mask is 5 x 5"),
        ({"background": np.zeros((5, 5))}, "background is 5 x 5"),
        ({"device": "tpu"}, "device must be one of auto, cpu, gpu"),
        ({"method": "correlation", "device": "gpu"}, "device does not apply"),
        ({"method": ["bayes"]}, "one of bayes"),
        ({"weights": 3}, "weights must be"),
        ({"camera": "camera.json", "scale": 1e-4}, "scale and y_up do not apply"),
        ({"roi": (0, 0, 64)}, r"roi must be \(x0, y0, x1, y1\)"),
        ({"roi": (-1, 0, 64, 64)}, "roi x0 must be an integer from 0 to 224 px; got -1"),
        ({"roi": (0, 0, 64, 257)}, "roi y1 must be an integer from 32 to 256 px; got 257"),
        ({"roi": (100, 0, 64, 64)}, "roi x1 must be an integer from 132"),
        ({"roi": (0, 0, 0.5, 0.5)}, "roi x1 must be an integer"),
        ({"roi": (0, 0, 64, 64), "mask": np.zeros((64, 64))}, "the frames are 256 x 256"),
        ({"weights": __file__}, "not an ONNX model"),
    ],
)
def test_invalid_input_raises_one_line_error(base, options, message):
    with pytest.raises(ValueError, match=message) as raised:
        piv.analyze(**({"a": base[0], "b": base[1]} | options))
    assert "\n" not in str(raised.value)
