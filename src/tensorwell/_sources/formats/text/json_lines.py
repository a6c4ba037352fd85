"""JSON Lines, and JSON files that hold one array of objects."""

import codecs
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from tensorwell._model.cells import with_nulls
from tensorwell._model.field import Field
from tensorwell._model.kinds.base import Batch, Rows
from tensorwell._model.ragged import Ragged
from tensorwell._sources.arrow.columns import flattened
from tensorwell._sources.arrow.types import arrow_leaves
from tensorwell._sources.files import ending_of
from tensorwell._sources.formats.text.content import MAX_ROW_BYTES, Content, shown, whole_lines
from tensorwell._sources.formats.text.conversion import Conversion
from tensorwell._sources.formats.text.json_values import (
    MAX_KEYS,
    TWICE,
    KeySurvey,
    Leaves,
    NoArrayForm,
    Structure,
    json_cells,
    json_columns,
    leaves_of,
    parents_of,
)
from tensorwell._sources.formats.text.numbers import EXACT_IN_FLOAT
from tensorwell._sources.formats.text.options import TextOptions, column_names
from tensorwell._sources.formats.text.regular import (
    FEWEST_BYTES,
    arrow,
    arrow_type,
    converted,
    counted,
    known_forms,
    needs_values,
    shaped,
    suits,
    take_in,
)
from tensorwell._sources.formats.text.source import BLOCK_BYTES, TextReader
from tensorwell._util.arguments import suggest
from tensorwell._util.arrays import Array
from tensorwell._util.cache import active_cache
from tensorwell._util.scratch import Scratch
from tensorwell.errors import FormatError, UnknownNameError

_RECORDS = re.compile(rb'\s*(?:\[\s*)?\{\s*(?:"(?:[^"\\\n]|\\.)*"\s*:|\})')
# An array of objects, or objects that are spread over several lines.
_NOT_LINES = re.compile(rb"\s*(?:\[\s*[{\]]|\{[ \t]*[\r\n])")
_BETWEEN_RECORDS = re.compile(r"[\s,]*")
_MOST_CELLS_PER_BLOCK = 16 << 20
_LARGEST_DOCUMENT = 512 << 20


def is_json(content: Content) -> bool:
    by_name = ending_of(content.path) in ("jsonl", "ndjson", "json")
    return by_name or _RECORDS.match(content.read(0, 4096)) is not None


def as_json_lines(content: Content, key: str | None, scratch: Scratch, *, alone: bool) -> Content:
    """With one record on each line. `key` is that of the records, in a file of one object."""
    head = content.read(0, 4096).lstrip()
    is_document = ending_of(content.path) == "json" and head.startswith(b"{")
    if key is not None:
        return Content.of(content.path, _records_under(content, key), scratch)
    if _NOT_LINES.match(head) or (is_document and not _starts_with_a_record(content)):
        content = Content.of(content.path, _as_lines(content), scratch)
    if is_document and content.size <= MAX_ROW_BYTES and alone:
        with suppress(json.JSONDecodeError, RecursionError):  # It has several records.
            _check_is_record(content.path, json.loads(content.read(0, content.size)))
    return content


def _starts_with_a_record(content: Content) -> bool:
    line = content.read(0, BLOCK_BYTES).lstrip().partition(b"\n")[0]
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _records_under(content: Content, key: str) -> Iterator[bytes]:
    if content.size > _LARGEST_DOCUMENT:
        raise FormatError(
            f"{content.path!r} is read whole to find {key!r}, and the limit is "
            f"{_LARGEST_DOCUMENT >> 20} MiB; save its records as JSON Lines."
        )
    document = json.loads(content.read(0, content.size))
    lists = (
        [k for k, v in document.items() if isinstance(v, list)]
        if isinstance(document, dict)
        else []
    )
    if key not in lists:
        raise UnknownNameError(f"{content.path!r} has no list under {key!r}; {suggest(key, lists)}")
    return (f"{json.dumps(record)}\n".encode() for record in document[key])


