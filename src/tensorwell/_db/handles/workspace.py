"""The handle of a workspace."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from tensorwell._core.convert import repeatable
from tensorwell._db.commit.reading import Reading
from tensorwell._db.commit.transaction import Transaction
from tensorwell._db.handles.appended import Appended, positions_of_ids
from tensorwell._db.handles.tensor import Tensor
from tensorwell._db.handles.view import Container
from tensorwell._db.query.positions import as_selector
from tensorwell._db.schema import structure
from tensorwell._db.state.footprint import About
from tensorwell._db.state.snapshot import ROOT, TensorNode
from tensorwell._db.upkeep.compact import create_index
from tensorwell._db.write.append import append, key_digest, keyed_ids
from tensorwell._db.write.delete import delete_rows
from tensorwell.errors import SchemaError

if TYPE_CHECKING:
    from tensorwell._db.handles.database import Database

AppendKey = str | bytes | int


class Workspace(Container):
    """Tensors, the dimensions that they share, and further workspaces."""

    def _nested(self, uid: str, path: str) -> "Workspace":
        return Workspace(self._scope, uid, path)

    @property
    def database(self) -> "Database":
        from tensorwell._db.handles.database import Database

        return Database(self._scope, ROOT, self._scope.connection.store.location)

    def create_workspace(self, name: str) -> "Workspace":
        """`name` may be a path; the workspaces on the way are created as needed."""
        workspace: Workspace = self._scope.write(
            lambda t: self._handle(t, structure.create_workspace(t, self._uid, name))
        )
        return workspace

    def create_dimension(self, name: str, size: int | None = None) -> None:
        """A dimension that grows by `append`; or, with `size`, a fixed one."""
        self._scope.write(lambda t: structure.create_dimension(t, self._uid, name, size))

    def create_tensor(
        self,
        name: str,
        dtype: Any = None,
        dims: Sequence[str | int | None] | None = None,
        *,
        data: Any = None,
        chunks: Sequence[int | None] | int | None = None,
        codec: str = "auto",
        sparse: bool = False,
        nullable: bool = False,
        fill: Any = None,
    ) -> Tensor:
        """Each entry of `dims` is a dimension's name, a fixed length, or None for a ragged axis.

        `data` may be an array-like larger than memory, and gives `dtype` and `dims` where they are
        left out. Nobody else sees the tensor until all of it is there.
        """
        data = repeatable(data)
        options = {
            "chunks": chunks,
            "codec": codec,
            "sparse": sparse,
            "nullable": nullable,
            "fill": fill,
        }

        def change(transaction: Transaction) -> Any:
            given = data._pinned() if isinstance(data, Tensor) else data
            node = structure.create_tensor(
                transaction, self._uid, name, dtype, dims, given, **options
            )
            return self._handle(transaction, node)

        tensor: Tensor = self._scope.write(change)
        return tensor

    def __setitem__(self, path: str, values: Any) -> NoReturn:
        raise SchemaError(
            f"Cannot assign to the name {path!r:.80}; write to a tensor with ws[name][...] = "
            "values, or make one with create_tensor(name, data=values)."
        )

    def __delitem__(self, path: str) -> None:
        """Remove a tensor, a workspace with all that it holds, or an unused dimension."""
        self._scope.write(lambda transaction: structure.drop(transaction, self._uid, path))

    def move(self, old: str, new: str) -> None:
        """Rename or move a tensor, workspace or dimension. No data is copied."""
        self._scope.write(lambda transaction: structure.move(transaction, self._uid, old, new))

    def append(
        self, dim: str, values: Mapping[str, Any], *, key: AppendKey | None = None
    ) -> Sequence[int]:
        """Grow every tensor on `dim`, and return the new positions.

        A `key` commits at most once per dimension: a repeat adds nothing, and returns the
        positions of the first rows.
        """
        if isinstance(values, Mapping):
            values = {name: self._steady(rows) for name, rows in values.items()}
        return self._append_all(dim, [values], key=key)

    def _steady(self, rows: Any) -> Any:
        """A tensor outside of this transaction is read in blocks, all from one version."""
        foreign = isinstance(rows, Tensor) and rows._scope.connection is not self._scope.connection
        return rows._pinned() if foreign else repeatable(rows)

    def _append_all(
        self, dim: str, batches: Iterable[Mapping[str, Any]], *, key: AppendKey | None = None
    ) -> Sequence[int]:
        """Several batches as one append. Outside a transaction a retry iterates them again."""
        rows = self._scope.write(lambda t: Appended(t, *append(t, self._uid, dim, batches, key)))
        return rows if self._scope.current() else rows.resolve()

    def appended(self, dim: str, key: AppendKey) -> range | None:
        """The present positions of the rows that were appended with `key`, or None."""

        def look(reading: Reading) -> range | None:
            dimension = reading.dimension(self._uid, dim)
            ids = keyed_ids(reading, dimension, key_digest(key))
            if ids is None:
                return None
            reading.note(About.LENGTH, dimension.uid)
            return positions_of_ids(reading.snapshot, dimension.uid, ids)

        return self._scope.read(look)

    def ingest(
        self,
        source: Any,
        dim: str = "rows",
        *,
        key: AppendKey | None = None,
        align: Any = None,
        **options: Any,
    ) -> Sequence[int] | dict[str, Sequence[int]]:
        """Append a file, table or other source, creating what is missing, as one commit.

        Returns the new positions; by workspace, if the source fills several.
        """
        from tensorwell._db.ingest.ingest import ingest

        self._scope.check_writable()
        return ingest(self, source, dim, key=key, align=align, **options)

    def delete(self, dim: str, selector: Any) -> int:
        """Remove positions from every tensor on `dim`, and return how many. Later ones move up."""
        chosen = as_selector(selector)
        return self._scope.write(lambda t: delete_rows(t, self._uid, dim, chosen))

    def create_index(self, name: str) -> None:
        """Make filters on a rank-1 tensor that keep few rows quick. Commits keep it current."""

        def change(transaction: Transaction) -> None:
            node = transaction.find(self._uid, structure.split_path(name))
            if not isinstance(node, TensorNode):
                raise SchemaError(
                    f"{name!r} is a workspace; create_index takes the name of a tensor."
                )
            create_index(transaction, node)

        self._scope.write(change)
