"""Outlier detection and gap interpolation for displacement fields."""

import cv2
import numba
import numpy as np

from pivuq_lib.core.compilation import compile_kernel
from pivuq_lib.core.grid import Grid


@numba.njit(inline="always")
def _compute_median(values, count):  # type: ignore[no-untyped-def]
    """Return the median of the first `count` values, which are insertion-sorted in place."""
    for n in range(1, count):
        value = values[n]
        # No early exit: its branch would be mispredicted most of the time.
        for index in range(n, 0, -1):
            previous = values[index - 1]
            values[index], value = max(previous, value), min(previous, value)
        values[0] = value
    return (values[(count - 1) // 2] + values[count // 2]) / 2


@compile_kernel("f4[:, ::1](f4[:, ::1], f4)", nogil=True, error_model="numpy")
def _compute_residuals(component, noise):  # type: ignore[no-untyped-def]
    """Normalize each value's deviation from its neighbors' median by their median deviation."""
    rows, columns = component.shape
    residuals, neighbors = np.zeros_like(component), np.empty(8, np.float32)
    for i in range(rows):
        for j in range(columns):
            count = 0
            for row in range(max(i - 1, 0), min(i + 2, rows)):
                for column in range(max(j - 1, 0), min(j + 2, columns)):
                    if (row != i or column != j) and np.isfinite(component[row, column]):
                        neighbors[count] = component[row, column]
                        count += 1
            if count >= 3:
                median = _compute_median(neighbors, count)
                for n in range(count):
                    neighbors[n] = abs(neighbors[n] - median)
                residuals[i, j] = (component[i, j] - median) / (
                    _compute_median(neighbors, count) + noise
                )
    return residuals


def apply_median_test(flow: np.ndarray, threshold: float = 2.0, noise: float = 0.1) -> np.ndarray:
    """Detect outliers with the normalized median test.

    NaN vectors are ignored. A vector with fewer than three finite neighbors is not tested.

    Parameters
    ----------
    flow : ndarray, shape (2, rows, columns)
        Displacements in px.
    threshold : float
        Largest accepted normalized residual.
    noise : float
        Expected random error in px, added to the normalization.

    Returns
    -------
    ndarray of bool, shape (rows, columns)
        True at outliers.

    References
    ----------
    Westerweel and Scarano (2005), Exp. Fluids 39, 1096-1100.
    """
    u, v = (
        _compute_residuals(np.ascontiguousarray(component, np.float32), noise) for component in flow
    )
    return np.asarray(u * u + v * v > threshold**2)


def compute_boundary_excess(flow: Grid, frame_shape: tuple[int, ...]) -> np.ndarray:
    """Compute how far each particle path extends outside the frame.

    Parameters
    ----------
    flow : Grid
        Midpoint displacements in px, shape (2, rows, columns).
    frame_shape : tuple of int
        Frame height and width in px.

    Returns
    -------
    ndarray, shape (rows, columns)
        Distance in px; negative if both endpoints are inside.
    """
    height, width = frame_shape
    u, v = abs(flow.values) / 2
    excess_x = abs(flow.x - (width - 1) / 2) + u - width / 2
    return np.maximum(excess_x, abs(flow.y[:, None] - (height - 1) / 2) + v - height / 2)


def interpolate_gaps(flow: np.ndarray) -> np.ndarray:
    """Replace NaN vectors by the mean of the nearest finite vectors.

    Parameters
    ----------
    flow : ndarray, shape (2, rows, columns)
        Displacements in px.

    Returns
    -------
    ndarray, shape (2, rows, columns)
        Finite displacements in px; zero if no vector is finite.
    """
    valid = np.isfinite(flow).all(0)
    if valid.all() or not valid.any():
        return np.nan_to_num(flow)
    layers = np.dstack([*np.where(valid, flow, 0), valid]).astype(np.float32)
    local_sums = cv2.blur(layers, (3, 3), borderType=cv2.BORDER_CONSTANT)
    if not (local_sums[..., 2] > 0.05).all():
        # Wide gaps are interpolated recursively on a grid of half the resolution.
        coarse = _divide_by_weight(cv2.pyrDown(layers), 1e-4)
        upsampled = cv2.resize(np.dstack(list(interpolate_gaps(coarse))), valid.shape[::-1])
        local_sums = local_sums + 1e-3 * np.dstack([upsampled, np.ones_like(valid)])
    return np.where(valid, flow, _divide_by_weight(local_sums, 0))


def _divide_by_weight(layers: np.ndarray, min_weight: float) -> np.ndarray:
    """Divide layers (rows, columns, 3) of weighted u, weighted v and weight; NaN if unweighted."""
    weight = np.where(layers[..., 2] > min_weight, layers[..., 2], np.nan)
    return np.stack([layers[..., 0], layers[..., 1]]) / weight
