"""Training data and the training procedure of the window networks."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

import keras
import numpy as np
from keras import ops

from pivuq_lib.classical.correlation import (
    estimate_integer_shifts,
    extract_shifted_windows,
    extract_windows_at,
)
from pivuq_lib.core.arguments import validate_choice
from pivuq_lib.core.files import PathLike
from pivuq_lib.models.flipout import Conv2DFlipout, Tensor
from pivuq_lib.models.window import WINDOW_SIZE, prepare_inputs
from pivuq_lib.synthetic.camera import sample_log_uniform
from pivuq_lib.synthetic.morrell import sample_table_i_case
from pivuq_lib.synthetic.particles import particle_pair
from pivuq_lib.synthetic.scenes import generate_optics
from pivuq_lib.training.fitting import fit_model

BATCH_SIZE = 64
# The size of the training set, which weights the prior against the data: 32 epochs of 512 pairs.
TRAINING_WINDOW_COUNT = 2**18
DISTRIBUTIONS = ("table-i", "wide", "second-pass")
# Corners of 16 windows in a 128 px pair, with a margin for shifting them.
_TOP, _LEFT = (corner.ravel() for corner in np.mgrid[3:94:30, 3:94:30])


def _generate_pair_windows(distribution: str, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Generate one pair's windows and their displacements."""
    case = sample_table_i_case(rng)
    if distribution == "table-i" or rng.random() < 0.6:
        frames = case.render_pair(rng)
    else:
        optics = generate_optics(rng, rng.random() < 0.5)
        noise = sample_log_uniform(rng, 0.05, 1.5) * (rng.random() < 0.7)
        frames = particle_pair(case.create_flow(), (128, 128), replace(optics, noise=noise), rng)
    truth = case.create_flow()(_LEFT + (WINDOW_SIZE - 1) / 2, _TOP + (WINDOW_SIZE - 1) / 2)
    a, b = (extract_windows_at(frame, WINDOW_SIZE, _TOP, _LEFT) for frame in frames)
    if distribution == "second-pass":
        a, b, shift = extract_shifted_windows(
            frames, WINDOW_SIZE, _TOP, _LEFT, estimate_integer_shifts(a, b)
        )
        truth = truth - shift
    return a, b, truth.T.astype(np.float32)


def generate_windows(
    distribution: str, pair_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, ...]:
    """Generate 16 training windows from each of several synthetic pairs.

    Parameters
    ----------
    distribution : {"table-i", "wide", "second-pass"}
        "wide" gives other optics and noise to 40 % of the Table I pairs. "second-pass" does too,
        and offsets the windows by the integer displacement of a first pass.
    pair_count : int
        Number of pairs.
    rng : numpy.random.Generator
        Source of randomness.

    Returns
    -------
    a, b : ndarray, shape (16 pair_count, 32, 32)
        Windows of the first and the second frame.
    truth : ndarray, shape (16 pair_count, 2)
        Displacement between the windows in px.
    """
    examples = [_generate_pair_windows(distribution, rng) for _ in range(pair_count)]
    return tuple(map(np.concatenate, zip(*examples, strict=True)))


@lru_cache(1)
def _generate_epoch(
    epoch: int, name: str, pair_count: int, distribution: str, fine_tuning: bool, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Generate an epoch's inputs and targets at once, so that a batch mixes many pairs."""
    rng = np.random.default_rng((seed, epoch, DISTRIBUTIONS.index(distribution), fine_tuning))
    a, b, truth = generate_windows(distribution, pair_count, rng)
    order = rng.permutation(len(truth))
    return prepare_inputs(name, a, b)[order], truth[order]


class WindowDataset(keras.utils.PyDataset):
    """Shuffled batches of `generate_windows`, from new pairs in each epoch.

    Parameters
    ----------
    name : str
        Network name, which selects the inputs.
    pair_count : int
        Pairs per epoch.
    distribution : {"table-i", "wide", "second-pass"}
        As for `generate_windows`.
    fine_tuning : bool
        Generate pairs other than those of the first training run with this seed.
    seed : int
        Seed of the whole run.
    """

    def __init__(
        self,
        name: str,
        pair_count: int,
        distribution: str = "table-i",
        fine_tuning: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__()
        validate_choice("data", distribution, DISTRIBUTIONS)
        self.epoch, self.settings = 0, (name, pair_count, distribution, fine_tuning, seed)
        self.batch_count = math.ceil(pair_count * _TOP.size / BATCH_SIZE)

    def __len__(self) -> int:
        return self.batch_count

    def __getitem__(self, index: int) -> tuple[np.ndarray, ...]:
        batch = slice(index * BATCH_SIZE, (index + 1) * BATCH_SIZE)
        return tuple(array[batch] for array in _generate_epoch(self.epoch, *self.settings))


class _Trainer(keras.Model):
    """Add the prior's term to a network's loss, and select its batch normalization mode."""

    def __init__(self, network: keras.Model, kl_weight: float, use_batch_statistics: bool) -> None:
        super().__init__(name="trainer")
        self.network, self.built = network, True
        self.kl_weight, self.use_batch_statistics = kl_weight, use_batch_statistics

    def call(self, inputs: Tensor) -> Tensor:
        for layer in self.network.layers:
            if isinstance(layer, Conv2DFlipout):
                self.add_loss(self.kl_weight * layer.compute_divergence() / TRAINING_WINDOW_COUNT)
        return self.network(inputs, training=self.use_batch_statistics)


def train_network(
    network: keras.Model,
    dataset: WindowDataset,
    optimizer: keras.optimizers.Optimizer,
    loss: str | Callable[[Tensor, Tensor], Tensor],
    *,
    epoch_count: int,
    checkpoint_directory: PathLike,
    kl_weight: float = 1.0,
) -> np.ndarray:
    """Train a window network in place, resuming from the checkpoint if there is one.

    Parameters
    ----------
    network : keras.Model
        From `build_network` or `load_network`.
    dataset : WindowDataset
        The training data.
    optimizer : keras.optimizers.Optimizer
        A new optimizer, with its learning-rate schedule.
    loss : str or callable
        Negative log likelihood of the truth (n, 2), given the outputs (n, 2) or (n, 4).
    epoch_count : int
        Total number of epochs.
    checkpoint_directory : path-like
        As for `fit_model`.
    kl_weight : float
        Weight of a BCNN's KL divergence; 1 corresponds to Bayes' rule.

    Returns
    -------
    ndarray, shape (epoch_count,)
        RMS training error of each epoch in px.
    """
    settings = {
        "dataset": dataset.settings,
        "outputs": network.output_shape[-1],
        # Keras numbers the names of the optimizers in a process.
        "optimizer": optimizer.get_config() | {"name": type(optimizer).__name__},
        "epoch_count": epoch_count,
        "kl_weight": kl_weight,
    }
    # Batch statistics add noise to every output, so the last epochs use the moving averages.
    for use_batch_statistics, progress in ((True, 0.8), (False, 1)):
        trainer = _Trainer(network, kl_weight, use_batch_statistics)
        squared_error = keras.metrics.MeanMetricWrapper(
            lambda truth, output: ops.square(truth - output[:, :2]), "squared_error"
        )
        trainer.compile(optimizer, loss, metrics=[squared_error])
        history = fit_model(
            trainer,
            dataset,
            epoch_count=math.ceil(progress * epoch_count),
            checkpoint_directory=checkpoint_directory,
            settings=settings,
        )
    return np.sqrt(history["squared_error"])
