"""The error of a mean field: a random part from bins of pairs, and the method's smoothing."""

import numpy as np
from scipy import ndimage

MIN_SAMPLE_COUNT = 4
POOL_SIZE = 9  # vectors each way


def estimate_mean_variance(deviations: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Estimate the variance of a mean from bins of consecutive, possibly correlated samples.

    Parameters
    ----------
    deviations : ndarray, shape (bins, y, x)
        The sum over each bin of the samples' deviations from the mean.
    counts : ndarray, shape (bins, y, x)
        The number of samples in each bin, or their total weight.

    Returns
    -------
    ndarray, shape (y, x)
        The variance, in the samples' units squared.
    """
    bin_count, power = np.count_nonzero(counts, 0), np.sum(deviations**2, 0)
    scaled = np.nan_to_num(deviations / np.sqrt(power))
    weight = np.maximum(ndimage.uniform_filter(np.sum(scaled**2, 0), POOL_SIZE), 1e-9)
    # The autocorrelation is summed to its first zero, and pooled since one point's is noisy.
    span, active = np.ones_like(power), np.ones_like(power)
    for lag in range(1, len(deviations) // 3):
        covariance = np.einsum("tyx,tyx->yx", scaled[lag:], scaled[:-lag])
        rho = ndimage.uniform_filter(covariance, POOL_SIZE) / weight
        # The sum fades in as the first term passes the level of chance, or it would always add.
        active *= np.clip(rho * len(deviations) ** 0.5 - 0.5, 0, 1) if lag == 1 else rho > 0
        if not active.any():
            break
        span += 2 * active * rho
    # With few independent bins the error follows a Student-t, whose variance this is.
    independent = np.maximum(bin_count / span, MIN_SAMPLE_COUNT)
    return np.asarray(power * span * independent / (independent - 3) / counts.sum(0) ** 2)


def estimate_smoothing_variance(halves: np.ndarray, width: float) -> np.ndarray:
    """Estimate the squared bias that a method's window leaves in a mean field.

    The field is smoothed once more, over its valid points alone. The change is the bias from
    curvature and, at an edge or a gap where the window is one-sided, the bias from the slope.

    Parameters
    ----------
    halves : ndarray, shape (2, y, x)
        The means of two independent halves of the samples; NaN where there are none. Their
        changes are multiplied, so that their noise cancels.
    width : float
        The side of the equivalent square window, in grid steps.

    Returns
    -------
    ndarray, shape (y, x)
        The local mean square of the bias, in the field's units squared.
    """

    def smooth(values: np.ndarray, sigma: float) -> np.ndarray:
        total, weight = (
            ndimage.gaussian_filter(layer, sigma, mode="constant", axes=(-2, -1))
            for layer in (np.nan_to_num(values), np.isfinite(values).astype(float))
        )
        return np.asarray(total / weight)

    # A grid coarser than the window samples the same curvature with a wider kernel.
    sigma = max(width / 12**0.5, 0.8)
    first, second = (smooth(halves, sigma) - halves) * (width / 12**0.5 / sigma) ** 2
    return np.asarray(np.fmax(smooth(first * second, 1.5 * sigma), 0))
