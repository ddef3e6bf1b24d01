"""Render particles in a light sheet before and after their displacement by a flow.

A particle image of diameter d is exp(-8 r^2 / d^2), so d is four standard deviations.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

from pivuq_lib.core.compilation import compile_kernel
from pivuq_lib.kernels.interpolation import compute_spline_coefficients, sample_spline
from pivuq_lib.synthetic.flows import Flow, from_array

ScalarField = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Optics:
    """Parameters of the seeding, the light sheet and the lens.

    Raises
    ------
    ValueError
        If `density` is outside 0 to 10, or a size is not positive.

    Examples
    --------
    >>> from pivuq_lib.synthetic.particles import Optics
    >>> Optics(density=0.02, noise=0.1).diameter
    3.0
    """

    density: float = 0.05  #: particles per px, within the sheet's thickness
    diameter: float = 3.0  #: px
    out_of_plane: float = 0.0  #: motion across the sheet, over its thickness
    noise: float = 0.0  #: standard deviation of white noise, over that of the clean frame
    sheet_order: float = 2.0  #: 2 is a Gaussian sheet; 10 is nearly a top hat
    size_spread: float = 0.0  #: standard deviation of log diameter
    brightness_spread: float = 0.0  #: standard deviation of log brightness
    fill: float = 1.0  #: side of a pixel's sensitive square; near 0 it samples a point
    aspect: float = 1.0  #: a particle image's width over its height
    reach: float = 4.0  #: standard deviations beyond which a particle is not drawn
    jitter: float = 0.0  #: px; standard deviation of each particle's own displacement

    def __post_init__(self) -> None:
        for name in ("diameter", "sheet_order", "fill", "aspect", "reach"):
            if not getattr(self, name) > 0:
                raise ValueError(f"{name} must be positive; got {getattr(self, name)}")
        if not 0 <= self.density <= 10:
            raise ValueError(f"density must be 0 to 10 particles/px; got {self.density}")


@compile_kernel(nogil=True, fastmath=True)
def _integrate_profile(center, sigma, fill, reach, length, out):  # type: ignore[no-untyped-def]
    """Fill `out` with a unit Gaussian's mean over each pixel; return the pixel index range."""
    radius = max(reach * sigma + fill / 2, 1.0)
    first, stop = max(math.ceil(center - radius), 0), min(math.floor(center + radius) + 1, length)
    scale, area = 1 / (sigma * math.sqrt(2)), sigma * math.sqrt(math.pi / 2) / fill
    upper = 0.0
    for i in range(first, stop):
        # Adjacent pixels share an edge, so its error function is reused.
        lower = upper if fill == 1 and i > first else math.erf((i - fill / 2 - center) * scale)
        upper = math.erf((i + fill / 2 - center) * scale)
        out[i - first] = area * (upper - lower)
    return first, stop


@compile_kernel(nogil=True, fastmath=True)
def _accumulate_particles(frame, particles, fill, stretch, reach):  # type: ignore[no-untyped-def]
    """Add particles, given as rows of x, y, brightness and sigma, to `frame`."""
    height, width = frame.shape
    x_profile, y_profile = np.empty(width, np.float32), np.empty(height, np.float32)
    x, y, brightness, sigma = particles[0], particles[1], particles[2], particles[3]
    for n in range(x.size):
        left, right = _integrate_profile(x[n], sigma[n] * stretch, fill, reach, width, x_profile)
        top, bottom = _integrate_profile(y[n], sigma[n] / stretch, fill, reach, height, y_profile)
        for i in range(top, bottom):
            row = brightness[n] * y_profile[i - top]
            for j in range(left, right):
                frame[i, j] += row * x_profile[j - left]


