"""The `pivuq` command. Exit status: 0 done, 1 some pairs failed, 2 error, 130 interrupted."""

import argparse
import atexit
import gc
import importlib
import logging
import pkgutil
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

import pivuq_lib as piv


class _Parser(argparse.ArgumentParser):
    """A parser that raises its errors, instead of printing the usage and exiting."""

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see {self.prog} --help)")


def _create_parser() -> argparse.ArgumentParser:
    """Create a subcommand from each public module's `add_arguments` and `run_command`."""
    parser = _Parser(prog="pivuq", description=piv.__doc__)
    parser.add_argument("--version", action="version", version=version("pivuq-lib"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for _, name, _ in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if name != "main" and not name.startswith("_"):
            module = importlib.import_module(f"pivuq_lib.cli.{name}")
            # An omitted option keeps the library's default.
            command = commands.add_parser(
                name, help=module.__doc__, argument_default=argparse.SUPPRESS, allow_abbrev=False
            )
            command.set_defaults(run_command=module.run_command)
            module.add_arguments(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand, and report an error as one line on standard error.

    Parameters
    ----------
    argv : sequence of str, optional
        The arguments after the program name; `sys.argv[1:]` by default.

    Returns
    -------
    int
        The exit status.
    """
    logging.basicConfig(format="pivuq: %(message)s")
    if argv is None:
        # A process for one pair would spend a fifth of its time scanning the imported modules.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    try:
        options = vars(_create_parser().parse_args(argv))
        return int(options.pop("run_command")(**options))
    except (ValueError, OSError, ImportError, MemoryError) as error:
        print(
            "pivuq: error:", " ".join(str(error).splitlines()) or "out of memory", file=sys.stderr
        )
        return 2
    except KeyboardInterrupt:
        print("pivuq: interrupted", file=sys.stderr)
        return 130
