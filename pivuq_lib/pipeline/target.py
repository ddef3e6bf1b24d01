"""Locate the marks of a calibration target, and assign world coordinates to them."""

from collections import deque
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd
from scipy.ndimage import center_of_mass
from scipy.spatial import KDTree

from pivuq_lib.core.arguments import validate_choice, validate_integer, validate_positive
from pivuq_lib.core.files import PathLike
from pivuq_lib.io.images import read_frame
from pivuq_lib.io.storage import wrap_read_errors

PATTERNS = ("dots", "checkerboard", "charuco")
MIN_MARK_COUNT = 6
# A mark must lie within this fraction of the local spacing from its predicted position.
POSITION_TOLERANCE = 0.2
CRITERIA = (cv2.TERM_CRITERIA_COUNT + cv2.TERM_CRITERIA_EPS, 50, 0.001)
UNIT_STEPS = np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])


def _detect_bright_dots(image: np.ndarray) -> np.ndarray:
    """Find the whole dots of the predominant size; return rows of x, y and area in px."""
    kernel = np.ones((min(image.shape) // 12 * 2 + 1,) * 2, np.uint8)
    smoothed = cv2.GaussianBlur(image.astype(np.float32), (0, 0), 1)
    contrast = cv2.morphologyEx(smoothed, cv2.MORPH_TOPHAT, kernel)
    # Relative to the brightest dot nearby, which allows for uneven lighting.
    relative = contrast / np.maximum(cv2.dilate(contrast, kernel), 0.3 * contrast.max() + 1e-6)
    count, labels, stats, _ = cv2.connectedComponentsWithStats((relative > 0.3).astype(np.uint8))
    corner, size, area = stats[:, :2], stats[:, 2:4], stats[:, 4]
    whole = ((corner > 0) & (corner + size < image.shape[::-1])).all(1)
    # A disk fills 0.79 of its bounding box; square and triangular markers do not.
    is_dot = whole & (abs(area / np.maximum(size.prod(1), 1) - 0.75) < 0.15 + 2 / (area + 1) ** 0.8)
    if not is_dot.any():
        return np.empty((0, 3))
    typical_area = np.quantile(area[is_dot], 0.5, weights=area[is_dot], method="inverted_cdf")
    selected = np.arange(count)[is_dot & (area > typical_area / 4)]
    # The upper clip makes the centroid insensitive to texture inside a dot.
    centers = center_of_mass(np.clip(relative - 0.3, 0, 0.25), labels, selected)
    return np.column_stack([np.fliplr(centers), area[selected]])


def _detect_dots(image: np.ndarray) -> np.ndarray:
    """Find the centers (n, 2) of the bright or the dark dots, whichever cover more area."""
    return max(map(_detect_bright_dots, (image, ~image)), key=lambda dots: dots[:, 2].sum())[:, :2]


def _detect_corners(image: np.ndarray, squares: tuple[int, ...]) -> np.ndarray:
    """Find the inner corners (n, 2) of a checkerboard."""
    found, corners = cv2.findChessboardCornersSB(image, (squares[0] - 1, squares[1] - 1))
    return corners.reshape(-1, 2) if found else np.empty((0, 2))


def _estimate_basis(marks: np.ndarray, start: int, max_angle: float) -> np.ndarray:
    """Estimate the steps in px to the next mark rightward and upward, as rows, near `start`."""
    nearby = marks[np.argsort(np.hypot(*(marks - marks[start]).T))[:60]]
    steps = nearby - nearby[:30, None]
    lengths, basis = np.linalg.norm(steps, axis=2), []
    for direction in ([1, 0], [0, -1]):
        # Steps in the opposite direction count too, for the marks on the target's edge.
        along = steps @ direction
        aligned = abs(along) > lengths * np.cos(np.radians(max_angle))
        nearest = np.where(aligned, lengths, np.inf).argmin(1)
        oriented = (steps * np.sign(along)[..., None])[np.arange(len(steps)), nearest]
        basis.append(np.median(oriented, 0))
    return np.array(basis)


def _index_marks(marks: np.ndarray, start: int, basis: np.ndarray) -> np.ndarray:
    """Search breadth-first from mark `start`; return rows of column, row, pixel x and pixel y."""
    tree, indices = KDTree(marks), {start: np.zeros(2)}
    queue = deque([(start, basis)])
    while queue:
        current, basis = queue.popleft()
        distances, neighbors = tree.query(marks[current] + UNIT_STEPS @ basis)
        for step, distance, neighbor in zip(UNIT_STEPS, distances, neighbors, strict=True):
            if neighbor not in indices and distance < POSITION_TOLERANCE * np.hypot(*basis.T).min():
                indices[neighbor] = indices[current] + step
                # Updating the basis follows perspective and lens distortion.
                error = marks[neighbor] - marks[current] - step @ basis
                queue.append((neighbor, basis + np.outer(step, error)))
    return np.column_stack([list(indices.values()), marks[list(indices)]])


def _index_grid(marks: np.ndarray, origin: Any, two_levels: bool) -> np.ndarray:
    """Index the grid through the mark nearest `origin`; a second level has half-integer indices."""
    if len(marks) < MIN_MARK_COUNT:
        return np.empty((0, 4))
    tree = KDTree(marks)
    start = tree.query(np.median(marks, 0) if origin is None else origin)[1]
    # On two levels the nearest marks are diagonal neighbors.
    basis = _estimate_basis(marks, start, max_angle=20 if two_levels else 45)
    rows = _index_marks(marks, start, basis)
    # A diagonal basis is strongly sheared, or rotated by about 45 degrees.
    angles = np.degrees(np.arctan2(-basis[:, 1], basis[:, 0])) - [0, 90]
    if len(rows) >= MIN_MARK_COUNT and (np.ptp(angles) > 30 or abs(angles.mean()) > 38):
        raise ValueError(
            "the nearest marks are diagonal neighbors; give level_depth for a two-level plate, "
            "or align the target's rows with the image's"
        )
    if not two_levels:
        return rows
    # The cell nearest the middle of the first level has a dot of the second at its center.
    middle = rows[KDTree(rows[:, 2:]).query(rows[:, 2:].mean(0) - basis.mean(0))[1]]
    second_start = tree.query(middle[2:] + basis.mean(0))[1]
    return np.vstack(
        [rows, _index_marks(marks, second_start, basis) + np.r_[middle[:2] + 0.5, 0, 0]]
    )


def _detect_charuco(
    image: np.ndarray, squares: tuple[int, ...], dictionary: str, marker_ratio: float
) -> np.ndarray:
    """Identify the corners of a current or legacy board; return rows as `_index_marks` does."""
    if not hasattr(cv2.aruco, f"DICT_{dictionary}") or not 0 < marker_ratio < 1:
        raise ValueError(
            "dictionary must be an ArUco name such as '4X4_1000', and marker_ratio between 0 "
            f"and 1; got {dictionary!r} and {marker_ratio!r}"
        )
    markers = cv2.aruco.getPredefinedDictionary(getattr(cv2.aruco, f"DICT_{dictionary}"))
    detections = [np.empty((0, 4))]
    for legacy in (False, True):
        board = cv2.aruco.CharucoBoard(squares, 1.0, marker_ratio, markers)
        board.setLegacyPattern(legacy)
        corners, ids, _, _ = cv2.aruco.CharucoDetector(board).detectBoard(image)
        if ids is not None:
            board_points = np.array(board.getChessboardCorners())[ids.ravel().astype(int), :2]
            indices = [0, squares[1]] - board_points * [-1, 1]
            # Refine in the largest window that does not reach the markers.
            side = min(np.median(KDTree(corners.reshape(-1, 2)).query(corners, 2)[0][..., 1]), 200)
            radius = max(round(side * (1 - marker_ratio) / 2), 2)
            corners = cv2.cornerSubPix(
                cv2.GaussianBlur(image, (0, 0), 1), corners, (radius, radius), (-1, -1), CRITERIA
            )
            detections.append(np.column_stack([indices, corners.reshape(-1, 2)]))
    return max(detections, key=len)


def detect_target(
    image: Any,
    spacing: float,
    pattern: str = "dots",
    *,
    squares: tuple[int, int] | None = None,
    z: float | None = None,
    origin: tuple[float, float] | None = None,
    level_depth: float | None = None,
    from_behind: bool = False,
    dictionary: str = "4X4_1000",
    marker_ratio: float = 0.75,
) -> tuple[np.ndarray, np.ndarray]:
    """Find the marks of a calibration target, for `calibrate_camera`.

    World x runs right and y up along the target's rows and columns, and z toward the camera.

    Parameters
    ----------
    image : ndarray or path-like
        An image of the target. Dots may be bright or dark, and may extend beyond the frame.
    spacing : float
        Distance in m between neighboring dots of one level, or the side of a square.
    pattern : {"dots", "checkerboard", "charuco"}
        The type of target. A checkerboard must be wholly visible.
    squares : tuple of int, optional
        Number of squares along x and y; required for a checkerboard or a ChArUco board.
    z : float, optional
        Position of the target in m; 0 if omitted. Dots with a `z` require `origin`, so that
        every image of a traverse has the same one.
    origin : tuple of float, optional
        Approximate pixel (x, y) of the mark at x = y = 0. The default is the middle mark, or
        the bottom left corner of a ChArUco board.
    level_depth : float, optional
        For a two-level dot plate, the z in m of the other level minus that of the origin's
        level. The other level's dots are offset by half the spacing in x and y.
    from_behind : bool
        The camera is on the side of negative z, so x runs left in its image.
    dictionary, marker_ratio : str, float
        A ChArUco board's ArUco dictionary, and its marker size over its square size.

    Returns
    -------
    world_points : ndarray, shape (n, 3)
        Coordinates x, y and z in m.
    image_points : ndarray, shape (n, 2)
        Coordinates x and y in px.

    Raises
    ------
    ValueError
        If fewer than 6 marks are found, or an option that the pattern requires is missing.

    Examples
    --------
    >>> import numpy as np
    >>> import pivuq_lib as piv
    >>> y, x = np.indices((200, 200))
    >>> image = np.hypot(x % 40 - 20, y % 40 - 20) < 6
    >>> world_points, image_points = piv.detect_target(image, spacing=0.005)
    >>> world_points.shape, world_points.max(0).tolist()
    ((25, 3), [0.01, 0.01, 0.0])
    """
    validate_positive("spacing", spacing or 0)
    validate_choice("pattern", pattern, PATTERNS)
    if pattern == "dots" and origin is None and (z, level_depth) != (None, None):
        raise ValueError("dots with z or level_depth require origin, the pixel (x, y) of one dot")
    if pattern != "dots" and np.shape(squares or ()) != (2,):
        raise ValueError(f"pattern {pattern!r} requires squares=(columns, rows); got {squares!r}")
    counts = tuple(validate_integer("squares", count, 4, 200, "") for count in squares or ())
    frame = np.nan_to_num(read_frame(image))
    # The median filter keeps a hot pixel from setting the contrast.
    filtered = cv2.medianBlur(frame.astype(np.float32), 3)
    gray = np.interp(frame, [filtered.min(), filtered.max()], [0, 255]).round().astype(np.uint8)

    if pattern == "charuco":
        rows = _detect_charuco(gray, counts, dictionary, marker_ratio)
    else:
        marks = _detect_dots(gray) if pattern == "dots" else _detect_corners(gray, counts)
        rows = _index_grid(marks, origin, two_levels=level_depth is not None)
    if len(rows) < MIN_MARK_COUNT:
        raise ValueError(
            f"expected at least {MIN_MARK_COUNT} marks of pattern {pattern!r} in "
            f"{'the image' if isinstance(image, np.ndarray) else image}; found {len(rows)}"
        )
    indices, pixels = rows[:, :2] * [-1 if from_behind else 1, 1], rows[:, 2:]
    if origin is not None:
        distances, nearest = KDTree(pixels).query(origin, 2)
        if distances[0] > distances[1] / 2:
            raise ValueError(
                f"no mark was found at origin {origin}; the nearest is {distances[0]:.0f} px away"
            )
        indices -= indices[nearest[0]]
    elif pattern != "charuco":
        indices -= (indices.min(0) + indices.max(0)) // 2
    depths = (z or 0) + (level_depth or 0) * (indices[:, 0] % 1 != 0)
    return np.column_stack([spacing * indices, depths]), pixels


def read_points(path: PathLike) -> tuple[np.ndarray, np.ndarray]:
    """Read calibration points from a CSV file with the columns X, Y, Z, x and y.

    Parameters
    ----------
    path : path-like
        A comma-separated file with a header line. X, Y and Z are in m, and x and y in px.

    Returns
    -------
    world_points : ndarray, shape (n, 3)
        Coordinates x, y and z in m.
    image_points : ndarray, shape (n, 2)
        Coordinates x and y in px.
    """
    with wrap_read_errors(Path(path), "expected a CSV file with the header X,Y,Z,x,y: "):
        table = pd.read_csv(path, skipinitialspace=True, dtype=float, usecols=list("XYZxy"))
    return table[list("XYZ")].to_numpy(), table[list("xy")].to_numpy()