class JsonReader(TextReader):
    """`surveys` is shared by all the files of a source."""

    def __init__(
        self,
        content: Content,
        options: TextOptions,
        surveys: dict[str, KeySurvey],
        structure: Structure,
    ) -> None:
        self.content, self.start, self.line, self.stop = content, 0, 1, content.size
        self._options, self._surveys, self.block_bytes = options, surveys, BLOCK_BYTES
        self._structure = structure
        is_plain = not (
            options.missing or structure.as_text or structure.as_json or structure.is_known
        )
        self._may_be_regular = is_plain and self.stop >= FEWEST_BYTES and bool(arrow())
        #: The types that Arrow has found in the blocks that `survey` has seen.
        self._schema: Any = None
        #: By their first lines, the blocks that Arrow reads as we do, and some of their tables.
        self._regular: dict[int, Any] = {}
        self._token = object()

    def regular_bytes(self, data: bytes, *, final: bool) -> int:
        if not self._may_be_regular or self._schema is None:
            return 0
        return len(data) if final else len(whole_lines(data))

    def glance(self, data: bytes) -> Any:
        table = _parsed(data, self._schema)
        try:
            return table and (table, _arrow_leaves(table))
        except FormatError:
            return None

    def absorb(self, glance: Any, line: int) -> int | None:
        table, found = glance
        pa, steps = arrow(), []
        for name, leaves in found.items():
            survey, values = self._surveys.get(name), leaves.values
            if survey is None or survey.problem or survey.rank != leaves.shapes.shape[1]:
                if len(leaves.shapes):
                    return None
                continue
            forms, typed = {}, None
            if len(values) and pa.types.is_string(values.type) and not survey.is_text:
                _, offsets, text = values.buffers()
                parts = [None, offsets, pa.py_buffer(shaped(text))]
                cells = pa.Array.from_buffers(pa.binary(), len(values), parts, 0, values.offset)
                if (known := known_forms(survey, *counted(cells.dictionary_encode()))) is None:
                    return None
                forms = known
                wanted = any(needs_values(form) for form in forms if form)
                if wanted and (typed := _typed(values, arrow_type(survey))) is None:
                    return None
            elif pa.types.is_integer(values.type):
                typed = values
            elif pa.types.is_floating(values.type) and (
                all(form.whole_under for form in survey.numbers)
                or (abs(values.to_numpy()) >= EXACT_IN_FLOAT).any()
            ):
                return None  # Arrow may have taken large integers for floats.
            steps.append((survey, leaves.shapes, forms, typed))
        for survey, shapes, forms, typed in steps:
            survey.add_rows(shapes)
            take_in(survey, forms, typed)
        self._regular[line] = table.schema
        active_cache().offer((self._token, line), found, table.nbytes)
        return int(table.num_rows)

    def _learn_schema(self, data: bytes, line: int) -> None:
        pa = arrow()
        if (table := _parsed(data, None)) is None:
            return
        schema = pa.schema(list(_without_times(pa.struct(table.schema))))
        if self._schema is not None:
            try:
                schema = pa.unify_schemas([self._schema, schema], promote_options="permissive")
            except pa.ArrowException:
                return
        self._schema = self._regular[line] = schema

    def _load_regular(
        self, data: bytes, line: int, plan: Mapping[str, tuple[Field, Conversion]]
    ) -> Batch | None:
        found = active_cache().pop((self._token, line))
        if found is None:
            try:
                found = (table := _parsed(data, self._regular[line])) and _arrow_leaves(table)
            except FormatError:
                return None
        if not found or not plan.keys() <= found.keys():
            return None
        batch = {}
        for name, (field, rule) in plan.items():
            leaves, survey = found[name], self._surveys[name]
            values, kind = leaves.values, arrow_type(survey)
            if leaves.shapes.shape[1] != len(field.shape):
                return None
            if not len(values):
                cells = np.empty(0, rule.dtype)
            elif not arrow().types.is_string(values.type):
                if rule.nulls or not suits(values.type, rule):
                    return None
                cells = converted(values, rule)
            elif rule.dtype.kind == "O":
                cells = converted(values, rule)
            elif suits(kind, rule) and (typed := _typed(values, kind)) is not None:
                cells = converted(typed, rule)
            else:
                cells = rule.convert(values.cast("binary").to_pylist())
            batch[name] = _shaped_rows(cells, leaves, field)
        return batch

    def survey(self, data: bytes, line: int, *, final: bool) -> tuple[int, int]:
        data = data if final else whole_lines(data)
        records = self._records(data, line)
        lines = cache(lambda: [n for n, text in enumerate(data.splitlines(), line) if text.strip()])
        names: set[str] = set()
        for name, column in json_columns(records, self._structure):
            if name not in self._surveys:
                self._surveys[name] = KeySurvey(self._options, name)
            survey = self._surveys[name]
            try:
                if name in names:
                    raise NoArrayForm(TWICE)
                names.add(name)
                if isinstance(column, NoArrayForm):
                    raise column
                leaves = leaves_of(column)

                def locate(index: int, leaves: Leaves = leaves) -> tuple[str, int]:
                    index = index if leaves.gaps is None else np.flatnonzero(~leaves.gaps)[index]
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
                    f"keep it as JSON text with json_text=[{name.partition('.')[0]!r}]."
                )
        if self._may_be_regular and records:
            self._learn_schema(data, line)
        return len(data), len(records)

    def load(self, data: bytes, line: int, plan: Mapping[str, tuple[Field, Conversion]]) -> Batch:
        if plan and line in self._regular and (regular := self._load_regular(data, line, plan)):
            return regular
        records = self._records(data, line)
        found = dict(json_columns(records, self._structure))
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
    wrapped = [k for k, v in record.items() if isinstance(v, list) and v and isinstance(v[0], dict)]
    if by_column or wrapped:
        under = (
            f"Give records={wrapped[0]!r} to read the rows under that key, or save"
            if wrapped
            else "Save"
        )
        raise FormatError(
            f"{path!r} holds one JSON object, which seems to be a whole table and not a row. "
            f"{under} an array of objects, or one object a line, as pandas does with "
            "orient='records'; if it is one row, give format='jsonl'."
        )


