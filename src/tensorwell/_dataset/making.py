"""The functions that make a `Dataset`: from a source, or from several datasets."""

from collections.abc import Iterable, Sequence
from typing import Any

from tensorwell._dataset.dataset import Dataset
from tensorwell._dataset.leaf import Leaf
from tensorwell._dataset.naming import Names, listed, picker
from tensorwell._dataset.node import Node
from tensorwell._dataset.recipes.concat import Concat
from tensorwell._dataset.recipes.mix import mix as mix_nodes
from tensorwell._sources import as_source
from tensorwell.errors import SchemaError


def dataset(
    source: Any, fields: Names | None = None, *, along: str | int | None = None, **options: Any
) -> Dataset:
    """The rows of a source, where they lie. A database is read at the version that it has now.

    Args:
        source: A workspace or view; a dict of arrays or tensors of one length; a pandas or Arrow
            table; a `tw.Source`; or a path, pattern, URL or list of files.
        fields: Names or `re.Pattern`s; by default every field that has an array form.
        along: The dimension whose positions are the rows, where that is not obvious, or for plain
            arrays the number of the axis. It comes first in a batch.
        **options: For files: `format`, `split`, and those of the format's reader.

    Raises:
        SchemaError: The source has no rows of one length, or an argument does not fit it.
        NotFoundError: A file or a field does not exist.
        FormatError: A file cannot be read.
    """
    if isinstance(source, Dataset):
        if along is not None or options:
            raise SchemaError("A Dataset has its rows already; give it no along and no options.")
        return source if fields is None else source.keep(fields)
    wanted = None if fields is None else listed(fields, "fields")
    return Dataset(Leaf(as_source(source, along=along, fields=picker(wanted), **options), wanted))


def concat(datasets: Iterable[Dataset]) -> Dataset:
    """The rows of each dataset in turn.

    They need the same fields, dtypes and shapes, except that a field is nullable or ragged if it
    is so in any of them. None may be a mix.
    """
    return Dataset(Concat(_nodes(datasets, "concat")))


def mix(
    datasets: Iterable[Dataset], weights: Sequence[float], *, length: int | None = None
) -> Dataset:
    """The datasets' rows interleaved in exact proportion. A loader shuffles each on its own.

    Every rank sees every dataset, and each dataset gives all its rows before any comes again.

    Args:
        datasets: With fields that agree, as for `concat`.
        weights: One for each dataset, in any scale. A dataset with a weight of 0 is not read; any
            other must not be empty.
        length: The rows in an epoch. By default it ends when the first dataset would. Either way,
            each dataset carries on from there in the next.
    """
    return Dataset(mix_nodes(_nodes(datasets, "mix"), weights, length))


def _nodes(datasets: Iterable[Dataset], recipe: str) -> list[Node]:
    several = isinstance(datasets, Iterable) and not isinstance(datasets, Dataset)
    parts = list(datasets) if several else []
    if not parts or not all(isinstance(part, Dataset) for part in parts):
        raise SchemaError(f"{recipe} needs a list of one or more datasets, made by tw.dataset.")
    return [part._node for part in parts]
