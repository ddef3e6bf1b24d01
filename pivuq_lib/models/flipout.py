"""A convolution with Gaussian weights, sampled by Flipout (Wen et al. 2018)."""

from typing import Any

import keras
from keras import ops

Tensor = Any


def compute_prior_divergence(mean: Tensor, std: Tensor) -> Tensor:
    """Compute the KL divergence of independent Gaussian weights from a standard normal prior.

    Parameters
    ----------
    mean, std : Tensor
        Mean and standard deviation of each weight, of one shape.

    Returns
    -------
    Tensor
        The scalar sum over all weights, in nats.
    """
    return ops.sum((ops.square(std) + ops.square(mean) - 1) / 2 - ops.log(std))


class Conv2DFlipout(keras.layers.Layer):
    """Unpadded convolution with a Gaussian kernel and a point-estimate bias, initialized as in TFP.

    One kernel perturbation is shared by a batch. Random signs on each example's input and output
    channels decorrelate the examples' perturbations.

    Parameters
    ----------
    filters, size : int
        Number of output channels, and kernel size in px.
    **options
        Arguments of `keras.layers.Layer`.
    """

    def __init__(self, filters: int, size: int, **options: Any) -> None:
        super().__init__(**options)
        self.filters, self.size = filters, size
        self.seed = keras.random.SeedGenerator()

    def build(self, input_shape: tuple[int, ...]) -> None:
        """Create the weights.

        Parameters
        ----------
        input_shape : tuple of int
            Shape (batch, height, width, channels) of the input.
        """
        shape, initializers = (
            (self.size, self.size, input_shape[-1], self.filters),
            keras.initializers,
        )
        self.kernel = self.add_weight(shape, initializers.RandomNormal(0, 0.1), name="kernel")
        self.rho = self.add_weight(shape, initializers.RandomNormal(-3, 0.1), name="rho")
        self.bias = self.add_weight(shape[-1:], "zeros", name="bias")

    @property
    def std(self) -> Tensor:
        """Compute the standard deviation of each kernel weight.

        Returns
        -------
        Tensor, shape (size, size, channels, filters)
            The softplus of `rho`.
        """
        return ops.softplus(self.rho)

    def compute_divergence(self) -> Tensor:
        """Compute the kernel's KL divergence from its prior.

        Returns
        -------
        Tensor
            A scalar in nats.
        """
        return compute_prior_divergence(self.kernel, self.std)

    def _sample_signs(self, batch_size: Any, channels: int) -> Tensor:
        """Sample -1 or 1 for each example and channel."""
        uniform = keras.random.uniform((batch_size, 1, 1, channels), seed=self.seed)
        return ops.cast(ops.where(uniform < 0.5, -1, 1), self.compute_dtype)

    def call(self, x: Tensor) -> Tensor:
        """Convolve each example with its own sample of the kernel.

        Parameters
        ----------
        x : Tensor, shape (batch, height, width, channels)
            The input.

        Returns
        -------
        Tensor, shape (batch, height - size + 1, width - size + 1, filters)
            The output.
        """
        noise = keras.random.normal(self.rho.shape, dtype=self.compute_dtype, seed=self.seed)
        batch_size = ops.shape(x)[0]
        perturbed = ops.conv(x * self._sample_signs(batch_size, x.shape[-1]), self.std * noise)
        return (
            ops.conv(x, self.kernel)
            + self.bias
            + perturbed * self._sample_signs(batch_size, self.filters)
        )
