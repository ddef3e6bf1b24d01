from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import pivuq_lib as piv
from pivuq_lib import scores
from pivuq_lib.models import mc_dropout
from pivuq_lib.models.liteflownet_files import load_network
from pivuq_lib.synthetic import flows
from pivuq_lib.synthetic.particles import Optics, particle_pair

# Fronts make the error vary across the frame, so that a rank correlation is measurable.
EDDIES = flows.turbulence((192, 192), 0.06, smallest=20, stirring=0.7, seed=7)


@pytest.fixture(scope="module")
def network():
    return load_network()[0]


@pytest.fixture(scope="module")
def pair():
    return particle_pair(EDDIES, (192, 192), Optics(0.06, noise=0.1))


def test_turbulence_error_is_below_openpiv_and_sigma_covers(pair):
    field = piv.analyze(*pair, method="liteflownet")
    error, sigma = scores.compare(field, EDDIES)
    openpiv_error, _ = scores.compare(piv.analyze(*pair, method="openpiv"), EDDIES)
    assert (field.u.shape, field.sigma_kind) == ((192, 192), "total")
    assert np.isfinite(error).mean() > 0.99
    assert scores.endpoint_error(error) < 0.6 * scores.endpoint_error(openpiv_error)
    assert 0.85 < scores.coverage(error, sigma) < 0.995
    assert scores.rank_correlation(error, sigma) > 0.15


def test_vectors_are_anchored_at_the_midpoint():
    def compute_stretching(x, y):
        return np.stack([4 + 0.08 * (x - 48), 0.08 * (y - 48)])

    field = piv.analyze(
        *particle_pair(compute_stretching, (96, 96)), method="liteflownet", samples=2
    )
    # At the start of the path, u would be 0.16 px out.
    assert_allclose(np.nanmean(scores.compare(field, compute_stretching)[0], (1, 2)), 0, atol=0.03)


def test_tiled_output_matches_untiled(network, monkeypatch):
    flow = flows.turbulence((90, 700), 0.05)
    pair = particle_pair(flow, (90, 700), Optics(noise=0.2))
    untiled, _ = mc_dropout.estimate_dense_flow(network, *pair, sample_count=1)
    monkeypatch.setattr(mc_dropout, "TILE_SIZE", 256)
    assert_allclose(
        mc_dropout.estimate_dense_flow(network, *pair, sample_count=1)[0], untiled, atol=0.005
    )


def test_encoder_runs_once_for_any_batch_size(network, pair, monkeypatch):
    a, b = (frame[:64, :64] for frame in pair)
    _, one_batch_spread = mc_dropout.estimate_dense_flow(network, a, b, sample_count=6)
    encode, calls = type(network).encode, []
    monkeypatch.setattr(type(network), "encode", lambda *x: calls.append(1) or encode(*x))
    monkeypatch.setattr(mc_dropout, "_MAX_BATCH_PIXELS", 2 * 64 * 64)
    _, split_batch_spread = mc_dropout.estimate_dense_flow(network, a, b, sample_count=6)
    assert len(calls) == 1
    assert np.median(split_batch_spread) == pytest.approx(np.median(one_batch_spread), rel=0.1)


def test_seed_determines_the_samples_across_threads(pair):
    def measure(seed):
        return piv.analyze(pair[0][:64, :64], pair[1][:64, :64], method="liteflownet", seed=seed)

    with ThreadPoolExecutor(3) as pool:
        first, other, repeated = pool.map(measure, (1, 2**62, 1))
    xr.testing.assert_identical(first, repeated)
    assert not first.sigma_u.equals(other.sigma_u)


@pytest.mark.parametrize("shift", [9, 12, 16, 30])
def test_motion_beyond_training_range_is_accurate_or_flagged(shift):
    flow = flows.uniform(shift, 0.3 * shift)
    field = piv.analyze(*particle_pair(flow, (128, 128)), method="liteflownet", samples=4)
    error, sigma = scores.compare(field, flow, 0)
    assert np.mean(abs(error) > np.maximum(0.5, 4 * sigma)) < 0.005
