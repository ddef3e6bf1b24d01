import json

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import ndimage, signal

import pivuq_lib as piv
from pivuq_lib.postprocessing import flow_statistics
from pivuq_lib.synthetic import flows
from pivuq_lib.synthetic.particles import Optics, particle_pair

TRUTH = {"u": 3, "v": -1, "uu": 1, "vv": 0.25, "uv": 0.3, "tke": 0.625}


def create_series(pairs, memory=0.0, noise=0.5, invalid_fraction=0.1):
    """Gaussian fluctuations with known stresses and a known memory, plus noise of known sigma."""
    rng = np.random.default_rng(0)
    white = rng.standard_normal((2, pairs + 100, 30, 30)) * np.sqrt(1 - memory**2)
    p, q = signal.lfilter([1], [1, -memory], white, axis=1)[:, 100:]
    valid, sigma = rng.random(p.shape) > invalid_fraction, np.full(p.shape, noise)
    u, v = np.stack([3 + p, -1 + 0.3 * p + 0.4 * q]) + noise * rng.standard_normal((2, *p.shape))
    layers = {
        "u": np.where(valid, u, 1e3),
        "v": v,
        "sigma_u": sigma,
        "sigma_v": sigma,
        "valid": valid,
    }
    variables = {name: (("t", "y", "x"), layer) for name, layer in layers.items()}
    return xr.Dataset(variables, {"x": np.arange(30), "y": np.arange(30)}, {"sigma_kind": "random"})


def compute_coverage(result, name, truth):
    return float(
        (abs(result[name] - truth) < 1.96 * result[f"sigma_{name}"]).where(result.valid).mean()
    )


@pytest.mark.parametrize(
    ("pairs", "memory"), [(12, 0), (60, 0), (500, 0), (200, 0.8), (1000, 0.95)]
)
def test_intervals_cover_true_statistics(pairs, memory):
    result = piv.statistics(create_series(pairs, memory, noise=0.3))
    for name in "uv":
        assert 0.9 < compute_coverage(result, name, TRUTH[name]) < 0.98
    for name in ("uu", "vv", "uv", "tke"):
        assert compute_coverage(result, name, TRUTH[name]) > 0.88


def test_stresses_exclude_noise():
    result = piv.statistics(create_series(500))
    assert_allclose([result[name].mean() for name in TRUTH], list(TRUTH.values()), atol=0.01)


def test_mean_vorticity_sigma_allows_for_spatial_correlation():
    series = create_series(60, noise=0.0, invalid_fraction=0)
    for name in "uv":
        series[name][:] = ndimage.gaussian_filter(series[name], (0, 2, 2), mode="wrap")
    mean = piv.statistics(series)
    assert 0.9 < compute_coverage(piv.vorticity(mean), "vorticity", 0) < 0.98
    assert 0.9 < compute_coverage(piv.divergence(mean), "divergence", 0) < 0.98


def test_statistics_require_four_samples():
    series = create_series(10, invalid_fraction=0)
    series.valid[3:, 0, 0] = False
    result = piv.statistics(series)
    assert result["count"][0, :2].values.tolist() == [3, 10]
    assert result.u[0, 0].isnull() and not result.valid[0, 0]
    with pytest.raises(ValueError, match="at least 4 pairs; got 3"):
        piv.statistics(series.isel(t=slice(3)))


def test_tiled_statistics_match_untiled(monkeypatch):
    series = create_series(20)
    whole = piv.statistics(series)
    monkeypatch.setattr(flow_statistics, "TILE_SIZE", 16)
    xr.testing.assert_allclose(piv.statistics(series), whole)


@pytest.mark.parametrize("kind", ["total", "random", "weights", "none"])
def test_statistics_accept_every_sigma_kind(kind):
    result = piv.statistics(create_series(100, noise=0.1).assign_attrs(sigma_kind=kind))
    assert_allclose([result[name].mean() for name in TRUTH], list(TRUTH.values()), atol=0.03)


def test_third_component_adds_stresses_without_correlated_noise():
    series = create_series(400, noise=0.0)
    noise = 0.5 * np.random.default_rng(1).standard_normal(series.u.shape)
    sigma = xr.full_like(series.u, 0.5)
    series = series.assign(
        u=series.u + noise, w=series.u / 2 - noise, sigma_u=sigma, sigma_w=sigma, rho_uw=-2 * sigma
    )
    result = piv.statistics(series)
    expected = {"w": 1.5, "uu": 1, "ww": 0.25, "uw": 0.5, "vw": 0.15, "tke": 0.75}
    assert_allclose([result[n].mean() for n in expected], list(expected.values()), atol=0.015)
    assert all(compute_coverage(result, name, value) > 0.9 for name, value in expected.items())


