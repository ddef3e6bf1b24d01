"""Phantom .cine recordings."""

import struct
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from pivuq_lib.io.frame_formats.recording import Recording, compute_timeline, read_raw_frame

# Bits per sample, by the bitmap header's compression code and bit count.
_BIT_DEPTHS = {
    (0, 8): 8,
    (0, 16): 16,
    (0, 24): 8,
    (0, 48): 16,
    (256, 10): 10,
    (256, 16): 10,
    (1024, 12): 12,
    (1024, 16): 12,
}
_BAYER_MOSAIC = 2
_TIMESTAMP_BLOCK = 1002
_TIMESTAMP_RESOLUTION = 1e-6


def _linearize(codes: np.ndarray) -> np.ndarray:
    """Invert the BT.709 curve of packed 10-bit data: codes 64 to 1014 become 64 to 4064."""
    signal = (np.arange(1024, dtype=np.float32) - 64) / 950
    linear = np.where(signal < 0.081, signal / 4.5, ((signal + 0.099) / 1.099) ** (1 / 0.45))
    return (64 + 4000 * linear)[codes]


def open_recording(path: Path, cleanup: ExitStack) -> Recording:
    """Open a .cine file.

    Parameters
    ----------
    path : Path
        A version 1 file, uncompressed or packed.
    cleanup : ExitStack
        Closes the file.

    Returns
    -------
    Recording
        Frames addressed by index.
    """
    file, file_size = cleanup.enter_context(path.open("rb")), path.stat().st_size

    def unpack(layout: str, offset: int) -> tuple[Any, ...]:
        if offset + struct.calcsize(layout) > file_size:
            raise ValueError(f"it is truncated or damaged: byte {offset} is beyond its end")
        file.seek(offset)
        return struct.unpack(layout, file.read(struct.calcsize(layout)))

    signature, encoding, version, frame_count, bitmap_offset, setup_offset, table_offset = unpack(
        "<2s2x2H12x4I", 0
    )
    if signature != b"CI" or version != 1 or encoding not in (0, _BAYER_MOSAIC):
        raise ValueError("it is not an uncompressed version 1 cine file")
    width, height, pixel_bits, packing = unpack("<4x2I2xHI", bitmap_offset)
    if not (bit_depth := _BIT_DEPTHS.get((packing, pixel_bits))):
        raise ValueError(f"packing {packing} with {pixel_bits} bits per pixel is not supported")
    shape = (height, width, 3 if pixel_bits > 16 else 1)
    frame_size = height * width * shape[2] * bit_depth // 8
    # Each frame also has an 8-byte table entry, and an annotation of at least 8 bytes.
    if not 0 < frame_count * (frame_size + 16) <= file_size - table_offset:
        raise ValueError(
            f"its {file_size} bytes cannot hold {frame_count} frames of {width} x {height} px"
        )

    def decode(index: int) -> np.ndarray:
        (offset,) = unpack("<Q", table_offset + 8 * index)
        # An annotation precedes the pixels. It starts with its own size and ends with theirs.
        offset += unpack("<I", offset)[0]
        if unpack("<I", offset - 4) != (frame_size,):
            raise ValueError(f"the size of frame {index} does not match the header")
        pixels = read_raw_frame(path, offset, shape, bit_depth)
        # Unpacked frames are bitmaps: bottom row first, and blue first.
        pixels = (
            _linearize(pixels) if bit_depth == 10 else pixels if packing else pixels[::-1, :, ::-1]
        )
        # A 3 x 3 binomial filter gives (R + 2 G + B) / 4 at every pixel of a mosaic.
        return cv2.GaussianBlur(pixels.astype(np.float32), (3, 3), 0) if encoding else pixels

    def read_timeline() -> tuple[np.ndarray, float]:
        setup_size, frame_rate = unpack("<142xH624xI", setup_offset)
        offset = setup_offset + setup_size
        while offset < table_offset:
            block_size, block_type = unpack("<IH", offset)
            if block_type == _TIMESTAMP_BLOCK:
                # In units of 2**-32 s. The header's rate ignores decimation and external clocks.
                ticks = np.array(unpack(f"<{frame_count}Q", offset + 8), np.uint64).view(np.int64)
                return compute_timeline(np.diff(ticks) / 2**32, frame_rate, _TIMESTAMP_RESOLUTION)
            offset += block_size or file_size
        return np.arange(frame_count), 1 / (frame_rate or np.nan)

    return Recording(decode, lambda: range(frame_count), read_timeline)
