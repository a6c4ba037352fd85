"""The arguments that several commands share."""

from collections.abc import Callable
from typing import Annotated, TypeAlias

import typer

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
