import numpy as np
import pytest

import pivuq_lib as piv
from pivuq_lib.io.pairing import find_pairs
from pivuq_lib.pipeline.background import estimate_background, subtract_background
from pivuq_lib.pipeline.recording import prepare_recording, read_pairs
from pivuq_lib.synthetic import flows
from pivuq_lib.synthetic.particles import Optics, particle_pair, render_particles

SHAPE = (96, 96)
OPTICS = Optics(0.04, noise=0.15)
PAIRS = np.array([particle_pair(flows.uniform(1.5, 0.45), SHAPE, OPTICS, n) for n in range(40)])
STUCK = particle_pair(flows.uniform(0, 0), SHAPE, Optics(0.04), 99)[0]
TEXTURE = 0.1 * flows.generate_random_field(np.random.default_rng(0), SHAPE, 20, 4, 1)
REFLECTION = (abs(np.indices(SHAPE)[0] - 48) < 8) * (4 + 10 * TEXTURE)


def subtract(source, background="auto", mask=None, pairing=None, invert=False):
    recording = prepare_recording(find_pairs(source, pairing), mask, False)
    images = estimate_background(recording, background, invert)
    return np.array([subtract_background(data, images) for data in read_pairs(recording)])


def compute_mean_error(pairs):
    u = np.mean([piv.analyze(*pair, method="correlation").u for pair in pairs], 0)
    return np.sqrt(np.nanmean((u - 1.5) ** 2))


@pytest.mark.parametrize("count", [4, 40])
@pytest.mark.parametrize("static", [STUCK, TEXTURE, REFLECTION], ids=["stuck", "texture", "glare"])
def test_auto_background_restores_clean_accuracy(static, count):
    clean = compute_mean_error(PAIRS[:count])
    assert compute_mean_error(PAIRS[:4] + static) > 4 * clean
    assert compute_mean_error(subtract(PAIRS[:count] + static)) < 1.5 * clean


@pytest.mark.parametrize("count", [2, 4, 40])
def test_auto_background_keeps_clean_accuracy(count):
    assert compute_mean_error(subtract(PAIRS[:count])) < 1.05 * compute_mean_error(PAIRS[:count])


@pytest.mark.parametrize("polarity", [1, -1])
def test_auto_background_follows_drifting_illumination(polarity):
    gains = np.linspace(0.5, 1.5, 20)[:, None, None, None] * [[[1.0]], [[0.7]]]
    pairs = polarity * gains * (PAIRS[:20] + 2 * STUCK + 1)
    assert compute_mean_error(subtract(pairs)) < 1.5 * compute_mean_error(PAIRS[:20])


@pytest.mark.parametrize("count", [5, 40])
@pytest.mark.parametrize("travel", [0, 1, 3])
def test_auto_background_keeps_slow_and_still_tracers(count, travel):
    rng = np.random.default_rng(0)
    x, y = rng.uniform(-10, 106, (2, 500))
    frames = np.array(
        [render_particles(SHAPE, x + shift, y) for shift in np.linspace(0, travel, count)]
    )
    frames = np.clip(frames + rng.normal(0, 0.03, frames.shape), 0, None)
    assert np.array_equal(subtract(frames, pairing="sequence")[:, 0], frames[:-1])


def test_auto_background_keeps_still_region_beside_flow():
    noise = np.random.default_rng(0).normal(0, 0.03, PAIRS.shape)
    result = subtract(np.where(np.arange(96) < 48, PAIRS + TEXTURE, STUCK + noise))
    assert np.corrcoef(result[0, 0, :, 64:].ravel(), STUCK[:, 64:].ravel())[0, 1] > 0.9
    assert (
        abs(np.corrcoef(result[..., :40].mean((0, 1)).ravel(), TEXTURE[:, :40].ravel())[0, 1]) < 0.3
    )


def test_auto_background_ignores_masked_moving_body():
    masks = np.zeros((20, *SHAPE), bool)
    for index, mask in enumerate(masks):
        mask[30:50, 3 * index : 3 * index + 20] = True
    result = subtract(np.where(masks[:, None], -5, PAIRS[:20] + STUCK), mask=masks)
    assert np.std((result - PAIRS[:20])[0, 0][~masks[0]]) < 0.25 * STUCK.std()


@pytest.mark.parametrize(("kind", "invert"), [("min", False), ("mean", False), ("min", True)])
def test_named_background_removes_pattern_of_each_exposure(kind, invert):
    pairs = (PAIRS[:12] + np.stack([4 * STUCK, 8 * STUCK])) * (-1 if invert else 1)
    result = subtract(pairs, kind, invert=invert)
    assert compute_mean_error(result) < 1.5 * compute_mean_error(PAIRS[:12])
