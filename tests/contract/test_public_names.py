"""Released names keep working, and the manual lists every public name."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import pivuq_lib as piv
from pivuq_lib import cli
from pivuq_lib.cli.main import main

BOOK_DIRECTORY = Path(__file__).parents[2] / "book"
ANALYSIS_OPTIONS = (
    "method spacing mask roi scale dt y_up camera background invert stacked windows weights "
    "samples seed device"
)
# Each released function, with the parameters that callers may pass by name.
FROZEN_FUNCTIONS = {
    "analyze": f"a b {ANALYSIS_OPTIONS}",
    "analyze_series": "source out pairing interval scheduler progress stacked mask background",
    "uncertainty": "a b field method window mask",
    "statistics": "series",
    "save": "result path",
    "load": "path",
    "read_openpiv": "path scale dt",
    "read_frame": "source",
    "read_pair": "a b stacked",
    "plot_profile": "x y",
}
FROZEN_NAMES = {
    "pivuq_lib": "vorticity divergence to_pivpy plot plot_vectors plot_map",
    "pivuq_lib.synthetic.particles": "particle_pair Optics",
    "pivuq_lib.synthetic.flows": (
        "uniform shear rotation vortex layer turbulence combine from_array"
    ),
    "pivuq_lib.scores": (
        "compare endpoint_error coverage sigma_ratio rank_correlation crps log_score "
        "sparsification bootstrap"
    ),
}
FROZEN_COMMANDS = {
    "analyze": f"{ANALYSIS_OPTIONS} output plot",
    "series": f"{ANALYSIS_OPTIONS} output pairing interval statistics scheduler",
}


@pytest.mark.parametrize(("name", "parameters"), FROZEN_FUNCTIONS.items())
def test_function_keeps_released_parameters(name, parameters):
    assert set(parameters.split()) <= inspect.signature(getattr(piv, name)).parameters.keys()


@pytest.mark.parametrize(("module", "names"), FROZEN_NAMES.items())
def test_module_keeps_released_names(module, names):
    assert all(callable(pkgutil.resolve_name(f"{module}:{name}")) for name in names.split())


@pytest.mark.parametrize(("command", "options"), FROZEN_COMMANDS.items())
def test_command_keeps_released_options(command, options, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    listed = re.findall(r"--([\w-]+)", capsys.readouterr().out)
    assert set(options.replace("_", "-").split()) <= set(listed)


@pytest.mark.parametrize("name", piv.__all__)
def test_public_function_is_documented_with_example(name):
    assert re.search(rf"pivuq_lib\.{name}\b", (BOOK_DIRECTORY / "python.md").read_text())
    docstrings = "".join(getattr(piv, public_name).__doc__ for public_name in piv.__all__)
    assert re.search(rf"(>>>|\.\.\.) .*\b{name}\(", docstrings)


def test_every_subcommand_is_documented():
    modules = {name for _, name, _ in pkgutil.iter_modules(cli.__path__) if name[0] != "_"}
    documented = re.findall(r"^pivuq (\w+)", (BOOK_DIRECTORY / "command.md").read_text(), re.M)
    assert modules - {"main"} == set(documented)
