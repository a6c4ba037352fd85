"""What the catalog knows about a dataset."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

Reader: TypeAlias = Callable[..., Mapping[str, Any]]

SPLITS = ("train", "valid", "test")


@dataclass(frozen=True)
class Entry:
    """`files` maps the names of the original files, which lie under `url`, to their SHA-256."""

    name: str
    read: Reader
    url: str | None = None
    files: Mapping[str, str | None] = field(default_factory=dict)
    num_classes: int | None = None
    maximum: float | None = None
    # The SHA-256 of other packings of the same files.
    repacked: tuple[str, ...] = ()
    # Other sets of files that the reader takes, for a URL that lacks `files`.
    unpacked: tuple[tuple[str, ...], ...] = ()
    # Whether the reader finds `files` itself when it is given no folder.
    bundled: bool = False
