"""Each way of installing, into a new environment outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pivuq_lib as piv
from pivuq_lib.book.samples import get_openpiv_sample

pytestmark = pytest.mark.release
ROOT = Path(__file__).parents[2]


@pytest.fixture
def run_process(tmp_path):
    def run(*command, status=0, cwd=tmp_path):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        process = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
        assert process.returncode == status, process.stderr[-3000:]
        return process.stdout + process.stderr

    return run


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_plain_install_measures_real_pair_without_tensorflow(origin, run_process, tmp_path):
    run_process(sys.executable, "-m", "venv", "env")
    package = f"git+{ROOT.as_uri()}"
    if origin == "wheel":
        run_process("env/bin/pip", "wheel", "--no-deps", ROOT)
        (package,) = tmp_path.glob("*.whl")
    run_process("env/bin/pip", "install", package)
    assert "tensorflow" not in run_process("env/bin/pip", "list").lower()
    frames = [get_openpiv_sample(f"test1/exp1_001_{side}.bmp") for side in "ab"]
    command = "env/bin/pivuq", "analyze", *frames, "-o", "field.nc", "--plot", "field.png"
    run_process(*command)
    assert piv.load(tmp_path / "field.nc").valid.mean() > 0.95
    assert "pivuq-lib[networks]" in run_process(*command, "--method", "cm-cnn", status=2)


def test_conda_environment_runs_notebooks(run_process, tmp_path):
    conda = shutil.which(os.environ.get("CONDA_EXE", "micromamba"))
    assert conda, "install micromamba, or set CONDA_EXE to conda's path"
    clone, prefix = tmp_path / "clone", tmp_path / "env"
    run_process("git", "clone", ROOT, clone)
    run_process(conda, "env", "create", "--yes", "-p", prefix, "-f", "environment.yml", cwd=clone)
    # Between them these need OpenPIV, widgets, Keras, TensorFlow Probability and stored results.
    for name in ("00_measure_a_flow", "02_correlation_maps", "04_bayesian_cnns"):
        notebook = clone / "notebooks" / f"{name}.ipynb"
        run_process(conda, "run", "-p", prefix, "papermill", notebook, "out.ipynb")
    assert piv.load(tmp_path / "build" / "field.nc").valid.mean() > 0.85


def test_make_demo_replaces_stale_environment(run_process, tmp_path):
    clone = tmp_path / "clone"
    run_process("git", "clone", ROOT, clone)
    (clone / ".venv" / "bin").mkdir(parents=True)
    (clone / ".venv" / "bin" / "python").symlink_to(tmp_path / "removed" / "python")
    for name in ("pyvenv.cfg", "has-notebook"):
        (clone / ".venv" / name).touch()
    run_process("make", "demo", cwd=clone)
    assert piv.load(clone / "build" / "demo.nc").valid.mean() > 0.85
    assert (clone / "build" / "demo_figure.png").stat().st_size > 10_000
