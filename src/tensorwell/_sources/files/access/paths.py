"""Names of files, and the order in which a folder's files are read."""

import os
import re
from collections.abc import Callable, Iterator


def is_url(path: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", path) is not None


def ending_of(path: str) -> str:
    """The last ending in lower case, without its dot or a ".gz" after it."""
    return os.path.splitext(path.rstrip("/").lower().removesuffix(".gz"))[1][1:]


def is_hidden(name: str) -> bool:
    """Whether Spark, Hive and the shell would pass over a file or folder of this name."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def natural_key(name: str) -> list[tuple[str, int, str]]:
    """Sorts "part-2" before "part-10"."""
    return [(text, int(n or -1), n) for text, n in re.findall(r"([^0-9]*)([0-9]*)", name)]


def walk_files(
    folder: str, hidden: Callable[[str], bool] = is_hidden, _above: frozenset[str] = frozenset()
) -> Iterator[str]:
    """The files under `folder` that are not hidden, in natural order. Links are followed."""
    real = os.path.realpath(folder)
    if real in _above:
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: natural_key(entry.name)):
        if hidden(entry.name):
            continue
        if entry.is_dir():
            yield from walk_files(entry.path, hidden, _above | {real})
        else:
            yield entry.path
