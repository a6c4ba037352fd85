"""A loader's saved state: small, JSON-safe, and refused by other data."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from tensorwell._dataset import versions
from tensorwell._dataset.node import Node
from tensorwell._loader.job import Job
from tensorwell._model.columns import digest
from tensorwell._order import ALGORITHM, BlockShuffle
from tensorwell._order.plans import Cursor, Ordering, Resumed
from tensorwell._util.arguments import whole_number
from tensorwell.errors import NotFoundError, SchemaError, StateError

_MOST_ENTRIES = 12
_SAMPLED_PLACES = 32
_FURTHEST = 2**128
_REMEDY = "Load it into a loader over the dataset that it was saved from, or start afresh."


class Saved(NamedTuple):
    cursor: Cursor
    ordering: Ordering
    pins: list[Any]
    recipe: dict[str, list[str]]
    databases: str | None
    tensor_count: list[int | None]


def _digest(texts: list[str]) -> str:
    return digest(np.array(texts, dtype=object))


def _shortened(entries: list[str]) -> list[str]:
    rest = entries[_MOST_ENTRIES:]
    return entries[:_MOST_ENTRIES] + ([f"{len(rest)} more ({_digest(rest)})"] if rest else [])


def _recipe(node: Node) -> dict[str, list[str]]:
    """What is the same at every version. Maps decide no order, and are free to change."""
    fields = [
        f"{name}: {field.type_name}{list(field.shape)}"
        for leaf in versions.leaves(node)
        for name, field in sorted(leaf.schema.items())
    ]
    steps = [text for step in node.walk() if (text := step.describe()) is not None]
    return {"fields": _shortened(fields), "recipe": _shortened(steps)}


def _databases(node: Node) -> dict[str, Any]:
    """What it takes to define the recipe again as it was, if its sources have versions."""
    sources = [leaf.source for leaf in versions.leaves(node)]
    if not (origins := [source.origin for source in sources if source.pin is not None]):
        return {}
    return {"databases": _digest(origins), "tensors": _known_names(node)}


def _known_names(node: Node) -> list[int | None]:
    return [leaf.source.tensor_count for leaf in versions.leaves(node)]


def _outcome(job: Job) -> dict[str, Any]:
    """What the recipe comes to at this version."""
    order = job.plan.order
    places = np.arange(0, order.size, order.size // _SAMPLED_PLACES + 1, dtype=np.int64)
    chosen = [f"{step.length} {step.fingerprint()}" for step in job.node.walk() if step.describe()]
    return {
        "length": order.size,
        "rows": _digest(chosen),
        "order": digest(order.rows(0, places)),
    }


def _carries_on(ordering: Ordering, node: Node) -> bool:
    """Whether an epoch may begin where the one before it stopped."""
    return ordering.samples_per_epoch is not None or (node.mixed and not ordering.shuffle)


def place(cursor: Cursor, job: Job) -> dict[str, int]:
    """The part of the state that moves."""
    if job.plan.skips_dropped or not _carries_on(job.ordering, job.node):
        return cursor._asdict()
    return cursor._asdict() | {"first": job.plan.first(cursor.epoch)}


def describe(job: Job) -> dict[str, Any]:
    """The state without its place."""
    shuffle = job.ordering.shuffle
    return {
        "algorithm": ALGORITHM,
        "seed": job.ordering.seed,
        "shuffle": asdict(shuffle) if isinstance(shuffle, BlockShuffle) else shuffle,
        "samples_per_epoch": job.ordering.samples_per_epoch,
        "local": job.batching.local,
        "versions": versions.pins(job.node),
        **_databases(job.node),
        **_recipe(job.node),
        **_outcome(job),
    }


def parse(state: Any, job: Job) -> Saved:
    """What the state holds, if it is one that a loader like this could have saved."""
    if isinstance(state, Mapping) and state.get("algorithm", ALGORITHM) != ALGORITHM:
        raise StateError(
            f"The state comes from order algorithm {state['algorithm']!r}, but this Tensorwell has "
            f"{ALGORITHM}; upgrade Tensorwell, or start the epoch afresh."
        )
    try:
        shuffle = state["shuffle"]
        shuffle = BlockShuffle(**shuffle) if isinstance(shuffle, Mapping) else shuffle
        ordering = Ordering.checked(shuffle, state["seed"], state["samples_per_epoch"], 1)
        cursor = Cursor(*(whole_number(state[name], name) for name in Cursor._fields))
        if _carries_on(ordering, job.node):
            first = (
                whole_number(state["first"], "first", most=_FURTHEST) if "first" in state else None
            )
            ordering = replace(ordering, resumed=Resumed(*cursor, first))
        recipe = {name: list(state[name]) for name in ("fields", "recipe")}
        pins = list(state["versions"])
        counts = state.get("tensors", [None] * len(pins))
        known = [None if count is None else whole_number(count, "tensors") for count in counts]
        saved = Saved(cursor, ordering, pins, recipe, state.get("databases"), known)
        if missing := {"algorithm", "local", "length", "rows", "order"} - set(state):
            raise KeyError(min(missing))
    except (LookupError, TypeError, SchemaError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise StateError(f"That is no loader's state: {problem}. Give a state_dict().") from None
    if state["local"] != job.batching.local:
        raise _refusal("setting", f"local={state['local']}", f"local={job.batching.local}")
    if not _databases(job.node):
        _check_length(state, job)
    return saved


def recipe_as_saved(saved: Saved, node: Node) -> Node:
    """`node` at the saved versions, if it is the saved recipe there.

    A script that starts again defines its dataset at the latest version, where there may be other
    tensors and shapes. So one that differs is defined again at the saved version, and compared.
    """
    refusal, pins = _difference(saved, node), versions.pins(node)
    if [pin is None for pin in saved.pins] != [pin is None for pin in pins]:
        raise refusal or _refusal("versions", saved.pins, pins)
    if refusal is None and saved.tensor_count == _known_names(node):
        # A failure here may only mean that a tensor has been replaced since.
        with suppress(SchemaError, NotFoundError):
            return node if saved.pins == pins else versions.moved(node, saved.pins)
    databases = _databases(node).get("databases")
    if databases is None or databases != saved.databases or len(saved.tensor_count) != len(pins):
        raise refusal or _refusal("databases", saved.databases, databases)
    try:
        node = versions.reopened(node, saved.pins, saved.tensor_count)
    except (SchemaError, NotFoundError) as error:
        stuck = StateError(f"The dataset cannot return to the state's version. {error}")
        raise refusal or stuck from error
    if refusal := _difference(saved, node):
        raise refusal
    return node


def _difference(saved: Saved, node: Node) -> StateError | None:
    for name, entries in _recipe(node).items():
        for theirs, ours in zip_longest(saved.recipe[name], entries, fillvalue="nothing more"):
            if theirs != ours:
                return _refusal(name, theirs, ours)
    return None


def check_outcome(state: Mapping[str, Any], job: Job) -> None:
    """Refuses the state unless `job`, which is at its version, puts the same rows in order."""
    _check_length(state, job)
    outcome = _outcome(job)
    if state["rows"] != outcome["rows"]:
        raise StateError(f"The state's filters, sorts or windows chose other rows. {_REMEDY}")
    if state["order"] != outcome["order"]:
        raise StateError(f"The source's blocks differ, and would give another order. {_REMEDY}")
    if state["position"] >= max(job.plan.total, 1):
        raise StateError(
            f"The state's position {state['position']} lies beyond an epoch of "
            f"{job.plan.total} rows. {_REMEDY}"
        )


def _check_length(state: Mapping[str, Any], job: Job) -> None:
    if state["length"] != job.node.length:
        raise _refusal("length", f"{state['length']} rows", f"{job.node.length} rows")


def _refusal(what: str, theirs: object, ours: object) -> StateError:
    return StateError(
        f"The state is from other data, and differs in its {what}: it has {theirs}, where this "
        f"loader has {ours}. {_REMEDY}"
    )
