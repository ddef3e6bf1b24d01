"""Fit a camera model to images of a target, or to a table of points."""

import argparse
from typing import Any

import pivuq_lib as piv


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `pivuq calibrate`.

    Parameters
    ----------
    parser : argparse.ArgumentParser
        The subcommand's parser.
    """
    add_option = parser.add_argument
    add_option("images", nargs="*", default=[], help="of the target, one for each position")
    add_option("-o", "--output", required=True, help="a .json file")
    add_option("--points", metavar="CSV", help="instead of images: X, Y, Z in m and x, y in px")
    add_option("--model", help="auto (the default), homography, projective, pinhole or soloff")
    add_option("--pattern", help="dots (the default), checkerboard or charuco")
    add_option("--spacing", type=float, metavar="M", help="between dots, or the side of a square")
    add_option("--squares", type=int, nargs=2, metavar=("COLUMNS", "ROWS"), help="of a board")
    add_option("--z", type=float, nargs="+", metavar="M", help="the position in each image")
    add_option(
        "--origin",
        type=float,
        nargs=2,
        action="append",
        metavar=("X", "Y"),
        help="the pixel of the mark at x = y = 0; once for each image",
    )
    add_option("--level-depth", type=float, metavar="M", help="z of a plate's second level")
    add_option("--from-behind", action="store_true", help="the camera is at negative z")
    add_option("--free-views", nargs="+", metavar="IMAGE", help="of a board in unknown poses")
    add_option("--dictionary", help="of a ChArUco board; 4X4_1000 by default")
    add_option("--marker-ratio", type=float, help="marker size over square size; 0.75 by default")


def run_command(
    images: list[str], output: str, points: str | None = None, model: str = "auto", **options: Any
) -> int:
    """Run `pivuq calibrate`.

    Parameters
    ----------
    images : list of str
        Images of the target in known positions.
    output : str
        The model file to write.
    points : str, optional
        A table of points, instead of `images`.
    model : str
        As in `calibrate_camera`.
    **options
        `free_views`, and the arguments of `detect_target`, with `z` and `origin` for each image.

    Returns
    -------
    int
        The exit status.
    """
    import numpy as np

    from pivuq_lib.pipeline.target import read_points

    if (
        bool(images) == bool(points)
        or (points and options)
        or (images and "spacing" not in options)
    ):
        raise ValueError(
            "expected either images with --spacing, or --points without target options"
        )
    depths, origins = options.pop("z", [None]), options.pop("origin", [None] * len(images))
    if images and not len(images) == len(depths) == len(origins):
        raise ValueError(
            f"expected one --z value and one --origin for each of {len(images)} images"
        )
    free_views = [piv.detect_target(image, **options) for image in options.pop("free_views", [])]
    views = [
        piv.detect_target(image, z=z, origin=origin, **options)
        for image, z, origin in zip(images, depths, origins, strict=False)
    ]
    world, pixels = read_points(points) if points else map(np.vstack, zip(*views, strict=True))
    camera = piv.calibrate_camera(world, pixels, model=model, free_views=free_views)
    piv.save_camera(camera, output)
    print(
        f"{output}: {camera.model} model from {len(world)} points, "
        f"held-out residual {camera.residual_px:.3f} px"
    )
    return 0
