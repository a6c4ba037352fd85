"""What the values of a JSON key look like, gathered over the whole file."""

from tensorwell._sources.files.formats.text.cells.survey import Locator, Survey
from tensorwell._sources.files.formats.text.json.values import Leaves, NoArrayForm, json_cells
from tensorwell._sources.files.formats.text.options import Options


class KeySurvey(Survey):
    """A survey that also knows the shapes of a key's lists."""

    def __init__(self, options: Options, name: str) -> None:
        super().__init__(options.missing, options.types.get(name))
        #: How many rows are not null.
        self.rows = 0
        self.only_strings = True
        #: On each axis, the least and the greatest length.
        self.lengths: list[set[int]] = []
        #: The number of axes, once a scalar has shown where they end.
        self.rank: int | None = None
        #: Why the key has no array form.
        self.problem: str | None = None

    @property
    def shape(self) -> tuple[int | None, ...]:
        return tuple((min(seen) or None) if len(seen) == 1 else None for seen in self.lengths)

    def observe_leaves(self, leaves: Leaves, locate: Locator) -> None:
        values, types = leaves.values, leaves.types
        self.rows += len(leaves.shapes)
        self.add_lengths([set(sizes[sizes >= 0].tolist()) for sizes in leaves.shapes.T])
        if values:
            self.rank = min(
                leaves.shapes.shape[1], len(self.lengths) if self.rank is None else self.rank
            )
        if self.rank not in (None, len(self.lengths)):
            raise NoArrayForm("its lists are nested to different depths")
        self.only_strings &= types <= {str}
        # JSON spells numbers in one way only, so a few can stand for all.
        if self.missing or not (types <= {int, float} or types == {bool}):
            self.observe(json_cells(values), locate)
        elif float in types:
            self.observe([b"1e0"], locate)
        elif values:
            ends = [min(values), max(values)]
            self.observe(json_cells(ends), lambda index: locate(values.index(ends[index])))

    def add_lengths(self, axes: list[set[int]]) -> None:
        self.lengths += [set() for _ in axes[len(self.lengths) :]]
        for axis, sizes in enumerate(axes):
            if seen := self.lengths[axis] | sizes:
                self.lengths[axis] = {min(seen), max(seen)}


def parents_of(name: str) -> list[str]:
    """For "a.b.c", "a.b" and "a"."""
    return [name[:at] for at in reversed(range(len(name))) if name[at] == "."]


def merge_parents(surveys: dict[str, KeySurvey]) -> None:
    """Reconcile keys that hold objects in some blocks, and something else in others."""
    hollow = set()
    for name, survey in surveys.items():
        for parent_name in filter(surveys.__contains__, parents_of(name)):
            parent = surveys[parent_name]
            if parent.problem or (parent.rank is not None and survey.lengths):
                survey.problem = parent.problem or "its parent mixes objects with other values"
            elif parent.rank is None and len(parent.lengths) <= len(survey.lengths):
                survey.add_lengths(parent.lengths)
                survey.rows += parent.rows
                hollow.add(parent_name)
    for name in hollow:
        del surveys[name]
