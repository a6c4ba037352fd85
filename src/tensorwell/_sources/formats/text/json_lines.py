"""JSON Lines, and JSON files that hold one array of objects."""

import codecs
import json
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np

from tensorwell._model.columns import Batch, Rows
from tensorwell._model.field import Field
from tensorwell._model.ragged import Ragged
from tensorwell._sources.files import ending_of
from tensorwell._sources.formats.text.content import (
    MAX_ROW_BYTES,
    Content,
    Spool,
    shown,
    whole_lines,
)
from tensorwell._sources.formats.text.conversion import Conversion
from tensorwell._sources.formats.text.json_values import (
    MAX_KEYS,
    KeySurvey,
    Leaves,
    NoArrayForm,
    json_cells,
    json_columns,
    leaves_of,
    parents_of,
)
from tensorwell._sources.formats.text.options import TextOptions
from tensorwell._sources.formats.text.source import TextReader
from tensorwell.errors import FormatError

_RECORDS = re.compile(rb'\s*(?:\[\s*)?\{\s*(?:"(?:[^"\\\n]|\\.)*"\s*:|\})')
# An array of objects, or objects that are spread over several lines.
_NOT_LINES = re.compile(rb"\s*(?:\[\s*[{\]]|\{[ \t]*[\r\n])")
_BETWEEN_RECORDS = re.compile(r"[\s,]*")
_MOST_CELLS_PER_BLOCK = 16 << 20


def is_json(content: Content) -> bool:
    by_name = ending_of(content.path) in ("jsonl", "ndjson", "json")
    return by_name or _RECORDS.match(content.read(0, 4096)) is not None


class JsonReader(TextReader):
    """`surveys` is shared by all the files of a source."""

    def __init__(
        self, content: Content, options: TextOptions, surveys: dict[str, KeySurvey], spool: Spool
    ) -> None:
        head = content.read(0, 4096)
        self._may_be_document = ending_of(content.path) == "json" and b"[" not in head.lstrip()[:1]
        if _NOT_LINES.match(head):
            content = spool.add(content.path, _as_lines(content))
        self.content, self.start, self.line, self.stop = content, 0, 1, content.size
        self._options, self._surveys = options, surveys
        self._as_text = {name for name, dtype in options.types.items() if dtype.kind == "O"}

    def survey(self, data: bytes, line: int, *, final: bool) -> tuple[int, int]:
        data = data if final else whole_lines(data)
        records = self._records(data, line)
        if final and line == 1 and len(records) == 1 and self._may_be_document:
            _check_is_record(self.content.path, records[0])
        lines = cache(lambda: [n for n, text in enumerate(data.splitlines(), line) if text.strip()])
        names: set[str] = set()
        for name, column in json_columns(records, self._as_text):
            if name not in self._surveys:
                self._surveys[name] = KeySurvey(self._options, name)
            survey = self._surveys[name]
            try:
                if name in names:
                    raise NoArrayForm("two keys have that name")
                names.add(name)
                if isinstance(column, NoArrayForm):
                    raise column
                leaves = leaves_of(column)

                def locate(index: int, leaves: Leaves = leaves) -> tuple[str, int]:
                    ends = leaves.shapes.clip(0).prod(axis=1).cumsum()
                    row = np.flatnonzero(leaves.present)[ends.searchsorted(index, side="right")]
                    return self.content.path, lines()[row]

                survey.observe_leaves(leaves, locate)
            except NoArrayForm as problem:
                survey.problem = survey.problem or str(problem)
            cells = len(self._surveys) * len(records)
            if len(self._surveys) > MAX_KEYS and cells > _MOST_CELLS_PER_BLOCK:
                raise FormatError(
                    f"The records of {self.content.path!r} have over {MAX_KEYS:,} different keys, "
                    f"such as {name!r}, and most lack most of them. If an object's keys are data, "
                    f"keep it as JSON text with types={{{name.partition('.')[0]!r}: 'string'}}."
                )
        return len(data), len(records)

    def load(self, data: bytes, line: int, plan: Mapping[str, tuple[Field, Conversion]]) -> Batch:
        records = self._records(data, line)
        found = dict(json_columns(records, self._as_text))
        batch = {}
        for name, (field, rule) in plan.items():
            # Where a block has only empty lists of objects, their keys are empty lists too.
            homes = [name, *(parents_of(name) if field.ragged else ())]
            column = next((found[home] for home in homes if home in found), [None] * len(records))
            assert not isinstance(column, NoArrayForm)
            batch[name] = _column(leaves_of(column), field, rule)
        return batch

    def _records(self, data: bytes, first: int) -> list[Any]:
        lines = data.splitlines()
        filled = list(filter(bytes.strip, lines))
        try:
            # One call is much quicker than one a line. The line ends keep a cut string invalid.
            records = json.loads("[" + b",\n".join(filled).decode() + "]")
            if len(records) == len(filled) and set(map(type, records)) <= {dict}:
                return list(records)
        except (ValueError, RecursionError):
            pass
        return [self._record(text, line) for line, text in enumerate(lines, first) if text.strip()]

    def _record(self, text: bytes, line: int) -> Any:
        try:
            # Files that were joined end to end may each have a byte-order mark.
            record = json.loads(text.decode("utf-8-sig"))
            if isinstance(record, dict):
                return record
            cause = "is not a JSON object"
        except json.JSONDecodeError as error:
            cause = f"is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
        except (ValueError, RecursionError):
            cause = "is nested too deeply, or holds too long a number"
        raise FormatError(
            f"Line {line} of {self.content.path!r}, {shown(text)}, {cause}. Each line needs one "
            """whole object, such as {"x": 1}, with no comment or trailing comma; the file may """
            "also be cut short."
        )


