import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pivuq_lib.io.weights import read_weights, write_weights
from pivuq_lib.models import liteflownet_files as files
from pivuq_lib.models.liteflownet import LiteFlowNet, LiteFlowNetConfig, prepare_inputs


def test_mismatched_tensors_are_rejected(tmp_path):
    arrays, record = read_weights("liteflownet", "p1")
    key = "Matching.0.Main.6.bias"
    for invalid, message in (
        (
            {name: x for name, x in arrays.items() if name != key},
            f"missing or unexpected tensor {key}",
        ),
        (arrays | {key: np.zeros(3)}, r"must have shape \(2,\); got \(3,\)"),
    ):
        write_weights(tmp_path / "invalid.npz", invalid, record)
        with pytest.raises(ValueError, match=message):
            files.load_network(tmp_path / "invalid.npz")


@pytest.mark.parametrize("name", ["calibrated", "p1", "p2"])
def test_shipped_weights_have_provenance(name):
    _, record = read_weights("liteflownet", name)
    assert record["command"].startswith("papermill")
    assert record["seed"] and record["hardware"]


@pytest.mark.parametrize(
    "invalid", [{"dropout": "m"}, {"finest": 0}, {"coarsest": 1}, {"kernel": 4}, {"width": 99}]
)
def test_invalid_config_is_rejected(invalid):
    with pytest.raises(ValueError, match="got"):
        LiteFlowNet(LiteFlowNetConfig(**invalid))


@pytest.mark.release
def test_jax_backend_matches_tensorflow(tmp_path, base):
    network, _ = files.load_network()
    inputs = prepare_inputs(network.config, base[0][:64, :96], base[1][:64, :96])[None]
    np.save(tmp_path / "in.npy", inputs)
    code = (
        "import numpy, pivuq_lib as piv;"
        "from pivuq_lib.models.liteflownet_files import load_network;"
        "inputs = numpy.load('in.npy');"
        "numpy.save('out.npy', load_network()[0](inputs)[-1]);"
        "field = piv.analyze(*inputs[0, ..., 0], method='liteflownet');"
        "assert abs(field.u.median() - 2.3) < 0.05 and field.sigma_u.median() > 0.005"
    )
    environment = os.environ | {"KERAS_BACKEND": "jax"}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)
    assert_allclose(np.load(tmp_path / "out.npy"), network(inputs)[-1], atol=1e-3)
