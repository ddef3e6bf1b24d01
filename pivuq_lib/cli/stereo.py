"""Measure three components from two cameras' series; run again to resume."""

import argparse
from functools import partial
from typing import Any

import pivuq_lib as piv
from pivuq_lib.cli import series

# Replaces the help of the options that `pivuq series` defines for one camera.
HELP_OVERRIDES = dict.fromkeys(("mask", "roi", "scale", "y_up", "camera"), argparse.SUPPRESS) | {
    "source": "a directory, a quoted pattern or a video for each of the two cameras",
    "background": "auto, none, min, mean or an image; twice for one per camera",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `pivuq stereo`.

    Parameters
    ----------
    parser : argparse.ArgumentParser
        The subcommand's parser.
    """
    series.add_arguments(parser)
    for action in parser._actions:
        action.help = HELP_OVERRIDES.get(action.dest, action.help)
    add_option = parser.add_argument
    add_option("--cameras", nargs=2, required=True, metavar="FILE", help="from pivuq calibrate")
    add_option("--masks", nargs=2, metavar="IMAGE", help="one per camera, or none")
    add_option("--self-calibrate", action="store_true", help="first align z = 0 with the sheet")


def _analyze_sources(
    source: Any,
    cameras: Any,
    background: Any = "auto",
    self_calibrate: bool = False,
    **options: Any,
) -> Any:
    """Call `analyze_stereo_series` with the parsed arguments, after any self-calibration."""
    from pivuq_lib.pipeline.self_calibration import read_simultaneous_frames

    if (count := 1 if isinstance(source, str) else len(source)) != 2:
        raise ValueError(f"expected one source for each of 2 cameras; got {count}")
    options["backgrounds"] = background if isinstance(background, list) else [background] * 2
    for name in options.keys() & {"backgrounds", "masks"}:
        options[name] = [None if str(value).lower() == "none" else value for value in options[name]]
    if self_calibrate:
        frames = read_simultaneous_frames(
            source, options.get("pairing"), "stacked" in options, options.get("frame_step", 1)
        )
        cameras = piv.self_calibrate(*frames, cameras=cameras)
    return piv.analyze_stereo_series(*source, cameras=cameras, **options)


run_command = partial(series.run_command, analyze=_analyze_sources)
