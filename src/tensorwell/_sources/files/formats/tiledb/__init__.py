"""TileDB's dense and sparse arrays, and groups of them."""

from tensorwell._sources.files.formats.tiledb.opening import open_format

__all__ = ["open_format"]
