"""Accuracy of the window networks through `analyze`."""

import json

import numpy as np
import pytest
import xarray as xr

import pivuq_lib as piv
from pivuq_lib import scores
from pivuq_lib.core.measurement import Status
from pivuq_lib.io.weights import find_weights
from pivuq_lib.synthetic import flows
from pivuq_lib.synthetic.particles import Optics, particle_pair

SHIFT = flows.uniform(2.3, 1.4)
SMALL = particle_pair(SHIFT, (96, 96), Optics(0.1))


@pytest.mark.parametrize("inputs", ["iw", "cm-iw", "cm"])
@pytest.mark.parametrize(("kind", "sigma_kind"), [("cnn", "none"), ("bcnn", "weights")])
def test_each_network_measures_a_translation(inputs, kind, sigma_kind):
    field = piv.analyze(*SMALL, method=f"{inputs}-{kind}", weights="paper")
    assert field.valid.mean() > 0.7
    assert scores.endpoint_error(scores.compare(field, SHIFT, 0)[0]) < (
        0.1 if inputs != "iw" else 0.7
    )
    assert field.sigma_kind == sigma_kind
    assert bool(field.sigma_u.notnull().any()) == (kind == "bcnn")


def test_default_sample_count_matches_2000_samples():
    pair = [frame[:48, :48] for frame in SMALL]
    few, many = (piv.analyze(*pair, method="cm-bcnn", samples=n) for n in (None, 2000))
    assert json.loads(many.settings)["samples"] == 2000
    xr.testing.assert_allclose(few.sigma_u, many.sigma_u, rtol=0.1)
    xr.testing.assert_allclose(few.u, many.u, atol=0.01)


def test_seed_determines_the_samples():
    first, repeated, other = (
        piv.analyze(*SMALL, method="cm-bcnn", samples=8, seed=n) for n in (1, 1, 2)
    )
    xr.testing.assert_identical(first, repeated)
    assert not first.u.equals(other.u)


@pytest.mark.parametrize("shift", [(6, 0), (-1, -9), (16, 0)])
def test_motion_out_of_range_is_flagged(shift):
    field = piv.analyze(*particle_pair(flows.uniform(*shift), (96, 96)), method="cm-cnn")
    assert not field.valid.any()
    assert shift[0] == 16 or (field.status == Status.OUT_OF_RANGE).all()


def test_double_pass_extends_the_range():
    flow = flows.uniform(7.02, -3.98)
    field = piv.analyze(*particle_pair(flow, (128, 128)), method="cm-bcnn", windows=(32, 32))
    error, sigma = scores.compare(field, flow, 24)
    assert abs(error).max() < 0.1
    assert scores.coverage(error, sigma) > 0.85


@pytest.mark.parametrize("noise", [0.2, 0.8])
def test_default_sigma_covers_with_noise(noise):
    field = piv.analyze(*particle_pair(SHIFT, optics=Optics(noise=noise)), method="cm-bcnn")
    assert field.valid.mean() > 0.95
    assert 0.85 < scores.coverage(*scores.compare(field, SHIFT, 0)) < 0.995


def test_default_sigma_covers_external_uniform_flow(external_data_directory):
    covered = []
    for path in sorted((external_data_directory / "truth" / "uniform").glob("*.npz")):
        case = np.load(path)
        field = piv.analyze(case["a"], case["b"], method="cm-bcnn", spacing=32)
        error, sigma = scores.compare(field, flows.from_array([case["u"], case["v"]]), 0)
        covered += list((abs(error) < 1.96 * sigma)[np.isfinite(error)])
    assert len(covered) > 100
    assert np.mean(covered) > 0.85


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "cm-cnn", "samples": 10}, "samples does not apply"),
        ({"method": "cm-bcnn", "samples": 1}, "samples must be"),
        ({"method": "cm-bcnn", "windows": (64,)}, r"takes windows \(32,\)"),
        ({"method": "cm-bcnn", "weights": "best"}, "calibrated, paper, second-pass or a file"),
        ({"method": "cm-bcnn", "weights": __file__}, "not a network"),
        ({"method": "cm-bcnn", "weights": find_weights("cm-cnn")}, "holds a cm-cnn"),
    ],
)
def test_invalid_option_is_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        piv.analyze(*SMALL, **options)
