"""The Flipout layer against TensorFlow Probability's."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
import tf_keras
from numpy.testing import assert_allclose

from pivuq_lib.models.flipout import Conv2DFlipout


@pytest.fixture(scope="module")
def equivalent_layers():
    keras.utils.set_random_seed(0)
    tf_keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    image = rng.normal(size=(1, 5, 5, 3)).astype("f")
    actual, expected = Conv2DFlipout(4, 3), tfp.layers.Convolution2DFlipout(4, 3)
    actual(image), expected(image)
    kernel, rho = rng.normal([[[[[0]]]], [[[[-1]]]]], 0.5, (2, 3, 3, 3, 4))
    for layer in (actual, expected):
        layer.set_weights([kernel, rho, np.arange(4.0)])
    return image, actual, expected


def test_divergence_matches_tfp(equivalent_layers):
    image, actual, expected = equivalent_layers
    expected(image)
    assert float(actual.compute_divergence()) == pytest.approx(
        float(sum(expected.losses)), rel=1e-5
    )


def test_output_mean_and_variance_match_tfp(equivalent_layers):
    image, *layers = equivalent_layers
    # A batch shares one perturbation, so it is the number of calls that sets the precision.
    batch = tf.constant(image.repeat(64, 0))
    actual, expected = (np.array([f(batch) for _ in range(2000)]) for f in map(tf.function, layers))
    assert_allclose(actual.mean((0, 1)), expected.mean((0, 1)), atol=0.1)
    assert_allclose(actual.var((0, 1)), expected.var((0, 1)), rtol=0.15)
    assert actual.var((0, 1)).mean() == pytest.approx(expected.var((0, 1)).mean(), rel=0.04)
    # The examples of a batch must have uncorrelated perturbations.
    assert actual.mean(1).var(0).mean() < 2 * actual.var((0, 1)).mean() / 64
