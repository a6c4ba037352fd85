"""Writes Tensorwell's data in other programs' formats."""

from tensorwell._export.export import FORMATS, export

__all__ = ["FORMATS", "export"]
