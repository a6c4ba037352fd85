"""Folders of images, with one subfolder for each class."""

from tensorwell._sources.files.formats.image_folder.opening import open_format

__all__ = ["open_format"]
