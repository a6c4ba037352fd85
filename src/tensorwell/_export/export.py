"""`export`: the choice of writer, and what all writers share."""

import inspect
import os
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any

from tensorwell.errors import SchemaError

if TYPE_CHECKING:
    from pathlib import Path

#: Each format's module and function.
FORMATS = {
    "h5ad": ("h5ad", "write_h5ad"),
    "hdf5": ("trees", "write_hdf5"),
    "npy": ("npy", "write_npy"),
    "npz": ("npy", "write_npz"),
    "parquet": ("parquet", "write_parquet"),
    "zarr": ("trees", "write_zarr"),
}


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
) -> "Path":
    """Write a workspace, view, tensor or dataset to `target`, in bounded memory.

    `format` is "parquet", "zarr", "hdf5", "npy", "npz" or "h5ad", and by default follows the
    target's ending. One version of a database is written, whatever others commit meanwhile. The
    target appears whole or not at all, and one that exists is replaced only with `overwrite`.
    `progress` is called with the rows done and the total.
    """
    # Imported here to keep `import tensorwell` quick.
    from pathlib import Path

    from tensorwell._db.ingest.sources import contents_of
    from tensorwell._export.job import Job
    from tensorwell._export.target import staged
    from tensorwell._sources.files.access.paths import is_url

    if not isinstance(target, str | os.PathLike) or is_url(os.fspath(target)):
        raise SchemaError(f"The target is {target!r:.80}; give a path on this machine.")
    path = Path(os.path.abspath(os.path.expanduser(target)))
    name = _format_of(path, format)
    module, function = FORMATS[name]
    write = getattr(import_module(f"{__package__}.{module}"), function)
    known = [
        p.name for p in inspect.signature(write).parameters.values() if p.kind is p.KEYWORD_ONLY
    ]
    if unknown := set(options) - set(known):
        listed = ", ".join(
            sorted([*known, "along", "exclude", "fields", "format", "overwrite", "progress"])
        )
        raise SchemaError(f"An export to {name} has no option {min(unknown)!r}; it takes {listed}.")
    with staged(path, name, overwrite) as draft:
        contents = contents_of(
            source, fields=fields, exclude=exclude, along=along, with_labels=module != "npy"
        )
        write(Job(contents, path, progress, chosen=bool(fields or along)), draft, **options)
    return path


def _format_of(path: "Path", format: str | None) -> str:
    from tensorwell._sources.files.access.signatures import ALIASES

    given = str(path.suffix if format is None else format).lower().lstrip(".")
    name = ALIASES.get(given, given)
    if name not in FORMATS:
        problem = (
            f"The ending of {str(path)!r} names no format"
            if format is None
            else f"{format!r} is no format"
        )
        raise SchemaError(f"{problem} to export to; give format= as one of {', '.join(FORMATS)}.")
    return name
