"""PNG, JPEG, BMP, PGM, WebP and JPEG 2000 images."""

from contextlib import ExitStack
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, Jpeg2KImagePlugin, WebPImagePlugin  # noqa: F401 (registration)

from pivuq_lib.io.frame_formats.recording import Recording, apply_orientation, validate_frame_shape


def open_recording(path: Path, cleanup: ExitStack) -> Recording:
    """Open an image with Pillow.

    Parameters
    ----------
    path : Path
        A file whose content, not its suffix, selects the decoder.
    cleanup : ExitStack
        Closes the file.

    Returns
    -------
    Recording
        Frames addressed by index.
    """
    file = cleanup.enter_context(path.open("rb"))
    if file.peek()[:2] in (b"II", b"MM"):
        from pivuq_lib.io.frame_formats import tiff  # only a TIFF needs tifffile

        return tiff.open_recording(path, cleanup)
    # Image.open would apply Pillow's process-wide size limit, which is lower than ours.
    Image.preinit()
    factories = [
        factory for factory, accept in Image.OPEN.values() if accept and accept(file.peek())
    ]
    if not factories:
        raise ValueError("it is damaged or not an image of a supported format")
    image = factories[0](file, str(path))

    def decode(index: int) -> np.ndarray:
        image.seek(index)
        validate_frame_shape((image.height, image.width))
        is_gray = image.mode in ("1", "L", "F", "I", "I;16") and not image.has_transparency_data
        if image.format == "PNG" and not is_gray and ";16" in str(image.tile):
            # Pillow keeps only the top 8 bits of 16-bit color.
            pixels = imagecodecs.png_decode(path.read_bytes())
        else:
            pixels = np.asarray(image if is_gray else image.convert("RGBA"))
        return apply_orientation(pixels, image.getexif().get(ExifTags.Base.Orientation))

    # The further images in a camera's JPEG (MPO) are previews.
    frame_count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
    return Recording(decode, lambda: range(frame_count))
