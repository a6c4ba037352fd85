"""Arrays and captions as one picture."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

import tensorwell as tw
from tensorwell._core.support.extras import require

MOST_PIXELS = 100_000_000

_MARGIN, _GAP, _LINE, _FONT_SIZE = 16, 10, 20, 13
_PAPER, _TILE, _INK, _FAINT = "#ffffff", "#e9ecef", "#1f2328", "#6e7781"
# Pillow's own font has only Latin letters.
_FONTS = ("DejaVuSans.ttf", "Arial Unicode.ttf", "NotoSans-Regular.ttf")


def is_picture_shape(shape: Sequence[int | None]) -> bool:
    """(height, width), with 1 to 4 channels after them or before."""
    return len(shape) == 2 or (len(shape) == 3 and bool({shape[0], shape[2]} & {1, 2, 3, 4}))


def thumbnail(pixels: Any, size: int) -> Any:
    """One row as a Pillow image that fits a square, or None if it has no pixels."""
    if pixels is None or not pixels.size:
        return None
    if pixels.ndim == 3 and pixels.shape[2] > 4:
        pixels = np.moveaxis(pixels, 0, 2)
    pixels = _as_bytes(np.atleast_3d(pixels))
    image = _pillow("Image").fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    scale = size / max(image.size)
    # Enlarged pixels stay square, so that one can see what the model will.
    filters = _pillow("Image").Resampling
    fitted = [max(1, round(side * scale)) for side in image.size]
    return image.convert("RGBA").resize(fitted, filters.NEAREST if scale >= 1 else filters.LANCZOS)


def _as_bytes(pixels: Any) -> Any:
    """uint8 as it is; floats within 0..1 scaled; anything else stretched over its own range."""
    if pixels.dtype == np.uint8:
        return pixels
    values = pixels.astype(np.float64)
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0.0, 1.0)
    if low >= 0 and high <= 1:
        low, high = 0.0, 1.0
    scaled = (np.nan_to_num(values, nan=low).clip(low, high) - low) / ((high - low) or 1)
    return np.rint(scaled * 255).astype(np.uint8)


def sheet_size(count: int, columns: int, size: int) -> tuple[int, int]:
    width = 2 * _MARGIN + columns * (size + _GAP) - _GAP
    height = 2 * _MARGIN + _LINE + math.ceil(count / columns) * (size + _LINE + _GAP)
    if width * height > MOST_PIXELS:
        raise tw.SchemaError(
            f"The sheet would have {width:,} x {height:,} pixels, and the limit is "
            f"{MOST_PIXELS:,} in all; give a smaller --rows, --columns or --size."
        )
    return width, height


def contact_sheet(
    title: str, tiles: Sequence[tuple[Any, str, str]], columns: int, size: int
) -> Any:
    """Each tile is a thumbnail or None, a faint caption, and a plain one after it."""
    sheet = _pillow("Image").new("RGB", sheet_size(len(tiles), columns, size), _PAPER)
    draw, font = _pillow("ImageDraw").Draw(sheet), _font()

    def write(text: str, x: float, y: int, room: float, colour: str) -> float:
        shown = text = text[: int(max(room, 0))]
        while text and font.getlength(shown) > room:
            text = text[:-1]
            shown = f"{text}..."
        draw.text((x, y), shown if text else "", colour, font)
        return float(font.getlength(f"{shown} "))

    write(title, _MARGIN, _MARGIN, sheet.width - 2 * _MARGIN, _INK)
    for index, (image, number, label) in enumerate(tiles):
        x = _MARGIN + index % columns * (size + _GAP)
        y = _MARGIN + _LINE + _GAP + index // columns * (size + _LINE + _GAP)
        draw.rectangle((x, y, x + size - 1, y + size - 1), _TILE)
        if image is None:
            write("no image", x + 6, y + 4, size - 12, _FAINT)
        else:
            sheet.paste(
                image, (x + (size - image.width) // 2, y + (size - image.height) // 2), image
            )
        taken = write(number, x, y + size + 3, size, _FAINT) + 2
        write(label, x + taken, y + size + 3, size - taken, _INK)
    return sheet


def _font() -> Any:
    for name in _FONTS:
        with suppress(OSError):
            return _pillow("ImageFont").truetype(name, _FONT_SIZE)
    return _pillow("ImageFont").load_default(_FONT_SIZE)


def _pillow(module: str) -> Any:
    return require(f"PIL.{module}", "images", "A preview")
