"""Fit a camera model to calibration points, and store it as JSON."""

import json
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from scipy.optimize import least_squares

from pivuq_lib.calibration.projection import SOLOFF_EXPONENTS, Camera, compute_soloff_terms
from pivuq_lib.core.files import PathLike, expand_path, validate_output_path, write_atomically

MIN_POINT_COUNTS = {"homography": 6, "projective": 8, "pinhole": 12, "soloff": 25}
FOLD_COUNT = 10
MAX_RESIDUAL_PX = 5.0
# A model with more parameters must reduce the held-out residual by this factor.
MIN_IMPROVEMENT = 0.85
# A nonlinear model is used this far outside the calibration points, as a fraction of their extent.
EXTRAPOLATION_MARGIN = 0.25
CAMERA_FORMAT_VERSION = 1
ARRAY_SHAPES = {
    "transform": (4, 4),
    "matrix": (3, 4),
    "distortion": (6,),
    "polynomial": (2, len(SOLOFF_EXPONENTS)),
    "bounds": (2, 2),
}

View = tuple[np.ndarray, np.ndarray]


def _compute_rank(points: np.ndarray) -> int:
    """Count the directions in which `points` extend by at least 0.1 % of their largest extent."""
    return int(np.linalg.matrix_rank(points - points.mean(0), rtol=1e-3))


def _validate_view(world_points: Any, image_points: Any) -> View:
    """Convert one view's points to float arrays, and check their shapes and geometry."""
    world, image = np.asarray(world_points, float), np.asarray(image_points, float)
    if world.shape[1:] != (3,) or image.shape != (len(world), 2):
        raise ValueError(
            "world_points must have shape (n, 3) and image_points (n, 2); "
            f"got {world.shape} and {image.shape}"
        )
    if not np.isfinite(np.hstack([world, image])).all():
        raise ValueError("world_points and image_points must be finite")
    if len(world) < 6:
        raise ValueError(f"too few calibration points: expected at least 6; got {len(world)}")
    if min(_compute_rank(world[:, :2]), _compute_rank(image)) < 2:
        raise ValueError("the calibration points are collinear; they must span x and y")
    return world, image


def _fit_free_views(views: list[View]) -> Camera:
    """Fit a pinhole camera to several poses of a board (Zhang 2000); the first sets the axes."""
    world, image = ([view[index].astype(np.float32) for view in views] for index in range(2))
    if any(points[:, 2].any() for points in world):
        raise ValueError("with free_views, every world point must have z = 0 on its board")
    width, height = (np.vstack(image).max(0) + np.vstack(image).min(0)).astype(int).tolist()
    flags = cv2.CALIB_ZERO_TANGENT_DIST | cv2.CALIB_FIX_ASPECT_RATIO
    _, intrinsics, coefficients, rotations, translations = cv2.calibrateCamera(
        world, image, (width, height), np.eye(3), np.zeros(5), flags=flags
    )
    orientations = np.array([cv2.Rodrigues(rotation)[0] for rotation in rotations])
    if (orientations[:, :, 2] @ orientations[0, :, 2]).min() > np.cos(np.radians(5)):
        raise ValueError("at least one of free_views must be tilted by more than 5 degrees")
    pose = np.column_stack([orientations[0], translations[0]])
    distortion = np.r_[intrinsics[:2, 2], intrinsics[0, 0], coefficients.ravel()[[0, 1, 4]]]
    return Camera("pinhole", np.eye(4), intrinsics @ pose, distortion)


