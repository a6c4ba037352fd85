"""The arguments that several commands share."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any, TypeAlias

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

_ANY, _TEXT, _IMAGES = "Reading files", "Reading CSV, TSV and JSON Lines", "Reading image folders"
# For each of a file format's options: its flag, its type, the name of its value, and its help.
READER_OPTIONS: dict[str, dict[str, tuple[str, Any, str | None, str]]] = {
    _ANY: {
        "format": ("--format", str, "NAME", "The format, if the name and content do not tell."),
        "split": ("--split", str, "NAME", "Only this split or group, such as train."),
        "name": ("--name", str, "NAME", "The name for a lone array, such as a .npy file's."),
        "like": ("--like", str, "NAME", "Of arrays of several lengths, the one whose rows count."),
        "int96": ("--int96", str, "UNIT", "The unit for Parquet's INT96 times."),
        "item_masks": (
            "--item-mask",
            list[str],
            "NAME",
            "Mark the null items of this column's lists.",
        ),
        "partition_root": (
            "--partition-root",
            str,
            "FOLDER",
            "Below it, folders such as year=2024 become fields.",
        ),
        "sparse": ("--sparse", bool, None, "Store a loom file's matrices as sparse."),
        "cells": ("--cells", bool, None, "Read a sparse TileDB array as a table of its cells."),
    },
    _TEXT: {
        "types": ("--type", list[str], "NAME=DTYPE", "A column's type. May be repeated."),
        "missing": ("--missing", list[str], "TEXT", "A cell that means null. May be repeated."),
        "dates": ("--dates", str, "ORDER", "day-first, month-first or year-first."),
        "decimal": ("--decimal", str, "MARK", "The decimal mark: a point or a comma."),
        "delimiter": ("--delimiter", str, "MARK", "One character, or tab or space."),
        "quote": ("--quote", str, "MARK", "The quote mark, or none."),
        "encoding": ("--encoding", str, "NAME", "Such as cp1252 or cp932."),
        "skip_rows": ("--skip-rows", int, "N", "The lines above the header."),
        "header_rows": ("--header-rows", int, "N", "0 if there is no header; 2 to skip units."),
        "skip_footer": ("--skip-footer", int, "N", "The lines of totals or notes at the end."),
        "pad_rows": ("--pad-rows", bool, None, "Fill out short rows with nulls."),
    },
    _IMAGES: {
        "channels": ("--channels", int, "N", "1 for grey, 3 for colour; 2 or 4 with alpha."),
        "classes": ("--class", list[str], "NAME", "Repeat it to number the classes yourself."),
        "skip_damaged": ("--skip-damaged", bool, None, "Leave out images that cannot be read."),
    },
}


def reads_files(command: Command) -> Command:
    """Give `command` the file formats' flags. It gets those in use as its argument `reader`."""
    added = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[
                kind | None, typer.Option(flag, metavar=value, help=text, rich_help_panel=panel)
            ],
        )
        for panel, options in READER_OPTIONS.items()
        for name, (flag, kind, value, text) in options.items()
    ]

    @wraps(command)
    def with_reader(**arguments: Any) -> None:
        given = {parameter.name: arguments.pop(parameter.name) for parameter in added}
        reader = {name: value for name, value in given.items() if value not in (None, [])}
        if "types" in reader:
            reader["types"] = dict(map(_name_and_type, reader["types"]))
        command(reader=reader, **arguments)

    own = [p for p in inspect.signature(command).parameters.values() if p.name != "reader"]
    with_reader.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    with_reader.__annotations__ = {p.name: p.annotation for p in [*own, *added]}
    return with_reader


def _name_and_type(text: str) -> tuple[str, str]:
    name, _, dtype = text.rpartition("=")
    if not name:
        raise typer.BadParameter(f"{text!r} is not like zip=string.", param_hint="--type")
    return name, dtype
