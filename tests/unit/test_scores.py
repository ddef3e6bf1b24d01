import numpy as np
import pytest
from scipy import ndimage

from pivuq_lib import scores

RNG = np.random.default_rng(0)
SIGMA = RNG.uniform(0.5, 2, (2, 200, 200))
ERROR = SIGMA * RNG.standard_normal(SIGMA.shape)


def test_endpoint_error_ignores_nan():
    assert scores.endpoint_error(np.array([[0.03, np.nan], [0.04, np.nan]])) == pytest.approx(0.05)


def test_scores_of_true_sigma_match_analytic_values():
    for level in (0.5, 0.683, 0.95):
        assert scores.coverage(ERROR, SIGMA, level) == pytest.approx(level, abs=0.005)
    assert scores.sigma_ratio(ERROR, 2 * SIGMA) == pytest.approx(2, abs=0.02)
    assert scores.crps(ERROR, SIGMA) == pytest.approx(SIGMA.mean() / np.pi**0.5, rel=0.01)
    entropy = np.log(SIGMA).mean() + np.log(2 * np.pi * np.e) / 2
    assert scores.log_score(ERROR, SIGMA) == pytest.approx(entropy, abs=0.01)
    assert scores.rank_correlation(ERROR, abs(ERROR) ** 2) == pytest.approx(1)


@pytest.mark.parametrize("score", [scores.crps, scores.log_score])
def test_score_is_minimal_at_true_sigma(score):
    assert score(ERROR, SIGMA) < min(score(ERROR, 0.8 * SIGMA), score(ERROR, 1.25 * SIGMA))


def test_sparsification_removes_largest_sigmas_first():
    remaining = scores.sparsification(
        np.array([1.0, -5, 3]), np.array([1.0, 3, 2]), np.array([0, 0.5, 1])
    )
    assert remaining.tolist() == [3, 2, 1]


def test_block_bootstrap_covers_with_correlated_errors():
    def is_covered(block, seed):
        error = ndimage.gaussian_filter(
            np.random.default_rng(seed).normal(size=(2, 72, 72)), (0, 2, 2), mode="wrap"
        )
        sigma = np.full_like(error, 1 / (4 * np.pi**0.5))
        low, high = scores.bootstrap(scores.sigma_ratio, error, sigma, block, draws=100)
        return low < 1 < high

    assert np.mean([is_covered(12, seed) for seed in range(100)]) > 0.8
    assert np.mean([is_covered(1, seed) for seed in range(40)]) < 0.6
