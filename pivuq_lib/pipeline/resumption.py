"""Record what determines a series, so that a resumed run never mixes settings or images."""

import hashlib
import json
import zlib
from collections.abc import Iterable, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
import zarr

from pivuq_lib.io import series_store
from pivuq_lib.pipeline.background import ESTIMATED_BACKGROUNDS
from pivuq_lib.pipeline.diagnostics import REPORTED
from pivuq_lib.pipeline.preprocess import read_background
from pivuq_lib.pipeline.recording import PairData, PairInput, read_pairs

# Attributes and settings that may differ between a run and its continuation.
_IGNORED = {"Conventions", "format_version", "bias_parameters", "device"}


def _hash_arrays(arrays: Iterable[np.ndarray]) -> int:
    """Compute a CRC that is never zero, which marks a pair that is not finished."""
    return 1 + reduce(
        lambda crc, array: zlib.crc32(np.ascontiguousarray(array).data, crc), arrays, 0
    )


def compute_checksum(views: Sequence[PairData], hashes_masks: bool) -> int:
    """Compute the checksum of one instant's images.

    Parameters
    ----------
    views : sequence of PairData
        Each camera's pair.
    hashes_masks : bool
        Include the masks, because each pair has its own.

    Returns
    -------
    int
        A positive number.
    """
    masks = [view.mask for view in views if hashes_masks and view.mask is not None]
    return _hash_arrays([frame for view in views for frame in view.frames] + masks)


def describe_run(
    template: xr.Dataset,
    recordings: Sequence[Sequence[PairInput]],
    backgrounds: Sequence[Any],
    interval: float | None,
) -> dict[str, Any]:
    """Build the attributes of a series.

    Parameters
    ----------
    template : xarray.Dataset
        One pair's field, with the coordinate `pair` of the series.
    recordings, backgrounds : sequence
        Each camera's inputs, and its `background` option.
    interval : float or None
        Seconds from one pair to the next.

    Returns
    -------
    dict
        The field's attributes that hold for every pair, and `run`: JSON of all the settings.
    """
    attrs = {name: value for name, value in template.attrs.items() if name not in REPORTED}
    settings = json.loads(attrs.pop("settings", "{}"))
    names = repr(template.pair.values.tolist())
    run = (
        attrs
        | settings
        | {"interval": interval, "pairs": hashlib.sha256(names.encode()).hexdigest()}
    )
    for camera, (recording, background) in enumerate(zip(recordings, backgrounds, strict=True)):
        mask = recording[0].mask
        is_shared = all(item.mask is mask for item in recording) and isinstance(
            mask, np.ndarray | None
        )
        run[f"mask{camera or ''}"] = (
            (mask if mask is None else _hash_arrays([mask])) if is_shared else "per pair"
        )
        is_named = background is None or (
            isinstance(background, str) and background in ESTIMATED_BACKGROUNDS
        )
        run[f"background{camera or ''}"] = (
            background if is_named else _hash_arrays(read_background(background))
        )
    settings["background"] = any(background is not None for background in backgrounds)
    return attrs | {"settings": json.dumps(settings, sort_keys=True), "run": json.dumps(run)}


def resume_store(
    path: Path, template: xr.Dataset, recordings: Sequence[Sequence[PairInput]], hashes_masks: bool
) -> tuple[np.ndarray, int]:
    """Check that a store holds this run, and discard its damaged chunks.

    Parameters
    ----------
    path : Path
        An existing series store.
    template : xarray.Dataset
        The coordinates and attributes of this run.
    recordings : sequence of sequence of PairInput
        Each camera's inputs.
    hashes_masks : bool
        As in `compute_checksum`.

    Returns
    -------
    is_finished : ndarray of bool, shape (pairs,)
        The pairs to keep.
    batch_size : int
        The store's pairs per chunk.
    """
    advice = "choose another output, or remove it to start again"
    store = zarr.open_group(path, mode="r")
    before, after = json.loads(str(store.attrs["run"])), json.loads(template.run)
    # Format 1 records fewer settings than later formats.
    names = before.keys() | (
        after.keys() & {"roi", "camera"} if before["format_version"] == 1 else after.keys()
    )
    changes = [
        name
        if len(f"{before.get(name)}{after.get(name)}") > 30
        else f"{name} was {before.get(name)}, not {after.get(name)}"
        for name in sorted(names - _IGNORED)
        if before.get(name) != after.get(name)
    ]
    if changes:
        raise FileExistsError(
            f"{path} holds a run with other settings ({'; '.join(changes)}); {advice}"
        )
    series_store.discard_damaged_chunks(path, template)
    array = series_store.open_arrays(path)["checksum"]
    checksums = array[:]
    finished = np.flatnonzero(checksums).tolist()
    readers = (read_pairs([recording[n] for n in finished]) for recording in recordings)
    for index, *views in zip(finished, *readers, strict=True):
        if (
            all(view.frames for view in views)
            and compute_checksum(views, hashes_masks) != checksums[index]
        ):
            change = f"{template.pair.values[index]} has changed"
            raise FileExistsError(f"{path} holds a run with other images ({change}); {advice}")
    return checksums != 0, array.chunks[0]
