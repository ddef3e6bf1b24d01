"""MATLAB 5 files, which MATLAB, Octave and SciPy read."""

import re
from pathlib import Path

import numpy as np
import xarray as xr
from scipy.io import loadmat, savemat

from pivuq_lib.calibration.field import LONG_NAMES, Calibration
from pivuq_lib.io.formats.pivlab import parse_pivlab_mat
from pivuq_lib.io.formats.table import RECORDED_ATTRIBUTES, VectorTable

MAX_VARIABLE_BYTES = 2**31 - 1


def _format_name(name: object) -> str:
    """Convert a name to a MATLAB identifier."""
    return re.sub(r"^(?![A-Za-z])", "x", re.sub(r"\W", "_", str(name), flags=re.ASCII))[:63]


def read_matlab(path: Path) -> VectorTable:
    """Read the vectors that `write_matlab` or PIVlab wrote.

    Parameters
    ----------
    path : Path
        A MATLAB 5 file.

    Returns
    -------
    VectorTable
        One time step for each pair.
    """
    if not (contents := loadmat(path)).keys() >= {"attributes", "units"}:
        return parse_pivlab_mat(contents)
    if "u" not in contents:
        raise ValueError("expected the variables u and v; save other results as .nc to load them")
    attrs, units = (
        loadmat(path, variable_names=[name], simplify_cells=True)[name]
        for name in ("attributes", "units")
    )
    x, y = map(np.ravel, np.meshgrid(contents["x"], contents["y"]))
    layers = {
        name: contents[name].reshape(x.size, -1)
        for name in contents.keys() & {*LONG_NAMES, "valid", "status"}
    }
    return VectorTable(
        [
            {"x": x, "y": y} | {name: layer[:, index] for name, layer in layers.items()}
            for index in range(layers["u"].shape[1])
        ],
        (units["x"], units["u"]),
        {name: attrs[name] for name in Calibration._fields if name in attrs},
        {name: attrs[name] for name in RECORDED_ATTRIBUTES if name in attrs},
        times=np.ravel(contents.get("t", [])).tolist(),
    )


def write_matlab(result: xr.Dataset, path: Path) -> None:
    """Write each variable on (y, x) or (y, x, t), and the structs `units` and `attributes`.

    Parameters
    ----------
    result : xarray.Dataset
        Any result.
    path : Path
        The output file.
    """
    variables = result.transpose("y", "x", ...).variables
    if max(variable.nbytes for variable in variables.values()) > MAX_VARIABLE_BYTES:
        raise ValueError("a variable in a .mat file is limited to 2 GiB; select fewer pairs")
    units = {name: item.attrs["units"] for name, item in variables.items() if "units" in item.attrs}
    structs = {
        name: {_format_name(key): value for key, value in items.items()}
        for name, items in (("units", units), ("attributes", result.attrs))
    }
    with path.open("wb") as file:
        savemat(file, structs, long_field_names=True)
        # One call for each variable, so that a lazy series is never in memory whole.
        for name, variable in variables.items():
            is_text = variable.dtype.kind in "OUT"
            savemat(file, {_format_name(name): np.asarray(variable, object if is_text else None)})
