"""The part of a state that lets each name of a mix go on from its own place.

It is all lists: `torch.distributed.checkpoint` loads only the keys of dicts that it expects.
"""

import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from tensorwell._dataset.node import Node
from tensorwell._dataset.recipes.mix import Mix, class_numbers, members_of, with_members
from tensorwell._loader.identity import REMEDY, Identity, digest_of, outcome, recipe_as_saved
from tensorwell._loader.job import Job
from tensorwell._order.mixing import Mixed, Path, Place
from tensorwell._order.plans import Cursor, Marks, Ordering, Resumed
from tensorwell._order.samplers import Sampler
from tensorwell._util.arguments import whole_number
from tensorwell.errors import StateError


class Member(NamedTuple):
    """`data` tells a dataset from others: see `_data`. A nested mix has none."""

    place: Place
    data: list[Any] | None


class SavedMix(NamedTuple):
    weights: str
    members: dict[Path, Member]
    origin: dict[Path, Place] | None

    @classmethod
    def parsed(cls, entry: Any) -> "SavedMix":
        weights, members, origin = entry
        found = {tuple(path): Member(_parsed(place), data) for path, place, data in members}
        places = None if origin is None else {tuple(path): _parsed(at) for path, at in origin}
        if () not in found or (places is not None and () not in places):
            raise KeyError("the mix's own place")
        for data in filter(None, (member.data for member in found.values())):
            _identity(data)
        return cls(weights, found, places)

    @property
    def places(self) -> dict[Path, Place]:
        return {path: member.place for path, member in self.members.items()}


def _listed(place: Place) -> list[Any]:
    return [place.given, place.reached, *map(list, place.holes)]


def _parsed(entry: Any) -> Place:
    count, reached = (whole_number(number, "A place in a mix") for number in entry[:2])
    return Place(count, reached, pairs_in(entry[2:]))


def pairs_in(entries: Any) -> tuple[tuple[int, int], ...]:
    return tuple((operator.index(bucket), whole_number(at, "A place")) for bucket, at in entries)


def weights_of(node: Node) -> str:
    """Differs if the names, weights or length of any mix do."""
    return digest_of([step.describe() for step in node.walk() if isinstance(step, Mix)])


def _order_of(order: Sampler) -> Mixed:
    assert isinstance(order, Mixed)
    return order


def data_of(job: Job) -> dict[Path, list[Any]]:
    orders, found = _order_of(job.fresh_order).leaves(), {}
    for path, member in members_of(job.node).items():
        pins, recipe, databases, counts, _ = Identity.of(member, is_brief=True)
        rows = digest_of(list(map(str, outcome(member, orders[path]).values())))
        numbers = class_numbers(job.node, member)
        classes = digest_of(list(map(str, numbers))) if numbers else None
        found[path] = [pins, *recipe["fields"], *recipe["recipe"], databases, counts, rows, classes]
    return found


def _identity(data: list[Any]) -> Identity:
    pins, fields, recipe, databases, counts, _, _ = data
    return Identity(
        list(pins), {"fields": [fields], "recipe": [recipe]}, databases, list(counts), True
    )


def places_at(job: Job, cursor: Cursor) -> dict[Path, Place]:
    first, (reached, waiting, buckets) = job.plan.first(cursor.epoch), job.plan.waiting(cursor)
    return _order_of(job.plan.order).places(first + reached, first + waiting, buckets)


def listed_mix(job: Job, cursor: Cursor, weights: str, data: Mapping[Path, Any]) -> list[Any]:
    own = {path: Member(place, data.get(path)) for path, place in places_at(job, cursor).items()}
    everyone, origin = {**(job.ordering.absent or {}), **own}, job.ordering.origin
    return [
        weights,
        [[list(path), _listed(place), data] for path, (place, data) in everyone.items()],
        origin and [[list(path), _listed(origin[path])] for path in own if path in origin],
    ]


def _not_the_same(path: Path, problem: object) -> StateError:
    return StateError(
        f"{'/'.join(path)!r} of the mix cannot go on from its place. {problem} Give that name the "
        "dataset that it had, or give the new one a new name."
    )


def members_as_saved(saved: SavedMix, node: Node) -> tuple[Node, dict[Path, Member]]:
    """The mix with each known name at its saved version, and the names that it lacks."""
    paths = members_of(node).keys()
    mixes = {path[:depth] for path in paths for depth in range(len(path))}
    for path, member in saved.members.items():
        if path in (mixes if member.data else paths):
            raise _not_the_same(path, "It is a named mix in only one of the state and this loader.")

    def as_saved(path: Path, member: Node) -> Node:
        if (known := saved.members.get(path)) is None or known.data is None:
            return member
        try:
            return recipe_as_saved(_identity(known.data), member)
        except StateError as error:
            raise _not_the_same(path, str(error).removesuffix(f" {REMEDY}")) from error

    absent = {p: own for p, own in saved.members.items() if p not in paths and p not in mixes}
    return with_members(node, as_saved), absent


def check_members(saved: SavedMix, job: Job) -> None:
    for path, (*_, rows, classes) in data_of(job).items():
        if (known := saved.members.get(path)) is None or known.data is None:
            continue
        if rows != known.data[-2]:
            raise _not_the_same(path, "It has other rows, or other blocks, than in the state.")
        if classes != known.data[-1]:
            raise StateError(
                f"The mix now numbers the classes of {'/'.join(path)!r} differently; keep the "
                "names in their order, with a weight of 0 for one that leaves, and new ones last."
            )


def going_on(ordering: Ordering, places: dict[Path, Place], cursor: Cursor) -> Ordering:
    """For a mix that has changed: `cursor` comes just after the rows that it had given."""
    resumed = Resumed(cursor.epoch, cursor.position, places[()].given - cursor.position)
    return replace(ordering, resumed=resumed, origin=places, marks=Marks(cursor.position))


def carried_over(job: Job, cursor: Cursor, node: Node) -> Ordering:
    """The ordering for `node`, which is the job's mix at another version."""
    if node is job.node:
        return job.ordering
    places, before = places_at(job, cursor), members_of(job.node)
    for path, member in members_of(node).items():
        if member is not before[path]:  # Its order is new, and has no holes.
            given = places[path].given
            if not member.draw:  # As far into as many passes, though their length may differ.
                turn, within = divmod(given, before[path].length)
                given = turn * member.length + min(within, member.length)
            places[path] = Place(given, given)
    return going_on(job.ordering, places, cursor)
