"""Read other programs' vector files as fields."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, cast

import numpy as np
import pandas as pd
import xarray as xr

from pivuq_lib.calibration.field import (
    ERROR_CORRELATIONS,
    LONG_NAMES,
    UNKNOWN_UNIT,
    Calibration,
    assemble_field,
    flip_y_axis,
)
from pivuq_lib.calibration.units import resolve_units
from pivuq_lib.core.arguments import validate_positive
from pivuq_lib.core.files import PathLike
from pivuq_lib.core.measurement import Status
from pivuq_lib.io.formats.table import VectorTable, read_table
from pivuq_lib.io.storage import validate_input_path, wrap_read_errors

# Each reader, a "module:function" in `io`, takes a path and returns a `VectorTable`.
READERS = {
    ".vc7": "formats.davis:read_vc7",
    ".mat": "formats.matlab:read_matlab",
    **dict.fromkeys((".txt", ".vec", ".dat", ".csv"), "vectors:_read_text"),
}
# Programs share those suffixes, so the first pattern found in the header selects the parser.
_TEXT_PARSERS = {
    r"pivuq-lib\s\{": "formats.openpiv:parse_openpiv",
    r"#DaVis\s\d": "formats.davis:parse_davis",
    r"(?i)\bVARIABLES\s*=|\bZONE\b.*\bI\s*=": "formats.tecplot:parse_tecplot",
    r"(?i)length_unit": "formats.csv_table:parse_csv",
    r"(?i)\bx ?[\[(].*\bu ?[\[(]|vector type": "formats.pivlab:parse_pivlab",
    r"": "formats.openpiv:parse_openpiv",
}
# The status for each value of a flag column; any other value is an outlier. Later rows prevail.
_FLAG_CODES = {
    "valid": {1: Status.VALID, 2: Status.INTERPOLATED},
    "isnan": {0: Status.VALID},
    "flags": {0: Status.VALID, 2: Status.INTERPOLATED},
    "vector_type": {0: Status.MASKED, 1: Status.VALID, 2: Status.INTERPOLATED, 3: Status.VALID},
    "mask": {0: Status.VALID, 1: Status.MASKED},
    "status": {int(status): status for status in Status},
}
_MAX_EXTENT_PX = 100_000


def _read_text(path: Path) -> VectorTable:
    """Parse a text file as the format that its header indicates."""
    header, data = read_table(path)
    parser = next(name for pattern, name in _TEXT_PARSERS.items() if re.search(pattern, header))
    return cast(VectorTable, resolve_name(f"pivuq_lib.io.{parser}")(header, data))


def _reshape_to_grid(columns: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Reshape the known columns to (y, x) in the file's order, with x and y as 1-D arrays."""
    names = columns.keys() & {"x", "y", *LONG_NAMES, *_FLAG_CODES}
    arrays = {name: np.asarray(columns[name], float) for name in names}
    is_x_first = len(arrays["x"]) < 2 or arrays["x"][0] != arrays["x"][1]
    slow_axis = arrays["y" if is_x_first else "x"]
    length = np.argmax(slow_axis != slow_axis[0]) or slow_axis.size
    if slow_axis.size % length == 0:
        shape, order = ((-1, length), "C") if is_x_first else ((length, -1), "F")
        grid = {name: np.reshape(array, shape, cast(Any, order)) for name, array in arrays.items()}
        axes = {"x": grid["x"][0], "y": grid["y"][:, 0]}
        is_grid = (axes["x"] == grid["x"]).all() and (axes["y"] == grid["y"].T).all()
        if is_grid and all(abs(np.sign(np.diff(a)).sum()) == a.size - 1 for a in axes.values()):
            return grid | axes
    raise ValueError(f"its {slow_axis.size} rows do not run over a complete grid in order")


def _compute_status(grid: Mapping[str, np.ndarray]) -> np.ndarray:
    """Combine the flag columns; without any, a vector of exactly zero is missing."""
    velocity = [grid[name] for name in "uvw" if name in grid]
    flag_names = [name for name in _FLAG_CODES if np.isfinite(grid.get(name, [])).any()]
    status = np.full_like(grid["u"], Status.VALID, np.int8)
    if not flag_names:
        status[np.all([component == 0 for component in velocity], 0)] = Status.NO_SIGNAL
    for name in flag_names:
        codes = _FLAG_CODES[name]
        conditions = [grid[name] == code for code in codes]
        flags = np.select(conditions, list(map(np.int8, codes.values())), np.int8(Status.OUTLIER))
        np.copyto(status, flags, where=flags != 0)
    is_finite = np.all([np.isfinite(component) for component in velocity], 0)
    status[~is_finite & ((status == 0) | (status == int(Status.INTERPOLATED)))] = Status.OUTLIER
    return status


def _build_field(
    grid: Mapping[str, np.ndarray],
    calibration: Calibration,
    factors: Sequence[float],
    attrs: Mapping[str, Any],
) -> xr.Dataset:
    """Build a field with ascending axes; `factors` convert the positions and the velocities."""
    rows, columns = (slice(None, None, 1 if grid[n][0] <= grid[n][-1] else -1) for n in "yx")
    unknown, layers = np.broadcast_to(np.float32("nan"), grid["u"].shape), {}
    for name in (name for name in LONG_NAMES if "w" in grid or not name.endswith("w")):
        factor = 1 if name in ERROR_CORRELATIONS else factors[1]
        layer = np.multiply(grid[name], factor, dtype=np.float32) if name in grid else unknown
        # A negative sigma marks an unknown one, in formats that have no NaN.
        is_stated_sigma = name.startswith("sigma") and name in grid
        layers[name] = (np.where(layer < 0, np.nan, layer) if is_stated_sigma else layer)[
            rows, columns
        ]
    x, y = grid["x"][columns] * factors[0], grid["y"][rows] * factors[0]
    return assemble_field(x, y, layers, _compute_status(grid)[rows, columns], calibration, attrs)


