"""Images from a second renderer, for evaluation only: training must never use it.

Particles are convolved with a kernel on a grid four times finer than the pixels, and then binned.
"""

import cv2
import numpy as np

from pivuq_lib.core.arguments import validate_choice
from pivuq_lib.synthetic.flows import Flow

KINDS = ("squares", "rings", "speckle", "binary", "comets")
_OVERSAMPLING = 4


def _splat_points(x: np.ndarray, y: np.ndarray, amplitude: np.ndarray, size: int) -> np.ndarray:
    """Distribute point sources bilinearly on the oversampled grid."""
    column, row = ((values + 0.5) * _OVERSAMPLING - 0.5 for values in (x, y))
    grid = np.zeros((size * _OVERSAMPLING, size * _OVERSAMPLING), np.float32)
    for dy, dx in np.ndindex(2, 2):
        i, j = np.floor(row).astype(int) + dy, np.floor(column).astype(int) + dx
        weight = amplitude * (1 - abs(row - i)) * (1 - abs(column - j))
        inside = (np.minimum(i, j) >= 0) & (np.maximum(i, j) < len(grid))
        np.add.at(grid, (i[inside], j[inside]), weight[inside])
    return grid


def render_holdout_pair(kind: str, flow: Flow, size: int = 256, seed: int = 0) -> np.ndarray:
    """Render a pair with a particle shape that the training generator lacks.

    Parameters
    ----------
    kind : str
        One of `KINDS`.
    flow : Flow
        Midpoint displacement in px.
    size, seed : int
        Side of the frames in px, and the random seed.

    Returns
    -------
    ndarray, shape (2, size, size)
        Frames a and b.
    """
    validate_choice("kind", kind, KINDS)
    rng = np.random.default_rng(seed)
    density = {"rings": 0.015, "speckle": 1.0}.get(kind, 0.04)
    x, y = rng.uniform(-16, size + 16, (2, round(density * (size + 32) ** 2)))
    dy, dx = np.mgrid[-16:17, -16:17] / _OVERSAMPLING
    radius = np.hypot(dy, dx)
    kernels = {
        "squares": np.maximum(abs(dy), abs(dx)) < 1.6,
        "rings": abs(radius - 2.5) < 0.6,
        "comets": np.exp(-radius) * (abs(dy - dx) < 0.5 * (dy + dx) + 1.5),
    }
    kernel = kernels.get(kind, np.clip(2 - radius, 0, None)).astype(np.float32)
    # Coherent light adds as a complex amplitude, with a real and an imaginary component.
    amplitudes = (
        rng.normal(size=(2, x.size)) if kind == "speckle" else rng.uniform(0.3, 1, (1, x.size))
    )
    u, v = flow(x, y)
    frames = np.empty((2, size, size), np.float32)
    for frame, time in zip(frames, (-0.5, 0.5), strict=True):
        fields = [
            cv2.filter2D(_splat_points(x + time * u, y + time * v, values, size), -1, kernel)
            for values in amplitudes
        ]
        intensity = fields[0] ** 2 + fields[1] ** 2 if kind == "speckle" else fields[0]
        frame[:] = cv2.resize(intensity, (size, size), interpolation=cv2.INTER_AREA)
    frames += 0.1 * frames.std() * rng.standard_normal(frames.shape)
    return (
        (frames > frames.mean() + frames.std()).astype(np.float32) if kind == "binary" else frames
    )
