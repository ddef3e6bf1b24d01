"""Derive the time order of files, and the missing frames among them, from their names.

A *shot* is one frame, or both exposures if the names distinguish them. Its *slot* is its index on
the regular time grid, so a missing shot is an unoccupied slot.
"""

import bisect
import itertools
import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from pivuq_lib.io.file_names import get_labels, parse_clock_times, parse_field, split_labels

# cam1, camera_B, 0001_c1, or Photron's C001H001S0001.
_CAMERA_NUMBER = (
    r"cam(?:era)?[-_ .]?(\d\d?(?!\d)|[a-d](?![a-z]))|\d[-_.](?:c|view)(\d)$|c(\d+h\d+)s"
)
# A number with more distinct values than this counts frames, not cameras.
_MAX_CAMERA_COUNT = 8


def _compute_slots(times: Sequence[Decimal]) -> tuple[list[int], Decimal]:
    """Return the slots of distinct times in ascending order, and the step of their grid."""
    intervals = [later - earlier for earlier, later in itertools.pairwise(sorted(times))]
    # The median of the shortest intervals tolerates jitter in timestamps.
    step = (ordered := sorted(intervals))[bisect.bisect(ordered, ordered[0] * Decimal("1.4")) // 2]
    return list(itertools.accumulate((round(size / step) for size in intervals), initial=0)), step


def fill_slots(slots: Sequence[int], pairing: str | None) -> list[int]:
    """Add the slots of missing frames, but not those between bursts.

    Parameters
    ----------
    slots : sequence of int
        Ascending slots of the existing frames, from 0.
    pairing : {"ab", "sequence"} or None
        How the frames will be paired; None if each slot holds a pair.

    Returns
    -------
    list of int
        The ascending slots of the existing and the missing frames.
    """
    is_adjacent, is_dense = np.diff(slots) == 1, slots[-1] < 2 * len(slots)
    is_paired = pairing == "ab" and len(slots) % 2 == 0 and is_adjacent[::2].all()
    # 1, 2, 4, 5, 7, 8 are three double frames, not a sequence that lost every third frame.
    if is_dense and not (is_paired and len(slots) > 4 and not is_adjacent[1::2].any()):
        return list(range(slots[-1] + 1))
    is_irregular = 3 * is_adjacent.sum() < len(slots)
    if pairing == "sequence":
        if is_irregular:
            raise ValueError("the file numbers are not evenly spaced; give a list of (a, b) pairs")
        logging.getLogger(__name__).warning(
            "the file numbers form %d bursts; no pair spans two", 1 + sum(~is_adjacent)
        )
    if pairing != "ab" or is_paired or is_irregular:
        return list(slots)
    parity = slots[is_adjacent.argmax()] % 2
    return sorted({slot - (slot - parity) % 2 + side for slot in slots for side in (0, 1)})


def _find_exposure_column(
    columns: list[list[str]], values: dict[int, list[Decimal]], pairing: str | None
) -> int | None:
    """Return the column that distinguishes exposures: A and B, or a last number of two values."""
    last = max(values, default=0)
    # A zero-padded 0000, 0001 counts frames, unless `pairing` says otherwise.
    is_numbered = (
        len(values) > 1
        and len(sides := set(values[last])) == 2
        and (pairing == "ab" or (sides in ({0, 1}, {1, 2}) and len(columns[last][0]) < 3))
    )
    letters = [index for index in values if columns[index][0].isalpha()]
    return max(letters, default=last if is_numbered else None) if len(columns[0]) > 2 else None


def _find_time_axis(
    labels: list[str], values: dict[int, list[Decimal]], rows: list[int]
) -> tuple[int | None, list[Decimal]]:
    """Return the column that orders `rows` with the fewest gaps (None: a clock), and its times."""
    axes: dict[int | None, list[Decimal]] = {
        index: times
        for index, column in values.items()
        if (times := [column[row] for row in rows]) == sorted(set(times))
    }
    if len(set(times := parse_clock_times([labels[row] for row in rows]))) == len(rows):
        axes[None] = times
    if not axes:
        raise ValueError(
            f"the frame number restarts between {labels[rows[0]][1:]} and {labels[rows[-1]][1:]}; "
            "select one run or camera with a pattern"
        )
    return min(axes.items(), key=lambda axis: _compute_slots(axis[1])[0][-1])


def order_files(files: Sequence[Path], pairing: str | None) -> tuple[list[Path], list[int], bool]:
    """Put similarly named files in time order, and insert the names of missing ones.

    Parameters
    ----------
    files : sequence of Path
        Two or more files that form one group of `group_files`.
    pairing : {"ab", "sequence"} or None
        How the frames will be paired; None if that is unknown or each file is a pair.

    Returns
    -------
    files : list of Path
        The existing and the missing files.
    slots : list of int
        The slot of each. In a sequence, each exposure of a shot has its own.
    has_exposure_column : bool
        Whether the names distinguish first and second exposures.
    """
    root, labels = get_labels(files)
    span = f"{labels[0][1:]} to {labels[-1][1:]}"
    camera_count = len({tuple(re.findall(_CAMERA_NUMBER, label.lower())) for label in labels})
    if 1 < camera_count <= _MAX_CAMERA_COUNT:
        raise ValueError(
            f"{span} are from {camera_count} cameras; select one with a pattern, "
            "or give a list of (a, b) pairs"
        )
    columns = split_labels(labels)
    values = {
        index: column
        for index in range(1, len(columns), 2)
        if len(set(column := list(map(parse_field, columns[index])))) > 1
    }
    exposure = _find_exposure_column(columns, values, pairing)
    sides = [Decimal(0)] * len(files) if exposure is None else values.pop(exposure)

    # Each shot maps its exposures to indices into `files`.
    shots_by_key: dict[tuple[Decimal, ...], dict[Decimal, int]] = defaultdict(dict)
    for index, (side, *key) in enumerate(zip(sides, *values.values(), strict=True)):
        if (other := shots_by_key[tuple(key)].setdefault(side, index)) != index:
            raise ValueError(f"{files[other]} and {files[index]} have the same frame number")
    shots: Any = [shots_by_key[key] for key in sorted(shots_by_key)]
    if exposure is not None and len(shots) == len(files):
        raise ValueError(f"no A frame has a B frame in {span}; give a list of (a, b) pairs")
    counter, times = _find_time_axis(labels, values, [min(shot.values()) for shot in shots])
    shots, times = [shots[index] for index in np.argsort(np.array(times))], sorted(times)
    # Img-000003 may be a frame before the trigger. Only the order of writing can reveal that.
    if counter and columns[counter - 1][0].endswith("-") and len(shots) > 4:
        written = [files[min(shot.values())].stat().st_mtime for shot in shots]
        if written == sorted(written, reverse=True) and written[0] > written[-1]:
            raise ValueError(
                f"{span} were written in descending order, so their numbers may be negative; "
                "put _ before a minus sign, or give a list of (a, b) pairs"
            )
    slots, step = _compute_slots(times)
    all_slots = fill_slots(slots, pairing if exposure is None else None)
    if exposure is None and pairing == "ab" and len(all_slots) % 2:
        if times[0] not in (0, 1):
            raise ValueError(
                f"{span} is an odd number of frames: is the first or the last unpaired?"
            )
        all_slots.append(all_slots[-1] + 1)

    width = min(len(text.lstrip("+-")) for text in columns[counter or 0])

    def get_file(slot: int, side: Decimal) -> Path:
        """Return the file of an exposure, or derive its name from that of the nearest shot."""
        position = max(bisect.bisect(slots, slot) - 1, 0)
        shot, offset = shots[position], slot - slots[position]
        if offset == 0 and side in shot:
            return files[shot[side]]
        parts = [column[min(shot.values())] for column in columns]
        if exposure is not None:
            parts[exposure] = columns[exposure][sides.index(side)]
        if counter is not None:
            number = times[position] + offset * step
            parts[counter] = f"{number:0{width + (number < 0)}f}"
        note = f" {offset:+} intervals" if counter is None and offset else ""
        return Path(root + "".join(parts) + note + files[min(shot.values())].suffix)

    unique_sides = sorted(set(sides))
    frames = list(itertools.product(all_slots, enumerate(unique_sides)))
    return (
        [get_file(slot, side) for slot, (_, side) in frames],
        [slot * len(unique_sides) + index * (pairing == "sequence") for slot, (index, _) in frames],
        exposure is not None or bool(counter and columns[counter][0].isalpha()),
    )
