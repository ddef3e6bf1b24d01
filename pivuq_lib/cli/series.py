"""Measure many pairs; run again to resume."""

import argparse
from typing import Any

import pivuq_lib as piv
from pivuq_lib.cli._recording import add_recording_options, parse_recording_options
from pivuq_lib.core.files import validate_output_path

MAX_LISTED_PAIRS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `pivuq series`.

    Parameters
    ----------
    parser : argparse.ArgumentParser
        The subcommand's parser.
    """
    add_recording_options(parser)
    option = parser.add_argument
    option("-o", "--output", required=True, help="a .zarr store")
    option("--interval", type=float, metavar="SECONDS", help="from one pair to the next")
    option("--scheduler", metavar="ADDRESS", help="of a Dask cluster")
    option("--statistics", metavar="FILE", help="also save means and stresses here")


def run_command(
    output: str, statistics: str | None = None, analyze: Any = None, **options: Any
) -> int:
    """Measure a series, print a summary that names its bad pairs, and save its statistics.

    Parameters
    ----------
    output : str
        The store to write or resume.
    statistics : str, optional
        The file for the means and stresses.
    analyze : callable, optional
        The function that measures; `analyze_series` by default.
    **options
        The parsed arguments for it.

    Returns
    -------
    int
        The exit status: 1 if any pair could not be measured, else 0.
    """
    from pivuq_lib.io.storage import validate_result_path

    store = validate_output_path(output, (".zarr",)).resolve()
    if statistics is not None and validate_result_path(statistics).resolve() == store:
        raise ValueError(f"--statistics must differ from --output; both are {output}")
    series = (analyze or piv.analyze_series)(out=output, **parse_recording_options(options))
    # A store of format 1 has no quality variables.
    names = ["checksum", "problem", "valid_fraction", "median_sigma", "max_displacement"]
    table = series[[name for name in names if name in series]].to_dataframe().reset_index()
    table = table.reindex(columns=["pair", *names])
    measured = table[table.checksum != 0]
    fraction, sigma = measured.valid_fraction.median(), measured.median_sigma.median()
    quality = (
        f"; {fraction:.1%} valid, median sigma {sigma:.2g} {series.u.units}, "
        f"displacements to {measured.max_displacement.max():.1f} px"
    )
    print(
        f"{output}: {len(measured)} of {len(table)} pairs analysed"
        + quality * ("valid_fraction" in series)
    )
    is_poor = (table.valid_fraction < 0.75 * fraction) | (table.median_sigma > 2 * sigma)
    bad = table[is_poor | (table.valid_fraction == 0) | (table.checksum == 0)]
    for index, row in bad.head(MAX_LISTED_PAIRS).iterrows():
        quality = f"{row.pair}: {row.valid_fraction:.0%} valid, median sigma {row.median_sigma:.2g}"
        print(f"bad pair {index}: {row.problem or quality}")
    if len(bad) > MAX_LISTED_PAIRS:
        print(f"and {len(bad) - MAX_LISTED_PAIRS} more bad pairs")
    if statistics is not None:
        piv.save(piv.statistics(series), statistics)
    return int(len(measured) < len(table))
