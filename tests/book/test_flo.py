"""Chapter 10's reader of .flo ground truth, and the generated examples of chapters 9 and 10."""

import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from pivuq_lib.kernels.interpolation import shift_flow_anchor

Y, X = np.indices((64, 80), "f4")
STRETCH = np.stack([4 + 0.05 * (X - 40), -0.02 * Y])


@pytest.fixture(scope="module")
def create_source(load_definitions):
    return load_definitions("10_training_liteflownet").create_flo_source


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "deep").mkdir()
    for n in (1, 2):
        Image.fromarray((X + n).astype(np.uint8)).save(tmp_path / f"deep/Re0.5_img{n}.tif")
    flow = np.dstack(STRETCH)
    flow[:4] = 1e10
    cv2.writeOpticalFlow(str(tmp_path / "deep/Re0.5_flow.flo"), flow)
    (tmp_path / "deep/._Re0.5_flow.flo").write_text("macOS")
    return tmp_path


@pytest.mark.parametrize(("anchor", "gain"), [("first", 1), ("midpoint", 1 / (1 - 0.05 / 2))])
def test_crop_truth_is_anchored_at_the_first_frame(create_source, directory, anchor, gain):
    a, b, flow, _ = create_source(directory, anchor)(np.random.default_rng(0), 64)
    x = a - 1
    assert_allclose(b, a + 1)
    assert np.isnan(flow[:, :3]).all()
    assert_allclose(flow[0, 8:, :56], gain * (4 + 0.05 * (x[8:, :56] - 40)), atol=2e-3)


def test_invalid_directory_is_rejected(create_source, directory):
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match="too small for a crop of 96"):
        create_source(directory, "midpoint")(rng, 96)
    (directory / "deep/Re0.5_flow.flo").write_text("not a flow")
    with pytest.raises(ValueError, match="is not a flow of 80 x 64"):
        create_source(directory, "midpoint")(rng, 64)
    (directory / "deep/Re0.5_img2.tif").unlink()
    with pytest.raises(FileNotFoundError, match=r"no frame Re0\.5_img2"):
        create_source(directory, "midpoint")
    with pytest.raises(FileNotFoundError, match="no file NAME_flow"):
        create_source(directory / "nowhere", "midpoint")


def test_flow_anchor_shift_is_invertible():
    restored = shift_flow_anchor(shift_flow_anchor(STRETCH, -0.5), 0.5)
    assert_allclose(restored[:, 6:-6, 6:-6], STRETCH[:, 6:-6, 6:-6], atol=2e-3)


@pytest.mark.parametrize("motion", ["fluid", "deforming", "rigid"])
def test_generated_truth_warps_frame_b_onto_frame_a(load_definitions, motion):
    def correlate_warped(a, b, flow):
        restored = cv2.remap(b, X[:, :64] + flow[0], Y[:, :64] + flow[1], cv2.INTER_CUBIC)
        return np.corrcoef(a[10:-10, 10:-10].flat, restored[10:-10, 10:-10].flat)[0, 1]

    rng = np.random.default_rng(0)
    source = load_definitions("09_liteflownet").sources[motion]
    examples = [source(rng, 64) for _ in range(20)]
    # Noise and the disks' edges keep the correlation below 1, but it must peak at this anchor.
    before, unshifted, after = (
        np.mean(
            [correlate_warped(a, b, shift_flow_anchor(flow, time)) for a, b, flow, _ in examples]
        )
        for time in (-0.5, 0, 0.5)
    )
    assert unshifted > max(before, after, 0.8)
