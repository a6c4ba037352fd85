"""Images written by Pillow."""

import io

import numpy as np
from PIL import Image


def picture(height=24, width=31, seed=0):
    """Smooth colour with a little noise."""
    y, x = np.mgrid[:height, :width]
    smooth = np.stack([y * 200 / height, x * 200 / width, (x + y) * 100 / (height + width)], -1)
    noise = np.random.default_rng(seed).integers(0, 40, smooth.shape)
    return (smooth + noise).astype(np.uint8)


def saved(pixels, format, mode=None, **options):
    image = Image.fromarray(pixels)
    buffer = io.BytesIO()
    (image.convert(mode) if mode else image).save(buffer, format, **options)
    return buffer.getvalue()


def by_pillow(data, mode):
    return np.atleast_3d(np.asarray(Image.open(io.BytesIO(data)).convert(mode)))


def turned(pixels, orientation, format):
    """A file whose EXIF says that its pixels lie that way."""
    exif, file = Image.Exif(), io.BytesIO()
    exif[274] = orientation
    Image.fromarray(pixels).save(file, format, exif=exif, lossless=True)
    return file.getvalue()
