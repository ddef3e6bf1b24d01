"""Scores of the accuracy of vectors and of the calibration of their sigma.

Entries at which the error or sigma is NaN are ignored.
"""

from collections.abc import Callable

import numpy as np
import xarray as xr
from scipy import stats

from pivuq_lib.synthetic.flows import Flow

Score = Callable[[np.ndarray, np.ndarray], float]


def compare(field: xr.Dataset, flow: Flow, margin: float = 16) -> tuple[np.ndarray, np.ndarray]:
    """Compute a field's errors against a known flow.

    Parameters
    ----------
    field : xarray.Dataset
        A result of `analyze` in px/frame with y down.
    flow : Flow
        The true midpoint displacement in px.
    margin : float
        Vectors closer than this many px to the frame's edge are excluded.

    Returns
    -------
    error : ndarray, shape (2, rows, columns)
        Error of u and v in px.
    sigma : ndarray, shape (2, rows, columns)
        Their standard deviations in px.

    Raises
    ------
    ValueError
        If the field is in physical units or has y up.

    Examples
    --------
    >>> import pivuq_lib as piv
    >>> from pivuq_lib import scores
    >>> from pivuq_lib.synthetic import flows, particles
    >>> flow = flows.uniform(2, 1)
    >>> field = piv.analyze(*particles.particle_pair(flow, (96, 96)), method="correlation")
    >>> error, sigma = scores.compare(field, flow)
    >>> scores.endpoint_error(error) < 0.05
    True
    """
    if field.u.units != "px/frame" or field.y_up:
        raise ValueError("a flow is in px with y down, so analyse without scale, dt and y_up")
    inner = field.sel(
        x=slice(margin - 0.5, field.frame_width - margin - 0.5),
        y=slice(margin - 0.5, field.frame_height - margin - 0.5),
    )
    error = np.stack([inner.u, inner.v]) - flow(*np.meshgrid(inner.x, inner.y))
    return error, np.stack([inner.sigma_u, inner.sigma_v])


def endpoint_error(error: np.ndarray) -> float:
    """Compute the mean length of error vectors.

    Parameters
    ----------
    error : ndarray, shape (2, ...)
        Errors of u and v.

    Returns
    -------
    float
        The end-point error, in the unit of `error`.

    Examples
    --------
    >>> import numpy as np
    >>> from pivuq_lib import scores
    >>> scores.endpoint_error(np.array([[3.0], [4.0]]))
    5.0
    """
    return float(np.nanmean(np.hypot(*error)))


