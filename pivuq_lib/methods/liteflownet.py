"""LiteFlowNet behind `analyze`: a dense field, with its dropout spread turned into a sigma."""

import cv2
import numpy as np

from pivuq_lib.classical.multipass import has_signal
from pivuq_lib.classical.validation import compute_boundary_excess
from pivuq_lib.core.files import PathLike
from pivuq_lib.core.grid import Grid
from pivuq_lib.core.measurement import GROSS_ERROR, Measurement, Status
from pivuq_lib.io.weights import find_weights, load_cached
from pivuq_lib.kernels.deformation import compute_normalized_splines, warp_halfway

try:
    from pivuq_lib.models.liteflownet_files import load_network
    from pivuq_lib.models.mc_dropout import (
        CORRELATION_LAGS,
        DEFAULT_SAMPLE_COUNT,
        SigmaLaw,
        blur_gaussian,
        estimate_dense_flow,
    )
except ImportError as error:
    raise ImportError('method "liteflownet" needs Keras: install pivuq-lib[networks]') from error

MIN_CORRELATION = 0.4  # local correlation coefficient of the warped frames
_CHECK_STEP = 4  # px


def classify_vectors(
    a: np.ndarray, b: np.ndarray, mask: np.ndarray | None, flow: np.ndarray
) -> np.ndarray:
    """Validate a dense flow against the frames, since the network has an output for any input.

    Parameters
    ----------
    a, b : ndarray, shape (height, width)
        Frames scaled to the range 0 to 1.
    mask : ndarray of bool, shape (height, width), or None
        True at excluded pixels.
    flow : ndarray, shape (2, height, width)
        Midpoint displacements in px.

    Returns
    -------
    ndarray of int, shape (height, width)
        Each vector's `Status`.
    """
    splines, (y, x) = compute_normalized_splines(a, b, mask), map(np.arange, a.shape)
    coarse = slice(_CHECK_STEP // 2, None, _CHECK_STEP)
    signal = has_signal(splines, Grid(x[coarse], y[coarse], flow[:, coarse, coarse]), 32)
    signal = cv2.resize(signal.view(np.uint8), a.shape[::-1], interpolation=cv2.INTER_NEAREST)
    first, second, _ = warp_halfway(splines, Grid(x, y, flow))
    energy = blur_gaussian(first * first, 5) * blur_gaussian(second * second, 5)
    matched = blur_gaussian(first * second, 5) > MIN_CORRELATION * np.sqrt(energy) + 1e-3
    return np.select(
        [compute_boundary_excess(Grid(x, y, flow), a.shape) > 0, signal == 0, ~matched],
        [Status.OUT_OF_RANGE, Status.NO_SIGNAL, Status.OUTLIER],
        Status.VALID,
    )


def measure(
    a: np.ndarray,
    b: np.ndarray,
    mask: np.ndarray | None,
    *,
    spacing: int = 1,
    weights: PathLike = "calibrated",
    samples: int = DEFAULT_SAMPLE_COUNT,
    seed: int = 0,
) -> Measurement:
    """Measure displacements with LiteFlowNet and Monte Carlo dropout.

    Parameters
    ----------
    a, b : ndarray, shape (height, width)
        Frames scaled to the range 0 to 1.
    mask : ndarray of bool, shape (height, width), or None
        True at excluded pixels.
    spacing : int
        Vector spacing in px.
    weights : str or path-like
        "calibrated", "p1", "p2" or a file.
    samples, seed : int
        Number and seed of the dropout samples.

    Returns
    -------
    Measurement
        Displacements and their total error in px; sigma is NaN if the weights are not calibrated.
    """
    (network, record), digest = load_cached(load_network, find_weights("liteflownet", weights))
    flow, spread = estimate_dense_flow(network, a, b, mask, samples, seed)
    stride = slice((spacing - 1) // 2, None, spacing)
    y, x = (np.arange(length, dtype=float)[stride] for length in a.shape)
    status, vectors = classify_vectors(a, b, mask, flow)[stride, stride], flow[:, stride, stride]
    settings = {"spacing": spacing, "weights_sha256": digest, "samples": samples, "seed": seed}
    if "sigma_law" not in record:
        undefined = np.full_like(vectors, np.nan)
        return Measurement(x, y, vectors, undefined, undefined, status, "none", settings)
    law = SigmaLaw(**record["sigma_law"])
    sigma = law.compute_sigma(flow, spread)[:, stride, stride]
    status[(status == Status.VALID) & (np.hypot(*sigma) > GROSS_ERROR)] = Status.OUTLIER
    correlation = np.ones_like(sigma)
    for layer, curve in zip(correlation, (law.transverse, law.longitudinal), strict=True):
        layer *= np.interp(2 * spacing, CORRELATION_LAGS, curve, right=0)
    return Measurement(x, y, vectors, sigma, correlation, status, "total", settings)
