"""Moves a recipe from one database version to another."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tensorwell._dataset.node import Node
from tensorwell._dataset.source_node import SourceNode


def leaves(node: Node) -> list[SourceNode]:
    return [leaf for leaf in node.walk() if isinstance(leaf, SourceNode)]


def pins(node: Node) -> list[Any]:
    """For each source, the JSON value that leads back to its version, or None."""
    return [leaf.source.pin for leaf in leaves(node)]


def has_versions(node: Node) -> bool:
    return any(pin is not None for pin in pins(node))


def version_of(node: Node) -> int | None:
    """The version of the sources that have one, if they agree."""
    versions = {leaf.source.version for leaf in leaves(node)} - {None}
    return versions.pop() if len(versions) == 1 else None


def moved(node: Node, versions: Sequence[Any]) -> Node:
    """The recipe with each versioned source at its entry of `versions`.

    A step whose sources all stay put is kept, so its filter does not run again.
    """
    return _rebuilt(node, iter(versions), SourceNode.at)


def reopened(node: Node, versions: Sequence[Any], known: Sequence[int | None]) -> Node:
    """The recipe as it would have been defined at those versions, with the fields there were."""
    entries = zip(versions, known, strict=True)
    return _rebuilt(node, entries, lambda leaf, entry: leaf.reopened(*entry))


def latest(node: Node) -> Node:
    """Sources of one database end at one version, even while others commit."""
    sources = [leaf.source for leaf in leaves(node)]
    versioned = {source.origin: source for source in sources if source.pin is not None}
    newest = {origin: source.at(None).pin for origin, source in versioned.items()}
    return moved(node, [None if s.pin is None else newest[s.origin] for s in sources])


def _rebuilt(
    node: Node, entries: Iterator[Any], move: Callable[[SourceNode, Any], SourceNode]
) -> Node:
    """A step that the recipe uses several times moves once, and stays shared."""
    done: dict[tuple[Node, Any], Node] = {}

    def rebuild(step: Node, parents: list[Node]) -> Node:
        if isinstance(step, SourceNode):
            entry = next(entries)
            if (key := (step, repr(entry))) not in done:
                done[key] = step if step.source.pin is None else move(step, entry)
            return done[key]
        if (onto := tuple(parents)) == step.parents:
            return step
        if (step, onto) not in done:
            done[step, onto] = step.over(*onto)
        return done[step, onto]

    return node.fold(rebuild)
