"""The handle of a workspace."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from tensorwell._core.values.convert import repeatable
from tensorwell._db.commit.reading import Reading
from tensorwell._db.commit.transaction import Transaction
from tensorwell._db.handles.appended import Appended, positions_of_ids
from tensorwell._db.handles.tensor import Tensor, index_at, moving_source
from tensorwell._db.handles.view import Container
from tensorwell._db.query.positions import as_selector
from tensorwell._db.schema import structure
from tensorwell._db.state.footprint import About
from tensorwell._db.state.paths import split_path
from tensorwell._db.state.snapshot import ROOT, TensorNode
from tensorwell._db.upkeep.compact import create_index
from tensorwell._db.write.append import append, key_digest, keyed_ids
from tensorwell._db.write.assign import copying
from tensorwell._db.write.delete import delete_rows
from tensorwell.errors import SchemaError

if TYPE_CHECKING:
    from tensorwell._db.handles.database import Database

AppendKey = str | bytes | int


class Workspace(Container):
    """Tensors, the dimensions that they share, and further workspaces.

    Every tensor on a dimension has that dimension's length. A tensor can use the dimensions of its
    own workspace and of those around it.

    Each method that writes is one commit, unless it is called within `Database.transaction`. One
    that raises `SchemaError` has changed nothing. Handles are safe to share between threads.
    """

    def _nested(self, uid: str, path: str) -> "Workspace":
        return Workspace(self._scope, uid, path)

    @property
    def database(self) -> "Database":
        """The database that it belongs to, at the same version and in the same transaction."""
        from tensorwell._db.handles.database import Database

        return Database(self._scope, ROOT, self._scope.connection.store.location)

    def create_workspace(self, name: str) -> "Workspace":
        """Create a workspace. If `name` is a path, those on the way are created as needed."""
        workspace: Workspace = self._scope.write(
            lambda t: self._handle(t, structure.create_workspace(t, self._uid, name))
        )
        return workspace

    def create_dimension(self, name: str, size: int | None = None) -> None:
        """Create a dimension that grows by `append`; or, with `size`, a fixed one."""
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
        """Create a tensor. Nobody else sees it until all of `data` is there.

        Args:
            name: A name, or a path whose workspaces are created as needed.
            dtype: A NumPy number or time type other than a long double, bool, `"bfloat16"`,
                `"string"` or `"bytes"`.
            dims: For each axis a dimension's name, a fixed length, or `None` where the length
                differs from row to row, which the first axis cannot. `()` is a scalar.
            data: The first values, perhaps an array-like larger than memory. It gives `dtype` and
                `dims` where they are left out, and its length to a growable dimension that no
                tensor uses yet.
            chunks: The shape of a tile, with `None` for a whole axis. Tiles make reads of a few
                columns cheap. By default rows are stored whole.
            codec: `"none"`, `"zstd"`, or `"auto"`, which compresses only where that pays well.
                `"png"` and `"jpeg"` keep each row as an image file.
            sparse: Store only the nonzero cells of a tensor of two axes.
            nullable: Let a row be missing, and let `append` leave the tensor out.
            fill: What cells that were never written read as, in place of zero. With one, `append`
                can leave the tensor out.

        Raises:
            SchemaError: The name is taken, or the arguments do not fit one another or `data`.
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
            if source := moving_source(self._scope, transaction, data):
                transaction.origin = transaction  # A second try reads other rows of `data`.
            with copying(transaction, source) as targets:
                given = data._pinned() if isinstance(data, Tensor) else data
                node = structure.create_tensor(
                    transaction, self._uid, name, dtype, dims, given, **options
                )
                targets.append(node)
            return self._handle(transaction, node)

        tensor: Tensor = self._scope.write(change)
        return tensor

    def __setitem__(self, path: str, values: Any) -> NoReturn:
        raise SchemaError(
            f"Cannot assign to the name {path!r:.80}; write to a tensor with ws[name][...] = "
            "values, or make one with create_tensor(name, data=values)."
        )

    def __delitem__(self, path: str) -> None:
        """Remove a tensor, a workspace with all that it holds, or an unused dimension.

        Earlier versions keep it until `gc` expires them.
        """
        self._scope.write(lambda transaction: structure.drop(transaction, self._uid, path))

    def move(self, old: str, new: str) -> None:
        """Rename or move a tensor, workspace or dimension. No data is copied.

        Raises:
            SchemaError: `new` is taken, or a tensor would leave the reach of its dimensions.
        """
        self._scope.write(lambda transaction: structure.move(transaction, self._uid, old, new))

    def append(
        self, dim: str, values: Mapping[str, Any], *, key: AppendKey | None = None
    ) -> Sequence[int]:
        """Grow every tensor on a dimension. Appends from many processes do not conflict.

        Args:
            dim: The name of a growable dimension.
            values: The new rows of each tensor by name, along whichever axis carries `dim`. A
                tensor may be left out if it has a fill, is nullable, or repeats the dimension.
            key: Makes the append safe to repeat. A key commits at most once per dimension: a
                repeat adds nothing, and returns the positions of the first rows.

        Returns:
            The new positions, as a `range`. Within a transaction they are like one, and final at
                the commit; looking at them sooner counts as reading the dimension's length.

        Raises:
            SchemaError: A tensor is missing or unknown, the lengths differ, or a value does not fit
                its dtype.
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
        return rows if self._scope.current() else rows._resolve()

    def appended(self, dim: str, key: AppendKey) -> range | None:
        """The present positions of the rows that were appended with `key`, or `None`."""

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
        align: str | Sequence[str] | None = None,
        **options: Any,
    ) -> Sequence[int] | dict[str, Sequence[int]]:
        """Create what is missing and append a source's rows, as one commit in bounded memory.

        Args:
            source: A path, URL or list of files, a dict of arrays, a pandas or Arrow table, a
                `Source`, a dataset, or another workspace, view or tensor.
            dim: The dimension of the rows. The default gives way to the one that the tensors
                already lie on, or else to the source's own name for it.
            key: As for `append`.
            align: The tensors of labels by which to match further dimensions, such as genes.
                Without it, a source whose labels differ from the workspace's is refused.
            **options: `fields` or `exclude`, each names or patterns; `join="outer"`, to keep the
                labels that only one side has; `widen=True`, to rewrite tensors whose types are too
                narrow; `progress`, a function of the rows done and the total; and `format`,
                `split`, `along` and a file format's own options, as `dataset` takes them.

        Returns:
            The new positions; a dict of them by workspace, if the source fills several.

        Raises:
            FormatError: A file cannot be read, or a field has no form as an array.
            SchemaError: The source does not fit the tensors that are there.
        """
        from tensorwell._db.ingest.ingest import ingest

        self._scope.check_writable()
        return ingest(self, source, dim, key=key, align=align, **options)

    def delete(self, dim: str, selector: Any) -> int:
        """Remove positions from every tensor on `dim`, and return how many. Later ones move up.

        `selector` is an int, a slice, a list, a mask or a filter. A position means the row that had
        it when the call began; a filter or an open slice also takes rows that others append before
        the delete commits. `compact` and then `gc` free the space.
        """
        alone = self._scope.current() is None

        def change(transaction: Transaction) -> list[int]:
            chosen = as_selector(index_at(self._scope, transaction, selector))
            return delete_rows(transaction, self._uid, dim, chosen, alone=alone)

        return sum(self._scope.write(change))

    def create_index(self, name: str) -> None:
        """Index a rank-1 tensor, so that filters which keep few of its rows are quick.

        The tensor holds real numbers, flags, times, strings or bytes. Commits keep the index
        current, and no result depends on it.
        """

        def change(transaction: Transaction) -> None:
            node = transaction.find(self._uid, split_path(name))
            if not isinstance(node, TensorNode):
                raise SchemaError(
                    f"{name!r} is a workspace; create_index takes the name of a tensor."
                )
            create_index(transaction, node)

        self._scope.write(change)
