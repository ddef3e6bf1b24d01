"""Classical multi-pass window deformation, with correlation statistics as its sigma."""

import numpy as np

from pivuq_lib.classical.multipass import (
    ZERO_FLOW,
    compute_predictor,
    get_default_windows,
    has_signal,
    run_correlation_pass,
)
from pivuq_lib.classical.uncertainty import (
    compute_overlap_correlation,
    estimate_correlation_sigma,
    match_frames,
)
from pivuq_lib.classical.validation import apply_median_test
from pivuq_lib.core.measurement import GROSS_ERROR, Measurement, Status
from pivuq_lib.kernels.deformation import compute_normalized_splines


def measure(
    a: np.ndarray,
    b: np.ndarray,
    mask: np.ndarray | None,
    *,
    spacing: int | None = None,
    windows: tuple[int, ...] | None = None,
) -> Measurement:
    """Measure displacements by multi-pass window deformation.

    Parameters
    ----------
    a, b : ndarray, shape (height, width)
        Frames scaled to the range 0 to 1.
    mask : ndarray of bool, shape (height, width), or None
        True at excluded pixels.
    spacing : int, optional
        Vector spacing in px; by default half of the last window.
    windows : tuple of int, optional
        Window size of each pass in px; by default 64, 32 and 16.

    Returns
    -------
    Measurement
        Displacements and their random error, in px.
    """
    windows = windows or get_default_windows(a.shape)
    spacing = spacing or windows[-1] // 2
    splines = compute_normalized_splines(a, b, mask)
    predictor = ZERO_FLOW
    for size, step in zip(windows, [*(size // 2 for size in windows[:-1]), spacing], strict=True):
        # After the first pass only a residual is left, so distant peaks are spurious.
        search_radius = size // 2 if predictor is ZERO_FLOW else size // 3
        flow, peaks = run_correlation_pass(splines, predictor, size, step, search_radius)
        predictor = compute_predictor(flow, peaks.height > 1.1 * peaks.second_peak_height)

    # The usual 0.1 px noise level is below the random error of small windows.
    outlier = apply_median_test(flow.values, noise=0.2)
    inliers = flow._replace(values=np.where(outlier, np.nan, flow.values))
    sigma = estimate_correlation_sigma(match_frames(splines, inliers), size)
    status = np.select(
        [
            # The map is periodic, so a peak at its border has an ambiguous sign.
            abs(peaks.shift).max(0) > size / 2 - 2,
            (peaks.height < 0.15) | ~has_signal(splines, flow, size),
            # A sigma above GROSS_ERROR means that the peak is too flat to fit.
            outlier | ~(sigma < GROSS_ERROR).all(0),
        ],
        [Status.OUT_OF_RANGE, Status.NO_SIGNAL, Status.OUTLIER],
        Status.VALID,
    )
    settings = {"spacing": spacing, "windows": windows}
    return Measurement(
        *flow, sigma, compute_overlap_correlation(flow, size), status, "random", settings
    )
