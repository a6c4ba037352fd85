"""Files in other programs' formats, as sources. `formats` says how to add one."""

from tensorwell._sources.files.opening import is_location, open_contents, open_files

__all__ = ["is_location", "open_contents", "open_files"]
