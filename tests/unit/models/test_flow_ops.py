"""Each operation against a plain NumPy or SciPy version."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import ndimage

from pivuq_lib.models import flow_ops

sizes = st.tuples(st.integers(1, 3), st.integers(3, 9), st.integers(3, 70), st.integers(1, 5))


def sample_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("f4")


def shift_array(x, dy, dx):
    height, width = x.shape[1:3]
    padded = np.pad(x, [(0, 0), (3, 3), (3, 3), (0, 0)])
    return padded[:, 3 + dy :, 3 + dx :][:, :height, :width]


@given(sizes)
def test_warp_is_bilinear_with_zeros_outside(shape):
    features, flow = sample_normal(*shape), 3 * sample_normal(*shape[:3], 2, seed=1)
    actual = np.array(flow_ops.warp_features(features, flow))
    for n, channel in np.ndindex(shape[0], shape[3]):
        positions = np.indices(shape[1:3]) + flow[n].transpose(2, 0, 1)[::-1]
        expected = ndimage.map_coordinates(
            features[n, ..., channel], positions, order=1, mode="grid-constant"
        )
        assert_allclose(actual[n, ..., channel], expected, atol=1e-4)


@given(sizes)
def test_cost_volume_lags_are_row_major(shape):
    first, second = sample_normal(*shape), sample_normal(*shape, seed=1)
    expected = [(first * shift_array(second, i - 3, j - 3)).mean(-1) for i, j in np.ndindex(7, 7)]
    assert_allclose(flow_ops.compute_cost_volume(first, second), np.stack(expected, -1), atol=1e-5)


@pytest.mark.parametrize("size", [3, 5, 7])
def test_local_convolution_is_a_weighted_mean(size):
    flow, distances = sample_normal(2, 8, 9, 2), sample_normal(2, 8, 9, size * size, seed=1)
    weights = np.exp(-(distances**2))
    expected = sum(
        weights[..., [n]] * shift_array(flow, i - size // 2, j - size // 2)
        for n, (i, j) in enumerate(np.ndindex(size, size))
    )
    ones, zero = np.ones((1, 1, size * size, 1), "f4"), np.zeros(1, "f4")
    neighborhoods = flow_ops.extract_neighborhoods(flow, size)
    actual = flow_ops.apply_local_convolution(neighborhoods, distances, [ones] * 2, [zero] * 2)
    assert_allclose(actual, expected / weights.sum(-1, keepdims=True), atol=1e-5)


def test_upsampling_with_symmetric_padding_is_bilinear():
    x, tent = sample_normal(1, 4, 5, 2), np.outer([1, 3, 3, 1], [1, 3, 3, 1]).astype("f4") / 16
    actual = flow_ops.upsample_features(x, np.tile(tent[..., None, None], 2), "symmetric")
    expected = ndimage.zoom(x, (1, 2, 2, 1), order=1, mode="nearest", grid_mode=True)
    assert_allclose(actual, expected, atol=1e-5)
