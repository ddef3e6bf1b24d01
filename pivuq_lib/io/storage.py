"""Save and load results. NetCDF and Zarr keep everything; the other formats are exports."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np
import xarray as xr

from pivuq_lib.calibration.field import FORMAT_VERSION
from pivuq_lib.core.files import PathLike, expand_path, validate_output_path, write_atomically

# Each writer, a "module:function" in `io`, takes a result and a path. It is imported on first use.
WRITERS = {
    ".nc": "formats.netcdf:write_netcdf",
    ".zarr": "formats.zarr_store:write_zarr",
    ".csv": "formats.csv_table:write_csv",
    ".txt": "formats.openpiv:write_openpiv",
    ".mat": "formats.matlab:write_matlab",
    ".vtk": "formats.vtk:write_vtk",
    ".dat": "formats.tecplot:write_tecplot",
}
_ENGINES = {".nc": "h5netcdf", ".zarr": "zarr"}
# What `statistics` assumed for each `sigma_kind` before results stored their own parameters.
_VERSION_1_BIAS_PARAMETERS = {
    "total": {
        "stress_bias": -0.5,
        "stress_bias_sigma": 0.7,
        "window_px": 22,
        "systematic_fraction": 0.18,
        "min_bias_px": 0.003,
    },
    "random": {"stress_bias": 1.0, "stress_bias_sigma": 0.3},
    **{kind: {"stress_bias": 0.0, "stress_bias_sigma": 0.0} for kind in ("weights", "none")},
}


def validate_result_path(path: PathLike) -> Path:
    """Raise any error that `save` would raise about a path, before any computation.

    Parameters
    ----------
    path : path-like
        The output path.

    Returns
    -------
    Path
        The path, with `~` expanded.
    """
    target = validate_output_path(path, tuple(WRITERS))
    if target.suffix.lower() == ".zarr" and target.exists():
        raise FileExistsError(
            f"{target} exists and may hold a long run; remove it or choose another name"
        )
    return target


def validate_input_path(path: PathLike, suffixes: Collection[str]) -> Path:
    """Check that an input exists and has a supported suffix.

    Parameters
    ----------
    path : path-like
        The file or store to read.
    suffixes : collection of str
        Accepted suffixes in lower case, each with its dot.

    Returns
    -------
    Path
        The path, with `~` expanded.
    """
    source = expand_path(path)
    if not source.exists():
        raise FileNotFoundError(f"{source} is missing")
    if source.suffix.lower() not in suffixes:
        raise ValueError(f"cannot read {source}: the name must end in {', '.join(suffixes)}")
    return source


@contextmanager
def wrap_read_errors(path: Path, cause: str = "") -> Iterator[None]:
    """Re-raise any failure of a parser as one line that names the file.

    Parameters
    ----------
    path : Path
        The file being read.
    cause : str, optional
        Text to put before the parser's message. Without it, FileNotFoundError is not converted.

    Yields
    ------
    None
        Control, for the block that reads.
    """
    try:
        yield
    except Exception as error:
        is_missing = isinstance(error, FileNotFoundError) and not cause
        if is_missing or isinstance(error, ImportError | MemoryError | PermissionError):
            raise
        cause = cause or ("" if isinstance(error, ValueError) else "it is damaged or unsupported: ")
        raise ValueError(f"cannot read {path}: {cause}{' '.join(str(error).split())}") from error


def save(result: xr.Dataset, path: PathLike) -> None:
    """Write a result in the format that the suffix selects.

    The file appears whole or not at all. It replaces a file of that name, but never a Zarr store.

    Parameters
    ----------
    result : xarray.Dataset
        A field, a series, or a quantity derived from them.
    path : path-like
        Ends in `.nc`, `.zarr`, `.csv`, `.txt` (OpenPIV), `.mat`, `.vtk` or `.dat` (Tecplot).

    Raises
    ------
    ValueError
        If the suffix is unknown, or the format cannot hold this result.
    OSError
        If the directory is missing, the disk is full, or a Zarr store of that name exists.

    Examples
    --------
    >>> import tempfile
    >>> import pivuq_lib as piv
    >>> from pivuq_lib.synthetic import flows, particles
    >>> field = piv.analyze(*particles.particle_pair(flows.uniform(2, 1), (64, 64)))
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     piv.save(field, f"{directory}/field.vtk")
    """
    target, result = validate_result_path(path), result.drop_encoding()
    # Writers need text in memory to choose its type on disk.
    for variable in result.variables.values():
        if variable.dtype.kind in "OT":
            variable.data = variable.values.astype(object)
    with write_atomically(target) as temporary_path:
        resolve_name(f"pivuq_lib.io.{WRITERS[target.suffix.lower()]}")(result, temporary_path)


def _read_chunk(path: Path, array: Any, index: tuple[slice, ...]) -> np.ndarray:
    """Read one chunk of a lazy result, and name the store if that fails."""
    with wrap_read_errors(path, "a chunk is missing or damaged: "):
        return np.asarray(array[index])


def load(path: PathLike) -> xr.Dataset:
    """Read a result that `save` or `analyze_series` wrote, in any format version.

    Parameters
    ----------
    path : path-like
        A `.nc` file or a `.zarr` store. Other files are passed to `read_vectors`.

    Returns
    -------
    xarray.Dataset
        The result. One with the dimension `t` is read lazily, with Dask.

    Raises
    ------
    ValueError
        If the file is damaged, or is not a result of this or an earlier release.
    OSError
        If it is missing or unreadable.

    Examples
    --------
    >>> import tempfile
    >>> import pivuq_lib as piv
    >>> from pivuq_lib.synthetic import flows, particles
    >>> field = piv.analyze(*particles.particle_pair(flows.uniform(2, 1), (64, 64)))
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     piv.save(field, f"{directory}/field.nc")
    ...     piv.load(f"{directory}/field.nc").identical(field)
    True
    """
    from pivuq_lib.io.vectors import READERS, read_vectors

    source = validate_input_path(path, _ENGINES | READERS)
    if (suffix := source.suffix.lower()) in READERS:
        return read_vectors(source)
    if suffix == ".zarr":
        from pivuq_lib.io.formats.zarr_store import validate_store

        validate_store(source)
    with wrap_read_errors(source, f"it is damaged or not a {suffix} result: "):
        result = xr.open_dataset(source, engine=_ENGINES[suffix])
    version = result.attrs.get("format_version")
    if version not in range(1, FORMAT_VERSION + 1):
        result.close()
        is_newer = isinstance(version, int | np.integer) and version > FORMAT_VERSION
        cause = "upgrade pivuq-lib to read it" if is_newer else "pivuq-lib did not write it"
        raise ValueError(
            f"{source} has format version {version}, not 1 to {FORMAT_VERSION}: {cause}"
        )
    if version == 1:
        parameters = _VERSION_1_BIAS_PARAMETERS.get(result.attrs.get("sigma_kind", "none"), {})
        result.attrs |= {"format_version": 2, "bias_parameters": json.dumps(parameters)}
        result.attrs.pop("Conventions", None)
    if "t" in result.dims:
        layer = max(result.variables.values(), key=lambda variable: variable.ndim)
        chunks = {"t": layer.encoding.get("preferred_chunks", {}).get("t", 1)}
        return result.chunk(chunks, from_array_kwargs={"getitem": partial(_read_chunk, source)})
    with result, wrap_read_errors(source, "a chunk is damaged: "):
        return result.load()