def get_pixel_positions(shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the coordinates of every pixel.

    Parameters
    ----------
    shape : tuple of int
        Frame height and width in px.

    Returns
    -------
    y : ndarray, shape (height, width)
        Row positions in px.
    x : ndarray, shape (height, width)
        Column positions in px.
    """
    y, x = np.indices(shape, np.float32)
    return np.asarray(y), np.asarray(x)


def render_particles(
    shape: tuple[int, int],
    x: np.ndarray,
    y: np.ndarray,
    brightness: np.ndarray | float = 1.0,
    diameter: np.ndarray | float = 3.0,
    optics: Optics = Optics(),
) -> np.ndarray:
    """Render Gaussian particle images, integrated over each pixel.

    Parameters
    ----------
    shape : tuple of int
        Frame height and width in px.
    x, y : float or ndarray, shape (n,)
        Particle positions in px.
    brightness, diameter : float or ndarray, shape (n,)
        Peak intensities, and diameters in px.
    optics : Optics
        Supplies `fill`, `aspect` and `reach`.

    Returns
    -------
    ndarray of float32, shape (height, width)
        The frame.
    """
    frame = np.zeros(shape, np.float32)
    columns = np.array(np.broadcast_arrays(x, y, brightness, np.divide(diameter, 4)), float)
    shape_parameters = float(optics.fill), math.sqrt(optics.aspect), float(optics.reach)
    _accumulate_particles(frame, columns.reshape(4, -1), *shape_parameters)
    return frame


def particle_pair(
    flow: Flow | np.ndarray,
    shape: tuple[int, int] = (256, 256),
    optics: Optics = Optics(),
    seed: int | np.random.Generator = 0,
    seeding: ScalarField | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Render two frames of particles that a flow displaces.

    Parameters
    ----------
    flow : Flow or ndarray, shape (2, height, width)
        Midpoint displacement in px: a function of x and y, or a sample at each pixel.
    shape : tuple of int
        Frame height and width in px.
    optics : Optics
        Seeding, light sheet and lens.
    seed : int or numpy.random.Generator
        Source of randomness.
    seeding : callable, optional
        Maps x and y to the fraction of particles to keep, for voids and solid bodies.

    Returns
    -------
    a : ndarray of float32, shape (height, width)
        The first frame; the brightest single particle is about 1.
    b : ndarray of float32, shape (height, width)
        The second frame.

    Raises
    ------
    ValueError
        If `flow` is an array that is not finite or not of shape (2, y, x).

    Examples
    --------
    >>> from pivuq_lib.synthetic import flows
    >>> from pivuq_lib.synthetic.particles import particle_pair
    >>> a, b = particle_pair(flows.uniform(3, 0), (64, 64))
    >>> bool(abs(b[:, 3:] - a[:, :-3]).max() < 0.01)
    True
    """
    rng = np.random.default_rng(seed)
    flow_function = flow if callable(flow) else from_array(flow)
    height, width = shape
    # Seed beyond the frame, so that particles enter as well as leave.
    probes = np.meshgrid(np.linspace(0, width, 9), np.linspace(0, height, 9))
    margin = 0.75 * np.abs(flow_function(*probes)).max() + 1.5 * optics.diameter
    depth = 1 + abs(optics.out_of_plane)
    count = round(optics.density * depth * (width + 2 * margin) * (height + 2 * margin))
    x, y = (rng.uniform(-margin, length + margin, count) for length in (width, height))
    if seeding is not None:
        kept = rng.random(count) < seeding(x, y)
        x, y = x[kept], y[kept]
    z = rng.uniform(-depth / 2, depth / 2, x.size)
    size, brightness, *jitter = rng.standard_normal((4, x.size))
    diameter = optics.diameter * np.exp(optics.size_spread * size)
    brightness = np.exp(optics.brightness_spread * brightness)
    u, v = flow_function(x, y) + optics.jitter * np.array(jitter)

    def render_frame(time: float) -> np.ndarray:
        illumination = np.exp(
            -2 * np.abs(2 * (z + time * optics.out_of_plane)) ** optics.sheet_order
        )
        frame = render_particles(
            shape, x + time * u, y + time * v, brightness * illumination, diameter, optics
        )
        if optics.noise:
            frame += optics.noise * frame.std() * rng.standard_normal(shape, np.float32)
        return frame

    return render_frame(-0.5), render_frame(0.5)


def render_texture_pair(
    flow: Flow, texture: np.ndarray, start: float = -0.5, interpolation: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Render two frames of a texture that the flow advects and deforms, like a dye.

    Parameters
    ----------
    flow : Flow
        Midpoint displacement in px.
    texture : ndarray, shape (height, width)
        The periodic pattern at time 0.
    start : float
        Time of frame a in frame intervals; frame b is one interval later.
    interpolation : int, optional
        An OpenCV interpolation flag, which adds the subpixel bias of resampled images.

    Returns
    -------
    a : ndarray, shape (height, width)
        The first frame.
    b : ndarray, shape (height, width)
        The second frame.
    """
    y, x = get_pixel_positions(texture.shape)
    margin = 48
    padded = np.pad(texture.astype(np.float32), margin, "wrap")
    frames = []
    for side, time in ((-0.5, start), (0.5, start + 1)):
        # Find the midpoint of the path that passes each pixel.
        u, v = flow(x, y)
        for _ in range(4):
            u, v = flow(x - side * u, y - side * v)
        column, row = np.array([x - time * u + margin, y - time * v + margin], np.float32)
        if interpolation is None:
            frames.append(
                np.nan_to_num(sample_spline(compute_spline_coefficients(padded), column, row))
            )
        else:
            frames.append(cv2.remap(padded, column, row, interpolation))
    return frames[0], frames[1]
