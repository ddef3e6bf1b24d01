"""The training mechanism of every network: Keras `fit`, resumable from a checkpoint."""

import ctypes
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops
from keras.optimizers.schedules import LearningRateSchedule

from pivuq_lib.core.files import PathLike, expand_path, write_atomically


class SeededDataset(keras.utils.PyDataset):
    """Generated batches, each a function of the seed, the epoch and the batch index alone.

    Parameters
    ----------
    generate_batch : callable
        Maps a `numpy.random.Generator` to one batch, `(inputs, targets)`.
    batch_count : int
        Batches per epoch.
    seed : int
        Seed of the whole run.
    **options
        `workers`, `use_multiprocessing` and `max_queue_size` of `keras.utils.PyDataset`.
    """

    def __init__(
        self, generate_batch: Callable[..., Any], batch_count: int, seed: int = 0, **options: Any
    ) -> None:
        super().__init__(**options)
        self.generate_batch, self.batch_count, self.seed = generate_batch, batch_count, seed
        # `fit_model` sets it: Keras calls a dataset's epoch hooks outside of epochs too.
        self.epoch = 0

    def __len__(self) -> int:
        return self.batch_count

    def __getitem__(self, index: int) -> Any:
        return self.generate_batch(np.random.default_rng((self.seed, self.epoch, index)))


class _TrapezoidalSchedule(LearningRateSchedule):
    """The minimum of a linear warm-up, the peak rate and a linear decay."""

    def __init__(self, peak_rate: float, step_count: int) -> None:
        self.peak_rate, self.step_count = peak_rate, step_count

    def __call__(self, step: Any) -> Any:
        progress = ops.minimum(ops.cast(step, "float32") / self.step_count, 1)
        ramps = ops.minimum(0.02 + progress / 0.01, 0.01 + (1 - progress) / 0.7)
        return self.peak_rate * ops.minimum(ramps, 1)

    def get_config(self) -> dict[str, Any]:
        return {"peak_rate": self.peak_rate, "step_count": self.step_count}


def create_schedule(peak_rate: float, step_count: int) -> LearningRateSchedule:
    """Create the learning-rate schedule of the shipped networks and the stored studies.

    The rate rises linearly over the first 1 % of the steps, is constant until 30 %, and then
    decays linearly.

    Parameters
    ----------
    peak_rate : float
        The highest learning rate. The schedule starts at 2 % of it and ends at 1 %.
    step_count : int
        Optimizer steps of the whole run.

    Returns
    -------
    keras.optimizers.schedules.LearningRateSchedule
        The `learning_rate` of an optimizer.
    """
    return _TrapezoidalSchedule(peak_rate, step_count)


def fit_model(
    model: keras.Model,
    dataset: keras.utils.PyDataset,
    *,
    epoch_count: int,
    checkpoint_directory: PathLike,
    settings: dict[str, Any],
    callbacks: Sequence[keras.callbacks.Callback] = (),
) -> dict[str, np.ndarray]:
    """Train up to `epoch_count`, resuming from the checkpoint if there is one.

    A checkpoint is written after each epoch. Unlike `keras.callbacks.BackupAndRestore`, it is
    atomic and includes the random generators' states, so a resumed run equals an uninterrupted one.

    Parameters
    ----------
    model : keras.Model
        A compiled model, which is trained in place.
    dataset : keras.utils.PyDataset
        The training data, such as a `SeededDataset`. Its attribute `epoch` is set in each epoch.
    epoch_count : int
        Total number of epochs, including those in the checkpoint.
    checkpoint_directory : path-like
        Directory of `checkpoint.npz`; created if it does not exist.
    settings : dict
        JSON-serializable values that identify the run. Include `epoch_count` if the
        learning-rate schedule depends on it.
    callbacks : sequence of keras.callbacks.Callback
        Further callbacks. Entries that they add to an epoch's logs enter the history.

    Returns
    -------
    dict of str to ndarray, shape (epoch_count, ...)
        The loss and each metric by epoch, including the epochs of earlier calls.

    Raises
    ------
    ValueError
        If the checkpoint was written with other `settings`.
    """
    path = expand_path(checkpoint_directory) / "checkpoint.npz"
    serialized_settings = json.dumps(settings, sort_keys=True)
    # Left to `fit`, this would start the dataset's workers and shift the order of the batches.
    model._symbolic_build(data_batch=dataset[0])
    variables = model.trainable_variables + model.non_trainable_variables
    variables += model.optimizer.variables
    history = _restore_checkpoint(path, serialized_settings, variables) if path.exists() else []
    path.parent.mkdir(parents=True, exist_ok=True)

    def save_checkpoint(epoch: int, logs: dict[str, Any]) -> None:
        history.append({name: np.asarray(value).tolist() for name, value in logs.items()})
        arrays = [variable.numpy() for variable in variables]
        with write_atomically(path) as temporary_path:
            np.savez(
                temporary_path, *arrays, history=json.dumps(history), settings=serialized_settings
            )

    if len(history) < epoch_count:
        checkpointing = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda epoch, logs: setattr(dataset, "epoch", epoch),
            on_train_batch_end=lambda batch, logs: _restore_allocator_thresholds(),
            on_epoch_end=save_checkpoint,
        )
        model.fit(
            dataset,
            initial_epoch=len(history),
            epochs=epoch_count,
            callbacks=[*callbacks, checkpointing],
            shuffle=False,
            verbose=0,
        )
    return {name: np.array([logs[name] for logs in history]) for name in history[0]}


def _restore_allocator_thresholds() -> None:
    """Restore the thresholds that glibc adapts to for large arrays.

    TensorFlow's generator dataset fixes them at 128 kB for the whole process. Every tensor
    then causes page faults, which slows training and all later work.
    """
    if sys.platform == "linux" and keras.backend.backend() == "tensorflow":
        libc = ctypes.CDLL(None)
        libc.mallopt(-1, 2**26)  # M_TRIM_THRESHOLD
        libc.mallopt(-3, 2**25)  # M_MMAP_THRESHOLD


def _restore_checkpoint(
    path: Path, serialized_settings: str, variables: list[keras.Variable]
) -> list[dict[str, Any]]:
    """Assign the stored values to `variables`, and return the logs of the completed epochs."""
    with np.load(path) as checkpoint:
        if str(checkpoint["settings"]) != serialized_settings:
            raise ValueError(
                f"{path} was written with the settings {checkpoint['settings']}; "
                "repeat them or choose another checkpoint directory"
            )
        for index, variable in enumerate(variables):
            variable.assign(checkpoint[f"arr_{index}"])
        return list(json.loads(str(checkpoint["history"])))
