"""Files in other programs' formats, as sources. `formats` says how to add one."""

from tensorwell._sources.files.opening import open_contents, open_files
from tensorwell._sources.location import is_location

__all__ = ["is_location", "open_contents", "open_files"]
