"""Estimate the static image of each exposure from a series, and subtract it.

One exposure's background is a (y, x) image or, if automatic, a (2, y, x) array: the static
image, against which each frame's illumination is fitted, and the part of it to subtract.
"""

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import Any

import cv2
import numpy as np

from pivuq_lib.core.arguments import validate_shape
from pivuq_lib.core.threads import map_in_threads
from pivuq_lib.pipeline.preprocess import read_background
from pivuq_lib.pipeline.recording import PairData, PairInput, sample_pairs

ESTIMATED_BACKGROUNDS = ("auto", "min", "mean")
NO_BACKGROUND = np.zeros(0, np.float32)
MIN_PAIR_COUNT = 3
AUTO_PAIR_COUNT, PLAIN_PAIR_COUNT = 48, 100
GAIN_BLOCK_SIZE = 64  # px
# A weight rises from 0 to 1 between the two values of its statistic.
STATIC_CORRELATIONS = (0.75, 1.25)  # times the pooling radius, which sets the level of chance
TRACER_SKEWNESSES = (0.2, 0.4)
SHIFT_FRACTIONS = (0.07, 0.17)
MIN_TRACER_ENERGY = 3e-4  # relative to the static pattern's
PIXEL_CUBE_GAIN = 0.005  # the sum of the cubed weights of `_filter_band`


def _filter_band(image: np.ndarray) -> np.ndarray:
    """Keep the scales of particles, at half the resolution, without noise and slow shading."""
    reduced = cv2.pyrDown(image)
    return np.asarray(reduced - cv2.blur(reduced, (5, 5)), np.float32)


def fill_hidden(frame: np.ndarray, mask: np.ndarray | None, fill: Any) -> np.ndarray:
    """Replace a frame's masked pixels, and those that are not finite.

    Parameters
    ----------
    frame : ndarray, shape (..., y, x)
        Gray levels.
    mask : ndarray of bool, shape (y, x), or None
        True where there is no fluid.
    fill : float or ndarray
        The replacement values.

    Returns
    -------
    ndarray
        The frame itself if no pixel is replaced, or else a copy.
    """
    visible = np.isfinite(frame) if mask is None else np.isfinite(frame) & ~mask
    return frame if visible.all() else np.where(visible, frame, fill)


