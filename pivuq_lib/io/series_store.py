"""A series on disk: a Zarr store that is laid out once and filled in as pairs finish.

A batch of consecutive pairs shares its chunks with no other batch. A pair's `checksum` is
written last and is zero until then, so it marks the pair as finished.
"""

import warnings
from itertools import product
from pathlib import Path
from typing import Any

import dask.array
import numpy as np
import xarray as xr
import zarr
from zarr.codecs import Crc32cCodec

from pivuq_lib.core.files import wrap_write_errors, write_atomically
from pivuq_lib.core.measurement import Status

TILE_SIZE = 512
UNFINISHED = "not analysed yet"
# The values of a pair that is not finished; any other real-valued variable is NaN.
FILL_VALUES = {"status": int(Status.NO_SIGNAL), "valid_fraction": 0.0}
# `valid` follows the vectors, so that a killed run never marks an absent vector as valid.
_WRITE_ORDER = {"status": 1, "valid": 2, "problem": 3, "checksum": 4}
_CODECS = (Crc32cCodec(),)
# The errors of Zarr's codecs on damaged bytes.
_READ_ERRORS = (OSError, ValueError, RuntimeError)


def _open_for_writing(path: Path) -> Any:
    """Open an array to write even chunks of fill values, so that a missing chunk is damage."""
    return zarr.open_array(path, mode="r+").with_config({"write_empty_chunks": True})


def create_store(path: Path, template: xr.Dataset, batch_size: int) -> None:
    """Lay out a store in which no pair is finished.

    Parameters
    ----------
    path : Path
        The store to create.
    template : xarray.Dataset
        The attributes and coordinates of the series, `t` included, and the variables of one
        pair, each on (y, x) or a scalar.
    batch_size : int
        Pairs per chunk.
    """
    series, pair_count = template.copy(), template.t.size
    encoding: dict[Any, Any] = {"problem": {"chunks": (batch_size,)}}
    for name, layer in template.items():
        shape, chunks = (pair_count, *layer.shape), (batch_size, *[TILE_SIZE] * layer.ndim)
        values = dask.array.empty(shape, chunks=chunks, dtype=layer.dtype)
        series[name] = ("t", *layer.dims), values, layer.attrs
        fill_value = FILL_VALUES.get(str(name), np.nan if layer.dtype.kind == "f" else 0)
        # The last digits of a measurement do not compress, so the only codec is a checksum.
        encoding[name] = {"fill_value": layer.dtype.type(fill_value), "compressors": _CODECS}
    problems = np.full(pair_count, UNFINISHED, object)
    series["problem"] = "t", problems, {"long_name": "why the pair has no vectors"}
    # Zarr 3 warns of the consolidated metadata that xarray reads by default.
    with (
        write_atomically(path) as temporary_path,
        warnings.catch_warnings(action="ignore", category=UserWarning),
    ):
        series.to_zarr(temporary_path, compute=False, encoding=encoding, write_empty_chunks=True)


def write_pairs(path: Path, values: dict[str, dict[int, Any]]) -> None:
    """Store pairs of one batch.

    Parameters
    ----------
    path : Path
        The store.
    values : dict
        For each variable, its values by pair index. Variables that the store lacks are skipped.
    """
    with wrap_write_errors(path):
        for name in sorted(values, key=lambda name: _WRITE_ORDER.get(name, 0)):
            if (path / name).is_dir():
                array, indices = _open_for_writing(path / name), list(values[name])
                # Indexing by a slice is faster, and need not read the chunk first.
                is_contiguous = indices[-1] - indices[0] == len(indices) - 1
                selection = slice(indices[0], indices[-1] + 1) if is_contiguous else indices
                array.oindex[selection] = np.array(list(values[name].values()), array.dtype)


def _get_background_path(path: Path, camera: int) -> Path:
    return path / "background" / f"frames{camera or ''}"


