"""`Dataset`, the public face of a recipe, and the functions that make one."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np

from tensorwell._core.columns import each_row
from tensorwell._core.filters import Filter
from tensorwell._core.lazy import cached_property
from tensorwell._dataset import versions
from tensorwell._dataset.leaf import Leaf
from tensorwell._dataset.meter import Meter, metered_spans
from tensorwell._dataset.naming import Name, Names, listed, picker
from tensorwell._dataset.node import Node, Request, schema_bytes
from tensorwell._dataset.positions import as_position, as_positions
from tensorwell._dataset.recipes.concat import Concat
from tensorwell._dataset.recipes.fill_nulls import fill_nulls
from tensorwell._dataset.recipes.filter import filter_rows
from tensorwell._dataset.recipes.keep import keep
from tensorwell._dataset.recipes.map import Map
from tensorwell._dataset.recipes.map_rows import MapRows
from tensorwell._dataset.recipes.mix import mix as mix_nodes
from tensorwell._dataset.recipes.pack import pack
from tensorwell._dataset.recipes.sort import sort
from tensorwell._dataset.recipes.split import split
from tensorwell._dataset.recipes.take import take
from tensorwell._dataset.recipes.windows import windows
from tensorwell._dataset.recipes.with_index import WithIndex
from tensorwell._dataset.structure import Flat, builder, nest
from tensorwell._dataset.values import for_collating
from tensorwell._order.hashing import derive
from tensorwell._order.orders import Order
from tensorwell._order.shuffler import Shuffler
from tensorwell._sources import as_source
from tensorwell.errors import SchemaError

_ITERATED_BYTES = 1 << 20
_ITERATED_ROWS = 256


def draws_key(seed: int, epoch: int, rank: int = 0) -> bytes:
    """What random maps draw from. `rank` tells apart ranks that count the same positions."""
    return derive(b"", "draws", seed, epoch, rank)


def _separate(batch: Flat) -> list[Any]:
    return list(map(builder(batch), zip(*map(each_row, batch.values()), strict=True)))


class Dataset:
    """An immutable recipe over rows. Make one with `tw.dataset`; each method returns a new one.

    Wherever fields are named, an `re.Pattern` stands for those whose whole names it matches.
    """

    def __init__(self, node: Node) -> None:
        if not isinstance(node, Node):
            raise SchemaError("A Dataset is not made directly; call tw.dataset(source).")
        self._node = node

    def __len__(self) -> int:
        return self._node.length

    @property
    def schema(self) -> Any:
        """Each field's `Field`, nested as a batch is: by name, by offset, or in a tuple."""
        return nest(self._node.schema)

    @property
    def version(self) -> int | None:
        """The database version. None without one, or if the sources' versions differ."""
        return versions.version_of(self._node)

    def __getitem__(self, rows: Any) -> Any:
        """One row for an int, and a batch for a slice, a list of positions or a mask.

        A mix and a random map give what an unshuffled loader with seed 0 does in epoch 0.
        """
        single = hasattr(rows, "__index__") and not np.ndim(rows)
        return (
            _separate(self._read([as_position(rows, len(self))]))[0]
            if single
            else nest(self._read(rows))
        )

    def __getitems__(self, rows: Sequence[int]) -> list[Any]:
        """Separate rows from one read, as torch's `DataLoader` asks for them.

        Times become int64, and a null number is an error, since torch would give it a value.
        """
        return _separate({key: for_collating(c, key) for key, c in self._read(rows).items()})

    def __iter__(self) -> Iterator[Any]:
        width = self._node.row_bytes + schema_bytes(self._node.schema)
        step = max(1, min(_ITERATED_ROWS, _ITERATED_BYTES // width))
        unit = 1 if self._node.varying else step
        for span, meter in metered_spans(len(self), unit, step, _ITERATED_BYTES):
            yield from _separate(self._read(span, meter))

    @cached_property
    def _order(self) -> Order:
        return self._node.order(Shuffler())

    def _read(self, selector: Any, meter: Meter | None = None) -> Flat:
        places = as_positions(selector, len(self))
        request = Request(self._order.rows(0, places), places, draws_key(0, 0), meter=meter)
        return self._node.read(request, list(self._node.schema))

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self._node,)

    def __repr__(self) -> str:
        version = "" if self.version is None else f" at version {self.version}"
        return f"<Dataset of {len(self):,} rows{version}: {self.schema}>"

    def keep(self, *fields: Names) -> "Dataset":
        """Only these fields. Unless a map needs them, the others are not read."""
        return Dataset(keep(self._node, fields))

    def take(self, rows: Any) -> "Dataset":
        """The rows that a slice, a mask or a list of positions selects, in that order."""
        return Dataset(take(self._node, rows))

    def sort(self, field: Names, *, descending: bool = False) -> "Dataset":
        """Rows in the order of one or more fields. Stable; nulls and NaN come last."""
        return Dataset(sort(self._node, field, descending))

    def fill_nulls(self, values: Mapping[Any, Any]) -> "Dataset":
        """The given value in place of each null of a field, which is then no longer nullable."""
        return Dataset(fill_nulls(self._node, values))

    def filter(self, f: Filter | Callable[[Any], Any], *, fields: Names | None = None) -> "Dataset":
        """The rows that a tensor filter keeps, or a function from a batch of `fields` to a mask.

        It runs once, now, over batches of any size. A null in the mask drops its row.
        """
        return Dataset(filter_rows(self._node, f, fields))

    @overload
    def split(
        self, fractions: Sequence[float], *, seed: int = 0, by: Names | None = None
    ) -> list["Dataset"]: ...

    @overload
    def split(
        self, fractions: Mapping[str, float], *, seed: int = 0, by: Names | None = None
    ) -> dict[str, "Dataset"]: ...

    def split(self, fractions: Any, *, seed: int = 0, by: Names | None = None) -> Any:
        """Disjoint datasets, in a list or under the keys of `fractions`, which sum to 1.

        A row keeps its side as the data grows. With `by`, all rows of one key share a side.
        """
        named = isinstance(fractions, Mapping)
        shares = list(fractions.values()) if named else fractions
        parts = [Dataset(node) for node in split(self._node, shares, seed, by)]
        return dict(zip(fractions, parts, strict=True)) if named else parts

    def map(self, fn: Callable[..., Any], *, rng: bool = False, schema: Any = None) -> "Dataset":
        """Each batch replaced by `fn(batch)`: a dict or a tuple, with as many rows.

        With `rng`, `fn` also gets a `numpy.random.Generator` for that batch. Without `schema`, `fn`
        runs now on a few rows, to find the fields that later batches must have.
        """
        return Dataset(Map(self._node, fn, rng, schema))

    def map_rows(
        self, fn: Callable[..., Any], *, rng: bool = False, schema: Any = None
    ) -> "Dataset":
        """As `map`, row by row. A row's generator does not depend on batch size or world size."""
        return Dataset(MapRows(self._node, fn, rng, schema))

    def with_index(self, name: str = "index") -> "Dataset":
        """Adds each row's position in the stored dimension, whatever recipes came before."""
        return Dataset(WithIndex(self._node, name))

    def windows(
        self,
        spec: int | Mapping[int, Names],
        *,
        time: Name | None = None,
        max_gap: Any = None,
        by: Names | None = None,
        stride: int = 1,
    ) -> "Dataset":
        """Runs of rows that share `by`, in the order of `time`, at most `max_gap` apart.

        A length gives every field a time axis. `{offset: fields}` gives `{offset: {field: array}}`.
        A row whose time is null or NaN is in no window. Along a time axis, sparse rows are made
        dense, and ragged ones are padded to the window's largest, with `<field>_shapes` beside.
        """
        return Dataset(windows(self._node, spec, time, max_gap, by, stride))

    def pack(self, field: Name, length: int) -> "Dataset":
        """The field's rows end to end, cut into rows of `length`; a last partial row is dropped.

        `segment_ids` numbers the pieces of each row from 1, and `positions` counts from 0 within
        each piece. Other fields are left out.
        """
        return Dataset(pack(self._node, field, length))

    def at(self, version: Any) -> "Dataset":
        """The same recipe on another version, tag or time of the database. None is the latest."""
        leaves = versions.leaves(self._node)
        if all(leaf.source.pin is None for leaf in leaves):
            raise SchemaError(
                f"The dataset has no version {version!r}; only one over a database has versions."
            )
        if version is None:
            return Dataset(versions.latest(self._node))
        return Dataset(versions.moved(self._node, [version] * len(leaves)))


def dataset(
    source: Any, fields: Names | None = None, *, along: str | int | None = None, **options: Any
) -> Dataset:
    """The rows of a workspace, view, dict of arrays, table, `Source`, path, URL or list of files.

    `along` names the row dimension where that is not obvious. A database is read at the version
    that it has now. `options` go to the reader of a file format.
    """
    if isinstance(source, Dataset):
        if along is not None or options:
            raise SchemaError("A Dataset has its rows already; give it no along and no options.")
        return source if fields is None else source.keep(fields)
    wanted = None if fields is None else listed(fields, "fields")
    return Dataset(Leaf(as_source(source, along=along, fields=picker(wanted), **options), wanted))


def _nodes(datasets: Iterable[Dataset], recipe: str) -> list[Node]:
    several = isinstance(datasets, Iterable) and not isinstance(datasets, Dataset)
    parts = list(datasets) if several else []
    if not parts or not all(isinstance(part, Dataset) for part in parts):
        raise SchemaError(f"{recipe} needs a list of one or more datasets, made by tw.dataset.")
    return [part._node for part in parts]


def concat(datasets: Iterable[Dataset]) -> Dataset:
    """The rows of each dataset in turn. They need the same fields, dtypes and shapes."""
    return Dataset(Concat(_nodes(datasets, "concat")))


def mix(
    datasets: Iterable[Dataset], weights: Sequence[float], *, length: int | None = None
) -> Dataset:
    """The datasets' rows interleaved in proportion to `weights`, each shuffled on its own.

    An epoch ends when the first dataset would, or after `length` rows, and each dataset carries on
    from there in the next. One with a weight of 0 is not read; any other must not be empty.
    """
    return Dataset(mix_nodes(_nodes(datasets, "mix"), weights, length))
