"""Workspaces of one length as one source, with each one's path before its fields' names."""

from collections.abc import Mapping, Sequence

from tensorwell._core.values.columns import Batch
from tensorwell._core.values.dtypes import Ints
from tensorwell._sources.files.common.source import FileSource


class SideBySide(FileSource):
    def __init__(self, sources: Mapping[str, FileSource]) -> None:
        self._sources = sources
        self._first = first = next(iter(sources.values()))
        self._homes = {_path(p, name): (p, name) for p, s in sources.items() for name in s.schema}
        schema = {path: sources[place].schema[name] for path, (place, name) in self._homes.items()}
        super().__init__(first.files, schema, len(first))
        self.row_dim = first.row_dim
        for place, source in sources.items():
            self.unreadable |= {_path(place, name): why for name, why in source.unreadable.items()}

    def read(self, rows: Ints, fields: Sequence[str]) -> Batch:
        homes = [self._homes[path] for path in fields]
        batches = {
            place: source.read(rows, [name for home, name in homes if home == place])
            for place, source in self._sources.items()
        }
        return {_path(place, name): batches[place][name] for place, name in homes}

    def weigh(self, rows: Ints, fields: Sequence[str]) -> int:
        homes = map(self._homes.__getitem__, fields)
        return sum(self._sources[place].weigh(rows, [name]) for place, name in homes)

    def fingerprint(self) -> str:
        return self._first.identity

    @property
    def costly(self) -> bool:
        return self._first.costly

    def blocks(self) -> int | Ints | None:
        return self._first.blocks()


def _path(place: str, name: str) -> str:
    return f"{place}/{name}" if place else name