def save_background(path: Path, camera: int, background: np.ndarray) -> None:
    """Store a camera's background, for the workers and for a resumed run.

    Parameters
    ----------
    path : Path
        The store.
    camera : int
        The camera's index.
    background : ndarray
        Any array, which may be empty.
    """
    with wrap_write_errors(path):
        config: Any = {"write_empty_chunks": True}
        zarr.create_array(
            _get_background_path(path, camera),
            overwrite=True,
            data=background,
            compressors=_CODECS,
            config=config,
        )


def load_background(path: Path, camera: int, frame_shape: Any) -> np.ndarray | None:
    """Read a camera's background.

    Parameters
    ----------
    path : Path
        The store.
    camera : int
        The camera's index.
    frame_shape : tuple of int
        The height and width of its frames, in pixels.

    Returns
    -------
    ndarray or None
        The array given to `save_background`; None if it is absent, damaged or of another size.
    """
    try:
        array = zarr.open_array(_get_background_path(path, camera), mode="r")
        # Format 1 has no checksum codec, and omits chunks of zeros.
        array = array.with_config({"read_missing_chunks": array.compressors != _CODECS})
        return np.asarray(array[:]) if array.shape[-2:] in (frame_shape, (0,)) else None
    except _READ_ERRORS:
        return None


def open_arrays(path: Path) -> dict[str, Any]:
    """Open the arrays of a store that `create_store` laid out.

    Parameters
    ----------
    path : Path
        Any directory.

    Returns
    -------
    dict of str to zarr.Array
        The arrays by name. It is empty for anything else, such as a copy made by `save`.
    """
    try:
        arrays = dict(zarr.open_group(path, mode="r").arrays())
    except _READ_ERRORS:
        return {}
    is_series = {"u", "checksum"} <= arrays.keys() and arrays["u"].ndim == 3
    return arrays if is_series and arrays["u"].compressors in ((), _CODECS) else {}


def find_damaged_chunks(path: Path, is_thorough: bool) -> list[tuple[str, tuple[int, ...]]]:
    """Find the chunks of a series store that are missing or do not decode.

    Parameters
    ----------
    path : Path
        The store.
    is_thorough : bool
        Decode every chunk, and not only those modified since their batch was finished.

    Returns
    -------
    list of (str, tuple of int)
        The variable and the index of each damaged chunk.
    """
    arrays, damaged = open_arrays(path), []
    for name, array in arrays.items():
        for index in product(*map(range, array.cdata_shape)):
            key = array.metadata.encode_chunk_key(index)
            chunk, marker = path / name / key, path / "checksum" / "c" / str(index[0])
            is_coordinate = name in ("t", "y", "x", "pair")
            # Format 1 omits chunks of fill values, which is where no vector is valid.
            is_required = (is_coordinate or marker.exists()) and (
                arrays["u"].compressors == _CODECS
                or (name in ("u", "v", "valid") and any((path / n / key).exists() for n in "uv"))
            )
            try:
                if not is_required and not chunk.exists():
                    continue
                finished = marker.stat().st_mtime_ns if marker.exists() else 0
                if chunk.stat().st_mtime_ns >= finished or is_thorough or is_coordinate:
                    array.blocks[index]
            except _READ_ERRORS:
                damaged.append((name, index))
    return damaged


def discard_damaged_chunks(path: Path, template: xr.Dataset) -> None:
    """Rewrite damaged coordinates, and mark the batches with damaged chunks as not finished.

    Parameters
    ----------
    path : Path
        The store.
    template : xarray.Dataset
        A dataset with the store's coordinates.
    """
    for name, index in find_damaged_chunks(path, is_thorough=True):
        if name in template.coords:
            _open_for_writing(path / name)[:] = template[name].values
            continue
        for variable in sorted(open_arrays(path), key=lambda name: -_WRITE_ORDER.get(name, 0)):
            batch = path / variable / "c" / str(index[0])
            for chunk in [] if variable in template.coords else [batch, *batch.rglob("*")]:
                if chunk.is_file():
                    chunk.unlink()
