"""Zarr stores in which a missing or damaged chunk is an error, and never a fill value."""

import warnings
from contextlib import suppress
from pathlib import Path

import xarray as xr
import zarr
from zarr.codecs import ZstdCodec

from pivuq_lib.io.series_store import find_damaged_chunks

# An array with these codecs has all of its chunks. Format 1 omits chunks of fill values.
_CODECS = (ZstdCodec(checksum=True),)


def write_zarr(result: xr.Dataset, path: Path) -> None:
    """Write every chunk of a result, each with a checksum.

    Parameters
    ----------
    result : xarray.Dataset
        Any result.
    path : Path
        The store to create.
    """
    # A selection can leave uneven chunks, which Zarr cannot store.
    for variable in result.variables.values():
        if variable.chunks:
            variable.data = variable.data.rechunk(variable.data.chunksize)
    encoding = {name: {"compressors": _CODECS} for name in result.variables}
    # xarray reads consolidated metadata by default, and Zarr 3 warns about writing it.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        result.to_zarr(path, encoding=encoding, write_empty_chunks=True)


def validate_store(path: Path) -> None:
    """Check that no chunk is missing. A store that does not open is left to the reader to report.

    Parameters
    ----------
    path : Path
        A store from `write_zarr` or from a series.
    """
    if damaged := find_damaged_chunks(path, is_thorough=False):
        raise ValueError(
            f"cannot load {path}: {len(damaged)} chunk(s) are missing or damaged, the first in "
            f"variable {damaged[0][0]!r}; run the series again with the same settings to repair it"
        )
    missing = []
    with suppress(OSError, ValueError):
        missing = [
            name
            for name, array in zarr.open_group(path, mode="r").arrays()
            if array.compressors == _CODECS and array.nchunks_initialized < array.nchunks
        ]
    if missing:
        raise ValueError(f"cannot read {path}: a chunk of {missing[0]!r} is missing")
