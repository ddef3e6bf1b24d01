"""Create masks from geometry."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pivuq_lib.core.arguments import validate_integer
from pivuq_lib.io.frame_formats.recording import MAX_PIXEL_COUNT, validate_frame_shape


def create_polygon_mask(shape: Sequence[int], polygons: Any) -> np.ndarray:
    """Create a mask of the pixels whose centers lie inside any of the polygons.

    Parameters
    ----------
    shape : tuple of int
        Height and width of the frames in pixels, as in `frame.shape`.
    polygons : sequence of array_like, shape (vertex_count, 2)
        The vertices of each polygon as (x, y) in pixels, with y down; or one such polygon.
        Polygons close by themselves, and may overlap or extend beyond the frame. A center on a
        left or top edge is inside, and one on a right or bottom edge is outside, as in a slice.

    Returns
    -------
    ndarray of bool, shape `shape`
        True inside the polygons, where there is no fluid.

    Raises
    ------
    ValueError
        If `shape` is not two positive integers, or a polygon is not 3 or more finite vertices.

    Examples
    --------
    >>> import pivuq_lib as piv
    >>> piv.create_polygon_mask((3, 5), [[(1, 0), (4, 0), (4, 2), (1, 2)]]).astype(int)
    array([[0, 1, 1, 1, 0],
           [0, 1, 1, 1, 0],
           [0, 0, 0, 0, 0]])
    """
    if np.shape(shape) != (2,):
        raise ValueError(f"shape must be (height, width); got {shape!r}")
    validate_frame_shape(tuple(validate_integer("shape", n, 1, MAX_PIXEL_COUNT) for n in shape))
    mask = np.zeros(shape, bool)
    for polygon in [polygons] if len(polygons) and np.ndim(polygons[0]) < 2 else polygons:
        vertices = np.asarray(polygon, float)
        if vertices.shape[1:] != (2,) or len(vertices) < 3 or not np.isfinite(vertices).all():
            raise ValueError(f"polygons need 3 or more finite (x, y); got shape {vertices.shape}")
        # Even-odd rule: each edge toggles the rows that it crosses, from the crossing rightward.
        toggles = np.zeros((shape[0], shape[1] + 1), bool)
        for (x0, y0), (x1, y1) in zip(vertices, np.roll(vertices, 1, axis=0), strict=True):
            rows = np.arange(*np.ceil(sorted((y0, y1))).clip(0, shape[0]), dtype=int)
            crossings = x0 + (rows - y0) * (x1 - x0) / (y1 - y0)
            toggles[rows, np.ceil(crossings).clip(0, shape[1]).astype(int)] ^= True
        mask |= np.logical_xor.accumulate(toggles[:, :-1], axis=1)
    return mask
