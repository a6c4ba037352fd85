"""Which files of an image folder are its pictures, and the split and the class of each."""

import os
import posixpath
import re
from collections.abc import Sequence
from typing import TypeAlias

from tensorwell._sources.files import ending_of, is_hidden, natural_key, walk_files
from tensorwell._sources.folders import (
    is_description,
    is_documentation,
    is_ignored,
    is_split,
    not_read,
    split_of,
)
from tensorwell._sources.registry import member_format
from tensorwell.errors import FormatError

METADATA = "metadata.csv", "metadata.jsonl", "metadata.parquet"
_NUMBERED = re.compile(r"\d+$")

Members: TypeAlias = dict[str, str | None]
"""Paths inside the folder, each with its class."""


def pictures_and_metadata(root: str, ignore: Sequence[str]) -> tuple[list[str], list[str]]:
    """Cameras name files "_DSC...", so here "_" hides nothing."""
    # Reading a pipe or a device might never end. A broken link is reported as damage.
    paths = walk_files(root, lambda name: name.startswith("."))
    names = [
        p.removeprefix(root).lstrip("/")
        for p in paths
        if os.path.isfile(p) or not os.path.exists(p)
    ]
    names = [
        n for n in names if not (posixpath.basename(n).startswith(".") or is_ignored(n, ignore))
    ]
    pictures = [
        n for n in names if member_format(n) and not is_documentation(f"{posixpath.dirname(n)}/")
    ]
    metadata = [name for name in names if posixpath.basename(name) in METADATA]
    others = sorted(set(names).difference(pictures, metadata), key=natural_key)
    stems = {_stem(name) for name in pictures} if others else set()
    # Captions or boxes, in a file for each picture.
    are_paired = 2 * len(stems.intersection(map(_stem, others))) >= len(stems)
    for name in others:
        is_note = (
            is_description(name) or ending_of(name) == "txt" or is_hidden(posixpath.basename(name))
        )
        if is_documentation(name) or (is_note and not (are_paired and _stem(name) in stems)):
            continue
        if os.path.exists(path := os.path.join(root, name)) and os.path.getsize(path):
            raise not_read(
                root,
                name,
                "it is no image that can be read, and only a metadata.csv or metadata.jsonl with "
                "the column file_name adds fields",
            )
    return pictures, metadata


def _stem(name: str) -> str:
    return posixpath.splitext(posixpath.basename(name))[0]


def splits_in(
    root: str, names: list[str], classes: Sequence[str] | None, *, described: bool
) -> dict[str, Members]:
    """By workspace. Where metadata has `described` them, pictures need no class folder."""
    paths = {name: name.split("/")[:-1] for name in names}
    depth = _depth_of_splits(root, list(paths.values()), classes or ())
    splits: dict[str, Members] = {}
    for name, folders in paths.items():
        if depth is not None and len(folders) <= depth:
            raise not_read(root, name, "it lies outside the folders of the splits")
        split, inside = ("", folders) if depth is None else (folders[depth], folders[depth + 1 :])
        splits.setdefault(split, {})[name] = inside[0] if inside else None
    every = {label for members in splits.values() for label in members.values()}
    for split, members in splits.items():
        loose = [name for name, label in members.items() if label is None]
        if described and (loose or len(every) < 2):
            splits[split] = dict.fromkeys(members)
        elif loose and len(loose) < len(members):
            raise not_read(root, loose[0], "it lies outside the class folders")
        else:
            splits[split] = dict(sorted(members.items(), key=lambda item: item[1] or ""))
    return splits


def _depth_of_splits(root: str, paths: list[list[str]], classes: Sequence[str]) -> int | None:
    """An archive often unpacks into one folder, above the splits."""
    depth = 0
    while tops := {folders[depth] for folders in paths if len(folders) > depth}:
        if not tops.isdisjoint(classes):
            return None
        words = {top: split_of(_NUMBERED.sub("", top))[0] for top in tops}
        if all(map(is_split, tops)) or (
            len(set(words.values()) - {""}) > 1
            and (all(words.values()) or sum(map(is_split, tops)) > 1)
        ):
            return depth
        # One of many classes can be called train.
        for top in filter(is_split, tops):
            if len(
                {f[depth + 1] for f in paths if f[depth : depth + 1] == [top] and f[depth + 1 :]}
            ):
                other = min(tops - {top})
                raise FormatError(
                    f"In {root!r}, {top!r} may be a split or a class, and so may {other!r}. Open "
                    f"each split by its own folder, leave some out with ignore=[{other!r}], or "
                    "name them all in classes=."
                )
        if len(tops) > 1:
            return None
        depth += 1
    return None
