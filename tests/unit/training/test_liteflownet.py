from functools import partialmethod

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from pivuq_lib.models.liteflownet import LiteFlowNetConfig
from pivuq_lib.synthetic.dense import generate_example
from pivuq_lib.training import liteflownet
from pivuq_lib.training.fitting import create_schedule
from pivuq_lib.training.liteflownet import TrainingConfig, compute_level_errors, train_network
from pivuq_lib.training.optimizer import ConvolutionMuon

STAGED = TrainingConfig(2, staged=True)


@given(st.integers(1, 200), st.integers(1, 6), st.floats(0, 4))
def test_stages_add_levels_in_order_and_end_with_all(epoch_count, level_count, ratio):
    training = TrainingConfig(epoch_count, coarse_weight=ratio, staged=True)
    stages = [training.find_stage(epoch, level_count) for epoch in range(epoch_count)]
    active_counts = [active_count for active_count, _ in stages]
    assert active_counts == sorted(active_counts)
    assert active_counts[-1] == level_count
    for epoch, (active_count, epochs) in enumerate(stages):
        weights = training.compute_level_weights(active_count, level_count)
        assert epoch in epochs
        assert weights[:active_count].sum() == pytest.approx(1) == weights.sum()


def test_loss_excludes_undefined_truth():
    truth = np.tile(np.float32([3, 4, 1]), (1, 8, 8, 1))
    truth[:, :3] = 0
    assert_allclose(compute_level_errors(2, truth, [np.zeros((1, 4, 4, 2), "f4")]), 5, rtol=1e-5)


def test_epoch_error_is_the_median_over_steps():
    metric = liteflownet._EpochMedian("error")
    errors = np.random.default_rng(0).lognormal(size=liteflownet.STEPS_PER_EPOCH).astype("f4")
    for error in errors:
        metric.update_state(error)
    assert_allclose(metric.result(), np.median(errors), rtol=1e-6)


def train_small_network(checkpoint_directory, training=STAGED, source=generate_example):
    config = LiteFlowNetConfig(1 / 8, 2, 3, "all", kernel=3)
    optimizer, schedule = ConvolutionMuon(narrowest=4), create_schedule(2e-3, 4)
    return train_network(config, training, optimizer, schedule, checkpoint_directory, source)


def test_crop_that_does_not_fit_the_pyramid_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="multiple of 4; got 66"):
        train_small_network(tmp_path, TrainingConfig(1, crop_size=66))


def test_staged_run_resumes_to_the_same_network(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(liteflownet, "STEPS_PER_EPOCH", 2)
    if keras.backend.backend() == "tensorflow":
        # Tracing takes much longer than these few steps. Chapter 10 runs the traced step.
        compile_eagerly = partialmethod(keras.Model.compile, run_eagerly=True)
        monkeypatch.setattr(liteflownet._Trainer, "compile", compile_eagerly)
    expected, expected_history = train_small_network(tmp_path / "uninterrupted")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(liteflownet, "_copy_coarser_weights", interrupt)
        train_small_network(tmp_path)
    with pytest.raises(ValueError, match='"source_name": "fluid"'):
        train_small_network(tmp_path, STAGED._replace(source_name="other"))
    resumed, history = train_small_network(tmp_path)
    assert history.shape == (2, 2)
    assert_allclose(history, expected_history, rtol=1e-4)
    for actual, weights in zip(resumed.get_weights(), expected.get_weights(), strict=True):
        assert_allclose(actual, weights, atol=1e-4)
