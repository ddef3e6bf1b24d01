"""One camera's pairs with their masks, read so that a bad pair does not end a run."""

import glob
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from statistics import mode
from typing import Any, NamedTuple

import numpy as np
from natsort import natsorted, ns

from pivuq_lib.core.arguments import format_shape, validate_shape
from pivuq_lib.core.files import expand_path
from pivuq_lib.io.images import FORMATS, IMAGE_SUFFIXES, Reader
from pivuq_lib.io.pairing import FramePair
from pivuq_lib.pipeline.duplicates import resolve_duplicates
from pivuq_lib.pipeline.preprocess import read_mask

SHAPE_SAMPLE_COUNT = 7


class PairInput(NamedTuple):
    """A pair to read. It holds no open file, so it can be sent to another process."""

    pair: FramePair
    mask: Any
    stacked: bool
    shape: tuple[int, ...] | None = None
    problem: str = ""


class PairData(NamedTuple):
    """A pair as read: two (y, x) frames and a Boolean mask or None, or else a `problem`."""

    frames: Sequence[np.ndarray]
    mask: np.ndarray | None
    problem: str = ""


def read_pairs(inputs: Iterable[PairInput]) -> Iterator[PairData]:
    """Read pairs in order, with one open file at a time.

    Parameters
    ----------
    inputs : iterable of PairInput
        The pairs to read.

    Yields
    ------
    PairData
        One for each input. A pair that cannot be measured has a `problem` and no frames.
    """
    with Reader() as reader:
        for pair, mask, stacked, shape, problem in inputs:
            try:
                if problem:
                    raise ValueError(problem)
                a, b = reader.read_pair(pair.a, pair.b, stacked)
                if shape not in (None, a.shape):
                    sizes = f"{format_shape(a.shape)}, not {format_shape(shape or ())}"
                    raise ValueError(f"{pair.name} is {sizes}")
                # Sensor noise makes two exposures differ even if nothing moves.
                if np.array_equal(a[::8], b[::8]) and np.array_equal(a, b) and a.min() < a.max():
                    raise ValueError(f"{pair.name}: the second frame duplicates the first")
                solid = read_mask(mask)
                yield PairData(
                    (a, b), solid if solid is None else validate_shape("mask", solid, a.shape)
                )
            except (OSError, ValueError) as error:
                yield PairData((), None, str(error))


def sample_pairs(inputs: Sequence[PairInput], count: int) -> Iterator[PairData]:
    """Read up to `count` evenly spaced pairs, and skip those that cannot be measured.

    Parameters
    ----------
    inputs : sequence of PairInput
        The recording.
    count : int
        The maximum number of pairs.

    Returns
    -------
    iterator of PairData
        The readable pairs, in order.
    """
    usable = [item for item in inputs if not item.problem]
    indices = np.linspace(0, len(usable) - 1, min(count, len(usable))).round().astype(int)
    return (data for data in read_pairs(usable[index] for index in indices) if not data.problem)


def _list_masks(mask: Any, pair_count: int) -> list[Any]:
    """Give each pair its mask: one shared array, or its own source."""
    if isinstance(mask, str | os.PathLike) and not (path := expand_path(mask)).is_file():
        names = map(expand_path, path.iterdir() if path.is_dir() else glob.glob(str(path)))
        images = [n for n in names if n.suffix.lower() in IMAGE_SUFFIXES and n.name[0] != "."]
        mask = natsorted(images, alg=ns.PATH | ns.IGNORECASE) or mask
    elif isinstance(mask, str | os.PathLike) and FORMATS.get(path.suffix.lower()) == "tiff":
        with Reader() as reader:
            mask = pages if len(pages := reader.list_pages(path)) > 1 else mask
    elif isinstance(mask, list | tuple) and mask and np.ndim(mask[0]) == 1:
        mask = np.array(mask)
    # The last axis of a color image has at most 4 elements; that of a stack is a frame's width.
    is_stack = getattr(mask, "ndim", 0) == 3 and mask.shape[2] > 4
    if not is_stack and not isinstance(mask, list | tuple):
        return [read_mask(mask)] * pair_count
    if len(mask) != pair_count:
        raise ValueError(f"mask must be 1 image or {pair_count}, one per pair; got {len(mask)}")
    return list(mask)


def prepare_recording(pairs: Sequence[FramePair], mask: Any, stacked: bool) -> list[PairInput]:
    """Assign the masks, flag duplicated frames, and find the frame size that most pairs have.

    Parameters
    ----------
    pairs : sequence of FramePair
        One camera's pairs, from `find_pairs`.
    mask : array, path, sequence or None
        One mask, or one per pair: a list, a (pairs, y, x) array, TIFF stack, directory or pattern.
    stacked : bool
        Each image has the first exposure above the second.

    Returns
    -------
    list of PairInput
        One for each pair. At least one of them can be measured.
    """
    inputs = [
        PairInput(pair, pair_mask, stacked, None, problem)
        for pair_mask, (pair, problem) in zip(
            _list_masks(mask, len(pairs)), resolve_duplicates(pairs), strict=True
        )
    ]
    candidates = chain(sample_pairs(inputs, SHAPE_SAMPLE_COUNT), sample_pairs(inputs, len(inputs)))
    shapes = [data.frames[0].shape for data in islice(candidates, SHAPE_SAMPLE_COUNT)]
    if not shapes:
        raise ValueError(f"no pair can be measured; the first: {next(read_pairs(inputs)).problem}")
    shape = mode(shapes)
    return [item._replace(shape=shape) for item in inputs]
