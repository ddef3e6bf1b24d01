"""Every type of result survives `save` and `load`."""

import pytest
import xarray as xr

import pivuq_lib as piv
from pivuq_lib.synthetic import flows
from pivuq_lib.synthetic.particles import particle_pair

OPTIONS = {"scale": 1e-4, "dt": 0.002, "y_up": True, "spacing": 8}
PAIRS = [particle_pair(flows.uniform(2, 1), (64, 80), seed=seed) for seed in range(4)]
RESULT_TYPES = {
    "field": lambda series: piv.analyze(*PAIRS[0], **OPTIONS),
    "uncertainty": lambda series: piv.uncertainty(*PAIRS[0], series.isel(t=0)),
    "series": lambda series: series,
    "one pair of a series": lambda series: series.isel(t=1),
    "slice of a series": lambda series: series.isel(t=slice(1, 3), x=slice(2, None)),
    "statistics": piv.statistics,
    "vorticity of a field": lambda series: piv.vorticity(series.isel(t=0)),
    "vorticity of a series": piv.vorticity,
    "divergence of statistics": lambda series: piv.divergence(piv.statistics(series)),
    "filled field": lambda series: piv.fill_gaps(series.isel(t=0)),
    "ensemble": lambda series: piv.analyze_ensemble(PAIRS, progress=False, **OPTIONS),
}


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    output_path = tmp_path_factory.mktemp("series") / "run.zarr"
    return piv.analyze_series(PAIRS, output_path, progress=False, **OPTIONS)


@pytest.mark.parametrize("result_type", RESULT_TYPES)
def test_result_survives_save_and_load(result_type, series, tmp_path):
    expected = RESULT_TYPES[result_type](series).compute()
    for name in ("result.nc", "result.zarr"):
        piv.save(expected, tmp_path / name)
        xr.testing.assert_identical(piv.load(tmp_path / name), expected)
