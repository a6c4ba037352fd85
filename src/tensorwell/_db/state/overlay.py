"""Immutable mappings that take a few more entries without copying all of the others."""

from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from typing import Any

from tensorwell._core.support.lazy import cached_property

_CHEAP_TO_COPY = 512


class Overlay(Mapping[str, Any]):
    """`{**base, **recent}`, in that order. Neither dict may change."""

    def __init__(self, base: dict[str, Any], recent: dict[str, Any]) -> None:
        self.base, self.recent = base, recent

    @cached_property
    def _whole(self) -> dict[str, Any]:
        return self.base | self.recent

    def __getitem__(self, key: str) -> Any:
        return self.recent[key] if key in self.recent else self.base[key]

    def __contains__(self, key: object) -> bool:
        return key in self.recent or key in self.base

    def __iter__(self) -> Iterator[str]:
        return iter(self._whole)

    def __len__(self) -> int:
        return len(self.base) + sum(key not in self.base for key in self.recent)

    def items(self) -> ItemsView[str, Any]:
        return self._whole.items()

    def values(self) -> ValuesView[Any]:
        return self._whole.values()


def with_entries(mapping: Mapping[str, Any], entries: dict[str, Any]) -> Mapping[str, Any]:
    if isinstance(mapping, Overlay):
        entries, mapping = mapping.recent | entries, mapping.base
    if isinstance(mapping, dict) and len(mapping) > max(_CHEAP_TO_COPY, len(entries) ** 2):
        return Overlay(mapping, entries)
    return {**mapping, **entries}
