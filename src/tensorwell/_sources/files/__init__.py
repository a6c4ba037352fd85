"""Files in other programs' formats, as sources. `base` says what a format module provides."""

from tensorwell._sources.files.opening import is_location, open_contents, open_files

__all__ = ["is_location", "open_contents", "open_files"]
