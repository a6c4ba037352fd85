"""Writes Tensorwell's data in other programs' formats."""

from tensorwell._export.export import export

__all__ = ["export"]
