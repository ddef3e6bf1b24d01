"""Group the frames of a series into pairs, with their times."""

import contextlib
import operator
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pivuq_lib.core.arguments import validate_choice, validate_integer
from pivuq_lib.core.files import expand_path
from pivuq_lib.io.file_names import find_files, group_files
from pivuq_lib.io.file_order import fill_slots, order_files
from pivuq_lib.io.images import FORMATS, Page, Reader, Source

PAIRINGS = ("ab", "sequence")


@dataclass(frozen=True)
class FramePair:
    """Two exposures, and their position on the time axis. Unpacks as `a, b`.

    Attributes
    ----------
    a, b : Source
        The exposures; `b` is None if `a` holds both.
    time : float or None
        Time of `a` in seconds, from the file's timestamps or frame rate; None if unknown.
    interval_count : float
        Time from `a` to `b` in nominal frame intervals.
    slots : tuple of int
        The indices of `a` and `b` on the recording's time grid, which counts the gaps between
        bursts. They are equal if the source defines the pair, as with a double-frame camera.
    """

    a: Source
    b: Source | None
    time: float | None = None
    interval_count: float = 1.0
    slots: tuple[int, int] = field(default=(0, 0), compare=False)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.a, self.b))

    @property
    def name(self) -> str:
        """Name the pair.

        Returns
        -------
        str
            The names of its files, with frame indices in brackets.
        """
        return " + ".join(_format_source(source) for source in self if source is not None)


def _format_source(source: Source) -> str:
    """Return a short name for a frame."""
    if isinstance(source, Page):
        return f"{source.path.name}[{source.number}]"
    return Path(source).name if isinstance(source, str | os.PathLike) else "array"


class _Frames(NamedTuple):
    """The frames of a source in time order, and the pairing that the source implies.

    Besides `PAIRINGS`, that may be "double" (each element holds both exposures) or "listed" (the
    caller gave the pairs). The timeline is that of `Recording.read_timeline`. The slots are those
    of `FramePair`, and consecutive by default.
    """

    frames: Sequence[Any]
    pairing: str | None
    timeline: Any = None
    slots: Sequence[int] = ()


def _insert_dropped_frames(pages: list[Page], positions: np.ndarray, interval: float) -> _Frames:
    """Insert a nonexistent path for each dropped frame, so that no later ab pair shifts."""
    # With frame straddling, the nominal interval is the short one, between the exposures.
    unit = float(np.quantile(steps := np.diff(positions), 0.25, method="lower"))
    slots = [0, *np.maximum(np.rint(steps / unit), 1).astype(int).cumsum().tolist()]
    pages_by_slot, all_slots = dict(zip(slots, pages, strict=True)), fill_slots(slots, "ab")
    frames = [pages_by_slot.get(slot) or Path(f"{pages[0].path}[dropped]") for slot in all_slots]
    return _Frames(frames, "ab", (np.interp(all_slots, slots, positions / unit), interval * unit))


def _count_frames(reader: Reader, files: list[Path]) -> int:
    """Count the frames of the first readable file, up to 3."""
    for path in files[:-1]:
        with contextlib.suppress(OSError, ValueError):
            return len(reader.list_pages(path, stop=3))
    return len(reader.list_pages(files[-1], stop=3))


def _list_file_frames(
    reader: Reader, files: list[Path], pairing: str | None, stacked: bool
) -> _Frames:
    """List single-frame files, double-frame files, or the frames of one recording."""
    # The last segment of a recording may be short, and 9 precedes 10.
    frame_count = _count_frames(reader, sorted(files, key=lambda path: len(path.name)))
    is_single = frame_count == 1 and not stacked
    # Files that the caller listed under unrelated names keep the caller's order.
    ordered, slots, has_exposure_column = (
        order_files(files, pairing if is_single else None)
        if len(files) > 1 and len(group_files(files)) == 1
        else (files, [], False)
    )
    if is_single:
        return _Frames(ordered, "ab" if has_exposure_column else None, slots=slots)
    timeline = reader.read_timeline(files[0]) if frame_count > 1 and len(files) == 1 else None
    if frame_count == (1 if stacked else 2) and not timeline:
        return _Frames(ordered, "double", slots=slots)
    if len(files) > 1 and (has_exposure_column or FORMATS.get(files[0].suffix.lower()) != "tiff"):
        raise ValueError(
            f"{files[0].name} and {files[-1].name} are separate recordings; give one at a time"
        )
    pages = [page for path in ordered for page in reader.list_pages(path)]
    if timeline and pairing == "ab" and not stacked:
        return _insert_dropped_frames(pages, *timeline)
    return _Frames(pages, "double" if stacked else "sequence" if timeline else None, timeline)


