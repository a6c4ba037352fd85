"""Operations that decide which versions are kept."""

from dataclasses import dataclass, replace

from tensorwell._db.state.footprint import About, Footprint
from tensorwell._db.state.ops.base import Op
from tensorwell._db.state.snapshot import Snapshot


@dataclass(frozen=True)
class Tag(Op):
    """A `version` of None means the commit that holds this operation."""

    name: str
    version: int | None

    def apply(self, snapshot: Snapshot) -> Snapshot:
        version = snapshot.version + 1 if self.version is None else self.version
        return replace(snapshot, tags={**snapshot.tags, self.name: version})

    def footprint(self, snapshot: Snapshot) -> Footprint:
        return Footprint([(About.TAGS,), (About.TAGS, self.name)])


@dataclass(frozen=True)
class Untag(Op):
    name: str

    def apply(self, snapshot: Snapshot) -> Snapshot:
        return replace(snapshot, tags={n: v for n, v in snapshot.tags.items() if n != self.name})

    def footprint(self, snapshot: Snapshot) -> Footprint:
        return Footprint([(About.TAGS,), (About.TAGS, self.name)])


@dataclass(frozen=True)
class Expire(Op):
    """What a gc is about to remove: versions, and the unneeded files of these transactions."""

    horizon: int
    spared: tuple[int, ...]
    abandoned: tuple[str, ...]

    def apply(self, snapshot: Snapshot) -> Snapshot:
        return replace(snapshot, horizon=self.horizon, spared=self.spared)

    def footprint(self, snapshot: Snapshot) -> Footprint:
        return Footprint([(About.EXPIRY,), *((About.ABANDONED, name) for name in self.abandoned)])