def _check_is_record(path: str, record: dict[str, Any]) -> None:
    """Refuse a whole table in one object, such as pandas writes by default. It is not one row."""
    values = list(record.values())
    by_column = values and all(isinstance(value, dict | list) for value in values)
    wrapped = any(isinstance(v, list) and v and isinstance(v[0], dict) for v in values)
    if by_column or wrapped:
        raise FormatError(
            f"{path!r} holds one JSON object, which seems to be a whole table and not a row. Save "
            "an array of objects, or one object a line, as pandas does with orient='records'; if "
            "it is one row, give the file the ending .jsonl."
        )


def _column(leaves: Leaves, field: Field, rule: Conversion) -> Rows:
    numeric = rule.written.kind in "iuf" and leaves.types <= {int, float}
    if (numeric or (rule.dtype.kind == "b" and leaves.types == {bool})) and not rule.nulls:
        values = rule.cast(np.array(leaves.values, rule.written if numeric else bool))
    else:
        values = rule.convert(json_cells(leaves.values))
    missing = ~leaves.present
    if field.ragged:
        shapes = np.tile([size or 0 for size in field.shape], (len(missing), 1))
        known = shapes[leaves.present, : leaves.shapes.shape[1]]
        shapes[leaves.present, : known.shape[1]] = np.where(leaves.shapes < 0, known, leaves.shapes)
        shapes[missing] = 0
        return Ragged(values, shapes, nulls=missing if field.nullable else None)
    values = values.reshape(len(leaves.shapes), *(size or 0 for size in field.shape))
    return rule.spread(values, missing) if missing.any() else values


def _as_lines(content: Content) -> Iterator[bytes]:
    """The objects of a JSON array, or of a run of JSON texts, one a line."""
    decode = json.JSONDecoder().raw_decode
    chunks = codecs.iterdecode(content.chunks(), "utf-8")
    text = next(chunks).lstrip()
    closing = "]" if text.startswith("[") else ""
    position, count = len(closing), 0
    records: list[str] = []
    while True:
        position = _BETWEEN_RECORDS.match(text, position).end()  # type: ignore[union-attr]
        try:
            end = decode(text, position)[1]
            records.append(text[position:end].replace("\r", " ").replace("\n", " ") + "\n")
            position, count = end, count + 1
        except json.JSONDecodeError as error:
            yield "".join(records).encode()
            records, rest, more = [], text[position:], next(chunks, None)
            if more is None and rest.strip() == closing:
                return
            if more is None or len(rest) > MAX_ROW_BYTES:
                raise FormatError(
                    f"Object {count + 1} of {content.path!r} is not valid JSON ({error.msg}), or "
                    f"takes over {MAX_ROW_BYTES >> 20} MiB; the file may be cut short."
                ) from None
            text, position = rest + more, 0
