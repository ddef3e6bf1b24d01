"""Prepare frames for the methods: subtract the background, fill the mask and normalize."""

from collections.abc import Sequence

import numpy as np

from pivuq_lib.core.arguments import validate_shape
from pivuq_lib.core.threads import map_in_threads
from pivuq_lib.io.images import Reader, Source, convert_to_gray

Background = Source | tuple[Source, Source] | list[Source]


def read_mask(source: Source | None) -> np.ndarray | None:
    """Read a mask.

    Parameters
    ----------
    source : path-like, ndarray or None
        An image that is non-zero where there is no fluid. If it has fully transparent pixels,
        every other pixel is masked, whatever its color.

    Returns
    -------
    ndarray of bool, shape (y, x), or None
        True where there is no fluid; None if `source` is None.
    """
    if source is None or (
        isinstance(source, np.ndarray) and source.dtype == bool and source.ndim == 2
    ):
        return source
    with Reader() as reader:
        pixels = reader.read_pixels(source)
    if pixels.shape[2:] in ((2,), (4,)) and not pixels[..., -1].all():
        return pixels[..., -1] != 0
    levels = convert_to_gray(pixels)
    # JPEG compression adds small non-zero values around every edge.
    is_jpeg = not isinstance(source, np.ndarray) and str(source).lower().endswith((".jpg", ".jpeg"))
    return levels > levels.max() / 2 if is_jpeg else levels != 0


def read_background(source: Background | None) -> list[np.ndarray]:
    """Read the background of each exposure.

    Parameters
    ----------
    source : path-like, ndarray, a list or tuple of two of these, or None
        One image for both exposures, or one for each.

    Returns
    -------
    list of ndarray
        Two arrays of gray levels, shape (y, x); empty if `source` is None.
    """
    sources = list(source) if type(source) in (list, tuple) else [source]  # type: ignore[arg-type]
    if len(sources) not in (1, 2):
        raise ValueError(f"background must be 1 frame, or 1 per exposure; got {len(sources)}")
    with Reader() as reader:
        return [reader.read_frame(sources[index]) for index in (0, -1) if source is not None]  # type: ignore[arg-type]


def clean_pair(
    frames: Sequence[np.ndarray],
    mask: np.ndarray | None,
    background: list[np.ndarray] | None = None,
    invert: bool = False,
) -> list[np.ndarray]:
    """Subtract the background, fill the mask with the mean level, and scale each frame to [0, 1].

    Parameters
    ----------
    frames : sequence of ndarray, shape (y, x)
        Floating-point gray levels of the two exposures.
    mask : ndarray of bool, shape (y, x), or None
        True where there is no fluid.
    background : list of ndarray, shape (y, x), optional
        One for each exposure.
    invert : bool, optional
        Whether the particles are darker than their surroundings.

    Returns
    -------
    list of ndarray, shape (y, x)
        Two float32 frames with bright particles.
    """
    is_fluid = True if mask is None else ~validate_shape("mask", mask, frames[0].shape)

    def clean_frame(index: int) -> np.ndarray:
        frame = frames[index]
        if background:
            with np.errstate(invalid="ignore"):
                frame = frame - background[index]
        unmasked = frame if mask is None else frame[is_fluid]
        low, high = (unmasked.min(), unmasked.max()) if unmasked.size else (0, 0)
        if not np.isfinite([low, high]).all():
            raise ValueError(
                f"frame {'ab'[index]}{' or its background' if background else ''} has "
                f"{np.count_nonzero(~np.isfinite(unmasked))} NaN or infinite pixel(s) "
                "outside the mask"
            )
        if mask is not None:
            frame = np.where(mask, unmasked.mean() if unmasked.size else 0, frame)
        levels = high - frame if invert else frame - low
        levels /= (high - low) or np.inf
        return np.asarray(levels, np.float32)

    return map_in_threads(clean_frame, range(2), frames[0].size > 500_000)