def _fit_gain(frame: np.ndarray, static: np.ndarray) -> np.ndarray:
    """Fit the smooth (y, x) factor by which a frame shows the static image."""
    detail, observed, gain = _filter_band(static), _filter_band(frame), np.ones((1, 1), np.float32)
    products = np.dstack([detail * observed, detail * detail, observed * observed])
    for blocks in ([1, 1], [-(-n // GAIN_BLOCK_SIZE) for n in frame.shape[::-1]]):
        pooled = cv2.resize(products, blocks, interpolation=cv2.INTER_AREA).astype(float) + 1e-30
        cross, energy, power = np.moveaxis(pooled, 2, 0)
        # Tracers make the fit noisy, so only a change of over two standard errors is followed.
        variance = (power * energy - cross**2) / energy**2 * 3 * energy.size / detail.size
        change = cross / energy - gain
        gain = gain + change * np.clip(1 - 4 * variance / (change**2 + 1e-30), 0, 1)
    return cv2.resize(gain.astype(np.float32), frame.shape[::-1])


def _compute_mean(inputs: Sequence[PairInput], pair_count: int) -> tuple[np.ndarray, int]:
    """Average each exposure over the pairs that show a pixel; also count the pairs."""
    total, weight, count = np.zeros((), np.float32), np.zeros((), np.float32), 0
    for frames, mask, _ in sample_pairs(inputs, pair_count):
        stack = fill_hidden(np.stack(frames), mask, np.nan)
        total, weight = total + fill_hidden(stack, None, 0), weight + np.isfinite(stack)
        count += 1
    mean = total / np.maximum(weight, 1)
    return np.where(weight > 0, mean, total.sum() / np.maximum(weight.sum(), 1)), count


def _iterate_residuals(
    inputs: Sequence[PairInput], pair_count: int, mean: np.ndarray
) -> Iterator[tuple[int, int, np.ndarray]]:
    """Yield each pair's index, each exposure's index, and that frame less the fitted mean."""
    centered = [static - static.mean() for static in mean]

    def compute_residual(data: PairData, exposure: int) -> np.ndarray:
        frame = fill_hidden(data.frames[exposure], data.mask, mean[exposure])
        residual = frame - _fit_gain(frame, mean[exposure]) * centered[exposure]
        return np.asarray(residual - cv2.blur(residual, (65, 65)), np.float32)

    for index, data in enumerate(sample_pairs(inputs, pair_count)):
        residuals = map_in_threads(partial(compute_residual, data), range(2))
        yield from ((index, exposure, residual) for exposure, residual in enumerate(residuals))


def _estimate_auto(inputs: Sequence[PairInput]) -> np.ndarray:
    """Estimate both exposures' automatic backgrounds; (2, 2, y, x), or empty if there are none."""
    mean, count = _compute_mean(inputs, AUTO_PAIR_COUNT)
    if count < MIN_PAIR_COUNT:
        return NO_BACKGROUND
    cubes = (np.sum(_filter_band(r) ** 3) for *_, r in _iterate_residuals(inputs, 4, mean))
    polarity = -1 if sum(cubes) < 0 else 1
    # A short series needs a wider window for as many samples.
    radius = max(16 / count**0.5, 2.5)
    pool = partial(cv2.GaussianBlur, ksize=(0, 0), sigmaX=radius)
    patterns = [(d, pool(d * d) + 1e-30) for d in map(_filter_band, mean)]
    # Tracers only add light, so minima remove them from the mean. Averaging the minima of
    # interleaved groups reduces their noise. Axes: half of the series, exposure, group.
    group_count = max(count // 12, 1)
    minima = np.full((2, 2, group_count, *mean.shape[1:]), np.inf, np.float32)
    moments, previous = np.zeros((3, *_filter_band(mean[0]).shape)), list[Any]([0, 0])
    for index, exposure, residual in _iterate_residuals(inputs, AUTO_PAIR_COUNT, mean):
        residual *= polarity
        group = minima[2 * index // count, exposure, index % group_count]
        np.minimum(group, residual, out=group)
        # A shadow or flicker that the gain misses leaves a multiple of the static pattern.
        detail, (pattern, energy) = _filter_band(residual), patterns[exposure]
        detail -= pool(detail * pattern) / energy * pattern
        # Noise that is clipped at black is skewed too, but is confined to single pixels.
        cubed = detail * detail * detail - PIXEL_CUBE_GAIN * cv2.pyrDown(
            residual * residual * residual
        )
        moments += detail * detail, cubed, detail * previous[exposure]
        previous[exposure] = detail

    # Tracers that come and go skew the residual. Noise does not, nor do tracers that barely move.
    variance = pool(moments[0]) / (2 * count - 2) + MIN_TRACER_ENERGY * patterns[0][1]
    skewness = pool(moments[1]) * count / (2 * (count - 1) * (count - 2)) / variance**1.5
    persistence = np.maximum(pool(moments[2]) / (2 * count - 2) / variance, 0)
    backgrounds, is_found = [], False
    for static, (early, late) in zip(mean, polarity * minima.swapaxes(0, 1), strict=True):
        image = static + polarity * np.minimum(polarity * early, polarity * late).mean(0)
        # Only detail that both halves of the series show is static.
        first, second = (_filter_band(static + half.mean(0)) for half in (early, late))
        correlation = 2 * pool(first * second) / (pool(first**2 + second**2) + 1e-30)
        # Tracers that persist from pair to pair correlate the halves too, so more is required.
        correlation -= 2 * persistence * (1 - correlation)
        weight = np.interp(radius * correlation, STATIC_CORRELATIONS, (0, 1))
        weight *= np.interp(skewness, TRACER_SKEWNESSES, (0, 1))
        # Slow tracers are in both halves too, but their shift explains much of the variance.
        slopes = np.gradient(_filter_band(image))
        shifted = sum(pool((second - first) * g) ** 2 / (pool(g * g) + 1e-30) for g in slopes)
        weight *= np.interp(pool(shifted / variance), SHIFT_FRACTIONS, (1, 0))
        is_found |= bool(weight.max() > 0.99)
        image -= np.median(image[::4, ::4])
        smooth = cv2.GaussianBlur(image, (0, 0), 5)
        backgrounds.append(
            [image, smooth + cv2.resize(weight, image.shape[::-1]) * (image - smooth)]
        )
    return np.array(backgrounds, np.float32) if is_found else NO_BACKGROUND


def estimate_background(inputs: Sequence[PairInput], background: Any, invert: bool) -> np.ndarray:
    """Estimate or read the background of each exposure.

    Parameters
    ----------
    inputs : sequence of PairInput
        One camera's recording.
    background : str, array, path, pair of those, or None
        "auto", "min" or "mean" to estimate it from the recording, or else as in `analyze`.
    invert : bool
        The particles are dark, so "min" takes each pixel's brightest value.

    Returns
    -------
    ndarray, shape (2, y, x), (2, 2, y, x) or (0,)
        One background for each exposure, since two laser pulses never light a scene alike.
        It is empty if there is nothing to subtract.
    """
    if not isinstance(background, str) or background not in ESTIMATED_BACKGROUNDS:
        return np.array(
            [
                validate_shape("background", i, inputs[0].shape or ())
                for i in read_background(background)
            ]
        )
    if background == "auto":
        return _estimate_auto(inputs)
    mean, count = _compute_mean(inputs, PLAIN_PAIR_COUNT if background == "mean" else 10)
    if count < MIN_PAIR_COUNT:
        expected = f"at least {MIN_PAIR_COUNT} readable pairs"
        raise ValueError(f"a background from the series needs {expected}; got {count}")
    stacks = (
        fill_hidden(np.stack(f), m, mean) for f, m, _ in sample_pairs(inputs, PLAIN_PAIR_COUNT)
    )
    return mean if background == "mean" else reduce(np.fmax if invert else np.fmin, stacks)


def subtract_background(data: PairData, backgrounds: np.ndarray) -> list[np.ndarray]:
    """Subtract each exposure's background; an automatic one follows the frame's illumination.

    Parameters
    ----------
    data : PairData
        The frames and their mask.
    backgrounds : ndarray
        From `estimate_background`.

    Returns
    -------
    list of two ndarray, shape (y, x)
        The frames. Negative values are kept.
    """
    if backgrounds.ndim < 4:
        return [
            frame - (backgrounds[n] if backgrounds.size else 0)
            for n, frame in enumerate(data.frames)
        ]
    return [
        frame - _fit_gain(fill_hidden(frame, data.mask, static), static) * removable
        for frame, (static, removable) in zip(data.frames, backgrounds, strict=True)
    ]
