"""`map_rows`: a user's function from a row to a row."""

from tensorwell._core.values.coerce import stack_rows
from tensorwell._core.values.columns import each_row
from tensorwell._dataset.node import Request
from tensorwell._dataset.recipes.map import Map
from tensorwell._dataset.structure import Flat, Key, builder, label
from tensorwell.errors import SchemaError, StateError


class MapRows(Map):
    recipe = "map_rows"
    probed_rows = 4

    def transform(self, batch: Flat, request: Request) -> tuple[Flat, dict[Key, Key]]:
        build = builder(batch)
        rows = list(zip(*map(each_row, batch.values()), strict=True))
        results: list[Flat] = []
        for number, values in enumerate(rows):
            if request.cancelled is not None and request.cancelled.is_set():
                raise StateError("The loader has stopped.")
            results.append(self.call(build(values), request, slice(number, number + 1)))
            if results[-1].keys() != results[0].keys():
                first, last = (", ".join(map(label, results[end])) for end in (0, -1))
                raise self.mistake(
                    f"returned {first} for one row and {last} for another; return the same fields",
                    request.rows[[0, number]],
                )
        columns = {}
        for key in results[0]:
            try:
                columns[key] = stack_rows([result[key] for result in results], self.schema.get(key))
            except (SchemaError, ValueError, TypeError) as error:
                what = f"returned values of {label(key)} that make no array: {error}".rstrip(".")
                raise self.mistake(what, request.rows) from None
        if self.schema:
            return columns, {}
        first_row, *others = (
            self.passed_through(dict(zip(batch, values, strict=True)), result).items()
            for values, result in zip(rows, results, strict=True)
        )
        return columns, dict(set(first_row).intersection(*others))
