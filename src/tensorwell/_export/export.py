"""`export`: the choice of writer, and what all writers share."""

import os
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from tensorwell._db.ingest.sources import contents_of
from tensorwell._export.job import Job
from tensorwell._export.target import staged
from tensorwell._sources.files.access.paths import is_url
from tensorwell._sources.files.access.signatures import ALIASES
from tensorwell._sources.options import check_options
from tensorwell.errors import SchemaError

#: Each format's module, which defines `write_<format>(job, path, *, option=default, ...)`.
_WRITERS = {
    "h5ad": "h5ad",
    "hdf5": "trees",
    "npy": "npy",
    "npz": "npy",
    "parquet": "parquet",
    "zarr": "trees",
}
_COMMON_OPTIONS = ("along", "exclude", "fields", "format", "overwrite", "progress")


def export(
    source: Any,
    target: str | os.PathLike[str],
    *,
    format: str | None = None,
    fields: Any = None,
    exclude: Any = None,
    along: str | None = None,
    overwrite: bool = False,
    progress: Callable[[int, int], object] | None = None,
    **options: Any,
) -> Path:
    """Write data in another program's format, in bounded memory.

    One version of a database is written, whatever others commit meanwhile. The target appears
    whole or not at all, and is synced to disk. Tensors that the format has no place for, such as
    those on a second dimension in Parquet, are named in a warning.

    Args:
        source: A workspace, view, tensor or dataset, or anything else that `ingest` takes.
        target: A path on this machine. Missing folders above it are created.
        format: `"parquet"`, `"zarr"`, `"hdf5"`, `"npy"`, `"npz"` or `"h5ad"`. By default, the
            target's ending decides.
        fields: The names or `re.Pattern`s to write. By default, all.
        exclude: The names or patterns to leave out, in place of `fields`.
        along: The row dimension, where there are several.
        overwrite: Replace a target that exists. A folder is replaced only if it holds that format.
        progress: Called now and then with the rows done and the total.
        **options: `compression` for Parquet (`"zstd"` by default, `"snappy"`, `"gzip"`, `"lz4"`,
            `"brotli"` or `"none"`), and for HDF5 and h5ad (`"none"` by default, `"gzip"` or
            `"lzf"`). For h5ad, `X` names the tensor that becomes the main matrix.

    Returns:
        The target's absolute path.

    Raises:
        SchemaError: The format cannot hold a tensor, or an argument is wrong. If the target
            exists, the error is also a `FileExistsError`.
        StorageError: The target cannot be written.
    """
    if not isinstance(target, str | os.PathLike) or is_url(os.fspath(target)):
        raise SchemaError(f"The target is {target!r:.80}; give a path on this machine.")
    path = Path(os.path.abspath(os.path.expanduser(target)))
    name = _format_of(path, format)
    write = getattr(import_module(f"{__package__}.{_WRITERS[name]}"), f"write_{name}")
    check_options(f"An export to {name}", write, options, _COMMON_OPTIONS)
    with staged(path, name, overwrite) as draft:
        with_labels = name not in ("npy", "npz")
        contents = contents_of(
            source, fields=fields, exclude=exclude, along=along, with_labels=with_labels
        )
        write(Job(contents, path, progress, chosen=bool(fields or along)), draft, **options)
    return path


def _format_of(path: Path, format: str | None) -> str:
    given = str(path.suffix if format is None else format).lower().lstrip(".")
    # A Petastorm dataset is read as Parquet, but an export has none of its metadata.
    name = given if given == "petastorm" else ALIASES.get(given, given)
    if name not in _WRITERS:
        problem = (
            f"The ending of {str(path)!r} names no format"
            if format is None
            else f"{format!r} is no format"
        )
        raise SchemaError(f"{problem} to export to; give format= as one of {', '.join(_WRITERS)}.")
    return name
