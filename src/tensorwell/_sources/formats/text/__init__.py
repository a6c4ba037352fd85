"""CSV, TSV and JSON Lines, with one field for each column or key."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from tensorwell._model.field import Field
from tensorwell._model.naming import Picker
from tensorwell._sources.base import Contents, OpenRequest
from tensorwell._sources.files import ending_of, reading, walk_files
from tensorwell._sources.formats.text.content import Content, open_content
from tensorwell._sources.formats.text.delimited import DelimitedReader
from tensorwell._sources.formats.text.inference import (
    TableConventions,
    choose_rule,
    note_quoted_numbers,
)
from tensorwell._sources.formats.text.json_lines import JsonReader, is_json
from tensorwell._sources.formats.text.json_values import KeySurvey, merge_parents
from tensorwell._sources.formats.text.layout import find_layout
from tensorwell._sources.formats.text.options import TextOptions, checked_options
from tensorwell._sources.formats.text.source import TextBlock, TextReader, TextSource, survey_blocks
from tensorwell._sources.formats.text.survey import ColumnSurvey
from tensorwell._sources.joining import by_split
from tensorwell._sources.registry import format_by_name
from tensorwell._sources.tables.blocks import partitions
from tensorwell._util.arguments import suggest
from tensorwell._util.scratch import Scratch
from tensorwell.errors import FormatError, UnknownNameError


def open_format(
    request: OpenRequest,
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
    files: list[str], root: str | None, options: TextOptions, pick: Picker | None, *, alone: bool
) -> TextSource:
    scratch, contents = Scratch(), []
    for file in files:
        with reading(file, "text"):
            contents.append(open_content(file, options.encoding, scratch))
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
        source = open_json(contents, options, choose, scratch)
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


def _check_types_name_columns(options: TextOptions, names: Iterable[str]) -> None:
    known = list(names)
    for name in options.types:
        if known and name not in known:
            raise UnknownNameError(
                f"The option types names no column {name!r}; {suggest(name, known)}"
            )


def open_delimited(contents: list[Content], options: TextOptions, choose: Picker) -> TextSource:
    surveys: dict[str, ColumnSurvey] = {}
    readers: list[DelimitedReader] = []
    for content in contents:
        if layout := find_layout(content, options):
            readers.append(DelimitedReader(content, layout, options, surveys))
            _check_same_columns(readers[0], readers[-1])
    blocks = _blocks_of(readers)
    headers = dict(zip(readers[0].names, readers[0].headers, strict=True)) if readers else {}
    for name, survey in list(surveys.items()):
        if not (headers.get(name) or survey.forms or survey.is_text or name in options.types):
            del surveys[name]
    for reader in readers:
        if lacking := surveys.keys() - set(reader.names):
            raise FormatError(f"{reader.content.path!r} lacks the column {min(lacking)!r}.")
    semicolons = any(reader.dialect.delimiter == b";" for reader in readers)
    conventions = TableConventions.of(surveys.values(), semicolons)
    plan = {}
    for name in choose(list(surveys)):
        rule = choose_rule(name, surveys[name], options, conventions)
        if headers.get(name, "") not in ("", name):
            rule.attrs["header"] = headers[name]
        plan[name] = Field(rule.dtype, nullable=bool(rule.nulls)), rule
    inferred = plan.keys() - options.types.keys()
    return TextSource([content.path for content in contents], blocks, plan, inferred)


def open_json(
    contents: list[Content], options: TextOptions, choose: Picker, scratch: Scratch
) -> TextSource:
    surveys: dict[str, KeySurvey] = {}
    blocks = _blocks_of([JsonReader(content, options, surveys, scratch) for content in contents])
    merge_parents(surveys)
    length = sum(block.rows for block in blocks)
    conventions = TableConventions.of(
        (survey for survey in surveys.values() if survey.dates), semicolons=False
    )
    plan, unreadable = {}, {}
    for name in choose(list(surveys)):
        survey = surveys[name]
        # JSON has numbers of its own, so only dates are looked for in strings.
        if survey.only_strings and survey.wanted is None and not survey.dates:
            note_quoted_numbers(name, survey)
            survey.is_text = True
        rule = None if survey.problem else choose_rule(name, survey, options, conventions)
        if rule is None or (survey.shape and rule.nulls):
            unreadable[name] = (
                f"The key {name!r} has no array form: {survey.problem or 'its lists hold nulls'}; "
                f"leave it out with fields=, or keep it as JSON with types={{{name!r}: 'string'}}."
            )
        else:
            nullable = bool(rule.nulls) or survey.rows < length
            plan[name] = Field(rule.dtype, survey.shape, nullable=nullable), rule
    inferred = {name for name in plan if surveys[name].only_strings and name not in options.types}
    source = TextSource([content.path for content in contents], blocks, plan, inferred)
    source.unreadable = unreadable
    return source


def _blocks_of(readers: Iterable[TextReader]) -> list[TextBlock]:
    blocks: list[TextBlock] = []
    for reader in readers:
        with reading(reader.content.path, "text"):
            blocks += survey_blocks(reader)
    return blocks


def _check_same_columns(first: DelimitedReader, other: DelimitedReader) -> None:
    named = [
        {name for name, cell in zip(reader.names, reader.headers, strict=True) if cell}
        for reader in (first, other)
    ]
    if differing := named[0] ^ named[1]:
        raise FormatError(
            f"Only one of {first.content.path!r} and {other.content.path!r} has the column "
            f"{min(differing)!r}; files that are read together need the same columns."
        )
