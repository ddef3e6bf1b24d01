import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from pivuq_lib.pipeline.diagnostics import estimate_deinterlacing_error, find_uniform_vectors


@given(st.integers(32, 70), st.integers(32, 70), st.integers(0, 2**32))
def test_uniform_vectors_match_morphological_gradient(height, width, seed):
    frame = np.float32(np.random.default_rng(seed).random((height, width)) < 0.01)
    ranges = cv2.morphologyEx(frame[::2, ::2], cv2.MORPH_GRADIENT, np.ones((9, 9), np.uint8))
    y, x = np.arange(height), np.arange(width)
    assert_array_equal(find_uniform_vectors(frame, x, y), ranges[np.ix_(y // 2, x // 2)] == 0)


@pytest.mark.parametrize("is_blended", [False, True])
def test_deinterlacing_error_applies_across_interpolated_lines(base, is_blended):
    patches = base[0].reshape(4, 64, 256)[..., :64].copy()
    assert not estimate_deinterlacing_error(patches).any()
    patches[:, 1:-1:2] = (
        (patches[:, :-2:2] + patches[:, 2::2]) / 2 if is_blended else patches[:, :-2:2]
    )
    assert_allclose(estimate_deinterlacing_error(patches).ravel(), [0, 0.3])
    assert_allclose(estimate_deinterlacing_error(patches.swapaxes(1, 2)).ravel(), [0.3, 0])
