"""OpenPIV as the baseline: its unmodified vectors in image axes, validated by `has_signal`."""

import warnings

import numpy as np

from pivuq_lib.classical.correlation import compute_window_centers
from pivuq_lib.classical.multipass import get_default_windows, has_signal
from pivuq_lib.core.grid import Grid
from pivuq_lib.core.measurement import Measurement, Status
from pivuq_lib.kernels.deformation import compute_normalized_splines

try:
    from openpiv import pyprocess, windef
except ImportError as error:
    raise ImportError('method "openpiv" needs OpenPIV: pip install openpiv') from error


def run_openpiv(
    a: np.ndarray, b: np.ndarray, windows: tuple[int, ...], spacing: int
) -> tuple[Grid, np.ndarray]:
    """Run OpenPIV with its default settings.

    Parameters
    ----------
    a, b : ndarray, shape (height, width)
        The frames.
    windows : tuple of int
        Window size of each pass in px.
    spacing : int
        Vector spacing of the last pass in px.

    Returns
    -------
    flow : Grid
        Displacements in px with y down, shape (2, rows, columns).
    replaced : ndarray of bool, shape (rows, columns)
        True at vectors that OpenPIV rejected and interpolated.
    """
    size = windows[-1]
    y, x = (compute_window_centers(length, size, spacing) for length in a.shape)
    overlaps = (*(window // 2 for window in windows[:-1]), size - spacing)
    settings = windef.PIVSettings(
        windowsizes=windows, overlap=overlaps, num_iterations=len(windows)
    )
    all_false = np.zeros((y.size, x.size), bool)
    # OpenPIV's deformation is centered half a pixel off each window's center.
    offset = 0.5 * (len(windows) > 1)
    try:
        if len(windows) == 1:
            u, v, _ = pyprocess.extended_search_area_piv(
                a, b, size, overlaps[0], sig2noise_method=None, use_vectorized=True
            )
            flow, replaced = [u, v], all_false
        else:
            _, _, u, v_up, replaced = windef.simple_multipass(a, b, settings)
            flow = [u, -v_up]
    except ValueError as error:
        # OpenPIV raises these errors if no window has a peak.
        if "unpack" not in str(error) and "happened in the validation" not in str(error):
            raise
        flow, replaced = [all_false * np.nan] * 2, all_false
    return Grid(x + offset, y + offset, np.array(flow, np.float32)), np.asarray(replaced, bool)


def measure(
    a: np.ndarray,
    b: np.ndarray,
    mask: np.ndarray | None,
    *,
    spacing: int | None = None,
    windows: tuple[int, ...] | None = None,
) -> Measurement:
    """Measure displacements with OpenPIV.

    Parameters
    ----------
    a, b : ndarray, shape (height, width)
        Frames scaled to the range 0 to 1.
    mask : ndarray of bool, shape (height, width), or None
        True at excluded pixels.
    spacing : int, optional
        Vector spacing in px; by default half of the last window.
    windows : tuple of int, optional
        Even window size of each pass in px; by default 64, 32 and 16.

    Returns
    -------
    Measurement
        Displacements in px; sigma is NaN.
    """
    # OpenPIV's spline between passes needs four windows along each axis.
    fitting_sizes = [size for size in get_default_windows(a.shape) if 2.5 * size <= min(a.shape)]
    windows = windows or tuple(fitting_sizes) or (16,)
    size = windows[-1]
    spacing = spacing or size // 2
    if any(window % 2 for window in windows) or spacing > size:
        raise ValueError(
            "OpenPIV needs even windows and a spacing no larger than the last; "
            f"got windows {windows} and spacing {spacing}"
        )
    if len(windows) > 1 and 2.5 * max(windows[:-1]) > min(a.shape):
        raise ValueError(
            f"OpenPIV needs frames of at least {int(2.5 * max(windows[:-1]))} px each way "
            f"for windows {windows}"
        )
    with warnings.catch_warnings():
        # OpenPIV warns about each window without signal; `status` flags those.
        warnings.simplefilter("ignore")
        flow, replaced = run_openpiv(255 * a, 255 * b, windows, spacing)
    status = np.select(
        [~has_signal(compute_normalized_splines(a, b, mask), flow, size), replaced],
        [Status.NO_SIGNAL, Status.OUTLIER],
        Status.VALID,
    )
    undefined = np.full_like(flow.values, np.nan)
    return Measurement(
        *flow, undefined, undefined, status, "none", {"spacing": spacing, "windows": windows}
    )
