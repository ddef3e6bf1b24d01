"""LiteFlowNet's operations that are not plain convolutions.

Tensors are (batch, y, x, channels), with static shapes, and a flow's channels are u and v.
"""

import numpy as np
from keras import ops

from pivuq_lib.core.threads import split_range
from pivuq_lib.models.flipout import Tensor

SEARCH_RADIUS = 3  # of the cost volume, in cells
_STRIP_WIDTH = 32  # columns; the cost of a row product is quadratic in the row length


def pad_spatial(x: Tensor, margin: int, mode: str = "constant") -> Tensor:
    """Pad both spatial axes.

    Parameters
    ----------
    x : Tensor, shape (batch, height, width, channels)
        The input.
    margin : int
        Cells to add on each side.
    mode : str
        Padding mode of `keras.ops.pad`.

    Returns
    -------
    Tensor, shape (batch, height + 2 margin, width + 2 margin, channels)
        The padded input.
    """
    return ops.pad(x, [[0, 0], [margin, margin], [margin, margin], [0, 0]], mode)


def warp_features(features: Tensor, flow: Tensor) -> Tensor:
    """Sample features bilinearly at each position plus the flow, with zeros outside.

    Parameters
    ----------
    features : Tensor, shape (batch, height, width, channels)
        The feature map.
    flow : Tensor, shape (batch, height, width, 2)
        Displacement in cells of the feature map.

    Returns
    -------
    Tensor, shape (batch, height, width, channels)
        The warped features.
    """
    batch, height, width, channels = features.shape
    # With a border of zeros, clipping the positions implements zero extension.
    flat = ops.reshape(ops.pad(features, [[0, 0], [1, 2], [1, 2], [0, 0]]), (-1, channels))
    x = ops.clip(flow[..., :1] + np.arange(1, width + 1, dtype="f4")[:, None], 0, width + 1)
    y = ops.clip(flow[..., 1:] + np.arange(1, height + 1, dtype="f4")[:, None, None], 0, height + 1)
    column, row = ops.floor(x), ops.floor(y)
    first_row = (height + 3) * np.arange(batch, dtype="i4")[:, None, None]
    corner = (ops.cast(row[..., 0], "int32") + first_row) * (width + 3)
    corner += ops.cast(column[..., 0], "int32")
    x_fraction, y_fraction = x - column, y - row
    corner_weights = {
        0: (1 - x_fraction) * (1 - y_fraction),
        1: x_fraction * (1 - y_fraction),
        width + 3: (1 - x_fraction) * y_fraction,
        width + 4: x_fraction * y_fraction,
    }
    return sum(weight * ops.take(flat, corner + step, 0) for step, weight in corner_weights.items())


def _compute_strip_costs(first: Tensor, padded: Tensor) -> Tensor:
    """Gather a band of one matrix product of rows, which is faster than 49 small products."""
    _, height, width, channels = first.shape
    span, padded_width = 2 * SEARCH_RADIUS + 1, width + 2 * SEARCH_RADIUS
    rows = ops.concatenate([padded[:, row_lag : row_lag + height] for row_lag in range(span)], 2)
    products = ops.matmul(first / channels, ops.swapaxes(rows, 2, 3))
    x, row_lag, column_lag = np.indices((width, span, span), "i4")
    band = (x * span + row_lag) * padded_width + x + column_lag
    flat = ops.reshape(products, (-1, height, width * span * padded_width))
    return ops.take(flat, band.reshape(width, -1), 2)


def compute_cost_volume(first: Tensor, second: Tensor) -> Tensor:
    """Correlate two feature maps at 7 x 7 lags.

    Parameters
    ----------
    first, second : Tensor, shape (batch, height, width, channels)
        Features of frames a and b.

    Returns
    -------
    Tensor, shape (batch, height, width, 49)
        Channel mean of `first` times the shifted `second`; lags in row-major order.
    """
    padded = pad_spatial(second, SEARCH_RADIUS)
    strips = [
        _compute_strip_costs(
            first[:, :, strip], padded[:, :, strip.start : strip.stop + 2 * SEARCH_RADIUS]
        )
        for strip in split_range(first.shape[2], _STRIP_WIDTH)
    ]
    return ops.concatenate(strips, 2)


def extract_neighborhoods(flow: Tensor, size: int, mode: str = "constant") -> list[Tensor]:
    """Gather the square neighborhood of each cell of a flow.

    Parameters
    ----------
    flow : Tensor, shape (batch, height, width, 2)
        The flow.
    size : int
        Odd side of the neighborhood in cells.
    mode : str
        Padding mode of `keras.ops.pad`.

    Returns
    -------
    list of Tensor, shape (batch, height, width, size**2)
        Neighborhoods of u and of v, in row-major order.
    """
    one_hot_kernels = np.eye(size * size, dtype="f4").reshape(size, size, 1, -1)
    padded = pad_spatial(flow, size // 2, mode)
    return [ops.conv(padded[..., n : n + 1], one_hot_kernels) for n in range(2)]


def apply_local_convolution(
    neighborhoods: list[Tensor], distances: Tensor, scales: list[Tensor], offsets: list[Tensor]
) -> Tensor:
    """Average each neighborhood with the weights softmax(-distances**2).

    Parameters
    ----------
    neighborhoods : list of Tensor, shape (batch, height, width, size**2)
        From `extract_neighborhoods`.
    distances : Tensor, shape (batch, height, width, size**2)
        Predicted distance to each neighbor.
    scales, offsets : list of Tensor, shapes (1, 1, size**2, 1) and (1,)
        For u and v, the affine map that the published checkpoints apply before normalizing. Ones
        and a zero give a plain weighted mean.

    Returns
    -------
    Tensor, shape (batch, height, width, 2)
        The smoothed flow.
    """
    weights = ops.softmax(-distances * distances)
    max_weight = ops.stop_gradient(ops.max(weights, -1, keepdims=True))
    components = [
        ops.matmul(weights * values, scale[0, 0]) + max_weight * offset
        for values, scale, offset in zip(neighborhoods, scales, offsets, strict=True)
    ]
    return ops.concatenate(components, -1)


def upsample_features(x: Tensor, kernels: Tensor, mode: str = "constant") -> Tensor:
    """Double the resolution with a depthwise transposed convolution.

    Parameters
    ----------
    x : Tensor, shape (batch, height, width, channels)
        The input.
    kernels : Tensor, shape (4, 4, 1, channels)
        One kernel for each channel.
    mode : str
        Padding mode of `keras.ops.pad`.

    Returns
    -------
    Tensor, shape (batch, 2 height, 2 width, channels)
        The upsampled input.
    """
    diagonal = kernels * np.eye(kernels.shape[-1], dtype="f4")
    if mode == "constant":
        return ops.conv_transpose(x, diagonal, 2, "same")
    return ops.conv_transpose(pad_spatial(x, 1, mode), diagonal, 2, "same")[:, 2:-2, 2:-2]
