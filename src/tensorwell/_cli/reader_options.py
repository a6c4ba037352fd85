"""The options of the file formats, as flags of the commands that read files."""

import inspect
from functools import wraps
from typing import Annotated, Any, NamedTuple

import typer

from tensorwell._cli.options import Command


class Flag(NamedTuple):
    flag: str
    type: Any
    value_name: str | None
    help: str


_ANY, _TEXT, _IMAGES = "Reading files", "Reading CSV, TSV and JSON Lines", "Reading image folders"
#: By the panel of the help, and then by the option's name in Python.
READER_OPTIONS: dict[str, dict[str, Flag]] = {
    _ANY: {
        "format": Flag("--format", str, "NAME", "The format, if the name and content do not tell."),
        "split": Flag("--split", str, "NAME", "Only this split or group, such as train."),
        "name": Flag("--name", str, "NAME", "The name for a lone array, such as a .npy file's."),
        "like": Flag(
            "--like", str, "NAME", "Of arrays of several lengths, the one whose rows count."
        ),
        "int96": Flag("--int96", str, "UNIT", "The unit for Parquet's INT96 times."),
        "item_masks": Flag(
            "--item-mask",
            list[str],
            "NAME",
            "Mark the null items of this column's lists.",
        ),
        "partition_root": Flag(
            "--partition-root",
            str,
            "FOLDER",
            "Below it, folders such as year=2024 become fields.",
        ),
        "sparse": Flag("--sparse", bool, None, "Store a loom file's matrices as sparse."),
        "cells": Flag("--cells", bool, None, "Read a sparse TileDB array as a table of its cells."),
    },
    _TEXT: {
        "types": Flag("--type", list[str], "NAME=DTYPE", "A column's type. May be repeated."),
        "missing": Flag("--missing", list[str], "TEXT", "A cell that means null. May be repeated."),
        "dates": Flag("--dates", str, "ORDER", "day-first, month-first or year-first."),
        "decimal": Flag("--decimal", str, "MARK", "The decimal mark: a point or a comma."),
        "delimiter": Flag("--delimiter", str, "MARK", "One character, or tab or space."),
        "quote": Flag("--quote", str, "MARK", "The quote mark, or none."),
        "encoding": Flag("--encoding", str, "NAME", "Such as cp1252 or cp932."),
        "skip_rows": Flag("--skip-rows", int, "N", "The lines above the header."),
        "header_rows": Flag("--header-rows", int, "N", "0 if there is no header; 2 to skip units."),
        "skip_footer": Flag("--skip-footer", int, "N", "The lines of totals or notes at the end."),
        "pad_rows": Flag("--pad-rows", bool, None, "Fill out short rows with nulls."),
    },
    _IMAGES: {
        "channels": Flag("--channels", int, "N", "1 for grey, 3 for colour; 2 or 4 with alpha."),
        "classes": Flag("--class", list[str], "NAME", "Repeat it to number the classes yourself."),
        "skip_damaged": Flag("--skip-damaged", bool, None, "Leave out images that cannot be read."),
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
