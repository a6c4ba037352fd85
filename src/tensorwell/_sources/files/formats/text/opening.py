"""Finds the text files of a request, and opens them by split."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from tensorwell._core.support.names import suggest
from tensorwell._sources.files.access.failures import reading
from tensorwell._sources.files.access.paths import ending_of, walk_files
from tensorwell._sources.files.access.signatures import format_by_name
from tensorwell._sources.files.common.chain import by_split
from tensorwell._sources.files.common.request import Request
from tensorwell._sources.files.common.source import Contents
from tensorwell._sources.files.formats.text.content import Spool, open_content
from tensorwell._sources.files.formats.text.json.reader import is_json
from tensorwell._sources.files.formats.text.options import Options, checked_options
from tensorwell._sources.files.formats.text.planning import open_delimited, open_json
from tensorwell._sources.files.formats.text.source import TextSource
from tensorwell._sources.files.tables.hive import partitions
from tensorwell._sources.picking import Picker
from tensorwell.errors import FormatError, UnknownNameError


def open_format(
    request: Request,
    *,
    encoding: str | None = None,
    delimiter: str | None = None,
    quote: str | None = None,
    decimal: str | None = None,
    dates: str | None = None,
    skip_rows: int | None = None,
    header_rows: int | None = None,
    skip_footer: int | None = None,
    pad_rows: bool = False,
    missing: Iterable[str] | str | None = None,
    types: Mapping[str, Any] | None = None,
    partition_root: str | None = None,
) -> Contents:
    """The options that are left as None are found from the files."""
    options = checked_options(
        encoding=encoding,
        delimiter=delimiter,
        quote=quote,
        decimal=decimal,
        dates=dates,
        skip_rows=skip_rows,
        header_rows=header_rows,
        skip_footer=skip_footer,
        pad_rows=pad_rows,
        missing=missing,
        types=types,
    )
    splits = by_split(request, [file for path in request.paths for file in _files_at(path)])
    root = partition_root or (request.paths[0] if len(request.paths) == 1 else None)
    if request.split in splits:
        splits = {request.split: splits[request.split]}
    if len(splits) == 1:
        ((split, files),) = splits.items()
        return {split: _open_files(files, root, options, request.fields, alone=True)}
    # Test data often lacks the labels, so a name is checked only against all the splits.
    sources: Contents = {
        split: _open_files(files, root, options, None, alone=False)
        for split, files in splits.items()
    }
    _check_types_name_columns(
        options, (n for s in sources.values() for n in (*s.schema, *s.unreadable))
    )
    return sources


def _open_files(
    files: list[str], root: str | None, options: Options, pick: Picker | None, *, alone: bool
) -> TextSource:
    spool, contents = Spool(), []
    for file in files:
        with reading(file, "text"):
            contents.append(open_content(file, options.encoding, spool))
    # A job that writes many parts leaves some of them empty.
    contents = [content for content in contents if content.size]
    kinds = {is_json(content): content.path for content in contents}
    if len(kinds) > 1:
        raise FormatError(
            f"{kinds[True]!r} is JSON, but {kinds[False]!r} is not; open each kind on its own."
        )
    keys, columns = partitions([content.path for content in contents], root), []

    def choose(names: list[str]) -> list[str]:
        columns.extend(names)
        if alone:
            _check_types_name_columns(options, names)
        if pick is None or not names:
            return names
        known = set(names)
        return [name for name in pick([*names, *sorted(keys.keys() - known)]) if name in known]

    if True in kinds:
        source = open_json(contents, options, choose, spool)
    else:
        source = open_delimited(contents, options, choose)
    if not columns:
        where = files[0] if files else root
        raise FormatError(f"{where!r} is empty: it has no columns and no rows.")
    source.add_partitions({key: keys[key] for key in keys if key not in columns})
    return source


def _files_at(path: str) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    files = [file for file in walk_files(path) if format_by_name(file) == "text"]
    # Beside tables, a .txt file is a note about them.
    return [file for file in files if ending_of(file) != "txt"] or files


def _check_types_name_columns(options: Options, names: Iterable[str]) -> None:
    known = list(names)
    for name in options.types:
        if known and name not in known:
            raise UnknownNameError(
                f"The option types names no column {name!r}; {suggest(name, known)}"
            )
