import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

from pivuq_lib.training.fitting import SeededDataset, create_schedule, fit_model

EPOCH_COUNT, BATCH_COUNT = 4, 5


def generate_batch(rng):
    inputs = rng.normal(size=(8, 3)).astype(np.float32)
    return inputs, inputs.sum(1, keepdims=True)


def fit_regression(checkpoint_directory, seed=0, callbacks=(), **options):
    keras.utils.set_random_seed(seed)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dropout(0.1), keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(create_schedule(0.2, EPOCH_COUNT * BATCH_COUNT)), "mse")
    history = fit_model(
        model,
        SeededDataset(generate_batch, BATCH_COUNT, seed, **options),
        epoch_count=EPOCH_COUNT,
        checkpoint_directory=checkpoint_directory,
        settings={"seed": seed, "shape": (8, 3)},
        callbacks=callbacks,
    )
    return model.get_weights()[0], history["loss"]


def interrupt_third_epoch(epoch, logs):
    if epoch == 2:
        raise KeyboardInterrupt


@pytest.mark.parametrize("workers", [1, 2])
def test_resumed_run_equals_uninterrupted_run(tmp_path, workers):
    expected_kernel, expected_loss = fit_regression(tmp_path / "uninterrupted")
    assert expected_loss.shape == (EPOCH_COUNT,)
    assert expected_loss[-1] < expected_loss[0] / 2
    interruption = keras.callbacks.LambdaCallback(on_epoch_end=interrupt_third_epoch)
    with pytest.raises(KeyboardInterrupt):
        fit_regression(tmp_path / "resumed", callbacks=[interruption], workers=workers)
    # The second call finds the run complete.
    for _ in range(2):
        kernel, loss = fit_regression(tmp_path / "resumed", workers=workers)
        np.testing.assert_array_equal(kernel, expected_kernel)
        np.testing.assert_array_equal(loss, expected_loss)


def test_checkpoint_of_other_settings_is_rejected(tmp_path):
    fit_regression(tmp_path)
    with pytest.raises(ValueError, match='"seed": 0'):
        fit_regression(tmp_path, seed=1)


def test_dataset_batches_differ_by_epoch_and_index():
    dataset = SeededDataset(lambda rng: rng.random(), 2)
    first_epoch = [dataset[0], dataset[1]]
    assert dataset[0] == first_epoch[0]
    dataset.epoch = 1
    assert len({*first_epoch, dataset[0], dataset[1]}) == 4


def test_schedule_warms_up_holds_and_decays_linearly():
    schedule = create_schedule(2.0, 1000)
    rates = [float(schedule(step)) for step in (0, 5, 10, 300, 650, 1000, 2000)]
    assert rates == pytest.approx([0.04, 1.04, 2.0, 2.0, 1.02, 0.02, 0.02], rel=1e-4)


def test_fit_trains_on_each_epochs_own_batches(tmp_path):
    # With zero weights and a zero learning rate, the loss depends on the targets alone.
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    dataset = SeededDataset(generate_batch, BATCH_COUNT)
    history = fit_model(
        model, dataset, epoch_count=EPOCH_COUNT, checkpoint_directory=tmp_path, settings={}
    )
    for dataset.epoch, loss in enumerate(history["loss"]):
        targets = [dataset[index][1] for index in range(BATCH_COUNT)]
        assert loss == pytest.approx(np.mean(np.square(targets)), rel=1e-5)


@pytest.mark.release
def test_training_tests_pass_on_jax():
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not release", Path(__file__).parent]
    subprocess.run(command, env=os.environ | {"KERAS_BACKEND": "jax"}, check=True)


@pytest.mark.skipif(
    (sys.platform, keras.backend.backend()) != ("linux", "tensorflow"),
    reason="specific to TensorFlow with glibc",
)
def test_training_leaves_freed_memory_reusable(tmp_path):
    import resource

    fit_regression(tmp_path)
    for _ in range(3):
        fault_count = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        arrays = [np.ones(2**21, np.uint8) for _ in range(24)]
        arrays.clear()
    # Without reuse, the last iteration faults on up to 12,288 pages.
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - fault_count < 500
