"""The loss and the training procedure of LiteFlowNet, end to end or in stages."""

from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from pivuq_lib.core.files import PathLike
from pivuq_lib.models.flipout import Tensor
from pivuq_lib.models.liteflownet import (
    LiteFlowNet,
    LiteFlowNetConfig,
    get_cell_size,
    prepare_inputs,
)
from pivuq_lib.synthetic.dense import ExampleSource, generate_example
from pivuq_lib.training.fitting import SeededDataset, fit_model

STEPS_PER_EPOCH = 20


class TrainingConfig(NamedTuple):
    """Settings of a training run.

    Attributes
    ----------
    epoch_count, batch_size, crop_size : int
        Number of epochs of `STEPS_PER_EPOCH` steps, pairs per step, and their side in px.
    coarse_weight : float
        Loss weight of each level relative to the next finer one.
    staged : bool
        Add one level at a time, and give each stage twice the epochs of the preceding one.
    seed : int
        Seed of the initialization, the dropout and the data.
    source_name : str
        Identifies the data, so that a checkpoint is not resumed on other data.
    """

    epoch_count: int
    batch_size: int = 2
    crop_size: int = 64
    coarse_weight: float = 1.0
    staged: bool = False
    seed: int = 0
    source_name: str = "fluid"

    def find_stage(self, epoch: int, level_count: int) -> tuple[int, range]:
        """Find the training stage of an epoch.

        Parameters
        ----------
        epoch, level_count : int
            Zero-based epoch, and the network's number of decoded levels.

        Returns
        -------
        active_count : int
            Number of levels, from the coarsest, that enter the loss.
        epochs : range
            The stage's epochs.
        """
        if not self.staged:
            return level_count, range(self.epoch_count)
        fractions = (2 ** np.arange(level_count + 1) - 1) / (2**level_count - 1)
        starts = np.round(self.epoch_count * fractions).astype(int)
        active_count = int(np.searchsorted(starts, epoch, "right"))
        return active_count, range(starts[active_count - 1], starts[active_count])

    def compute_level_weights(self, active_count: int, level_count: int) -> np.ndarray:
        """Compute each level's loss weight.

        Parameters
        ----------
        active_count, level_count : int
            Number of levels that enter the loss, and of all decoded levels.

        Returns
        -------
        ndarray, shape (level_count,)
            Weights with a sum of 1, coarsest first.
        """
        weights = float(self.coarse_weight) ** np.arange(active_count)[::-1]
        return np.pad(weights / weights.sum(), (0, level_count - active_count))


def compute_level_errors(level: int, truth: Tensor, flows: list[Tensor]) -> Tensor:
    """Compute the mean end-point error of flows against the truth averaged over a level's cells.

    Parameters
    ----------
    level : int
        Pyramid level of the flows.
    truth : Tensor, shape (batch, height, width, 3)
        Components u and v in px, and 1 where they are defined or else 0.
    flows : list of Tensor, shape (batch, rows, columns, 2)
        Flows in px, such as those after M, S and R.

    Returns
    -------
    Tensor, shape (len(flows),)
        Errors in px.
    """
    pooled = ops.average_pool(truth, get_cell_size(level), get_cell_size(level))
    valid = ops.floor(pooled[..., 2] + 1e-3)
    # The constant keeps the gradient of the square root finite.
    lengths = ops.sqrt(ops.sum(ops.square(ops.stack(flows) - pooled[..., :2]), -1) + 1e-5)
    return ops.sum(valid * lengths, (1, 2, 3)) / ops.maximum(ops.sum(valid), 1)


class _EpochMedian(keras.metrics.Metric):
    """The median over an epoch's steps, which a few mismatched pairs cannot dominate."""

    def __init__(self, name: str) -> None:
        super().__init__(name=name)
        self.values = self.add_variable((STEPS_PER_EPOCH,), "zeros")

    def update_state(self, value: Tensor) -> None:
        self.values.assign(ops.concatenate([self.values[1:], value[None]]))

    def result(self) -> Tensor:
        return ops.median(self.values)


