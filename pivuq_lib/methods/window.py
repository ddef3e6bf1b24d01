"""The six window networks behind `analyze`, in one pass or in a corrected double pass."""

import numpy as np

from pivuq_lib.classical.correlation import (
    compute_correlation_maps,
    compute_window_centers,
    estimate_integer_shifts,
    extract_shifted_windows,
    extract_windows_at,
    find_peaks,
)
from pivuq_lib.classical.multipass import has_signal
from pivuq_lib.classical.uncertainty import compute_overlap_correlation
from pivuq_lib.core.files import PathLike
from pivuq_lib.core.grid import Grid
from pivuq_lib.core.measurement import GROSS_ERROR, Measurement, Status
from pivuq_lib.core.threads import split_range
from pivuq_lib.io.weights import find_weights, load_cached
from pivuq_lib.kernels.deformation import compute_normalized_splines

try:
    from pivuq_lib.models.window import (
        DEFAULT_SAMPLE_COUNT,
        WINDOW_SIZE,
        load_network,
        predict_displacements,
    )
except ImportError as error:
    raise ImportError("the window networks need Keras: install pivuq-lib[networks]") from error

# px. Training covers 4 px; without a margin, a flow of exactly 4 px would lose half its vectors.
MAX_DISPLACEMENT = 4.25
_MAX_BATCH_WINDOWS = 4096


def measure(
    a: np.ndarray,
    b: np.ndarray,
    mask: np.ndarray | None,
    *,
    name: str,
    spacing: int = WINDOW_SIZE // 2,
    windows: tuple[int, ...] = (WINDOW_SIZE,),
    weights: PathLike | None = None,
    samples: int | None = None,
    seed: int = 0,
) -> Measurement:
    """Measure displacements with a window network.

    Parameters
    ----------
    a, b : ndarray, shape (height, width)
        Frames scaled to the range 0 to 1.
    mask : ndarray of bool, shape (height, width), or None
        True at excluded pixels.
    name : str
        Network name, such as "cm-bcnn".
    spacing : int
        Vector spacing in px.
    windows : tuple of int
        (32,) for a single pass, or (32, 32) for a double pass.
    weights : str or path-like, optional
        Variant of the shipped weights, or a file.
    samples : int, optional
        Number of weight samples of a BCNN.
    seed : int
        Seed of the weight samples.

    Returns
    -------
    Measurement
        Displacements and sigma in px; a CNN's sigma is NaN.
    """
    bayesian, double_pass = name.endswith("bcnn"), len(windows) == 2
    if windows not in ((WINDOW_SIZE,), (WINDOW_SIZE, WINDOW_SIZE)):
        raise ValueError(f"{name} takes windows (32,) or (32, 32); got {windows}")
    if samples is not None and not bayesian:
        raise ValueError(f"the option samples does not apply to method {name!r}")
    if weights is None:
        weights = "paper" if name != "cm-bcnn" else "second-pass" if double_pass else "calibrated"
    network, digest = load_cached(load_network, name, find_weights(name, weights))
    sample_count = samples or DEFAULT_SAMPLE_COUNT
    y, x = (compute_window_centers(length, WINDOW_SIZE, spacing) for length in a.shape)
    left, top = (centers.ravel() - (WINDOW_SIZE - 1) / 2 for centers in np.meshgrid(x, y))

    def measure_batch(batch: slice) -> np.ndarray:
        corners, applied_shift = (top[batch], left[batch]), np.zeros((2, 1))
        windows_a, windows_b = (
            extract_windows_at(frame, WINDOW_SIZE, *corners) for frame in (a, b)
        )
        if double_pass:
            shift = estimate_integer_shifts(windows_a, windows_b)
            windows_a, windows_b, applied_shift = extract_shifted_windows(
                (a, b), WINDOW_SIZE, *corners, shift
            )
        prediction = predict_displacements(network, windows_a, windows_b, sample_count, seed)
        peak = find_peaks(compute_correlation_maps(windows_a, windows_b), unbias=True).shift
        return np.array(
            [applied_shift + prediction.mean.T, prediction.sigma.T, applied_shift + peak, peak]
        )

    batches = [measure_batch(batch) for batch in split_range(top.size, _MAX_BATCH_WINDOWS)]
    layers = np.concatenate(batches, -1, dtype=np.float32).reshape(4, 2, y.size, x.size)
    flow, sigma, peak_flow, residual = layers
    # The output always lies in the training range, so it is validated by the correlation peak.
    status = np.select(
        [
            ~has_signal(compute_normalized_splines(a, b, mask), Grid(x, y, peak_flow), WINDOW_SIZE),
            abs(residual).max(0) > MAX_DISPLACEMENT,
            np.hypot(*(flow - peak_flow)) > GROSS_ERROR,
        ],
        [Status.NO_SIGNAL, Status.OUT_OF_RANGE, Status.OUTLIER],
        Status.VALID,
    )
    settings = {"spacing": spacing, "windows": windows, "weights_sha256": digest}
    correlation = compute_overlap_correlation(Grid(x, y, flow), WINDOW_SIZE)
    if not bayesian:
        return Measurement(x, y, flow, np.nan * sigma, correlation, status, "none", settings)
    kind = "random" if network.output_shape[-1] == 4 else "weights"
    settings |= {"samples": sample_count, "seed": seed}
    return Measurement(x, y, flow, sigma, correlation, status, kind, settings)
