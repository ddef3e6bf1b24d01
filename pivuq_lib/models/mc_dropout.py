"""Monte Carlo dropout with a LiteFlowNet on frames of any size, and its conversion to sigma."""

from threading import Lock
from typing import NamedTuple

import cv2
import keras
import numpy as np
from keras import ops

from pivuq_lib.core.threads import iterate_tiles, split_range
from pivuq_lib.kernels.interpolation import shift_flow_anchor
from pivuq_lib.models.liteflownet import LiteFlowNet, get_cell_size, prepare_inputs, tile_pyramid

DEFAULT_SAMPLE_COUNT = 8
TILE_SIZE = 704  # px
HALO_CELLS = 12  # cells of the coarsest level
POOLING_SIGMA = 4  # px; spatial averaging stabilizes a variance from few samples
CORRELATION_LAGS = (1, 2, 4, 6, 8, 12, 16, 24, 32)  # px
_MAX_BATCH_PIXELS = 2**18
# A series measures on several threads, and a network has one stream of dropout masks.
_NETWORK_LOCK = Lock()


def _compute_moments(network: LiteFlowNet, inputs: np.ndarray, sample_count: int) -> np.ndarray:
    """Return the samples' mean and standard deviation of u and v, (rows, columns, 4), in px."""
    pyramid = network.encode(ops.convert_to_tensor(inputs[None]))
    total = squares = 0.0
    for batch in split_range(sample_count, max(_MAX_BATCH_PIXELS // inputs[0, ..., 0].size, 2)):
        outputs = network.decode(tile_pyramid(pyramid, batch.stop - batch.start), sample_count > 1)
        flows = ops.convert_to_numpy(outputs[-1]).astype(float)
        total, squares = total + flows.sum(0), squares + (flows * flows).sum(0)
    variance = np.maximum(squares - total * total / sample_count, 0) / max(sample_count - 1, 1)
    return np.dstack([total / sample_count, np.sqrt(variance)]).astype(np.float32)


def estimate_dense_flow(
    network: LiteFlowNet,
    a: np.ndarray,
    b: np.ndarray,
    mask: np.ndarray | None = None,
    sample_count: int = DEFAULT_SAMPLE_COUNT,
    seed: int = 0,
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the flow at every pixel as the mean of dropout samples.

    Parameters
    ----------
    network : LiteFlowNet
        The network.
    a, b : ndarray, shape (height, width)
        The frames.
    mask : ndarray of bool, shape (height, width), optional
        True at excluded pixels.
    sample_count : int
        Number of samples. With 1, or a network without dropout, the pass is deterministic.
    seed : int
        Seed of the dropout masks.

    Returns
    -------
    flow : ndarray, shape (2, height, width)
        Mean of the midpoint displacement in px.
    spread : ndarray, shape (2, height, width)
        Its standard deviation over the samples in px.
    """
    config, rng = network.config, np.random.default_rng(seed)
    sample_count = 1 if config.dropout == "none" else sample_count
    step = get_cell_size(config.coarsest)
    inputs, result = prepare_inputs(config, a, b, mask), np.empty((4, *a.shape), np.float32)
    for tile_index, padded_index, inner_index in iterate_tiles(
        a.shape, TILE_SIZE, HALO_CELLS * step
    ):
        tile = inputs[:, *padded_index]
        tile = np.pad(tile, [(0, 0), *((0, -length % step) for length in tile.shape[1:3]), (0, 0)])
        with _NETWORK_LOCK:
            for module in keras.tree.flatten(network.decoder):
                if module.dropout.rate:
                    module.dropout.seed_generator.state.assign(rng.integers(2**30, size=2))
            moments = _compute_moments(network, tile, sample_count)
        layers = cv2.resize(moments, tile.shape[2:0:-1], interpolation=cv2.INTER_CUBIC)
        layers = np.moveaxis(layers, -1, 0)
        result[:, *tile_index] = shift_flow_anchor(layers[:2], 0.5, layers)[:, *inner_index]
    return result[:2], abs(result[2:])


def blur_gaussian(layer: np.ndarray, sigma: float) -> np.ndarray:
    """Smooth an image with a Gaussian filter.

    Parameters
    ----------
    layer : ndarray, shape (height, width)
        The image.
    sigma : float
        Standard deviation of the filter in px.

    Returns
    -------
    ndarray, shape (height, width)
        The smoothed image.
    """
    return cv2.GaussianBlur(layer, (0, 0), sigma)


def pool_spread(spread: np.ndarray) -> np.ndarray:
    """Compute the local RMS over a Gaussian of `POOLING_SIGMA`.

    Parameters
    ----------
    spread : ndarray, shape (2, height, width)
        Standard deviation of the dropout samples in px.

    Returns
    -------
    ndarray, shape (2, height, width)
        The pooled spread in px.
    """
    return np.stack(
        [
            np.sqrt(blur_gaussian(component * component, POOLING_SIGMA) + 1e-12)
            for component in spread
        ]
    )


def compute_roughness(flow: np.ndarray) -> np.ndarray:
    """Compute the local RMS of a flow's high-pass component, an error that dropout misses.

    Parameters
    ----------
    flow : ndarray, shape (2, height, width)
        Displacements in px.

    Returns
    -------
    ndarray, shape (2, height, width)
        The roughness in px.
    """
    return pool_spread(np.stack([component - blur_gaussian(component, 3) for component in flow]))


class SigmaLaw(NamedTuple):
    """A power law from spread and roughness to sigma, as fitted in chapter 10.

    Attributes
    ----------
    gain, spread_power, roughness_power : float
        The law's factor and exponents.
    transverse, longitudinal : list of float
        Spatial correlation of the errors at the `CORRELATION_LAGS`.
    """

    gain: float
    spread_power: float
    roughness_power: float
    transverse: list[float]
    longitudinal: list[float]

    def compute_sigma(self, flow: np.ndarray, spread: np.ndarray) -> np.ndarray:
        """Evaluate the law.

        Parameters
        ----------
        flow, spread : ndarray, shape (2, height, width)
            From `estimate_dense_flow`, in px.

        Returns
        -------
        ndarray, shape (2, height, width)
            Sigma in px.
        """
        spread_term = self.gain * pool_spread(spread) ** self.spread_power
        return np.asarray(spread_term * compute_roughness(flow) ** self.roughness_power)