def _select_finite(error: np.ndarray, sigma: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the absolute errors and the sigmas of the entries at which both are finite."""
    finite = np.isfinite(error) & np.isfinite(sigma)
    return np.abs(error[finite]), sigma[finite]


def coverage(error: np.ndarray, sigma: np.ndarray, level: float = 0.95) -> float:
    """Compute the fraction of errors inside a Gaussian confidence interval.

    Parameters
    ----------
    error, sigma : ndarray
        Errors and standard deviations of one shape and unit.
    level : float
        Nominal coverage of the interval.

    Returns
    -------
    float
        The fraction; `level` for a calibrated sigma.

    Examples
    --------
    >>> import numpy as np
    >>> from pivuq_lib import scores
    >>> scores.coverage(np.array([0.1, -1.5, 2.5, 0.3]), np.ones(4))
    0.75
    """
    magnitude, sigma = _select_finite(error, sigma)
    return float(np.mean(magnitude <= stats.norm.ppf((1 + level) / 2) * sigma))


def sigma_ratio(error: np.ndarray, sigma: np.ndarray) -> float:
    """Compute the RMS sigma divided by the RMS error.

    Parameters
    ----------
    error, sigma : ndarray
        Errors and standard deviations of one shape and unit.

    Returns
    -------
    float
        The ratio; 1 for a calibrated sigma.

    Examples
    --------
    >>> import numpy as np
    >>> from pivuq_lib import scores
    >>> scores.sigma_ratio(np.array([1.0, -1.0]), np.array([2.0, 2.0]))
    2.0
    """
    magnitude, sigma = _select_finite(error, sigma)
    return float(np.sqrt(np.mean(sigma**2) / np.mean(magnitude**2)))


def rank_correlation(error: np.ndarray, sigma: np.ndarray) -> float:
    """Compute Spearman's rank correlation between sigma and the absolute error.

    Parameters
    ----------
    error, sigma : ndarray
        Errors and standard deviations of one shape and unit.

    Returns
    -------
    float
        From -1 to 1; 0 if sigma is uninformative.

    Examples
    --------
    >>> import numpy as np
    >>> from pivuq_lib import scores
    >>> scores.rank_correlation(np.array([0.1, -0.2, 0.4]), np.array([1.0, 3.0, 2.0]))
    0.5
    """
    return float(stats.spearmanr(*_select_finite(error, sigma))[0])


def crps(error: np.ndarray, sigma: np.ndarray) -> float:
    """Compute the mean continuous ranked probability score of Gaussian forecasts.

    Parameters
    ----------
    error, sigma : ndarray
        Errors and standard deviations of one shape and unit.

    Returns
    -------
    float
        The score in the unit of `error`; low only for small errors with a calibrated sigma.

    References
    ----------
    Gneiting and Raftery (2007), J. Am. Stat. Assoc. 102, 359-378.

    Examples
    --------
    >>> import numpy as np
    >>> from pivuq_lib import scores
    >>> round(scores.crps(np.zeros(1), np.ones(1)), 3)
    0.234
    """
    magnitude, sigma = _select_finite(error, sigma)
    z = magnitude / sigma
    return float(
        np.mean(sigma * (z * (2 * stats.norm.cdf(z) - 1) + 2 * stats.norm.pdf(z) - np.pi**-0.5))
    )


def log_score(error: np.ndarray, sigma: np.ndarray) -> float:
    """Compute the mean negative log density of Gaussian forecasts.

    Parameters
    ----------
    error, sigma : ndarray
        Errors and standard deviations of one shape and unit.

    Returns
    -------
    float
        The score in nats. It penalizes an underestimated sigma far more than `crps` does.

    Examples
    --------
    >>> import numpy as np
    >>> from pivuq_lib import scores
    >>> round(scores.log_score(np.zeros(1), np.ones(1)), 3)
    0.919
    """
    magnitude, sigma = _select_finite(error, sigma)
    return float(-np.mean(stats.norm.logpdf(magnitude, scale=sigma)))


def sparsification(error: np.ndarray, sigma: np.ndarray, removed: np.ndarray) -> np.ndarray:
    """Compute the mean absolute error that remains as the largest sigmas are removed.

    Parameters
    ----------
    error, sigma : ndarray
        Errors and standard deviations of one shape and unit.
    removed : ndarray, shape (n,)
        Fractions of the entries to remove.

    Returns
    -------
    ndarray, shape (n,)
        The remaining mean absolute error, in the unit of `error`.

    Examples
    --------
    >>> import numpy as np
    >>> from pivuq_lib import scores
    >>> error, sigma = np.array([1.0, -5.0, 3.0]), np.array([1.0, 3.0, 2.0])
    >>> scores.sparsification(error, sigma, np.array([0, 0.5])).tolist()
    [3.0, 2.0]
    """
    magnitude, sigma = _select_finite(error, sigma)
    cumulative_mean = np.cumsum(magnitude[np.argsort(sigma)]) / np.arange(1, magnitude.size + 1)
    return cumulative_mean[np.round((1 - removed) * (magnitude.size - 1)).astype(int)]


def bootstrap(
    score: Score,
    error: np.ndarray,
    sigma: np.ndarray,
    block: int = 12,
    draws: int = 200,
    seed: int = 0,
) -> tuple[float, float]:
    """Compute a 95 % confidence interval of a score by block bootstrap.

    Neighboring errors are correlated, so square blocks of vectors are resampled.

    Parameters
    ----------
    score : callable
        A function of `error` and `sigma`, such as `coverage`.
    error, sigma : ndarray, shape (..., 2, rows, columns)
        Errors and standard deviations in one unit.
    block : int
        Side of a block in vectors.
    draws, seed : int
        Number and seed of the resamples.

    Returns
    -------
    low : float
        The interval's lower bound.
    high : float
        Its upper bound.

    Raises
    ------
    ValueError
        If the fields hold fewer than two blocks.

    Examples
    --------
    >>> import numpy as np
    >>> from pivuq_lib import scores
    >>> error = np.random.default_rng(0).normal(size=(2, 48, 48))
    >>> low, high = scores.bootstrap(scores.coverage, error, np.ones_like(error))
    >>> low < 0.95 < high
    True
    """
    padding = [(0, 0)] * (error.ndim - 1) + [(0, -length % block) for length in error.shape[-2:]]
    padded = np.pad(np.stack([error, sigma]), padding, constant_values=np.nan)
    rows, columns = (length // block for length in padded.shape[-2:])
    blocks = padded.reshape(2, -1, 2, rows, block, columns, block).transpose(0, 1, 3, 5, 2, 4, 6)
    blocks = blocks.reshape(2, -1, 2 * block * block)
    interval = stats.bootstrap(
        (np.arange(blocks.shape[1]),),
        lambda indices: score(*blocks[:, indices]),
        n_resamples=draws,
        method="percentile",
        rng=seed,
    ).confidence_interval
    return float(interval.low), float(interval.high)
