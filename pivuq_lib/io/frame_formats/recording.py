"""The interface of an input format, and the decoding steps that formats share."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pivuq_lib.core.arguments import format_shape

MAX_PIXEL_COUNT = 200_000_000


class Recording(NamedTuple):
    """An open file of one or more frames.

    Attributes
    ----------
    decode : callable
        Return the pixels at an address, with shape (y, x) or (y, x, channel).
    list_addresses : callable
        Return the address of each frame, in order: any picklable value with which `decode`
        finds the frame without scanning the file. The default is one frame, at address 0.
    read_timeline : callable
        Return the time of each frame in nominal frame intervals, and that interval in seconds
        (NaN if unknown). The default returns None: the frames need not be a time sequence.
    """

    decode: Callable[[Any], np.ndarray]
    list_addresses: Callable[[], Iterable[Any]] = lambda: [0]
    read_timeline: Callable[[], tuple[np.ndarray, float] | None] = lambda: None


def validate_frame_shape(shape: tuple[int, ...]) -> None:
    """Raise ValueError unless a frame is within the size limit.

    Parameters
    ----------
    shape : tuple of int
        Height and width in pixels, and optionally the channel count.
    """
    if min(shape) < 1 or len(shape) not in (2, 3) or math.prod(shape[2:]) > 4:
        raise ValueError(f"a frame must be (y, x) or (y, x, channel); got shape {shape}")
    if shape[0] * shape[1] > MAX_PIXEL_COUNT:
        raise ValueError(
            f"{format_shape(shape)} exceeds the limit of {MAX_PIXEL_COUNT // 10**6} megapixels"
        )


def read_raw_frame(path: Path, offset: int, shape: tuple[int, ...], bit_depth: int) -> np.ndarray:
    """Read uncompressed unsigned pixels from a file.

    Parameters
    ----------
    path : Path
        The file.
    offset : int
        Position of the first pixel, in bytes.
    shape : tuple of int
        Shape of the frame.
    bit_depth : int
        Bits per sample: 8, 16 (little-endian), or 10 or 12 (packed, most significant bit first).

    Returns
    -------
    ndarray
        Samples of that shape, in stored order.
    """
    validate_frame_shape(shape)
    data = np.fromfile(path, np.uint8, math.prod(shape) * bit_depth // 8, offset=offset)
    if bit_depth % 8:
        import imagecodecs  # only packed formats need it

        return imagecodecs.packints_decode(data.data, np.uint16, bit_depth).reshape(shape)
    return data.view(f"<u{bit_depth // 8}").reshape(shape)


def apply_orientation(pixels: np.ndarray, orientation: int | None) -> np.ndarray:
    """Rotate and mirror stored pixels to the orientation in which a viewer displays them.

    Parameters
    ----------
    pixels : ndarray, shape (y, x) or (y, x, channel)
        Pixels in stored order.
    orientation : int or None
        The EXIF orientation tag, 1 to 8. Any other value leaves the pixels unchanged.

    Returns
    -------
    ndarray
        A view of `pixels`.
    """
    flipped = pixels[
        :: -1 if orientation in (3, 4, 6, 7) else 1, :: -1 if orientation in (2, 3, 7, 8) else 1
    ]
    return flipped.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else flipped


def compute_timeline(
    intervals: np.ndarray, frame_rate: float, resolution: float
) -> tuple[np.ndarray, float]:
    """Express frame times in nominal intervals, without the rounding error of the timestamps.

    Parameters
    ----------
    intervals : ndarray, shape (frame_count - 1,)
        Differences of consecutive timestamps in seconds.
    frame_rate : float
        The header's rate in Hz. If the timestamps contradict it, their median interval is nominal.
    resolution : float
        Resolution of the timestamps in seconds.

    Returns
    -------
    positions : ndarray, shape (frame_count,)
        Time since the first frame, in nominal intervals.
    nominal_interval : float
        In seconds.
    """
    nominal = 1 / frame_rate if frame_rate else np.inf
    if np.mean(np.abs(intervals / nominal - 1) < resolution / nominal + 0.1) < 0.1:
        nominal = float(np.quantile(intervals, 0.5, method="lower"))
    if intervals.min() <= 0:
        raise ValueError("its timestamps do not increase")
    # The smallest whole count that the timestamps allow; a variable frame rate may allow none.
    counts = np.maximum(np.ceil((intervals - 0.99 * resolution) / nominal), 1)
    counts = np.where(counts * nominal < intervals + resolution, counts, intervals / nominal)
    return np.cumulative_sum(counts, include_initial=True), nominal
