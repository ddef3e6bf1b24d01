import numpy as np
import pytest
import xarray as xr

import pivuq_lib as piv
from pivuq_lib.synthetic import flows
from pivuq_lib.synthetic.particles import Optics, particle_pair

FLOW = flows.combine(flows.uniform(3, 1), flows.vortex(3, 40, (100, 80)))
POSITIONS = np.arange(7.5, 256, 16)


def create_field(u, v):
    return xr.Dataset(
        {"u": (("y", "x"), u), "v": (("y", "x"), v)}, {"x": POSITIONS, "y": POSITIONS}
    )


@pytest.fixture(scope="module")
def frames():
    return particle_pair(FLOW, optics=Optics(noise=0.1))


@pytest.fixture(scope="module")
def truth():
    return FLOW(*np.meshgrid(POSITIONS, POSITIONS))


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda u, v: (u, -v), "v has the wrong sign"),
        (lambda u, v: (-u, v), "u has the wrong sign"),
        (lambda u, v: (-u, -v), "frames in the wrong order"),
        (lambda u, v: (u[::-1], -v[::-1]), "y axis is reversed, and with it"),
        (lambda u, v: (u[::-1], v[::-1]), "y axis is reversed, but not"),
        (lambda u, v: (v, u), "u and v are swapped"),
        (lambda u, v: (1.5 * u, 1.5 * v), r"1\.(49|5\d?) times .* check scale and dt"),
        (lambda u, v: (u / 500, v / 500), r"0\.00(2|199)\d* times"),
        (lambda u, v: (2 * u, -2 * v), "check the scale, dt, the origin"),
        (lambda u, v: (0 * u, 0 * v), "check the scale, dt, the origin"),
    ],
)
def test_mismatch_raises_error_that_names_cause(frames, truth, mistake, cause):
    with pytest.raises(ValueError, match=f"do not fit the images: .*{cause}"):
        piv.uncertainty(*frames, create_field(*mistake(*truth)))


def test_wrong_sign_of_subpixel_v_is_detected():
    ones = np.ones((16, 16))
    with pytest.raises(ValueError, match="v has the wrong sign"):
        piv.uncertainty(*particle_pair(flows.uniform(4, 0.1)), create_field(4 * ones, -0.1 * ones))


def test_unrelated_frames_are_refused(frames, truth):
    with pytest.raises(ValueError, match="are these the right frames"):
        piv.uncertainty(frames[0], particle_pair(FLOW, seed=5)[1], create_field(*truth))


def test_noise_outliers_and_gaps_are_accepted(frames, truth):
    rng = np.random.default_rng(0)
    errors = rng.normal(0, 0.3, truth.shape)
    errors += rng.choice([0, 9, -9, np.nan], truth.shape[1:], p=[0.5, 0.1, 0.1, 0.3])
    assert piv.uncertainty(*frames, create_field(*truth + errors)).sigma_u.count() > 100


@pytest.mark.parametrize("wavelength", [48, 64])
def test_window_attenuation_is_no_scale_error(wavelength):
    def wave(x, y):
        return np.stack([np.sin(2 * np.pi * y / wavelength), 0 * x])

    frames = particle_pair(wave)
    field = piv.analyze(*frames, method="correlation", windows=(32,))
    assert abs(field.u).median() < 0.6
    assert piv.uncertainty(*frames, field).sigma_u.count() > 100


def test_field_without_vectors_gets_nan_sigma(frames, truth):
    assert piv.uncertainty(*frames, create_field(*np.nan * truth)).sigma_u.isnull().all()


def test_aligned_frames_need_no_reference_measurement(monkeypatch, truth):
    monkeypatch.delattr("pivuq_lib.pipeline.vector_check.measure_pair")
    field = create_field(0 * truth[0] + 2, 0 * truth[1] + 1)
    assert piv.uncertainty(*particle_pair(flows.uniform(2, 1)), field).sigma_u.count() > 100
