"""Find repeated frames in a sequence by their content, and decide which pairs remain usable.

A frame is repeated to raise a video's frame rate, or in place of a frame that was lost. The
next frame is one interval later in the first case and two in the second, so the pair that
follows a repeat is kept only if every frame is repeated, which no loss of frames explains.
"""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

import cv2
import numpy as np
from scipy import ndimage

from pivuq_lib.io.images import FORMATS, Page, Reader
from pivuq_lib.io.pairing import FramePair

# A re-encoded repeat differs from its original by less than this relative RMS, and by less
# than this fraction of the differences just before and after it.
MAX_DISTANCE, MAX_DISTANCE_RATIO = 0.3, 0.3
MAX_REENCODED_REPEATS = 4
# A video may stall for up to this many frames, between differences of about 1 px or more.
MAX_STALL_LENGTH, MIN_MOVING_DISTANCE = 30, 0.5
MIN_REPEATED_FRACTION = 0.9


def _measure_distances(frames: Sequence[Any]) -> np.ndarray:
    """Compute each frame's relative RMS difference from 1 and 3 frames before, as 2 rows."""
    # The last column is NaN, like the first, so that every frame has a neighbor on each side.
    distances = np.full((2, len(frames) + 1), np.nan)
    recent = deque[np.ndarray](maxlen=4)
    with Reader() as reader:
        for index, source in enumerate(frames):
            recent.appendleft(np.zeros((1, 1), np.float32))
            # The pairs of an unreadable or differently sized frame are reported when read.
            with suppress(OSError, ValueError):
                reduced = np.nan_to_num(cv2.pyrDown(reader.read_frame(source)), False, 0, 0, 0)
                recent[0] = cv2.normalize(reduced - reduced.mean(), reduced).astype(np.float32)
            for row, earlier in enumerate(list(recent)[1::2]):
                if earlier.shape == recent[0].shape and earlier.any() and recent[0].any():
                    distances[row, index] = cv2.norm(earlier, recent[0])
    return distances


def _find_repeats(adjacent: np.ndarray, across: np.ndarray, neighbor_count: int) -> np.ndarray:
    """Flag each repeated frame; a re-encoded one is compared with this many intervals each way."""
    repeats = adjacent[:-1] == 0
    for start, length in product(
        np.flatnonzero(adjacent < MAX_DISTANCE), range(MAX_REENCODED_REPEATS)
    ):
        stop = min(int(start) + length + 1, len(repeats))
        around = np.fmin.reduce(
            [np.nan, *adjacent[:start][::-1][:neighbor_count], *adjacent[stop:][:neighbor_count]]
        )
        # An oscillating flow also pauses, but then returns toward an earlier frame.
        reverses = length == 0 and across[stop] < 0.9 * around
        if adjacent[start:stop].max() < MAX_DISTANCE_RATIO * around and not reverses:
            repeats[start:stop] = True
    return repeats


def _find_stalls(adjacent: np.ndarray) -> list[slice]:
    """Find the long runs of re-encoded repeats in a video."""
    runs = [
        run
        for (run,) in ndimage.find_objects(ndimage.label(adjacent < MAX_DISTANCE)[0])
        if MAX_REENCODED_REPEATS < run.stop - run.start <= MAX_STALL_LENGTH
        and np.fmin(adjacent[run.start - 1], adjacent[run.stop])
        > max(MIN_MOVING_DISTANCE, 5 * np.median(adjacent[run]))
    ]
    # At either end of the recording a run may be fluid at rest, unless stalls occur elsewhere.
    return runs if any(run.start > 1 and run.stop < adjacent.size - 1 for run in runs) else []


def resolve_duplicates(pairs: Sequence[FramePair]) -> list[tuple[FramePair, str]]:
    """Find the pairs whose time interval a repeated frame changes.

    Parameters
    ----------
    pairs : sequence of FramePair
        One camera's pairs. Double frames, whose two slots are equal, are not read or changed.

    Returns
    -------
    list of (FramePair, str)
        Each pair, with `interval_count` counted in distinct frames, and the reason that it
        cannot be measured, or an empty string.
    """
    if any(pair.slots[0] == pair.slots[1] for pair in pairs):
        return [(pair, "") for pair in pairs]
    frames = dict(
        sorted({s: frame for p in pairs for s, frame in zip(p.slots, p, strict=True)}.items())
    )
    indices = {slot: index for index, slot in enumerate(frames)}
    is_video = any(
        isinstance(s, Page) and FORMATS.get(s.path.suffix.lower()) == "video" for s in pairs[0]
    )
    adjacent, across = _measure_distances(list(frames.values()))
    # Short and long intervals may alternate in ab pairs, and a short one can look like a repeat.
    # So only a video is searched for re-encoded repeats, against an interval of each kind.
    repeats = _find_repeats(adjacent, across, 1 if len(frames) < 2 * len(pairs) else 2 * is_video)
    for run in _find_stalls(adjacent) if is_video else ():
        repeats[run] = True
    # A codec turns slow motion into pauses and small jumps, which a frame step averages out.
    if is_video and np.ptp(pairs[0].slots) > 1 and np.mean(adjacent > MAX_DISTANCE) < 0.1:
        repeats[:] = False
    # Whether each distinct frame is repeated; the recording may cut the first and last short.
    is_repeated = repeats[2:][~repeats[1:-1]]
    is_upsampled = is_repeated.size > 1 and is_repeated.mean() >= MIN_REPEATED_FRACTION
    resolved = []
    for pair in pairs:
        first, last = (indices[slot] for slot in pair.slots)
        distinct_count, problem = np.count_nonzero(~repeats[first + 1 : last + 1]), ""
        if distinct_count == 0:
            problem = f"{pair.name}: the second frame duplicates the first"
        elif not is_upsampled and repeats[first : last + 1].any():
            problem = f"{pair.name}: a duplicated frame leaves the time interval unknown"
        interval_count = float(pair.interval_count * distinct_count / (last - first))
        resolved.append((replace(pair, interval_count=interval_count), problem))
    return resolved
