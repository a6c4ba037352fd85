"""The protocol that joins storage to training."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tensorwell._core.columns import Batch
from tensorwell._core.dtypes import Array, Ints
from tensorwell._core.field import Schema
from tensorwell._core.filters import Filter
from tensorwell._core.rowset import RowSet
from tensorwell.errors import SchemaError


class Source(ABC):
    """Numbered rows that never change. A subclass needs `__len__`, `schema` and `read`.

    `schema`, an attribute or a property, maps each field's name to its `Field`.
    """

    if TYPE_CHECKING:

        @property
        def schema(self) -> Schema: ...

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, rows: Ints, fields: Sequence[str]) -> Batch:
        """The given fields of the given rows, as columns that the caller may keep and change.

        `rows` is an int64 array of positions in range: in any order, with repeats, perhaps empty.
        Several threads may call this at once.
        """

    def read_into(self, rows: Ints, field: str, out: Array, places: Ints) -> None:
        """Put rows of a dense field that is not nullable at `places` of the contiguous `out`.

        A mix reads this way, so a source that can copy straight there saves it a copy.
        """
        out[places] = self.read(rows, [field])[field]

    @property
    def identity(self) -> str:
        """Tells this data from other data, alike in every process and at every version."""
        return type(self).__qualname__

    @property
    def version(self) -> int | None:
        """The database version that the rows come from, if there is one."""
        return None

    @property
    def origin(self) -> str:
        """Equal for sources whose versions are those of one database."""
        return self.identity

    @property
    def pin(self) -> Any:
        """A JSON value that `at` takes to come back to these rows, or None without versions."""
        return self.version

    @property
    def costly(self) -> bool:
        """Whether one random row costs about as much as the block around it."""
        return False

    def blocks(self) -> int | Ints | None:
        """Runs of rows that are cheap to read together.

        Either the rows per block, or ascending edges from 0 to the length, or None for no
        preference. `BlockShuffle`'s order depends on it.
        """
        return None

    def at(self, version: Any) -> "Source":
        """The same selection at another version, tag or time; None means the latest."""
        raise SchemaError(
            f"A {type(self).__name__} has no version {version!r}; only a database has versions."
        )

    def positions(self, rows: Ints) -> Ints:
        """Where `rows` lie in the stored dimension."""
        return rows

    def row_ids(self, rows: Ints) -> Ints:
        """Numbers that stay with `rows` at every version, even when earlier rows are deleted."""
        return self.positions(rows)

    @property
    def stored_length(self) -> int:
        """The length of the stored dimension: one more than `positions` can give."""
        return len(self)

    def matching(self, condition: Filter) -> RowSet:
        """The rows that a tensor filter keeps."""
        raise SchemaError(
            f"A tensor filter cannot select from a {type(self).__name__}; "
            "filter with a function from a batch to a mask instead."
        )

    def read_ahead(self, rows: Ints, fields: Sequence[str]) -> None:  # noqa: B027
        """A hint that `rows` will be read soon. It should return without waiting for them."""
