"""Setup, parameter validation and stored studies, shared by every chapter."""

import ast
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
from cpuinfo import get_cpu_info
from IPython import get_ipython

from pivuq_lib.book.answer_guard import install_answer_guard
from pivuq_lib.book.figures import STYLE
from pivuq_lib.core.files import write_atomically
from pivuq_lib.core.threads import get_thread_count

RESULTS_DIRECTORY = Path(__file__).parents[2] / "notebooks" / "results"


def _parse_assignments(cell: str) -> dict[str, str]:
    """Map each name that a cell assigns to the source text of its value."""
    lines = [line for line in ast.parse(cell).body if isinstance(line, ast.Assign)]
    return {ast.unparse(line.targets[0]): ast.unparse(line.value) for line in lines}


class Chapter:
    """Apply the book's style, and reject papermill parameters that the notebook does not declare.

    Create it in the cell that follows the parameters. It also keeps solution cells from
    overwriting a reader's answers.

    Parameters
    ----------
    name : str
        The notebook's file name without its suffix.
    """

    def __init__(self, name: str) -> None:
        self.name, self.injected_parameters = name, {}
        shell = get_ipython()
        cells = shell.user_ns["In"] if shell else []
        if len(cells) > 2 and cells[-2].startswith("# Parameters\n"):
            declared_parameters, self.injected_parameters = (
                _parse_assignments(cells[-3]),
                _parse_assignments(cells[-2]),
            )
            if unknown := sorted(self.injected_parameters.keys() - declared_parameters.keys()):
                raise ValueError(
                    f"there is no parameter {unknown[0]}; try {', '.join(declared_parameters)}"
                )
        if shell:
            install_answer_guard(shell)
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        plt.rcParams.update(STYLE)  # type: ignore[arg-type]
        pd.set_option("display.width", 200, "display.max_columns", 20, "display.max_colwidth", 200)

    def get_provenance(self, seed: int) -> dict[str, str]:
        """Describe this run.

        Parameters
        ----------
        seed : int
            The run's random seed.

        Returns
        -------
        dict of str to str
            The "command", "seed" and "hardware".
        """
        command = ["papermill", f"notebooks/{self.name}.ipynb", "out.ipynb"]
        for name, value in self.injected_parameters.items():
            command += ["-p", name, str(ast.literal_eval(value))]
        core_count = get_thread_count()
        hardware = f"{core_count} core{'s' * (core_count > 1)} of {get_cpu_info()['brand_raw']}"
        query = "nvidia-smi --query-gpu=name --format=csv,noheader"
        exit_status, gpus = subprocess.getstatusoutput(query)
        if not exit_status:
            hardware += f" and {gpus}"
        if keras := sys.modules.get("keras"):
            devices = ", ".join(keras.distribution.list_devices())
            hardware += f"; Keras on {keras.backend.backend()} ({devices})"
        return {"command": shlex.join(command), "seed": str(seed), "hardware": hardware}

    def load_or_run_study(
        self, name: str, run: Callable[[], pd.DataFrame], rerun: bool, seed: int = 0
    ) -> pd.DataFrame:
        """Load a stored study, after recomputing it if requested.

        Parameters
        ----------
        name : str
            File name in `RESULTS_DIRECTORY` without its suffix.
        run : callable
            Computes the table.
        rerun : bool
            Whether to call `run` and overwrite the stored table.
        seed : int
            Seed to record with the table.

        Returns
        -------
        pandas.DataFrame
            The table, with its provenance in `attrs`.
        """
        if rerun:
            rows = run().to_csv(index=False, float_format="%.5g")
            with write_atomically(RESULTS_DIRECTORY / f"{name}.csv") as temporary_path:
                temporary_path.write_text(f"# {json.dumps(self.get_provenance(seed))}\n{rows}")
        return load_study(name)


def load_study(name: str) -> pd.DataFrame:
    """Load a stored study.

    Parameters
    ----------
    name : str
        File name in `RESULTS_DIRECTORY` without its suffix.

    Returns
    -------
    pandas.DataFrame
        The table, with its provenance in `attrs`.
    """
    if not RESULTS_DIRECTORY.is_dir():
        raise FileNotFoundError(
            f"{RESULTS_DIRECTORY} does not exist; install from a clone with pip install -e ."
        )
    with (RESULTS_DIRECTORY / f"{name}.csv").open() as file:
        provenance, table = json.loads(file.readline()[2:]), pd.read_csv(file)
    table.attrs = provenance
    return table
