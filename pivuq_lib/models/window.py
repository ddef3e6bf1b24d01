"""The six networks of Morrell et al. (2021): a 32 px window pair in, (u, v) in px out.

A name such as "cm-iw-bcnn" gives the inputs (correlation map, interrogation windows)
and says whether the weights are Gaussian.
"""

from functools import cache
from threading import Lock
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers, ops

from pivuq_lib.classical.correlation import compute_correlation_maps
from pivuq_lib.core.files import PathLike
from pivuq_lib.core.measurement import SIGMA_PER_SCALE
from pivuq_lib.io.weights import read_weights, write_weights
from pivuq_lib.models.flipout import Conv2DFlipout

WINDOW_SIZE, LAYER_COUNT, FILTER_COUNT = 32, 13, 16
CHANNEL_COUNTS = {"iw": 2, "cm-iw": 3, "cm": 1}
DEFAULT_SAMPLE_COUNT = 64
_BATCH_SIZE = 128
# A series measures on several threads, which share one compiled network.
_INFERENCE_LOCK = Lock()


def prepare_inputs(name: str, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Convert window pairs to a network's input.

    Parameters
    ----------
    name : str
        Network name, such as "cm-iw-bcnn".
    a, b : ndarray, shape (n, 32, 32)
        Windows of the first and the second frame.

    Returns
    -------
    ndarray, shape (n, 32, 32, channels)
        The correlation map, the standardized windows, or both.
    """
    channels = [compute_correlation_maps(a, b)] if name.startswith("cm") else []
    for windows in (a, b) if "iw" in name else ():
        centered = windows - windows.mean((1, 2), keepdims=True)
        channels.append(centered / (centered.std((1, 2), keepdims=True) + 1e-12))
    return np.stack(channels, -1, dtype=np.float32)


def build_network(name: str, learned_noise: bool = False) -> keras.Model:
    """Build an untrained network.

    Parameters
    ----------
    name : str
        "iw", "cm-iw" or "cm", followed by "-cnn" or "-bcnn".
    learned_noise : bool
        Add two outputs: the log scales of Student-t errors of u and v.

    Returns
    -------
    keras.Model
        Maps `prepare_inputs` to (n, 2) or (n, 4) outputs; the first two are u and v in px.
    """
    inputs, _, kind = name.rpartition("-")
    if inputs not in CHANNEL_COUNTS or kind not in ("cnn", "bcnn"):
        raise ValueError(f"name must be iw, cm-iw or cm, followed by -cnn or -bcnn; got {name!r}")
    convolution = Conv2DFlipout if kind == "bcnn" else layers.Conv2D
    x = windows = keras.Input((WINDOW_SIZE, WINDOW_SIZE, CHANNEL_COUNTS[inputs]))
    for _ in range(LAYER_COUNT):
        x = layers.BatchNormalization(momentum=0.98)(layers.ReLU()(convolution(FILTER_COUNT, 3)(x)))
    head = convolution(4 if learned_noise else 2, WINDOW_SIZE - 2 * LAYER_COUNT)
    outputs = layers.Flatten()(head(x))
    # At the default initialization scale, the first outputs would be several px.
    head.kernel.assign(0.1 * head.kernel)
    return keras.Model(windows, outputs, name=name)


def get_convolutions(network: keras.Model) -> list[layers.Layer]:
    """List a network's convolutional layers.

    Parameters
    ----------
    network : keras.Model
        A window network.

    Returns
    -------
    list of keras.layers.Layer
        The layers, from input to output.
    """
    return [layer for layer in network.layers if hasattr(layer, "kernel")]


def save_network(network: keras.Model, path: PathLike, provenance: dict[str, Any]) -> None:
    """Save a network for `analyze(weights=path)`.

    Parameters
    ----------
    network : keras.Model
        A window network.
    path : path-like
        Output .npz file.
    provenance : dict
        JSON-serializable record of the training run.
    """
    record = provenance | {"network": network.name, "outputs": network.output_shape[-1]}
    write_weights(path, {f"arr_{n}": x for n, x in enumerate(network.get_weights())}, record)


def load_network(name: str, weights: PathLike = "paper") -> keras.Model:
    """Load a shipped or a saved network.

    Parameters
    ----------
    name : str
        Network name.
    weights : str or path-like
        Variant of the shipped weights, or a file.

    Returns
    -------
    keras.Model
        The network, with its provenance in the attribute `record`.
    """
    arrays, record = read_weights(name, weights)
    network = build_network(name, learned_noise=record["outputs"] == 4)
    network.set_weights([arrays[f"arr_{n}"] for n in range(len(arrays))])
    network.record = record
    return network


class Prediction(NamedTuple):
    """Displacement and two components of sigma, each (n, 2) in px; zero if not modeled."""

    mean: np.ndarray
    weight_sigma: np.ndarray
    noise_sigma: np.ndarray

    @property
    def sigma(self) -> np.ndarray:
        """Combine both components of sigma.

        Returns
        -------
        ndarray, shape (n, 2)
            Total standard deviation in px.
        """
        return np.asarray(np.hypot(self.weight_sigma, self.noise_sigma))


@cache
def _get_inference_network(channels: int, outputs: int) -> keras.Model:
    """Return a network of plain convolutions, to which each weight sample is assigned in turn."""
    hidden = [layers.Conv2D(FILTER_COUNT, 3, activation="relu") for _ in range(LAYER_COUNT)]
    head = layers.Conv2D(outputs, WINDOW_SIZE - 2 * LAYER_COUNT)
    return keras.Sequential([keras.Input((WINDOW_SIZE, WINDOW_SIZE, channels)), *hidden, head])


def _sample_folded_weights(
    network: keras.Model, sample_count: int, seed: int
) -> list[list[np.ndarray]]:
    """Sample kernels and biases, with the preceding batch normalization folded into each."""
    rng, to_numpy = np.random.default_rng(seed), ops.convert_to_numpy
    norms = [layer for layer in network.layers if isinstance(layer, layers.BatchNormalization)]
    weights = []
    for layer, norm in zip(get_convolutions(network), [None, *norms], strict=True):
        kernel, bias = to_numpy(layer.kernel)[None], to_numpy(layer.bias)[None]
        if isinstance(layer, Conv2DFlipout):
            noise = rng.standard_normal((sample_count, *kernel.shape[1:]), np.float32)
            kernel, bias = kernel + to_numpy(layer.std) * noise, bias.repeat(sample_count, 0)
        if norm is not None:
            gamma, beta, mean, variance = norm.get_weights()
            gain = gamma / np.sqrt(variance + norm.epsilon)
            # Exact, because no convolution is padded.
            bias = bias + np.einsum("dyxio,i->do", kernel, beta - gain * mean)
            kernel = kernel * gain[:, None]
        weights += [kernel, bias]
    return [list(sample) for sample in zip(*weights, strict=True)]


def sample_outputs(
    network: keras.Model,
    inputs: np.ndarray,
    sample_count: int = DEFAULT_SAMPLE_COUNT,
    seed: int = 0,
) -> np.ndarray:
    """Evaluate a network for samples of its weights; all inputs share each sample.

    Parameters
    ----------
    network : keras.Model
        A window network.
    inputs : ndarray, shape (n, 32, 32, channels)
        From `prepare_inputs`.
    sample_count, seed : int
        Number and seed of the weight samples. A CNN has one sample.

    Returns
    -------
    ndarray, shape (sample_count, n, outputs)
        The network's outputs.
    """
    inference_network = _get_inference_network(inputs.shape[-1], network.output_shape[-1])
    # Batches of equal size: oneDNN is much slower on a batch of one than on a full batch.
    batches = np.array_split(inputs, -(-len(inputs) // _BATCH_SIZE))
    outputs = []
    with _INFERENCE_LOCK:
        for weights in _sample_folded_weights(network, sample_count, seed):
            inference_network.set_weights(weights)
            outputs.append(
                np.concatenate([inference_network.predict_on_batch(batch) for batch in batches])
            )
    return np.array(outputs)[:, :, 0, 0]


def predict_displacements(
    network: keras.Model,
    a: np.ndarray,
    b: np.ndarray,
    sample_count: int = DEFAULT_SAMPLE_COUNT,
    seed: int = 0,
) -> Prediction:
    """Predict the displacement of window pairs.

    Parameters
    ----------
    network : keras.Model
        A window network.
    a, b : ndarray, shape (n, 32, 32)
        Windows of the first and the second frame.
    sample_count, seed : int
        Number and seed of the weight samples.

    Returns
    -------
    Prediction
        Mean and standard deviations in px.
    """
    outputs = sample_outputs(network, prepare_inputs(network.name, a, b), sample_count, seed)
    flow = outputs[..., :2]
    noise = SIGMA_PER_SCALE * np.exp(outputs[..., 2:]) if outputs.shape[-1] == 4 else 0 * flow
    spread = flow.std(0, ddof=int(len(flow) > 1))
    return Prediction(flow.mean(0), spread, np.sqrt(np.mean(noise**2, 0)))
