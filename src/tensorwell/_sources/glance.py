"""A look at the start of a file whose name suggests notes, to see whether it holds rows instead."""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from tensorwell._sources.compression import open_unpacked
from tensorwell._sources.files import reading
from tensorwell._sources.locations import Files

_HEAD_BYTES = 1 << 20
_JUDGED_LINES = 50
_DELIMITERS = "\t", ",", ";", "|"
_NUMBERS = re.compile(r"\s*([-+]?\.?\d[-+.\deE]*\s*)+")


class Glance(NamedTuple):
    text: str
    names: frozenset[str] = frozenset()
    """The keys of its first record, or the cells of its first line."""
    has_rows: bool = False
    """Whether it has several records, or lines that are divided alike."""
    is_json: bool = False


def glance_at(store: Files, path: str) -> Glance:
    if (file := store.find(path)) is None:
        return Glance("")
    with reading(path), store.open(file) if store.remote else open_unpacked(path) as stream:
        text = bytes(stream.read(_HEAD_BYTES)).decode("utf-8-sig", "replace").strip()
    if re.match(r'(\[\s*)?\{\s*["}]', text):
        return _json(text)
    lines = [line for line in text.splitlines()[:_JUDGED_LINES] if line.strip()]
    for mark in _DELIMITERS:
        bare = [re.sub(r'"[^"]*"', "", line) for line in lines]
        is_prose = mark != "\t" and any(f"{mark} " in line for line in bare)
        if len(counts := {line.count(mark) for line in bare}) == 1 and counts != {0}:
            return Glance(text, frozenset(lines[0].split(mark)), len(lines) > 1 and not is_prose)
    are_numbers = len(lines) > 1 and all(map(_NUMBERS.fullmatch, lines[1:]))
    return Glance(text, frozenset(lines[:1]), are_numbers)


def _json(text: str) -> Glance:
    first: dict[str, Any] = {}
    end = len(text)
    with suppress(ValueError, RecursionError):
        first, end = json.JSONDecoder().raw_decode(text, text.index("{"))
    return Glance(text, frozenset(first), text[0] == "[" or end < len(text), is_json=True)
