"""`map` and `map_rows`: a user's function, with its schema declared or learned from a few rows."""

import copy
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tensorwell._dataset.failures import is_skippable, sifted
from tensorwell._dataset.node import Behind, Measure, Node, ReadRequest, Stage
from tensorwell._dataset.structure import (
    FieldKey,
    Flat,
    Slot,
    builder,
    flatten,
    label,
    name_of,
    nest,
)
from tensorwell._model.columns import build, column_of, concat_rows, misfit, same_values, zero_rows
from tensorwell._model.field import Field, as_field, is_float
from tensorwell._model.kinds.base import Rows
from tensorwell._model.labels import FieldLabels, Labels
from tensorwell._model.merging import merged
from tensorwell._model.ragged import Ragged
from tensorwell._order.permutation import derive
from tensorwell._order.shuffler import Shuffler
from tensorwell._util.arrays import Array, Ints
from tensorwell._util.pickling import UserFunction
from tensorwell._util.stages import Timed
from tensorwell.errors import SchemaError, StateError

_MOST_ROWS_NAMED = 1024

_FURTHER_ROWS = 8
_ROWS_SIFTED = 32
_numbers = itertools.count()


def _names_rng(function: Callable[..., Any]) -> bool:
    """Whether it has a parameter `rng` that a second argument would miss."""
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False
    if (rng := parameters.get("rng")) is None or rng.kind is rng.POSITIONAL_ONLY:
        return False
    return rng.kind is rng.KEYWORD_ONLY or list(parameters).index("rng") > 1


def _generator(key: bytes, stage: int, position: int) -> "np.random.Generator":
    """PCG64 by name: NumPy promises its stream for ever, but not that of `default_rng`."""
    seed = int.from_bytes(derive(key, "map", stage, position), "little")
    return np.random.Generator(np.random.PCG64(seed))


class _Trial(NamedTuple):
    """A batch before and after a function, and the inputs that it passed through."""

    before: Flat
    after: Flat
    origins: dict[FieldKey, FieldKey]


