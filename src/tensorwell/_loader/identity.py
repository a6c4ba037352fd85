"""What a saved state says of a dataset, and the way back to that dataset from a later version."""

from contextlib import suppress
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from tensorwell._dataset import versions
from tensorwell._dataset.node import Node
from tensorwell._model.columns import digest
from tensorwell._order.samplers import Sampler
from tensorwell.errors import NotFoundError, SchemaError, StateError

_MOST_ENTRIES = 12
_SAMPLED_PLACES = 32
REMEDY = "Load it into a loader over the dataset that it was saved from, or start afresh."


class Identity(NamedTuple):
    """`recipe` is the same at every version. If `is_brief`, it holds only digests."""

    pins: list[Any]
    recipe: dict[str, list[str]]
    databases: str | None
    tensor_counts: list[int | None]
    is_brief: bool = False

    @classmethod
    def of(cls, node: Node, *, is_brief: bool = False) -> "Identity":
        """Maps decide no order, and are free to change."""
        sources = [leaf.source for leaf in versions.leaves(node)]
        fields = [
            f"{name}: {field.type_name}{list(field.shape)}"
            for leaf in versions.leaves(node)
            for name, field in sorted(leaf.schema.items())
        ]
        steps = [text for step in node.walk() if (text := step.describe()) is not None]
        recipe = {
            name: [digest_of(entries)] if is_brief else _shortened(entries)
            for name, entries in (("fields", fields), ("recipe", steps))
        }
        origins = [source.origin for source in sources if source.pin is not None]
        databases = digest_of(origins) if origins else None
        counts = [source.tensor_count for source in sources]
        return cls(versions.pins(node), recipe, databases, counts, is_brief)


def digest_of(texts: list[str]) -> str:
    return digest(np.array(texts, dtype=object))


def _shortened(entries: list[str]) -> list[str]:
    rest = entries[_MOST_ENTRIES:]
    return entries[:_MOST_ENTRIES] + ([f"{len(rest)} more ({digest_of(rest)})"] if rest else [])


def outcome(node: Node, order: Sampler) -> dict[str, Any]:
    """What the recipe comes to at this version."""
    places = np.arange(0, order.size, order.size // _SAMPLED_PLACES + 1, dtype=np.int64)
    chosen = [f"{step.length} {step.fingerprint()}" for step in node.walk() if step.describe()]
    return {
        "length": order.size,
        "rows": digest_of(chosen),
        "order": digest(order.rows(0, places)),
    }


def recipe_as_saved(saved: Identity, node: Node) -> Node:
    """`node` at the saved versions, if it is the saved recipe there.

    A script that starts again defines its dataset at the latest version, where there may be other
    tensors and shapes. So one that differs is defined again at the saved version, and compared.
    """
    own = Identity.of(node, is_brief=saved.is_brief)
    difference = _difference(saved, own)
    if [pin is None for pin in saved.pins] != [pin is None for pin in own.pins]:
        raise difference or refusal("versions", saved.pins, own.pins)
    if difference is None and (own.databases is None or saved.tensor_counts == own.tensor_counts):
        # A failure here may only mean that a tensor has been replaced since.
        with suppress(SchemaError, NotFoundError):
            return node if saved.pins == own.pins else versions.moved(node, saved.pins)
    is_alike = own.databases == saved.databases and len(saved.tensor_counts) == len(own.pins)
    if own.databases is None or not is_alike:
        raise difference or refusal("databases", saved.databases, own.databases)
    try:
        node = versions.reopened(node, saved.pins, saved.tensor_counts)
    except (SchemaError, NotFoundError) as error:
        stuck = StateError(f"The dataset cannot return to the state's version. {error}")
        raise difference or stuck from error
    if difference := _difference(saved, Identity.of(node, is_brief=saved.is_brief)):
        raise difference
    return node


def _difference(saved: Identity, own: Identity) -> StateError | None:
    for name, entries in own.recipe.items():
        for theirs, ours in zip_longest(saved.recipe[name], entries, fillvalue="nothing more"):
            if theirs != ours and saved.is_brief:
                return StateError(f"The state is from other data, and differs in its {name}.")
            if theirs != ours:
                return refusal(name, theirs, ours)
    return None


def refusal(what: str, theirs: object, ours: object) -> StateError:
    return StateError(
        f"The state is from other data, and differs in its {what}: it has {theirs}, where this "
        f"loader has {ours}. {REMEDY}"
    )
