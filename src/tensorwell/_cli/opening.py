"""The arguments that commands share, and from those to databases, versions and workspaces."""

import glob
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Annotated, Any, TypeAlias

import typer

import tensorwell as tw
from tensorwell._sources.files import is_url

Command: TypeAlias = Callable[..., None]

Db = Annotated[str, typer.Argument(metavar="DB", help="The database: a folder or a URL.")]
Data = Annotated[
    str, typer.Argument(metavar="SOURCE", help="A database, or a file or folder to read in place.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
At = Annotated[
    str | None,
    typer.Option(metavar="REF", help="Read this version: a number, a tag or an ISO time."),
]
Fields = Annotated[
    list[str] | None,
    typer.Option("--field", "-f", metavar="NAME", help="Take only this field. May be repeated."),
]
Exclude = Annotated[
    list[str] | None,
    typer.Option("--exclude", "-x", metavar="NAME", help="Leave this field out. May be repeated."),
]
Along = Annotated[
    str | None, typer.Option(metavar="DIM", help="The row dimension, where there are several.")
]


def open_for_writing(location: str) -> "tw.Database":
    """Unlike mode="a" alone, this never turns a mistyped path into a new database."""
    tw.open(location).close()
    return tw.open(location, mode="a")


def reference(db: "tw.Database", text: str) -> int | str | datetime:
    """A tag if there is one of that name; else a version's number, or a time, local by default."""
    if text not in db.tags:
        with suppress(ValueError):
            return int(text)
        with suppress(ValueError):
            return datetime.fromisoformat(text).astimezone()
    return text


@contextmanager
def pinned(location: str, at: str | None) -> Iterator["tw.Database"]:
    """One version of a database, so that a command's output never mixes two."""
    with tw.open(location) as db:
        yield db.at(db.version if at is None else reference(db, at))


def member(db: "tw.Database", path: str | None) -> Any:
    """The tensor or workspace at `path`; without one, the database itself."""
    inner = (path or "").strip("/")
    return db[inner] if inner else db


def walk(workspace: "tw.Workspace", prefix: str = "") -> Iterator[tuple[str, "tw.Workspace"]]:
    """A workspace and all those inside it, each with the prefix of its members' paths."""
    yield prefix, workspace
    for name, inner in workspace.workspaces.items():
        yield from walk(inner, f"{prefix}{name}/")


def is_database(location: str, reader: dict[str, Any]) -> bool:
    """Whether `location` is a database, and not files to read."""
    if reader:
        return False
    if is_url(location):
        try:
            tw.open(location).close()
        except (tw.NotFoundError, tw.FormatError, tw.SchemaError):
            return False
        return True
    path = os.path.expanduser(location)
    if not (os.path.exists(path) or glob.glob(path, recursive=True)):
        raise tw.NotFoundError(
            f"There is no database, file or folder {location!r}; check the path."
        )
    marks = (os.path.join(path, name) for name in ("tensorwell.json", "log/main"))
    return any(map(os.path.exists, marks))


def file_dataset(
    location: str,
    path: str | None,
    at: str | None,
    fields: list[str] | None,
    along: str | None,
    reader: dict[str, Any],
) -> "tw.Dataset":
    if at is not None or path is not None:
        raise tw.SchemaError(
            f"{location!r} is read as files, which have no versions or workspaces; "
            "choose a part with --split or --field."
        )
    return tw.dataset(location, fields or None, along=along, **reader)