class Map(Stage):
    recipe = "map"
    probed_rows = 3

    def __init__(self, parent: Node, function: Callable[..., Any], rng: bool, schema: Any) -> None:
        if not callable(function):
            raise SchemaError(f"{self.recipe} was given {function!r}; give a function.")
        super().__init__(parent, {})
        self._function, self._rng = UserFunction(function), bool(rng)
        self._name = f"{self.recipe}({getattr(function, '__name__', type(function).__name__)})"
        # Tells it from other maps of that name, in any process.
        self.stage = self._name, next(_numbers)
        self._rng_by_name = self._rng and _names_rng(function)
        self.plain = False
        self.random_maps += self._rng
        self._declared = schema is not None
        unchanged: dict[FieldKey, FieldKey] = {}
        if schema is None:
            self.schema, unchanged, dense = self._probed()
        else:
            self.schema = declared_schema(schema, self._name)
            dense = set(self.schema)
        self._padded_keys = {key for key in dense if self.pads and self.schema[key].ragged}
        self.indexes = {
            key
            for key, field in self.schema.items()
            if {key, unchanged.get(key)} & parent.indexes and field.dtype.kind in "iu"
        }

    def _probed(self) -> tuple[dict[FieldKey, Field], dict[FieldKey, FieldKey], set[FieldKey]]:
        """Its fields, the inputs of those that it passes through, and the dense ones."""
        parent, count = self.parent, self.probed_rows
        widths: dict[FieldKey, tuple[int, ...]] = {}
        trials = [self._trial(0, count, widths)]
        varies = any(field.row_bytes is None or field.nullable for field in parent.schema.values())
        if self.pads or (varies and parent.length > count):
            # Batches of two widths show which axes follow the padding.
            wider = {key: tuple(size + 1 for size in own) for key, own in widths.items()}
            trials.append(self._trial(count * (parent.length > count), _FURTHER_ROWS, wider))
        unchanged = dict(trials[0].origins.items() & trials[-1].origins.items())
        schema, dense = {}, set()
        for key in trials[0].after:
            columns = [trial.after[key] for trial in trials if key in trial.after]
            try:
                found = [column_of(column).field() for column in columns]
            except SchemaError as error:
                raise SchemaError(
                    f"A map returned {label(key)}, which no field can hold. {error}"
                ) from None
            schema[key] = parent.schema.get(unchanged.get(key)) or _of_samples(found)
            dense |= {key} if all(isinstance(column, np.ndarray) for column in columns) else set()
        return schema, unchanged, dense

    def _trial(self, start: int, count: int, widths: Any = None) -> _Trial:
        """The function on a few rows. Those that fail are left for a loader to raise or skip."""
        parent, undeclared = self.parent, copy.copy(self)
        undeclared.schema = {}

        def attempt(places: Ints) -> _Trial:
            if parent.length:
                request = ReadRequest(order.rows(0, places + start), places + start, widths=widths)
                batch = parent.read(request, list(parent.schema))
            else:
                request = ReadRequest(places, places)
                batch = {key: zero_rows(field, 1) for key, field in parent.schema.items()}
            before = copy.deepcopy(batch) if self.schema else batch
            with Timed(self.stage):
                return _Trial(before, *undeclared.transform(batch, request))

        order, left = parent.order(Shuffler()), max(parent.length - start, 1)
        try:
            return attempt(np.arange(min(count, left)))
        except Exception as error:
            if not is_skippable(error):
                raise
            trial, good, failed = sifted(attempt, min(_ROWS_SIFTED, left))
            if trial is None or not failed or len(good) < min(2, left - 1):
                if start:
                    return self._trial(0, count, widths)
                raise
            return trial

    def makes(self, key: FieldKey) -> bool:
        return True

    def measured(self, measure: Measure, rows: Ints | None = None) -> Array:
        key, parent = measure.key_in(self), self.parent
        if key is None:
            return parent.measured(measure, rows)
        measure.check(key, self.schema[key])
        # Such values differ from batch to batch, so only those that they come from can be known.
        is_fickle = self.random_maps or (self.pads and self.schema[key].ragged)
        if (is_fickle or measure.is_checked) and parent.length:
            before, after, origins = self._trial(0, _FURTHER_ROWS)
            origin = origins.get(key, measure.key_in(parent) if is_fickle else None)
            if origin is not None and (name := name_of(origin)) is not None:
                own, source = self.schema[key], parent.schema[origin]
                is_along_same_axis = measure.axis_of(own) == measure.axis_of(source)
                if bool(own.shape) == bool(source.shape) and is_along_same_axis:
                    old, new = measure.taken(before[origin], source), measure.taken(after[key], own)
                    if np.all(new <= old if measure.is_length else new == old):
                        return parent.measured(measure._replace(name=name), rows)
        if self.random_maps:
            raise SchemaError(
                f"{measure.what} cannot go by {label(key)}, which {self._name} makes from random "
                "values that differ from epoch to epoch; name a field that it leaves as it is."
            )
        return super().measured(measure, rows)

    def read_apart(self, request: ReadRequest, key: FieldKey) -> Rows:
        rows = super().read_apart(request, key)
        may_be_padded = self.schema[key].ragged and isinstance(rows, np.ndarray)
        if may_be_padded and len(rows) > 1:
            alone = [self.read(each, [key])[key] for each in request.batches(1)]
            return concat_rows([column_of(row).as_ragged() for row in alone])
        return rows

    def over(self, *parents: Node) -> Node:
        if parents[0].schema != self.parent.schema:
            schema = nest(self.schema) if self._declared else None
            return type(self)(parents[0], self._function.call, self._rng, schema)
        moved = copy.copy(self)  # Which leaves out the labels.
        (moved.parent,) = moved.parents = parents
        moved.length, moved.span = parents[0].length, parents[0].span
        moved.stored_length = parents[0].stored_length
        return moved

    def _labels(self) -> Labels:
        """A few rows show which fields the function has left alone."""
        parent = self.parent
        known = {
            key: own
            for key, own in parent.labels.items()
            if own.attrs or own.axes or parent.schema[key].dtype.kind == "M"
        }
        if not known:
            return {}
        if not parent.length:
            return {
                key: known[key]
                for key in self.schema
                if self.schema[key] == parent.schema.get(key) and key in known
            }
        before, after, origins = self._trial(0, _FURTHER_ROWS)
        labels = {}
        for key, field in self.schema.items():
            origin = origins.get(key, key)
            if origin not in known and name_of(key) is None and key in after:
                # A tuple has no names to go by.
                origin = next((k for k in known if same_values(before[k], after[key])), None)
            if origin in known and key in after and field.shape == parent.schema[origin].shape:
                own = _kept(known[origin], before[origin], after[key], key in origins)
                labels.update({key: own} if own else {})
        return labels

    def needs(self, keys: Sequence[FieldKey]) -> Sequence[FieldKey]:
        return list(self.parent.schema)

    def apply(self, batch: Flat, request: ReadRequest, keys: Sequence[FieldKey]) -> Flat:
        if not len(request.rows):
            return {key: zero_rows(self.schema[key], 0) for key in keys}
        with Timed(self.stage):
            columns, _ = self.transform(batch, request)
            if columns.keys() != self.schema.keys():
                found, expected = (", ".join(map(label, flat)) for flat in (columns, self.schema))
                raise self.mistake(f"returned {found}, not {expected}", request.rows)
            return {key: self._checked(key, columns[key], request.rows) for key in keys}

    def _checked(self, key: FieldKey, values: Rows, rows: Ints) -> Rows:
        field, column = self.schema[key], column_of(values)
        if not column.fits(field):
            difference = misfit(values, field)
            origin = "its schema says" if self._declared else "its first rows gave"
            raise self.mistake(
                f"returned {label(key)} as {difference} as {origin}; return one dtype and shape, "
                "or declare them with schema=, where None marks an axis that varies and "
                "nullable=True allows nulls",
                rows,
            )
        return column.conformed(field)

    def transform(self, batch: Flat, request: ReadRequest) -> tuple[Flat, dict[FieldKey, FieldKey]]:
        """The function's columns, and for those that it passed through, their keys in `batch`."""
        given = builder(batch)(list(batch.values()))
        outputs = self.call(given, request, slice(None))
        columns = {key: self._column(key, value, request.rows) for key, value in outputs.items()}
        return columns, self.passed_through(batch, outputs)

    def passed_through(self, inputs: Flat, outputs: Flat) -> dict[FieldKey, FieldKey]:
        if self.schema:
            return {}
        # Nulls are all one object, so they show nothing unless the name is the same.
        nulls = id(None), id(np.ma.masked)
        origins = {id(value): key for key, value in inputs.items() if id(value) not in nulls}
        found = {key: origins[id(value)] for key, value in outputs.items() if id(value) in origins}
        return found | {key: key for key in inputs.keys() & outputs if inputs[key] is outputs[key]}

    def _column(self, key: FieldKey, value: Any, rows: Ints) -> Rows:
        try:
            column = build(value, self.schema.get(key))
        except SchemaError as error:
            what = f"returned values of {label(key)} that make no array: {error}".rstrip(".")
            raise self.mistake(what, rows) from None
        count = len(column_of(column)) if getattr(column, "ndim", 1) else "a single value, not"
        if count != len(rows):
            raise self.mistake(
                f"returned {count} rows of {label(key)} for a batch of {len(rows)}; a map must "
                "keep the row count, so drop rows with filter",
                rows,
            )
        return column

    def call(self, given: Any, request: ReadRequest, which: slice) -> Flat:
        """The function's result, flattened. `which` are the rows of `request` that it is given."""
        try:
            if self._rng:
                generator = _generator(request.key, self.random_maps, request.positions[which][0])
                if self._rng_by_name:
                    result = self._function.call(given, rng=generator)
                else:
                    result = self._function.call(given, generator)
            else:
                result = self._function.call(given)
        except Exception as error:
            error.add_note(f"In {self._name}, {self._on(request.rows[which])}.")
            raise
        flat = flatten(result) if isinstance(result, Mapping | tuple) else None
        if not flat:
            found = f"a {type(result).__name__}" if flat is None else "no field"
            raise self.mistake(f"returned {found}; return a dict or a tuple", request.rows[which])
        return flat

    def mistake(self, what: str, rows: Ints) -> SchemaError:
        error = SchemaError(f"{self._name} {what}.")
        error.add_note(f"That was {self._on(rows)}.")
        return error

    def _on(self, rows: Ints) -> str:
        if not self.length:
            return "on made-up rows, as the dataset is empty; schema= avoids that"
        more = f" and {len(rows) - _MOST_ROWS_NAMED} more" if len(rows) > _MOST_ROWS_NAMED else ""
        return f"on the source's rows {_as_lists(self.behind(rows[:_MOST_ROWS_NAMED]))}{more}"


