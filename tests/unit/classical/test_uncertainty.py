import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import pivuq_lib as piv
from pivuq_lib import scores
from pivuq_lib.classical.uncertainty import ESTIMATORS, evaluate_peak_ratio_model
from pivuq_lib.synthetic import flows
from pivuq_lib.synthetic.particles import Optics, particle_pair


@pytest.fixture(scope="module")
def noisy_pair():
    return particle_pair(flows.uniform(2.3, 1.4), optics=Optics(noise=0.4))


@pytest.mark.parametrize(
    "optics", [Optics(noise=0.2), Optics(noise=0.6), Optics(noise=0.1, out_of_plane=0.15)]
)
def test_correlation_statistics_match_the_error(optics):
    flow = flows.uniform(0.6, 0.3)
    field = piv.analyze(
        *particle_pair(flow, (512, 512), optics), method="correlation", windows=(32, 32, 32)
    )
    assert 0.8 < scores.sigma_ratio(*scores.compare(field, flow)) < 1.2


def test_peak_ratio_model_matches_published_values():
    assert_allclose(
        evaluate_peak_ratio_model(np.array([1, 2, 5])), [13.102, 0.165, 0.0919], rtol=3e-3
    )


def test_image_matching_matches_reference_implementation(external_data_directory):
    directory = external_data_directory / "lab" / "image_matching_reference"
    table = np.loadtxt(directory / "B00010_UQ.dat", skiprows=3).T.reshape(7, 128, 128)
    _, _, u, v, *reference_sigmas, count = table
    position = 1.5 + 4 * np.arange(128)
    field = xr.Dataset({"u": (("y", "x"), u), "v": (("y", "x"), v)}, {"x": position, "y": position})
    result = piv.uncertainty(
        directory / "B00010.tif",
        directory / "B00011.tif",
        field,
        method="image-matching",
        window=16,
    )
    for sigma, reference in zip((result.sigma_u, result.sigma_v), reference_sigmas, strict=True):
        defined = (count > 0) & (reference > 0)
        assert 0.8 < np.nanmedian(sigma.values[defined] / reference[defined]) < 1.25


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_sigma_has_the_units_and_axes_of_the_field(noisy_pair, estimator):
    plain, scaled = (
        piv.uncertainty(
            *noisy_pair, piv.analyze(*noisy_pair, method="openpiv", **options), method=estimator
        )
        for options in ({}, {"scale": 1e-4, "dt": 0.002, "y_up": True})
    )
    assert 0.01 < plain.sigma_u.median() < 0.3
    assert_allclose(scaled.sigma_v[::-1], 0.05 * plain.sigma_v, rtol=0.02)
    assert scaled.sigma_v.units == "m/s"


@pytest.mark.parametrize("estimator", ["correlation-statistics", "image-matching"])
def test_sigma_grows_with_displacement_error(base, estimator):
    field = piv.analyze(*base, method="correlation")
    biased = piv.uncertainty(*base, field.assign(u=field.u + 0.3), method=estimator)
    assert biased.sigma_u.median() == pytest.approx(0.3, abs=0.05)


def test_field_of_other_frames_is_rejected(base):
    field = piv.analyze(*base, scale=1e-4)
    with pytest.raises(ValueError, match="measured on frames of 256 x 256"):
        piv.uncertainty(base[0][:100], base[1][:100], field)
    with pytest.raises(ValueError, match="check its scale"):
        piv.uncertainty(*base, field.drop_attrs())
