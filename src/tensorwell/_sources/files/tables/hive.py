"""Columns that are kept in folder names, as in year=2024/month=7/part-0.parquet."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any
from urllib.parse import unquote

from tensorwell._core.values.field import Field

_NULL = "__HIVE_DEFAULT_PARTITION__"
# With a leading zero or a plus it is a code, and stays text.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def partitions(paths: Sequence[str], root: str | None) -> dict[str, tuple[Field, list[Any]]]:
    """For each key, its field and its value in each path.

    Under a `root`, every folder counts; without, those just above the file.
    """
    rows = []
    for path in paths:
        folders = path.removeprefix(root or "").split("/")[:-1]
        if root is None:
            folders = list(takewhile(lambda folder: "=" in folder, folders[::-1]))[::-1]
        pairs = (folder.split("=", 1) for folder in folders if "=" in folder[1:])
        rows.append({unquote(key): None if v == _NULL else unquote(v) for key, v in pairs})
    columns = {}
    for key in dict.fromkeys(key for row in rows for key in row):
        values = [row.get(key) for row in rows]
        whole = all(_INTEGER.fullmatch(value) for value in values if value is not None)
        field = Field("int64" if whole else "string", nullable=None in values)
        columns[key] = field, [int(value) if whole and value else value for value in values]
    return columns