def _as_lists(found: Behind) -> Any:
    if isinstance(found, dict):
        return {name: own for name, each in found.items() if (own := _as_lists(each))}
    return found.tolist()


class MapRows(Map):
    recipe = "map_rows"
    probed_rows = 4

    def transform(self, batch: Flat, request: ReadRequest) -> tuple[Flat, dict[FieldKey, FieldKey]]:
        nested = builder(batch)
        rows = list(zip(*(column_of(rows).each() for rows in batch.values()), strict=True))
        results: list[Flat] = []
        for number, values in enumerate(rows):
            if request.cancelled is not None and request.cancelled.is_set():
                raise StateError("The loader has stopped.")
            results.append(self.call(nested(values), request, slice(number, number + 1)))
            if results[-1].keys() != results[0].keys():
                first, last = (", ".join(map(label, results[end])) for end in (0, -1))
                raise self.mistake(
                    f"returned {first} for one row and {last} for another; return the same fields",
                    request.rows[[0, number]],
                )
        columns = {}
        for key in results[0]:
            try:
                columns[key] = build([result[key] for result in results], self.schema.get(key))
            except (SchemaError, ValueError, TypeError) as error:
                what = f"returned values of {label(key)} that make no array: {error}".rstrip(".")
                raise self.mistake(what, request.rows) from None
        if self.schema:
            return columns | {
                key: _stacked(columns[key]) for key in self._padded_keys & columns.keys()
            }, {}
        first_row, *others = (
            self.passed_through(dict(zip(batch, values, strict=True)), result).items()
            for values, result in zip(rows, results, strict=True)
        )
        return columns, dict(set(first_row).intersection(*others))


