import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pivuq_lib.models import window
from pivuq_lib.training.window import (
    DISTRIBUTIONS,
    WindowDataset,
    generate_windows,
    train_network,
)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_generated_windows_have_their_true_displacement(distribution):
    a, b, truth = generate_windows(distribution, 20, np.random.default_rng(0))
    estimate = window.predict_displacements(window.load_network("cm-cnn"), a, b).mean
    assert np.median(abs(estimate - truth)) < 0.07


def test_dataset_yields_each_window_once_and_changes_by_epoch():
    dataset, targets = WindowDataset("cm-cnn", 5), []
    for dataset.epoch in range(2):
        targets += [dataset[index][1] for index in range(len(dataset))]
    assert len(np.unique(np.concatenate(targets), axis=0)) == 2 * 5 * 16


class InterruptedDataset(WindowDataset):
    def on_epoch_begin(self):
        if self.epoch == 4:
            raise KeyboardInterrupt


def train_small_bcnn(checkpoint_directory, dataset_type=WindowDataset, **options):
    keras.utils.set_random_seed(0)
    network = window.build_network("cm-bcnn")
    history = train_network(
        network,
        dataset_type("cm-bcnn", 2),
        keras.optimizers.Adam(5e-3),
        "mse",
        epoch_count=5,
        checkpoint_directory=checkpoint_directory,
        **options,
    )
    return network, history


def test_run_resumes_into_frozen_normalization(tmp_path, monkeypatch):
    monkeypatch.setattr(window, "LAYER_COUNT", 1)
    expected, expected_history = train_small_bcnn(tmp_path / "uninterrupted")
    with pytest.raises(KeyboardInterrupt):
        train_small_bcnn(tmp_path, InterruptedDataset)
    with pytest.raises(ValueError, match='"kl_weight": 1'):
        train_small_bcnn(tmp_path, kl_weight=2.0)
    with np.load(tmp_path / "checkpoint.npz") as checkpoint:
        # The moving mean follows the trainable variables and one seed generator's state.
        moving_mean = checkpoint[f"arr_{len(expected.trainable_variables) + 1}"]
    resumed, history = train_small_bcnn(tmp_path)
    assert history.shape == (5,)
    assert_allclose(history, expected_history, rtol=1e-3)
    assert_allclose(resumed.get_weights()[0], expected.get_weights()[0], atol=1e-3)
    assert moving_mean.any()
    assert_array_equal(resumed.layers[3].moving_mean.numpy(), moving_mean)
