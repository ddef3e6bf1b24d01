"""Legacy binary VTK on a rectilinear grid, which ParaView and VisIt read."""

from pathlib import Path
from urllib.parse import quote

import numpy as np
import xarray as xr

from pivuq_lib.io.exports import format_units, iterate_time_steps, list_layers

MAX_TITLE_LENGTH = 255


def write_vtk(result: xr.Dataset, path: Path) -> None:
    """Write each variable as point data, and the vector `velocity`. A series has `t` as z.

    Parameters
    ----------
    result : xarray.Dataset
        Any result.
    path : Path
        The output file.
    """
    axes = result.x, result.y, result.t if "t" in result.dims else np.zeros(1)
    shape = [axis.size for axis in axes]
    arrays = {name: [name] for name in list_layers(result)}
    arrays |= {"velocity": list("uvw")} if "u" in result else {}
    title = " ".join(format_units(result).split()).encode("ascii", "replace")[:MAX_TITLE_LENGTH]
    with path.open("wb") as file:
        file.write(b"# vtk DataFile Version 3.0\n%b\nBINARY\nDATASET RECTILINEAR_GRID\n" % title)
        file.write(b"DIMENSIONS %d %d %d\n" % tuple(shape))
        for name, axis in zip("XYZ", axes, strict=True):
            file.write(f"{name}_COORDINATES {axis.size} double\n".encode())
            file.write(np.asarray(axis, ">f8").tobytes() + b"\n")
        file.write(f"POINT_DATA {np.prod(shape)}\nFIELD variables {len(arrays)}\n".encode())
        for name, components in arrays.items():
            file.write(f"{quote(name)} {len(components)} {np.prod(shape)} float\n".encode())
            for step in iterate_time_steps(result[[key for key in components if key in result]]):
                layers = np.broadcast_arrays(*(step.get(key, 0) for key in components))
                file.write(np.stack(layers, -1).astype(">f4").tobytes())
            file.write(b"\n")
