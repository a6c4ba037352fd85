"""One image file as PNG or JPEG bytes."""

import io
import mmap

import numpy as np

from tensorwell._core.support.extras import require
from tensorwell._core.values import images
from tensorwell.errors import FormatError

_KEPT_AS_THEY_ARE = (b"\xff\xd8", b"\x89P")
# Named, because some of Pillow's other formats run outside programs.
_CONVERTED_FORMATS = ["BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF"]
_LOSSLESS_MODES = {"1", "L", "LA", "P", "PA", "RGB", "RGBA", "I;16", "I;16B"}
_MAPPED_FROM_BYTES = 256 << 10


def probe_file(path: str) -> images.ImageInfo:
    with open(path, "rb", buffering=0) as file:
        head = file.read(_MAPPED_FROM_BYTES)
        if not head.startswith(_KEPT_AS_THEY_ARE):
            return images.probe(encoded_image(path))
        if len(head) < _MAPPED_FROM_BYTES:
            return images.probe(head)
        # Only the two ends are touched. The map closes when its last view goes.
        return images.probe(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def encoded_image(path: str) -> bytes:
    """The file's own bytes if it is a PNG or a JPEG, whatever its ending; else a new PNG."""
    with open(path, "rb", buffering=0) as file:
        data = file.read()
    if data.startswith(_KEPT_AS_THEY_ARE):
        return data
    pillow = require("PIL.Image", "images", f"Reading {path!r}")
    pillow.init()
    try:
        image = pillow.open(
            io.BytesIO(data), formats=[f for f in _CONVERTED_FORMATS if f in pillow.OPEN]
        )
    except pillow.UnidentifiedImageError:
        found = f"starts with {data[:8]!r}" if data else "is empty"
        raise FormatError(f"The file is not an image: it {found}.") from None
    if image.format == "TIFF" and image.n_frames > 1:
        raise FormatError(f"The TIFF has {image.n_frames} pages; save each as a file of its own.")
    if image.mode == "I" and image.format == "PPM":
        return images.encode(np.asarray(image).astype(np.uint16), "png")
    if image.mode not in (*_LOSSLESS_MODES, "CMYK", "YCbCr"):
        raise FormatError(f"A PNG cannot hold pixels of the mode {image.mode}; save them as .npy.")
    if not image.mode.startswith("I;16"):
        base = "L" if image.mode in ("1", "L", "LA") else "RGB"
        image = image.convert(base + "A" * image.has_transparency_data)
    return images.encode(np.asarray(image), "png")


def with_remedy(error: FormatError) -> FormatError:
    return FormatError(f"{error} Replace or remove the file, or give skip_damaged=True.")
