"""Measure one pair."""

import argparse
from typing import Any

import pivuq_lib as piv
from pivuq_lib.cli._options import add_analysis_options
from pivuq_lib.cli._output import add_pair_arguments, run_on_pair


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of this subcommand.

    Parameters
    ----------
    parser : argparse.ArgumentParser
        The parser of this subcommand.
    """
    add_pair_arguments(parser)
    add_analysis_options(parser)


def run_command(**options: Any) -> int:
    """Measure a pair, and save the field.

    Parameters
    ----------
    **options
        The parsed arguments.

    Returns
    -------
    int
        The exit status.
    """
    return run_on_pair(piv.analyze, options.get("background", []), **options)
