"""CSV, TSV and JSON Lines, with one field for each column or key."""

from tensorwell._sources.files.formats.text.opening import open_format

__all__ = ["open_format"]
