"""Measure the mean flow of sparsely seeded pairs by ensemble correlation."""

import argparse
from typing import Any

import pivuq_lib as piv
from pivuq_lib.cli._recording import add_recording_options, parse_recording_options

# Options of `analyze` that choose or configure a method.
METHOD_OPTIONS = {"method", "weights", "samples", "seed", "device"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `pivuq ensemble`.

    Parameters
    ----------
    parser : argparse.ArgumentParser
        The subcommand's parser.
    """
    add_recording_options(parser)
    parser.add_argument("-o", "--output", required=True, help="a result file, such as mean.nc")
    for action in parser._actions:
        action.help = argparse.SUPPRESS if action.dest in METHOD_OPTIONS else action.help


def run_command(output: str, **options: Any) -> int:
    """Run `pivuq ensemble`.

    Parameters
    ----------
    output : str
        The file for the mean field.
    **options
        The parsed arguments for `analyze_ensemble`.

    Returns
    -------
    int
        The exit status.
    """
    from pivuq_lib.io.storage import validate_result_path

    if unused := sorted(METHOD_OPTIONS & options.keys()):
        raise ValueError(f"the option --{unused[0]} does not apply to ensemble correlation")
    validate_result_path(output)
    field = piv.analyze_ensemble(**parse_recording_options(options))
    piv.save(field, output)
    print(
        f"{output}: the mean of {field.pair_count} pairs, {float(field.valid.mean()):.1%} valid, "
        f"median sigma {float(field.sigma_u.median()):.2g} {field.u.units}"
    )
    return 0
