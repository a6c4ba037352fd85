"""CSV, TSV and JSON Lines, with one field for each column or key."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from tensorwell._core.field import Field
from tensorwell._core.names import suggest
from tensorwell._sources.files.base import Picker, Request, reading
from tensorwell._sources.files.detect import ending_of, format_by_name, walk_files
from tensorwell._sources.files.text.content import Content, Spool, open_content
from tensorwell._sources.files.text.delimited import DelimitedReader
from tensorwell._sources.files.text.inference import Habits, choose_rule, note_quoted_numbers
from tensorwell._sources.files.text.json_lines import JsonReader, is_json
from tensorwell._sources.files.text.json_survey import KeySurvey, merge_parents
from tensorwell._sources.files.text.layout import find_layout
from tensorwell._sources.files.text.options import Options, checked_options
from tensorwell._sources.files.text.reader import Reader
from tensorwell._sources.files.text.source import Block, TextSource, survey_blocks
from tensorwell._sources.files.text.survey import Survey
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
) -> TextSource:
    """docs/text-files.md describes the options. Those left as None are found from the file."""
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
    files = [file for path in request.paths for file in _files_at(path)]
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
    if True in kinds:
        source = _open_json(contents, options, request.fields, spool)
    else:
        source = _open_delimited(contents, options, request.fields)
    if not source.schema and not source.unreadable:
        raise FormatError(f"{request.paths[0]!r} is empty: it has no columns and no rows.")
    return source


def _files_at(path: str) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    files = [file for file in walk_files(path) if format_by_name(file) == "text"]
    # Beside tables, a .txt file is a note about them.
    return [file for file in files if ending_of(file) != "txt"] or files


def _open_delimited(contents: list[Content], options: Options, pick: Picker | None) -> TextSource:
    surveys: dict[str, Survey] = {}
    readers: list[DelimitedReader] = []
    for content in contents:
        if layout := find_layout(content, options):
            readers.append(DelimitedReader(content, layout, options, surveys))
            _check_same_columns(readers[0], readers[-1])
    _check_types_name_columns(options, surveys)
    blocks = _blocks_of(readers)
    headers = dict(zip(readers[0].names, readers[0].headers, strict=True)) if readers else {}
    for name, survey in list(surveys.items()):
        if not headers.get(name) and not survey.forms and not survey.is_text:
            del surveys[name]
    for reader in readers:
        if lacking := surveys.keys() - set(reader.names):
            raise FormatError(f"{reader.content.path!r} lacks the column {min(lacking)!r}.")
    semicolons = any(reader.dialect.delimiter == b";" for reader in readers)
    habits = Habits.of(surveys.values(), semicolons)
    plan = {}
    for name in pick(list(surveys)) if pick and surveys else surveys:
        rule = choose_rule(name, surveys[name], options, habits)
        if headers.get(name, "") not in ("", name):
            rule.attrs["header"] = headers[name]
        plan[name] = Field(rule.dtype, nullable=bool(rule.nulls)), rule
    return TextSource([content.path for content in contents], blocks, plan)


def _open_json(
    contents: list[Content], options: Options, pick: Picker | None, spool: Spool
) -> TextSource:
    surveys: dict[str, KeySurvey] = {}
    blocks = _blocks_of([JsonReader(content, options, surveys, spool) for content in contents])
    _check_types_name_columns(options, surveys)
    merge_parents(surveys)
    length = sum(block.rows for block in blocks)
    habits = Habits.of((survey for survey in surveys.values() if survey.dates), semicolons=False)
    plan, unreadable = {}, {}
    for name in pick(list(surveys)) if pick and surveys else surveys:
        survey = surveys[name]
        # JSON has numbers of its own, so only dates are looked for in strings.
        if survey.only_strings and survey.wanted is None and not survey.dates:
            note_quoted_numbers(name, survey)
            survey.is_text = True
        rule = None if survey.problem else choose_rule(name, survey, options, habits)
        if rule is None or (survey.shape and rule.nulls):
            unreadable[name] = (
                f"The key {name!r} has no array form: {survey.problem or 'its lists hold nulls'}; "
                f"leave it out with fields=, or keep it as JSON with types={{{name!r}: 'string'}}."
            )
        else:
            nullable = bool(rule.nulls) or survey.rows < length
            plan[name] = Field(rule.dtype, survey.shape, nullable=nullable), rule
    source = TextSource([content.path for content in contents], blocks, plan)
    source.unreadable = unreadable
    return source


def _blocks_of(readers: Iterable[Reader]) -> list[Block]:
    blocks: list[Block] = []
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


def _check_types_name_columns(options: Options, names: Iterable[str]) -> None:
    known = list(names)
    for name in options.types:
        if known and name not in known:
            raise UnknownNameError(
                f"The option types names no column {name!r}; {suggest(name, known)}"
            )
