"""Video files, with their timestamps and full bit depth."""

import heapq
import itertools
import re
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import av
import numpy as np

from pivuq_lib.io.frame_formats.recording import Recording, compute_timeline, validate_frame_shape

# Decoded frames are kept up to this size, so that a frame step does not seek for every pair.
MAX_CACHED_PIXEL_COUNT = 32_000_000
# The start of an IDR picture in H.264 or HEVC. No later frame depends on one before it.
_IDR_START = re.compile(rb"\0\0\x01(?:[\x25\x45\x65]|[\x26\x28]\x01)")


def _decode_frames(container: Any, stream: Any, needs_sorting: bool) -> Iterator[av.VideoFrame]:
    """Yield the intact frames from the current position on, with ascending timestamps."""
    pending: list[int] = []
    for packet in container.demux(stream):
        if needs_sorting and packet.size:
            heapq.heappush(pending, packet.pts)
        # Skipping a packet would give the sorted timestamps to the wrong frames.
        with suppress(*[] if needs_sorting else [av.InvalidDataError]):
            for frame in packet.decode():
                frame.pts = heapq.heappop(pending) if needs_sorting else frame.pts
                if not frame.is_corrupt:
                    yield frame


def open_recording(path: Path, cleanup: ExitStack) -> Recording:
    """Open the first video stream of a file with PyAV.

    Parameters
    ----------
    path : Path
        A file in any container that FFmpeg reads.
    cleanup : ExitStack
        Closes the container.

    Returns
    -------
    Recording
        Frames addressed by their timestamp, and the one by which to seek their keyframe.
    """
    open_container = partial(av.open, path, options={"protocol_whitelist": "file"})
    try:
        container: Any = cleanup.enter_context(open_container())
        stream: Any = container.streams.video[0]
    except (av.InvalidDataError, av.EOFError, IndexError) as error:
        raise ValueError("it is damaged or not a video") from error
    codec, is_avi = stream.codec_context, container.format.name == "avi"
    validate_frame_shape((codec.height, codec.width))
    # AVI stores no presentation times, and FFmpeg infers those of H.264 in decoding order.
    needs_sorting = is_avi and codec.name in ("h264", "hevc") and codec.has_b_frames
    recent: deque[Any] = deque(maxlen=1 + MAX_CACHED_PIXEL_COUNT // (codec.height * codec.width))
    frames = _decode_frames(container, stream, needs_sorting)
    if codec.pix_fmt == "pal8":
        # Only the first packet carries the palette, and a seek would discard it.
        recent.extend(itertools.islice(frames, 1))

    @cache
    def list_addresses() -> list[tuple[int, int]]:
        # The header's frame count is often wrong, or absent from an unfinished file.
        packets: list[Any] = sorted(
            (
                packet.pts,
                packet.dts if is_avi else packet.pts,
                # After a seek into an open GOP the decoder drops frames, which upsets the sorting.
                bool(
                    packet.is_keyframe and (not needs_sorting or _IDR_START.search(bytes(packet)))
                ),
            )
            for packet in cleanup.enter_context(open_container()).demux(video=0)
            if packet.size and not packet.is_discard
        )
        addresses: list[tuple[int, int]] = []
        for pts, index_time, is_keyframe in packets:
            addresses.append(
                (pts, index_time if is_keyframe or not addresses else addresses[-1][1])
            )
        return addresses

    def decode(address: tuple[int, int]) -> np.ndarray:
        nonlocal frames
        pts, seek_time = address
        # Decoding up to a keyframe that is about to arrive is cheaper than seeking to it.
        if (
            not recent
            or pts < recent[0].pts
            or recent[-1].pts + 2 * recent[-1].duration < seek_time
        ):
            container.seek(seek_time, stream=stream)
            frames = _decode_frames(container, stream, needs_sorting)
            recent.clear()
        while (not recent or recent[-1].pts < pts) and (frame := next(frames, None)):
            recent.append(frame)
        if not (frame := next((frame for frame in reversed(recent) if frame.pts == pts), None)):
            raise ValueError(f"the frame at {float(pts * stream.time_base):g} s is damaged")
        bit_depth = frame.format.components[0].bits
        # FFmpeg's conversion of RGB to gray is inexact.
        is_rgb = frame.format.is_rgb or frame.format.has_palette
        formats = ("rgb24", "rgb48le") if is_rgb else ("gray", f"gray{bit_depth}le")
        pixels = frame.to_ndarray(format=formats[bit_depth > 8])
        return np.rot90(pixels, round(frame.rotation / 90))

    def read_timeline() -> tuple[np.ndarray, float]:
        resolution = float(stream.time_base)
        intervals = np.diff([pts for pts, _ in list_addresses()]) * resolution
        if needs_sorting and np.ptp(intervals):
            raise ValueError("frames were dropped, and AVI with B-frames does not record which")
        return compute_timeline(intervals, float(stream.guessed_rate or 0), resolution)

    return Recording(decode, list_addresses, read_timeline)
