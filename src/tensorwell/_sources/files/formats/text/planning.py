"""From surveyed text to a source: each column's field, and the rule that converts it."""

from collections.abc import Iterable

from tensorwell._core.values.field import Field
from tensorwell._sources.files.access.failures import reading
from tensorwell._sources.files.formats.text.cells.inference import (
    Habits,
    choose_rule,
    note_quoted_numbers,
)
from tensorwell._sources.files.formats.text.cells.survey import Survey
from tensorwell._sources.files.formats.text.content import Content, Spool
from tensorwell._sources.files.formats.text.delimited.layout import find_layout
from tensorwell._sources.files.formats.text.delimited.reader import DelimitedReader
from tensorwell._sources.files.formats.text.json.reader import JsonReader
from tensorwell._sources.files.formats.text.json.survey import KeySurvey, merge_parents
from tensorwell._sources.files.formats.text.options import Options
from tensorwell._sources.files.formats.text.reader import Reader
from tensorwell._sources.files.formats.text.source import Block, TextSource, survey_blocks
from tensorwell._sources.picking import Picker
from tensorwell.errors import FormatError


def open_delimited(contents: list[Content], options: Options, choose: Picker) -> TextSource:
    surveys: dict[str, Survey] = {}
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
    habits = Habits.of(surveys.values(), semicolons)
    plan = {}
    for name in choose(list(surveys)):
        rule = choose_rule(name, surveys[name], options, habits)
        if headers.get(name, "") not in ("", name):
            rule.attrs["header"] = headers[name]
        plan[name] = Field(rule.dtype, nullable=bool(rule.nulls)), rule
    inferred = plan.keys() - options.types.keys()
    return TextSource([content.path for content in contents], blocks, plan, inferred)


def open_json(
    contents: list[Content], options: Options, choose: Picker, spool: Spool
) -> TextSource:
    surveys: dict[str, KeySurvey] = {}
    blocks = _blocks_of([JsonReader(content, options, surveys, spool) for content in contents])
    merge_parents(surveys)
    length = sum(block.rows for block in blocks)
    habits = Habits.of((survey for survey in surveys.values() if survey.dates), semicolons=False)
    plan, unreadable = {}, {}
    for name in choose(list(surveys)):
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
    inferred = {name for name in plan if surveys[name].only_strings and name not in options.types}
    source = TextSource([content.path for content in contents], blocks, plan, inferred)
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
