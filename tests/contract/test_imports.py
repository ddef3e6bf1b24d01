"""Importing the library changes no global state, and loads no more than the caller needs."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import pivuq_lib

PACKAGE_DIRECTORY = Path(pivuq_lib.__file__).parent
COMPARE_GLOBAL_STATE = """
import gc, importlib, logging, os, sys, warnings
import cv2, matplotlib, numpy, PIL.Image, xarray

def get_state():
    return {
        "environment": dict(os.environ),
        "garbage collector": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "logging": (logging.root.level, list(logging.root.handlers)),
        "Matplotlib": dict(dict.items(matplotlib.rcParams)),
        "NumPy": (numpy.geterr(), numpy.get_printoptions()),
        "OpenCV": cv2.getNumThreads(),
        "Pillow": PIL.Image.MAX_IMAGE_PIXELS,
        "warnings": list(warnings.filters),
        "xarray": dict(xarray.get_options()),
    }

expected = get_state()
for module in sys.argv[1:]:
    importlib.import_module(module)
    changed = [name for name, value in get_state().items() if value != expected[name]]
    assert not changed, f"{module} changes the state of {changed}"
"""


def run_python(code, *arguments):
    process = subprocess.run(
        [sys.executable, "-c", code, *arguments], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr[-2000:]
    return process.stdout


def test_imports_change_no_global_state_with_keras():
    paths = sorted(PACKAGE_DIRECTORY.rglob("[!_]*.py"))
    # Third-party packages do change global state, so import those first.
    third_party_imports = [
        ast.unparse(node)
        for path in paths
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.Import | ast.ImportFrom)
        and not any(name in ast.unparse(node) for name in ("pivuq_lib", "__future__"))
    ]
    modules = [".".join(path.relative_to(PACKAGE_DIRECTORY.parent).parts)[:-3] for path in paths]
    assert "pivuq_lib.pipeline.analysis" in modules
    run_python("\n".join([*third_party_imports, COMPARE_GLOBAL_STATE]), *modules)


@pytest.mark.parametrize(
    ("code", "unexpected"),
    [
        ("import pivuq_lib.cli.main as cli; cli.main([])", {"numpy", "cv2", "xarray"}),
        (
            "import numpy, pivuq_lib; pivuq_lib.analyze(*numpy.ones((2, 64, 64)), device='cpu')",
            {"keras", "tensorflow", "jax", "matplotlib", "dask", "zarr", "av"},
        ),
    ],
    ids=["command parser", "analyze"],
)
def test_unneeded_packages_are_not_imported(code, unexpected):
    modules = run_python(f"{code}; import sys; print(*sys.modules)").split()
    assert "pivuq_lib" in modules
    assert not unexpected.intersection(modules)


def test_only_compile_kernel_enables_numba_cache():
    # Elsewhere, `cache=True` makes the import fail in a read-only installation.
    paths = [path for path in PACKAGE_DIRECTORY.rglob("*.py") if "cache=True" in path.read_text()]
    assert [path.name for path in paths] == ["compilation.py"]