def _list_frames(source: Any, pairing: str | None, stacked: bool) -> _Frames:
    """List the frames of any source of `find_pairs`."""
    is_path = isinstance(source, str | os.PathLike)
    items: list[Any] = find_files(expand_path(source).absolute()) if is_path else list(source)
    if items and all(isinstance(item, str | os.PathLike) for item in items):
        with Reader() as reader:
            files = [expand_path(item).absolute() for item in items]
            return _list_file_frames(reader, files, pairing, stacked)
    if all(operator.length_hint(item) == 2 for item in items):
        frames = [frame for item in items for frame in item]
        keys = [f if isinstance(f, str | os.PathLike | Page) else id(f) for f in frames]
        is_chain = keys[1:-1:2] == keys[2::2]
        return _Frames(frames, "listed", slots=[(n + is_chain) // 2 for n in range(len(frames))])
    return _Frames(items, "double" if stacked else None)


def find_pairs(
    source: Any, pairing: str | None = None, stacked: bool = False, frame_step: int = 1
) -> list[FramePair]:
    """List the frame pairs of a series in time order, without decoding pixels.

    Parameters
    ----------
    source : path-like, ndarray or sequence
        A directory, a glob pattern, a recording, an array of shape (frame, y, x), a list of
        frames, or a list of (a, b) pairs.
    pairing : {"ab", "sequence"}, optional
        Pair frames 1-2, 3-4 or 1-2, 2-3. Required unless the source determines it.
    stacked : bool, optional
        Whether each frame has the first exposure above the second.
    frame_step : int, optional
        Pair frame n with frame n + `frame_step`. A value above 1 implies a sequence.

    Returns
    -------
    list of FramePair
        At least one pair. A missing frame is a path that does not exist.
    """
    if isinstance(source, list) and source and all(isinstance(p, FramePair) for p in source):
        return source
    if pairing is not None:
        validate_choice("pairing", pairing, PAIRINGS)
    default = "sequence" if validate_integer("frame_step", frame_step, 1, 10**6, "") > 1 else None
    frames, implied, timeline, slots = _list_frames(source, pairing or default, stacked)
    frame_count, slots, is_double = len(frames), slots or range(len(frames)), implied == "double"
    if is_double and pairing == "sequence":
        raise ValueError("each image holds both exposures, so pairing sequence does not apply")
    pairing = "ab" if implied in ("double", "listed") else pairing or implied or default
    if pairing is None and frame_count > 2:
        raise ValueError(
            "the names do not determine the pairing: give --pairing ab (1-2, 3-4, ...) "
            'or --pairing sequence (1-2, 2-3, ...); in Python, pairing="ab" or "sequence"'
        )
    if pairing == "ab" and frame_step > 1:
        raise ValueError(f"frame_step={frame_step} needs a sequence, but these frames form pairs")
    positions, interval = timeline or (range(frame_count), np.nan)
    times = [float(position * interval) if interval > 0 else None for position in positions]
    if pairing == "ab" and frame_count % 2 and frame_count > 1 and not is_double:
        raise ValueError(f"pairing ab needs an even number of frames; got {frame_count}")
    offset = 0 if is_double else frame_step
    if pairs := [
        FramePair(
            frames[a],
            None if is_double else frames[b],
            times[a],
            float(positions[b] - positions[a]) or 1.0,
            (slots[a], slots[b]),
        )
        for a in range(0, frame_count - offset, 1 if pairing == "sequence" or is_double else 2)
        for b in [a + offset]
        if slots[b] - slots[a] == frame_step or pairing != "sequence"
    ]:
        return pairs
    raise ValueError(
        f"a series needs at least {frame_step + 1} frames; got {frame_count}"
        + " in shorter bursts" * (frame_count > frame_step)
    )