def _fit_model(model: str, world: np.ndarray, image: np.ndarray, free_views: list[View]) -> Camera:
    """Fit one model, starting from the direct linear transformation."""
    if free_views:
        return _fit_free_views([(world, image), *free_views])
    transform = np.diag([1.0, 1.0, _compute_rank(world) == 3, 1.0])
    transform[:3, 3] = -transform[:3, :3] @ world.mean(0)
    transform[:3] /= world[:, :2].std(0).max()
    points = np.column_stack([world, np.ones(len(world))]) @ transform.T
    center, radius = image.mean(0), image.std(0).max()
    normalized = (image - center) / radius
    perspective = -normalized.T.reshape(-1, 1) * np.tile(points[:, :3], (2, 1))
    design = np.hstack([np.kron(np.eye(2), points), perspective])
    solution = np.linalg.lstsq(design, normalized.T.ravel())[0]
    intrinsics = np.array([[radius, 0, center[0]], [0, radius, center[1]], [0, 0, 1]])

    def create_model(parameters: np.ndarray) -> Camera:
        matrix = intrinsics @ np.append(parameters[:11], 1).reshape(3, 4)
        distortion = np.r_[center + radius * parameters[11:13], radius, parameters[13:], 0]
        return Camera(model, transform, matrix, distortion)

    def compute_errors(parameters: np.ndarray) -> np.ndarray:
        # The weak prior keeps the distortion center near the points if there is no distortion.
        return np.append(
            create_model(parameters).project(*world.T) - image.T, parameters[11:13] / 10
        )

    parameters = np.append(solution, np.zeros(4))
    if model == "pinhole":
        parameters = least_squares(compute_errors, parameters, method="lm", max_nfev=30).x
    camera = create_model(parameters)
    if model != "soloff":
        return camera
    # Two depths do not determine the terms in z squared.
    determined = SOLOFF_EXPONENTS[:, 2:] < np.unique(points[:, 2].round(3)).size
    terms = compute_soloff_terms(points.T) * determined
    polynomial = np.linalg.lstsq(terms.T, image - camera.project(*world.T).T, 1e-7)[0]
    return camera._replace(polynomial=polynomial.T)


def _cross_validate(model: str, view: View, free_views: list[View]) -> float:
    """Compute the RMS distance in px between held-out points and their projections."""
    world, image = view
    folds = np.random.default_rng(0).permutation(len(world)) % FOLD_COUNT
    errors = np.empty_like(image)
    for held_out in folds == np.unique(folds)[:, None]:
        camera = _fit_model(model, world[~held_out], image[~held_out], free_views)
        errors[held_out] = camera.project(*world[held_out].T).T - image[held_out]
    return float(np.sqrt(2 * np.mean(errors**2)))


def calibrate_camera(
    world_points: np.ndarray,
    image_points: np.ndarray,
    *,
    model: str = "auto",
    free_views: Sequence[View] = (),
) -> Camera:
    """Fit a camera model to points whose world and pixel coordinates are known.

    Parameters
    ----------
    world_points : array_like, shape (n, 3)
        Coordinates x, y and z in m. The light sheet is the plane z = 0. Stereo needs points at
        two or more depths, or `free_views`. Points on a single plane define that plane as z = 0.
    image_points : array_like, shape (n, 2)
        Coordinates x and y in px, from 0 at the center of the top left pixel.
    model : {"auto", "homography", "projective", "pinhole", "soloff"}
        "homography" (one plane) and "projective" (several) correct perspective. "pinhole" adds
        radial lens distortion, and "soloff" a cubic polynomial, for windows and liquids.
        "auto" selects the simplest model whose held-out residual is close to the lowest.
    free_views : sequence of (world_points, image_points)
        Further views of a flat board in unknown poses. They determine the lens distortion
        and the viewing direction of a "pinhole" model.

    Returns
    -------
    Camera
        The model. `camera.residual_px` is its RMS error on held-out points, by 10-fold
        cross-validation.

    Raises
    ------
    ValueError
        If the points are too few or collinear, or the held-out residual exceeds 5 px.

    Examples
    --------
    >>> import numpy as np
    >>> import pivuq_lib as piv
    >>> world = np.array([(x, y, 0) for x in range(4) for y in range(4)]) * 0.01
    >>> camera = piv.calibrate_camera(world, 100 + 5000 * world[:, :2])
    >>> camera.model, camera.project(0.01, 0.02).round(3).tolist()
    ('homography', [150.0, 200.0])
    """
    world, image = _validate_view(world_points, image_points)
    views = [_validate_view(*view) for view in free_views]
    linear_model = "projective" if _compute_rank(world) == 3 else "homography"
    applicable = ["pinhole"] if views else [linear_model, "pinhole", "soloff"]
    if model not in ("auto", *applicable):
        raise ValueError(
            f"model must be auto or one of {applicable} for these points; got {model!r}"
        )
    candidates = applicable if model == "auto" else [model]
    if len(world) < (minimum := MIN_POINT_COUNTS[candidates[0]]):
        raise ValueError(
            f"too few calibration points: model {candidates[0]!r} needs {minimum}; got {len(world)}"
        )
    residuals = {
        name: _cross_validate(name, (world, image), views)
        for name in candidates
        if len(world) >= MIN_POINT_COUNTS[name]
    }
    # The constant term makes all models equal on points without noise.
    threshold = min(residuals.values()) / MIN_IMPROVEMENT + 0.005
    model = next((name for name in residuals if residuals[name] <= threshold), candidates[0])
    if not residuals[model] <= MAX_RESIDUAL_PX:
        raise ValueError(
            f"the held-out residual of model {model!r} is {residuals[model]:.3g} px, over the "
            f"limit of {MAX_RESIDUAL_PX:g} px; check that the world and image points correspond"
        )
    camera = _fit_model(model, world, image, views)._replace(residual_px=residuals[model])
    if model == linear_model:
        return camera
    pixels = np.vstack([image, *(view[1] for view in views)])
    margin = EXTRAPOLATION_MARGIN * np.ptp(pixels, axis=0)
    return camera._replace(bounds=np.array([pixels.min(0) - margin, pixels.max(0) + margin]))


