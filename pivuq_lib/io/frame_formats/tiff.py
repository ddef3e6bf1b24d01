"""TIFF and BigTIFF files, including ImageJ stacks."""

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import PHOTOMETRIC

from pivuq_lib.io.frame_formats.recording import Recording, apply_orientation, validate_frame_shape


@contextmanager
def _raise_logged_errors() -> Iterator[None]:
    """Raise where tifffile would log an error, and then skip pages or fill pixels with zeros."""
    thread_id = threading.get_ident()

    def filter_record(record: logging.LogRecord) -> bool:
        # A wrong strip count is harmless unless strips are missing, which is logged separately.
        is_error = record.levelno >= logging.ERROR and "incorrect Strip" not in record.getMessage()
        if is_error and record.thread == thread_id:
            raise tifffile.TiffFileError(record.getMessage())
        return record.thread != thread_id

    tifffile.logger().addFilter(filter_record)
    try:
        yield
    except tifffile.TiffFileError as error:
        raise ValueError(f"it is damaged ({error})") from error
    finally:
        tifffile.logger().removeFilter(filter_record)


def _decode_page(page: Any, plane_index: int) -> np.ndarray:
    """Decode a page, or a plane stored after it, as a viewer displays it."""
    if len(page.dataoffsets) < page.imagedepth * page.imagelength / (page.rowsperstrip or np.inf):
        # Some PIV programs store the bit depth in the ImageDepth tag, which declares a volume.
        page.imagedepth, page.shaped = 1, (page.shaped[0], 1, *page.shaped[2:])
    plane_count, depth, height, width, sample_count = page.shaped
    validate_frame_shape((height, width, plane_count * sample_count))
    if depth > 1 or page.photometric in (PHOTOMETRIC.SEPARATED, PHOTOMETRIC.CIELAB):
        raise ValueError("volumetric, CMYK and Lab TIFF are not supported")
    page.dataoffsets = tuple(offset + plane_index * page.nbytes for offset in page.dataoffsets)
    planes = page.asarray(squeeze=False, maxworkers=1)
    pixels = np.moveaxis(planes, 0, -1).reshape(height, width, -1)
    if page.photometric == PHOTOMETRIC.PALETTE:
        # An 8-bit palette is stored scaled to 16 bits.
        shift = 8 if page.bitspersample <= 8 and page.colormap.max() > 255 else 0
        pixels = (page.colormap.T >> shift).take(pixels[..., 0], axis=0)
    elif page.photometric == PHOTOMETRIC.YCBCR and "JPEG" not in page.compression.name:
        # Only the JPEG decoder converts YCbCr to RGB.
        pixels = pixels[..., 0]
    elif page.tags.valueof("PhotometricInterpretation") == PHOTOMETRIC.MINISWHITE:
        pixels = -pixels if pixels.dtype.kind in "if" else 2**page.bitspersample - 1 - pixels
    return apply_orientation(pixels, page.tags.valueof("Orientation"))


@_raise_logged_errors()
def open_recording(path: Path, cleanup: ExitStack) -> Recording:
    """Open a TIFF file.

    Parameters
    ----------
    path : Path
        A file of one or more pages.
    cleanup : ExitStack
        Closes the file.

    Returns
    -------
    Recording
        Frames addressed by the page's byte offset and a plane index. Thumbnails are omitted.
    """
    tiff: Any = cleanup.enter_context(tifffile.TiffFile(path))
    imagej = tiff.imagej_metadata or {}
    axis_sizes = [
        size for axis in ("channels", "slices", "frames") if (size := imagej.get(axis, 1)) > 1
    ]
    if np.prod(axis_sizes[:-1]) > 2:
        raise ValueError("it is an ImageJ hyperstack; save one channel and slice as a stack")

    def list_addresses() -> Iterator[tuple[int, int]]:
        with _raise_logged_errors():
            # Above 4 GB, ImageJ writes one page header and then all planes contiguously.
            plane_count = 1 if tiff.pages.is_multipage else imagej.get("images", 1)
            if (plane_count - 1) * tiff.pages.first.nbytes > tiff.filehandle.size:
                raise ValueError(f"it is too short for the {plane_count} frames in its header")
            for page in tiff.pages:
                if not (page.is_reduced or page.is_mask):
                    yield from ((page.offset, index) for index in range(plane_count))

    @_raise_logged_errors()
    def decode(address: tuple[int, int]) -> np.ndarray:
        tiff.filehandle.seek(address[0])
        return _decode_page(tifffile.TiffPage(tiff, 0), address[1])

    return Recording(decode, list_addresses)