class _Trainer(keras.Model):
    """Combine the levels' errors into one loss, and track each level's final error."""

    def __init__(self, network: LiteFlowNet, batch_size: int) -> None:
        super().__init__(name="trainer")
        self.network, self.batch_size, self.built = network, batch_size, True
        self.level_weights = self.add_weight((len(network.decoder),), "ones", trainable=False)
        self.level_errors = [_EpochMedian(f"level_{n}") for n in network.config.levels]

    def call(self, pairs: Tensor, training: bool = False) -> list[Tensor]:
        # The network needs a static batch size, which TensorFlow's `fit` discards.
        pairs = ops.reshape(pairs, (self.batch_size, *pairs.shape[1:]))
        return list(self.network(pairs, training=training))

    def compute_loss(self, x: Any, y: Any, y_pred: Any, *_: Any, **__: Any) -> Tensor:
        loss = 0
        for index, level in enumerate(self.network.config.levels):
            errors = compute_level_errors(level, y, y_pred[3 * index : 3 * index + 3])
            self.level_errors[index].update_state(errors[-1])
            loss += self.level_weights[index] * ops.sum(errors)
        return loss


def _copy_coarser_weights(network: LiteFlowNet, index: int) -> None:
    """Initialize decoder level `index` from the preceding one, wherever the shapes match."""
    for coarse, fine in zip(network.decoder[index - 1], network.decoder[index], strict=True):
        for source, target in zip(coarse.trunk + coarse.head, fine.trunk + fine.head, strict=False):
            if source.kernel.shape == target.kernel.shape:
                target.set_weights(source.get_weights())


def train_network(
    config: LiteFlowNetConfig,
    training: TrainingConfig,
    optimizer: keras.optimizers.Optimizer,
    schedule: keras.optimizers.schedules.LearningRateSchedule,
    checkpoint_directory: PathLike,
    source: ExampleSource = generate_example,
) -> tuple[LiteFlowNet, np.ndarray]:
    """Train a new network, resuming from the checkpoint if there is one.

    Parameters
    ----------
    config : LiteFlowNetConfig
        The architecture.
    training : TrainingConfig
        Settings of the run.
    optimizer : keras.optimizers.Optimizer
        A new optimizer, whose learning rate is set from `schedule` in each epoch.
    schedule : keras.optimizers.schedules.LearningRateSchedule
        Learning rate over all steps of the run. A staged run compresses it into each stage.
    checkpoint_directory : path-like
        As for `fit_model`.
    source : callable
        Maps a random generator and a size in px to an `Example`.

    Returns
    -------
    network : LiteFlowNet
        The trained network.
    history : ndarray, shape (epoch_count, level_count)
        Median over each epoch's steps of the error after module R in px, coarsest level first.
    """
    keras.utils.set_random_seed(training.seed)
    trainer, level_count = _Trainer(LiteFlowNet(config), training.batch_size), len(config.levels)
    if training.crop_size % (step := get_cell_size(config.coarsest)) or training.crop_size < 64:
        raise ValueError(f"crop must be >= 64 and a multiple of {step}; got {training.crop_size}")
    trainer.compile(optimizer)

    def generate_batch(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        inputs, targets = [], []
        for a, b, flow, mask in (
            source(rng, training.crop_size) for _ in range(training.batch_size)
        ):
            valid = np.isfinite(flow).all(0) & (True if mask is None else ~mask)
            inputs.append(prepare_inputs(config, a, b, mask))
            targets.append(np.dstack([*np.where(valid, flow, 0), valid]))
        return np.stack(inputs), np.stack(targets, dtype=np.float32)

    def begin_epoch(epoch: int, logs: Any) -> None:
        active_count, epochs = training.find_stage(epoch, level_count)
        if training.staged and epoch == epochs.start and active_count > 1:
            _copy_coarser_weights(trainer.network, active_count - 1)
        trainer.level_weights.assign(training.compute_level_weights(active_count, level_count))
        progress = (epoch - epochs.start + 0.5) / len(epochs)
        optimizer.learning_rate = schedule(progress * training.epoch_count * STEPS_PER_EPOCH)

    history = fit_model(
        trainer,
        SeededDataset(generate_batch, STEPS_PER_EPOCH, training.seed),
        epoch_count=training.epoch_count,
        checkpoint_directory=checkpoint_directory,
        settings=config._asdict() | training._asdict() | {"schedule": schedule.get_config()},
        callbacks=[keras.callbacks.LambdaCallback(on_epoch_begin=begin_epoch)],
    )
    return trainer.network, np.stack([history[metric.name] for metric in trainer.level_errors], 1)