def _stacked(rows: Rows) -> Rows:
    """Rows that were padded to one width, as one array again."""
    if not isinstance(rows, Ragged) or rows.nulls is not None or np.ptp(rows.shapes, axis=0).any():
        return rows
    return rows.values.reshape(len(rows), *rows.shapes[0])


def _of_samples(fields: Sequence[Field]) -> Field:
    """A sample of nulls says nothing of the dtype, and one that differs shows a ragged axis."""
    telling = [field for field in fields if field.type_name != "object"] or fields
    field = merged(telling[0], telling[-1], shapes=True) or telling[0]
    return replace(field, nullable=any(each.nullable for each in fields))


def declared_schema(schema: Any, name: str) -> dict[FieldKey, Field]:
    """`schema` is nested as the results are, with a `Field` or (dtype, shape) for each array."""
    if not isinstance(schema, Mapping | tuple | list) or not schema:
        raise SchemaError(
            f"The schema of {name} is {schema!r}; give a dict or a tuple, as the function returns, "
            "of tw.Field or (dtype, shape) pairs."
        )
    return _declared(schema, ())


def _declared(tree: Any, path: tuple[Any, ...]) -> dict[FieldKey, Field]:
    steps = tree if isinstance(tree, Mapping) else {Slot(n): item for n, item in enumerate(tree)}
    flat = {}
    for step, entry in steps.items():
        key = (*path, step) if path or not isinstance(step, str) else step
        nested = (
            isinstance(entry, tuple) and entry and isinstance(entry[0], Mapping | tuple | Field)
        )
        if nested or isinstance(entry, Mapping):
            flat.update(_declared(entry, (*path, step)))
        else:
            flat[key] = as_field(entry, key)
    return flat


def _kept(
    labels: FieldLabels, before: Rows, after: Rows, is_same_object: bool
) -> FieldLabels | None:
    """New values keep their axes, unless they are the old ones in other places."""
    if is_same_object and same_values(before, after):
        return labels
    old, new = (column_of(rows).as_ragged().values for rows in (before, after))
    if old.shape == new.shape and (same_values(old, new) or _is_rounded(old, new)):
        return replace(labels, doubtful=True)
    is_moved = old.dtype.kind != "O" != new.dtype.kind and same_values(np.sort(old), np.sort(new))
    return replace(labels, attrs={}, doubtful=True) if labels.axes and not is_moved else None


def _is_rounded(old: Array, new: Array) -> bool:
    with np.errstate(all="ignore"):
        are_floats = is_float(old.dtype) and is_float(new.dtype)
        return are_floats and same_values(old.astype(new.dtype), new)
