"""`tensorwell preview`."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np
import typer

import tensorwell as tw
from tensorwell._cli.contact_sheet import contact_sheet, is_picture_shape, sheet_size, thumbnail
from tensorwell._cli.opening import member, pinned, walk
from tensorwell._cli.options import At, Db, Json
from tensorwell._cli.terminal import answer, counted, progress, safe
from tensorwell._cli.values import brief, rows_of

_LABEL_NAMES = ("label", "labels", "class", "target", "y", "path")


def preview(
    database: Db,
    path: Annotated[
        str | None,
        typer.Argument(metavar="PATH", help="The image tensor, or a workspace that holds one."),
    ] = None,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="The PNG file to write.")
    ] = "preview.png",
    count: Annotated[int, typer.Option("--rows", "-n", min=1, help="How many rows.")] = 40,
    start: Annotated[int, typer.Option(min=0, help="The first row to choose from.")] = 0,
    random: Annotated[bool, typer.Option("--random", help="Choose rows at random.")] = False,
    seed: Annotated[int, typer.Option(min=0, help="The seed for --random.")] = 0,
    label: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The tensor for the captions, if it is not label."),
    ] = None,
    size: Annotated[int, typer.Option(min=32, help="The side of each tile, in pixels.")] = 112,
    columns: Annotated[int | None, typer.Option(min=1, help="Tiles in each line.")] = None,
    at: At = None,
    as_json: Json = False,
) -> None:
    """Write image rows, with their positions and labels, as a PNG contact sheet."""
    if not output.lower().endswith(".png"):
        raise typer.BadParameter(f"{output!r} does not end in .png.", param_hint="--output")
    with pinned(database, at) as db, progress("Drawing") as advance:
        name = _image_path(db, (path or "").strip("/"))
        images, workspace = member(db, name), member(db, name.rpartition("/")[0])
        if (available := len(images) - start) <= 0:
            raise tw.SchemaError(f"{name!r} has {counted(len(images), 'row')}, so no row {start}.")
        count = min(count, available)
        columns = columns or min(count, math.ceil(math.sqrt(count * 1.6)))
        sheet_size(count, columns, size)
        rng = np.random.default_rng(seed)
        rows = start + (
            np.sort(rng.choice(available, count, False)) if random else np.arange(count)
        )
        labels = _captions(workspace, images, label, rows)
        tiles = []
        for row, caption in zip(rows.tolist(), labels, strict=True):
            tiles.append((thumbnail(rows_of(images[row : row + 1])[0], size), f"#{row}", caption))
            advance(len(tiles), count)
        title = f"{name}: {count:,} of {counted(len(images), 'row')}, at version {db.version}"
        contact_sheet(safe(title), tiles, columns, size).save(output, "PNG")
    data = {"output": output, "tensor": name, "rows": rows, "labels": labels}
    answer(as_json, data, f"Wrote {counted(count, 'row')} of {name!r} to {output}.")


def _holds_pictures(tensor: "tw.Tensor") -> bool:
    numeric = tensor.dtype.kind in "biuf" or tensor.dtype.name == "bfloat16"
    return numeric and is_picture_shape(tensor.shape[1:])


def _image_path(db: "tw.Database", path: str) -> str:
    """`path` if it is a tensor; else the likeliest image tensor under it."""
    found = member(db, path)
    if isinstance(found, tw.Tensor):
        candidates = {path: found}
    else:
        places = walk(found, f"{path}/" if path else "")
        candidates = {at + name: t for at, inner in places for name, t in inner.tensors.items()}

    def likelihood(name: str) -> tuple[bool, bool, int]:
        tensor = candidates[name]
        return tensor.codec in ("png", "jpeg"), "image" in name.lower(), len(tensor)

    pictures = [name for name, tensor in candidates.items() if _holds_pictures(tensor)]
    if not pictures:
        raise tw.SchemaError(
            f"{repr(path) if path else 'The database'} holds no images; a preview needs rows of "
            "numbers in the shape (height, width) or (height, width, channels)."
        )
    return max(pictures, key=likelihood)


def _captions(
    workspace: "tw.Workspace", images: "tw.Tensor", name: str | None, rows: Any
) -> list[str]:
    beside = {n: t for n, t in workspace.tensors.items() if t.dims[:1] == images.dims[:1]}
    if name is not None and name not in beside:
        others = ", ".join(map(repr, list(beside)[:12]))
        raise tw.NotFoundError(f"No tensor {name!r} has the same rows as the images; {others} do.")
    name = name or next((usual for usual in _LABEL_NAMES if usual in beside), None)
    if name is None:
        return [""] * len(rows)
    classes = _classes(beside[name].attrs)
    if not classes and name in _LABEL_NAMES:
        classes = _classes(workspace.attrs)
    return [
        safe(brief(classes[int(v)] if isinstance(v, np.integer) and 0 <= v < len(classes) else v))
        for v in rows_of(beside[name][rows])
    ]


def _classes(attrs: Mapping[str, Any]) -> Sequence[Any]:
    classes: Any = attrs.get("classes")
    return list(classes) if isinstance(classes, list | tuple | np.ndarray) else ()
