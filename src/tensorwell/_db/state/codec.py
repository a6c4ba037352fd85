"""Snapshots and operations as JSON. Class and field names are part of the format."""

from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

from tensorwell._core.kinds import TensorSpec
from tensorwell._db.state.ops import Op
from tensorwell._db.state.snapshot import Node, Snapshot
from tensorwell._layout.ids import IdSet
from tensorwell._layout.layers import Column, Layer
from tensorwell._layout.paged import Fetch, Page, Paged

_CLASSES: list[Any] = [Snapshot, TensorSpec, Column, Layer]
_CLASSES += Node.__subclasses__() + Op.__subclasses__()
_BY_NAME = {cls.__name__: cls for cls in _CLASSES}
_FIELDS = {cls: [field.name for field in fields(cls)] for cls in _CLASSES}
_PLAIN = (int, bool, type(None))
_INLINE_EDGES = 8
LONG_TEXT = 4096


class Encoder:
    """Large sets and long texts go in `texts`, once each. With `write_page`, lists go in pages."""

    def __init__(self, write_page: Callable[[bytes], str] | None = None) -> None:
        self.texts: dict[str, int] = {}
        self._write_page = write_page

    def encode(self, value: Any) -> Any:
        cls = type(value)
        if cls in _PLAIN:
            return value
        if isinstance(value, str):
            return value if len(value) < LONG_TEXT else {"text": self._number(value)}
        if cls is tuple:
            return list(map(self.encode, value))
        if cls is dict:
            return {"map": {key: self.encode(item) for key, item in value.items()}}
        if cls is IdSet:
            if len(value.edges) <= _INLINE_EDGES:
                return {"edges": value.edges.tolist()}
            return {"set": self._number(value.text)}
        if cls is Paged:
            pages, tail = value.save(self._write_page) if self._write_page else ((), value.since())
            named = [[page.name, page.size] for page in pages]
            return {"width": value.width, "pages": named, "tail": b64encode(tail).decode()}
        return {"type": cls.__name__} | {n: self.encode(getattr(value, n)) for n in _FIELDS[cls]}

    def _number(self, text: str) -> int:
        return self.texts.setdefault(text, len(self.texts))


class Decoder:
    """Malformed input raises whatever Python does for it; callers report it as damage."""

    def __init__(self, texts: list[str], fetch: Fetch | None = None) -> None:
        self._texts = texts
        self._fetch = fetch
        self._sets: dict[Any, IdSet] = {}

    def decode(self, value: Any) -> Any:
        if type(value) is list:
            return tuple(map(self.decode, value))
        if type(value) is not dict:
            return value
        if "type" in value:
            cls = _BY_NAME[value["type"]]
            return cls(*(self.decode(value[name]) for name in _FIELDS[cls]))
        if "map" in value:
            return {key: self.decode(item) for key, item in value["map"].items()}
        if "text" in value:
            return self._texts[value["text"]]
        if "tail" in value:
            return self._paged(value)
        key = tuple(value["edges"]) if "edges" in value else self._texts[value["set"]]
        if key not in self._sets:
            self._sets[key] = (
                IdSet.from_text(key) if isinstance(key, str) else IdSet.from_edges(key)
            )
        return self._sets[key]

    def _paged(self, value: Mapping[str, Any]) -> Paged:
        pages = tuple(Page(name, size, self._fetch) for name, size in value["pages"])
        tail = b64decode(value["tail"], validate=True)
        if len(tail) % value["width"]:
            raise ValueError("a list ends in the middle of a record")
        return Paged(value["width"], tail, pages)
