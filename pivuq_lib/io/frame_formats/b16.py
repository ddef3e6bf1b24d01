"""Images in pco's .b16 format."""

import struct
from contextlib import ExitStack
from pathlib import Path

from pivuq_lib.io.frame_formats.recording import Recording, read_raw_frame


def open_recording(path: Path, cleanup: ExitStack) -> Recording:
    """Open a .b16 file.

    Parameters
    ----------
    path : Path
        A .b16 file.
    cleanup : ExitStack
        Closes the file.

    Returns
    -------
    Recording
        One frame.
    """
    header = cleanup.enter_context(path.open("rb")).read(20)
    signature, _, header_size, width, height = struct.unpack("<4s4I", header.ljust(20))
    if signature != b"PCO-" or header_size + 2 * width * height != path.stat().st_size:
        raise ValueError("it is not a pco image, or its size does not match its header")
    return Recording(lambda _: read_raw_frame(path, header_size, (height, width), 16))
