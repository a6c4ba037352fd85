"""Parquet, with Petastorm's encodings and those of `export`."""

from tensorwell._sources.files.formats.parquet.opening import open_format

__all__ = ["open_format"]