def _infer_units(positions: np.ndarray, scale: float | None, dt: float | None) -> tuple[str, str]:
    """Infer the units of a file that states none, given the `scale` and `dt` applied to it."""
    if scale and (extent := np.ptp(positions) / scale) > _MAX_EXTENT_PX:
        raise ValueError(f"it states no units, and in m it would span {extent:.0f} px; pass units")
    # Window centers lie on whole or half pixels.
    is_in_pixels = positions.min() >= 0 and not (positions % 0.5).any()
    length = "m" if scale else "px" if is_in_pixels else UNKNOWN_UNIT
    return length, f"{length}/{'s' if dt else 'frame'}"


def read_vectors(
    path: PathLike,
    *,
    units: Sequence[str] | None = None,
    scale: float | None = None,
    dt: float | None = None,
    y_up: bool | None = None,
    origin: Sequence[float] | None = None,
) -> xr.Dataset:
    """Read a vector file from DaVis, TSI Insight, PIVlab, Tecplot, OpenPIV or `save`.

    Each option overrides what the file states.

    Parameters
    ----------
    path : path-like
        A `.vc7`, `.mat`, `.txt`, `.vec`, `.dat` or `.csv` file.
    units : pair of str, optional
        The units of position and velocity in the file, such as ("mm", "m/s").
    scale, dt : float, optional
        The size of a pixel in m, and the time between the exposures in s. Values in px and
        frames are converted with them. In a file of unstated units they count as applied.
    y_up : bool, optional
        Whether y and v in the file point up the image. The default follows the row order.
    origin : pair of float, optional
        The pixel column and row at which x and y are zero.

    Returns
    -------
    xarray.Dataset
        A field on (y, x), or a series on (t, y, x) if the file holds several. The units are
        m and s, or px and frames, or "unknown". Sigma is NaN unless the file has one.

    Raises
    ------
    ValueError
        If the file is damaged, unsupported or ambiguous.
    OSError
        If it is missing or unreadable.
    ImportError
        If it is a `.vc7` file and the `davis` extra is not installed.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import pivuq_lib as piv
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "vectors.txt")
    ...     _ = path.write_text("x [mm];y [mm];u [m/s];v [m/s]\\n1;2;0,5;0\\n3;2;0;0")
    ...     field = piv.read_vectors(path)
    >>> field.x.values.tolist(), field.u.values.tolist()
    ([0.001, 0.003], [[0.5, nan]])
    """
    scale, dt = validate_positive("scale", scale), validate_positive("dt", dt)
    origin_x, origin_y = (None, None) if origin is None else map(float, origin)
    options = {"scale": scale, "dt": dt, "y_up": y_up, "origin_x": origin_x, "origin_y": origin_y}
    overrides = {name: value for name, value in options.items() if value is not None}
    source = validate_input_path(path, READERS)
    with wrap_read_errors(source):
        table: VectorTable = resolve_name(f"pivuq_lib.io.{READERS[source.suffix.lower()]}")(source)
        grids = [_reshape_to_grid(frame) for frame in table.frames]
        x, y = grids[0]["x"], grids[0]["y"]
        # Programs write the top left vector first, so the row order gives the direction of y.
        stored = {"y_up": y[0] > y[-1], **table.calibration}
        if x[0] > x[-1] and y_up is None and "y_up" not in table.calibration:
            raise ValueError("its rows are reversed, so the direction of y is unknown; pass y_up")
        units = units or table.units or _infer_units(np.concatenate([x, y]), scale, dt)
        calibration, *factors = resolve_units(units, stored, overrides)
        has_sigma = any((grid.get("sigma_u", np.zeros(0)) >= 0).any() for grid in grids)
        attrs = {
            "sigma_kind": "random",
            "settings": "{}",
            **table.attrs,
            **({} if has_sigma else {"sigma_kind": "none"}),
        }
        fields = [_build_field(grid, calibration, factors, attrs) for grid in grids]
        if table.restore_y_down and calibration.y_up and y_up is None and origin is None:
            fields = [
                flip_y_axis(field, table.y_offset and table.y_offset * factors[0])
                for field in fields
            ]
        times = pd.Index(list(table.times) or range(len(fields)), name="t")
        result = xr.concat(fields, times, join="exact") if len(fields) > 1 else fields[0]
    if calibration.length_unit == UNKNOWN_UNIT:
        logging.getLogger(__name__).warning("%s states no units; pass units to label it", source)
    return result


def read_openpiv(path: PathLike, scale: float | None = None, dt: float | None = None) -> xr.Dataset:
    """Read OpenPIV text.

    OpenPIV makes y point up by reversing its labels. Its own files come back in image axes;
    one that `save` wrote comes back in the axes and units that it had.

    Parameters
    ----------
    path : path-like
        The text file.
    scale, dt : float, optional
        The m/px and the s that were already applied, which this format does not record.

    Returns
    -------
    xarray.Dataset
        A field on (y, x).

    Raises
    ------
    ValueError, OSError
        As for `read_vectors`.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import pivuq_lib as piv
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "vectors.txt")
    ...     _ = path.write_text("16 32 2.5 1\\n16 16 2.5 1")
    ...     piv.read_openpiv(path).v.values.tolist()
    [[-1.0], [-1.0]]
    """
    return read_vectors(path, scale=scale, dt=dt)