def _column(leaves: Leaves, field: Field, rule: Conversion) -> Rows:
    numeric = rule.written.kind in "iuf" and leaves.types <= {int, float}
    if (numeric or (rule.dtype.kind == "b" and leaves.types == {bool})) and not rule.nulls:
        values = rule.cast(np.array(leaves.values, rule.written if numeric else bool))
    else:
        values = rule.convert(json_cells(leaves.values))
    return _shaped_rows(values, leaves, field)


def _shaped_rows(values: Array, leaves: Leaves, field: Field) -> Rows:
    missing = ~leaves.present
    values = values if leaves.gaps is None else with_nulls(values, leaves.gaps)
    if field.ragged:
        shapes = np.tile([size or 0 for size in field.shape], (len(missing), 1))
        known = shapes[leaves.present, : leaves.shapes.shape[1]]
        shapes[leaves.present, : known.shape[1]] = np.where(leaves.shapes < 0, known, leaves.shapes)
        shapes[missing] = 0
        return Ragged(values, shapes, nulls=missing if field.nullable else None)
    values = values.reshape(len(leaves.shapes), *(size or 0 for size in field.shape))
    return with_nulls(values, missing) if missing.any() else values


def _parsed(data: bytes, schema: Any) -> Any:
    """An Arrow table of one chunk, or None unless each line is one object of that schema."""
    pa, codes = arrow(), np.frombuffer(data, np.uint8)
    starts = np.append(0, np.flatnonzero(codes[:-1] == ord("\n")) + 1)
    if (codes[starts] != ord("{")).any():
        return None
    try:
        table = pa.json.read_json(
            pa.BufferReader(data),
            pa.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pa.json.ParseOptions(
                explicit_schema=schema, unexpected_field_behavior="error" if schema else "infer"
            ),
        )
        if b"\\" in data:  # An escape can spell half of a surrogate pair.
            table.validate(full=True)
    except pa.ArrowException:
        return None
    return table.combine_chunks() if table.num_rows == len(starts) and table.num_columns else None


def _without_times(kind: Any) -> Any:
    """What Arrow takes for a time is a string, until the survey says otherwise."""
    pa = arrow()
    if pa.types.is_struct(kind):
        return pa.struct([(member.name, _without_times(member.type)) for member in kind])
    if pa.types.is_list(kind):
        return pa.list_(_without_times(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _arrow_leaves(table: Any) -> dict[str, Leaves]:
    """As `leaves_of`, with Arrow arrays for values. Raises where only that can tell the cause."""
    found = {}
    for leaf in arrow_leaves(table.schema):
        values, sizes, nulls = flattened(table.column(leaf.path[0]).chunk(0), leaf)
        name = ".".join(column_names([key])[0] for key in leaf.path)
        if name in found or arrow().types.is_struct(leaf.type) or (sizes and values.null_count):
            raise NoArrayForm
        if not sizes and values.null_count:
            nulls, values = values.is_null().to_numpy(zero_copy_only=False), values.drop_null()
        present = np.ones(table.num_rows, bool) if nulls is None else ~nulls
        shapes = np.array(sizes, np.int64).reshape(len(sizes), table.num_rows).T[present]
        shapes[:, 1:][shapes[:, :-1] <= 0] = -1
        found[name] = Leaves(values, set(), present, shapes)
    return found


def _typed(strings: Any, kind: Any) -> Any:
    try:
        return None if kind is None else strings.cast(kind)
    except arrow().ArrowException:
        return None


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