@pytest.mark.parametrize("kind", ["total", "random"])
def test_systematic_sigma_rises_smoothly_toward_edges_and_gaps(kind):
    series = create_series(40, noise=0.05, invalid_fraction=0)
    series["u"] = 0.01 * series.x + 0.01 * series.u
    series.valid[:, 12:18, 12:18] = False
    parameters = {"window_px": 6, "systematic_fraction": 0.2, "min_bias_px": 0.003}
    result = piv.statistics(
        series.assign_attrs(sigma_kind=kind, bias_parameters=json.dumps(parameters))
    )
    sigma = result.sigma_systematic_u.values
    assert sigma[3, 0] > 1.1 * sigma[3, 15]
    assert all(np.nanmax(abs(np.diff(np.log(sigma), axis=axis))) < np.log(1.2) for axis in (0, 1))


NOISY = Optics(0.04, noise=0.5, out_of_plane=0.15)


def measure_statistics(directory, flow_of_pair, shape=(192, 192), **options):
    frames = [particle_pair(flow_of_pair(n), shape, NOISY, seed=n) for n in range(48)]
    return piv.statistics(
        piv.analyze_series(frames, directory / "run.zarr", progress=False, **options)
    )


STEADY = (
    flows.uniform(2.3, 1.4),
    flows.uniform(-3.6, 0.8),
    flows.vortex(2, 40, (96, 96)),
    flows.layer(3, 20, (96, 96), 20, "jet"),
    flows.turbulence((192, 192), 0.02, smallest=40),
)


@pytest.mark.parametrize("name", ["bayes", "correlation"])
def test_steady_flow_intervals_cover_mean_and_zero_stress(tmp_path_factory, name):
    coverages = []
    for flow in STEADY:
        result = measure_statistics(
            tmp_path_factory.mktemp("steady"), lambda n, f=flow: f, method=name
        )
        u, v = flow(*np.meshgrid(result.x, result.y))
        coverages.append((compute_coverage(result, "u", u) + compute_coverage(result, "v", v)) / 2)
        assert compute_coverage(result, "uu", 0) > 0.9
    # A mean's error is mostly a bias that a whole flow shares, so one flow is one trial.
    assert 0.9 < np.mean(coverages) < 0.98 and min(coverages) > 0.85, coverages


@pytest.mark.parametrize("name", ["bayes", "correlation"])
def test_noisy_series_recovers_true_stresses(tmp_path, name):
    fields = (
        flows.generate_random_field(np.random.default_rng(1000 + n), (2, 384, 384), 120, 60, 2)
        for n in range(48)
    )
    p, q = 0.2 * np.stack(list(fields), 1)
    result = measure_statistics(
        tmp_path, lambda n: flows.from_array([2 + p[n], (p[n] + q[n]) / 2]), (384, 384), method=name
    )
    # So few eddies leave a coverage to luck, so ask for that of the true samples' own interval.
    ideal = np.mean(abs(p.mean(0)) < 1.96 * p.std(0, ddof=1) / np.sqrt(48))
    assert compute_coverage(result, "u", 2) == pytest.approx(ideal, abs=0.025)
    for stress, truth in {"uu": 0.04, "vv": 0.02, "uv": 0.02, "tke": 0.03}.items():
        assert compute_coverage(result, stress, truth) > 0.88
        assert result[stress].mean() == pytest.approx(truth, rel=0.15)
    assert result.tke.units == "px^2/frame^2"


def test_stress_interval_covers_turbulence_near_the_noise_level(tmp_path):
    shape = (128, 128)
    eddies = [flows.turbulence(shape, 0.01, 48, 24, seed=n) for n in range(40)]
    optics, drift = Optics(0.04, noise=0.3, out_of_plane=0.1), flows.uniform(2, 0)
    frames = [
        particle_pair(flows.combine(drift, e), shape, optics, n) for n, e in enumerate(eddies)
    ]
    result = piv.statistics(piv.analyze_series(frames, tmp_path / "run.zarr", progress=False))
    expected = np.var([flow(*np.meshgrid(result.x, result.y))[0] for flow in eddies])
    assert compute_coverage(result, "uu", expected) > 0.88


def test_stresses_have_squared_units():
    series = create_series(8).assign_attrs(scale=1e-4, dt=1e-3)
    mean = piv.statistics(series.assign(w=series.u, sigma_w=series.sigma_u))
    names = ["uu", "uv", "uw", "vv", "vw", "ww", "tke"]
    assert {mean[p + name].units for name in names for p in ("", "sigma_")} == {"m^2/s^2"}
    assert {mean[name].units for name in "uvw"} == {"m/s"}


@pytest.mark.parametrize("constant", [0, 0.1, -1 / 3])
def test_constant_component_gives_finite_statistics(constant):
    series = create_series(12, invalid_fraction=0)
    mean = piv.statistics(series.assign(v=xr.full_like(series.v, constant)))
    assert np.isfinite(mean.to_dataarray()).all()
    assert_allclose(mean.v, constant)


def test_statistics_without_velocity_are_refused():
    with pytest.raises(ValueError, match="without u"):
        piv.statistics(create_series(4).rename(u="vorticity"))
