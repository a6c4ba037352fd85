"""`tw.Source`: the part of the source protocol that users may rely on."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tensorwell._core.support.lazy import cached_property
from tensorwell._core.values.columns import Batch
from tensorwell._core.values.dtypes import Ints
from tensorwell.errors import SchemaError


class Source(ABC):
    """Numbered rows that never change, from anywhere, for `tw.dataset` and `ingest`.

    A subclass needs `__len__`, `schema` and `read`; any other class that has those three serves
    too. The remaining members are optional, and Tensorwell looks at no others. What `read` returns
    is checked against `schema`. To work with the process and Ray executors, a source must pickle.

    Attributes:
        schema: Each field's name, with its `tw.Field` or a `(dtype, shape)` pair, where the shape
            is that of one row. An attribute or a property.
        version: Which state of the data the rows are, if it has several. A saved loader state
            returns to that version through `at`; without `at`, another version is other data.
        costly: Whether one random row costs about as much as the block around it. If so, an exact
            shuffle of more data than the cache holds gives a warning.
    """

    version: int | None = None
    costly: bool = False

    if TYPE_CHECKING:

        @property
        def schema(self) -> Mapping[str, Any]: ...

    @abstractmethod
    def __len__(self) -> int:
        """The number of rows."""

    @abstractmethod
    def read(self, rows: Ints, fields: Sequence[str]) -> Batch:
        """Return a dict with an array for each of `fields`, holding `rows` in the order given.

        Several threads may call this at once. The caller may keep and change what it gets.

        Args:
            rows: An int64 array of positions in range, in any order and perhaps with repeats.
            fields: Names from `schema`.
        """

    @cached_property
    def identity(self) -> str:
        """Text that tells this data from other data, alike in every process and at every version.

        A saved loader state is refused for a source of another identity. The default is the name
        of the class; set an attribute or define a property to say more.
        """
        return type(self).__qualname__

    def blocks(self) -> int | Ints | None:
        """The runs of rows that are cheap to read together, which `tw.BlockShuffle` keeps whole.

        Returns:
            The rows in each block; or ascending edges from 0 to the length; or, by default, None
                for no preference.
        """
        return None

    def at(self, version: Any) -> "Source":
        """The same source at another version. None means the latest.

        Raises:
            SchemaError: By default, since the source has no versions.
        """
        raise no_versions(self, version)

    def read_ahead(self, rows: Ints, fields: Sequence[str]) -> None:  # noqa: B027
        """A hint that `rows` will be read soon. It should return without waiting for them."""


def no_versions(source: object, version: Any) -> SchemaError:
    return SchemaError(
        f"A {type(source).__name__} has no version {version!r}; only a database, or a source "
        "that defines `at`, has versions."
    )
