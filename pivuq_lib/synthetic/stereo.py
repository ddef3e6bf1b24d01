"""Render a light sheet of finite thickness through camera models.

World coordinates are in m, with x right, y up and z toward the cameras.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.spatial.transform import Rotation

from pivuq_lib.calibration.projection import Camera
from pivuq_lib.synthetic.particles import Optics, render_particles


def create_camera(
    azimuth: float,
    elevation: float = 0.0,
    shape: tuple[int, int] = (256, 256),
    scale: float = 1e-4,
    distance: float = 0.3,
) -> Camera:
    """Create a pinhole camera without distortion that is aimed at the world origin.

    Parameters
    ----------
    azimuth, elevation : float
        Angles in degrees from the z axis to the camera, toward +x and toward +y.
    shape : tuple of int
        Frame height and width in px.
    scale : float
        Size of a pixel in m at the origin, normal to the viewing direction.
    distance : float
        Distance in m from the origin to the camera.

    Returns
    -------
    Camera
        The exact model.

    Examples
    --------
    >>> from pivuq_lib.synthetic.stereo import create_camera
    >>> create_camera(0).project(0.001, 0.002).round(3).tolist()
    [137.5, 107.5]
    """
    rotation = Rotation.from_euler("yx", [-azimuth, elevation + 180], degrees=True).as_matrix()
    focal_length, (center_y, center_x) = distance / scale, (np.array(shape) - 1) / 2
    intrinsics = np.array([[focal_length, 0, center_x], [0, focal_length, center_y], [0, 0, 1]])
    pose = np.column_stack([rotation, [0, 0, distance]])
    return Camera("projective", np.eye(4), intrinsics @ pose)


def render_stereo_pairs(
    flow: Callable[[np.ndarray, np.ndarray], np.ndarray],
    cameras: Sequence[Camera],
    shape: tuple[int, int] = (256, 256),
    optics: Optics = Optics(),
    thickness: float = 1e-3,
    sheet: tuple[float, float, float] = (0.0, 0.0, 0.0),
    seed: int | np.random.Generator = 0,
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Render two exposures of the same particles in each camera.

    Parameters
    ----------
    flow : callable
        `flow(x, y)` is the displacement in m, shape (3, n), of particles whose paths have
        their midpoints at (x, y). It does not depend on z.
    cameras : sequence of Camera
        One or more models.
    shape : tuple of int
        Frame height and width in px.
    optics : Optics
        The particle images and the noise. `density` is that in the first camera's frames.
        `out_of_plane` and `jitter` are not used.
    thickness : float
        Distance in m between the planes where the intensity is exp(-2) of its maximum.
    sheet : tuple of float
        The center of the sheet is z = sheet[0] + sheet[1] x + sheet[2] y, in m.
    seed : int or numpy.random.Generator
        Seed of the particles and the noise.

    Returns
    -------
    list of (ndarray, ndarray)
        Frames a and b of each camera, as float32.

    Examples
    --------
    >>> import numpy as np
    >>> from pivuq_lib.synthetic.stereo import create_camera, render_stereo_pairs
    >>> cameras = create_camera(-30), create_camera(30)
    >>> np.shape(render_stereo_pairs(lambda x, y: np.zeros((3, x.size)), cameras))
    (2, 2, 256, 256)
    """
    rng = np.random.default_rng(seed)
    # Seed outside the frames, so that particles enter as well as leave.
    pixels = np.reshape(np.meshgrid(*np.outer(shape[::-1], [-0.15, 0.5, 1.15])), (2, -1))
    visible = np.hstack([camera.back_project(pixels) for camera in cameras])
    lower, upper = np.nanmin(visible, 1), np.nanmax(visible, 1)
    magnification = abs(np.linalg.det(cameras[0].compute_jacobian(*(lower + upper) / 2)[:, :2]))
    depth = thickness + abs(flow(*rng.uniform(lower, upper, (1000, 2)).T)[2]).max()
    count = round(optics.density * magnification * np.prod(upper - lower) * depth / thickness)
    x, y, height = rng.uniform([*lower, -depth / 2], [*upper, depth / 2], (count, 3)).T
    midpoints = np.array([x, y, height + sheet[0] + sheet[1] * x + sheet[2] * y])
    displacement = flow(x, y)
    spreads = np.array([[optics.size_spread], [optics.brightness_spread]])
    size, brightness = np.exp(spreads * rng.standard_normal((2, count)))

    def render_exposure(camera: Camera, time: float) -> np.ndarray:
        x, y, z = midpoints + time * displacement
        distance = 2 * abs(z - sheet[0] - sheet[1] * x - sheet[2] * y) / thickness
        intensity = brightness * np.exp(-2 * distance**optics.sheet_order)
        column, row = camera.project(x, y, z)
        frame = render_particles(shape, column, row, intensity, optics.diameter * size, optics)
        return frame + optics.noise * frame.std() * rng.standard_normal(shape, np.float32)

    return [(render_exposure(camera, -0.5), render_exposure(camera, 0.5)) for camera in cameras]