def serialize_camera(camera: Camera) -> dict[str, Any]:
    """Convert a camera model to JSON-compatible values.

    Parameters
    ----------
    camera : Camera
        The model.

    Returns
    -------
    dict
        The model's attributes and `format_version`.
    """
    record = {name: np.asarray(value).tolist() for name, value in camera._asdict().items()}
    return {"format_version": CAMERA_FORMAT_VERSION} | record


def save_camera(camera: Camera, path: PathLike) -> None:
    """Write a camera model as JSON.

    Parameters
    ----------
    camera : Camera
        The model, from `calibrate_camera` or `self_calibrate`.
    path : path-like
        A name that ends in .json.

    Raises
    ------
    ValueError
        If `path` has another suffix.
    OSError
        If the file cannot be written.

    Examples
    --------
    >>> import tempfile
    >>> import pivuq_lib as piv
    >>> from pivuq_lib.synthetic.stereo import create_camera
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     piv.save_camera(create_camera(30), f"{directory}/left.json")
    ...     piv.load_camera(f"{directory}/left.json").model
    'projective'
    """
    with write_atomically(validate_output_path(path, (".json",))) as temporary:
        temporary.write_text(json.dumps(serialize_camera(camera), indent=1))


def load_camera(path: PathLike | Camera) -> Camera:
    """Read a camera model that `save_camera` wrote; see there for an example.

    Parameters
    ----------
    path : path-like or Camera
        The JSON file. A model is returned unchanged.

    Returns
    -------
    Camera
        The model.

    Raises
    ------
    ValueError
        If the file is not a camera model of a supported format version.
    OSError
        If the file cannot be read.
    """
    if isinstance(path, Camera):
        return path
    try:
        record = json.loads(expand_path(path).read_bytes())
        if record["format_version"] != CAMERA_FORMAT_VERSION:
            raise ValueError(f"format_version {record['format_version']!r} is not supported")
        arrays = {
            name: np.asarray_chkfinite(np.array(record[name], float)).reshape(shape)
            for name, shape in ARRAY_SHAPES.items()
        }
        return Camera(str(record["model"]), **arrays, residual_px=float(record["residual_px"]))
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(
            f"{path!s:.200} is not a camera model: {type(error).__name__} {error!s:.200}".replace(
                "\n", ""
            )
        ) from error
