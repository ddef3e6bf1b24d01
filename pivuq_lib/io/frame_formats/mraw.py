"""Photron .mraw recordings, described by a .cihx or .cih header of the same name."""

import re
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from pivuq_lib.io.frame_formats.recording import Recording, read_raw_frame

# The key of each value in a .cih header, and its XML element in a .cihx header.
_HEADER_KEYS = {
    "Image Width": "width",
    "Image Height": "height",
    "Color Bit": "bit",
    "Total Frame": "totalFrame",
    "Record Rate(fps)": "recordRate",
    "Original Total Frame": "recordedFrame",
    "Save Step": "skipFrame",
}


def _find_sibling(path: Path, suffixes: tuple[str, ...]) -> Path:
    """Return the file that has the stem of `path` and one of `suffixes`, in either case."""
    for suffix in (*suffixes, *map(str.upper, suffixes)):
        if path.with_suffix(suffix).is_file():
            return path.with_suffix(suffix)
    raise FileNotFoundError(f"{path} needs a {' or '.join(suffixes)} file of the same name")


def open_recording(path: Path, cleanup: ExitStack) -> Recording:
    """Open a recording by its .mraw file or its header.

    Parameters
    ----------
    path : Path
        The .mraw, .cihx or .cih file.
    cleanup : ExitStack
        Unused.

    Returns
    -------
    Recording
        Frames addressed by byte offset.
    """
    header = _find_sibling(path, (".cihx", ".cih")).read_text("latin-1")
    path = _find_sibling(path, (".mraw",))
    # This element has its own width and height; those of <imageDataInfo> describe the data.
    header = re.sub(r"(?s)<imageFileInfo>.*?</imageFileInfo>", "", header, count=1)
    width, height, pixel_bits, frame_count, frame_rate, recorded_count, save_step = (
        float(match[1]) if match else 0
        for key, element in _HEADER_KEYS.items()
        for match in [re.search(rf"(?m)(?:^{re.escape(key)} *:|<{element}>) *([\d.]+)", header)]
    )
    channel_count = 3 if pixel_bits > 16 else 1
    shape, bit_depth = (int(height), int(width), channel_count), int(pixel_bits) // channel_count
    frame_size, file_size = int(width * height * pixel_bits) // 8, path.stat().st_size
    if bit_depth not in (8, 10, 12, 16) or not 0 < frame_count * frame_size == file_size:
        raise ValueError(
            f"its header declares {frame_count:.0f} frames of {width:.0f} x {height:.0f} px at "
            f"{pixel_bits:.0f} bits, which does not match its {file_size} bytes"
        )
    # Headers retain a save step that was not applied; it then exceeds the recorded range.
    step = save_step if 0 < (frame_count - 1) * save_step < (recorded_count or np.inf) else 1
    return Recording(
        lambda offset: read_raw_frame(path, offset, shape, bit_depth),
        lambda: range(0, file_size, frame_size),
        lambda: (np.arange(frame_count), step / (frame_rate or np.nan)),
    )
