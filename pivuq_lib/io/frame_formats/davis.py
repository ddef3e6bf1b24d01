"""LaVision DaVis images."""

import importlib
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from pivuq_lib.io.frame_formats.recording import Recording


def read_buffer(path: Path) -> Any:
    """Read any DaVis file with LaVision's reader, which is an extra.

    Parameters
    ----------
    path : Path
        An .im7 or .vc7 file.

    Returns
    -------
    lvpyio.Buffer
        Its frames.
    """
    try:
        return importlib.import_module("lvpyio").read_buffer(str(path))
    except ImportError as error:
        raise ImportError(f"reading {path} needs the davis extra: pip install lvpyio") from error


def open_recording(path: Path, cleanup: ExitStack) -> Recording:
    """Open an .im7 file with LaVision's reader.

    Parameters
    ----------
    path : Path
        An .im7 file, which is read whole.
    cleanup : ExitStack
        Unused.

    Returns
    -------
    Recording
        Frames addressed by index.
    """
    buffer = read_buffer(path)
    return Recording(
        lambda index: np.ma.getdata(buffer[index].as_masked_array()), lambda: range(len(buffer))
    )
