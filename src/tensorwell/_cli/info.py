"""`tensorwell info`."""

from collections.abc import Iterator
from typing import Annotated, Any

import typer
from rich.text import Text

import tensorwell as tw
from tensorwell._cli.opening import At, Db, Json, member, pinned
from tensorwell._cli.terminal import aligned, answer, size_text, styled, tree_marks
from tensorwell._cli.values import brief


def info(
    database: Db,
    path: Annotated[
        str | None, typer.Argument(metavar="PATH", help="Only this workspace or tensor.")
    ] = None,
    at: At = None,
    as_json: Json = False,
) -> None:
    """Show the workspaces and tensors, with their shapes, dtypes and stored sizes."""
    with pinned(database, at) as db:
        found = member(db, path)
        is_tensor = isinstance(found, tw.Tensor)
        facts = _tensor_facts(found) if is_tensor else _workspace_facts(found)
        title = styled(database + (f"  {path}" if path else ""), "bold")
        summary = f"  version {db.version}, {size_text(facts['stored_bytes'])}"
        if is_tensor:
            lines = [*aligned([_tensor_row("", found.name, facts)]), *_attr_lines("", facts)]
        else:
            lines = _tree(facts)
        answer(as_json, {"version": db.version, **facts}, title + styled(summary), *lines)


def _tensor_facts(tensor: "tw.Tensor") -> dict[str, Any]:
    return {
        "dtype": tw.Field(tensor.dtype).type_name,
        "shape": tensor.shape,
        "dims": tensor.dims,
        "codec": tensor.codec,
        "sparse": tensor.sparse,
        "nullable": tensor.nullable,
        "stored_bytes": tensor.stored_bytes,
        "attrs": dict(tensor.attrs),
    }


def _workspace_facts(workspace: "tw.Workspace") -> dict[str, Any]:
    tensors = {name: _tensor_facts(tensor) for name, tensor in workspace.tensors.items()}
    inner = {name: _workspace_facts(inner) for name, inner in workspace.workspaces.items()}
    return {
        "stored_bytes": sum(
            facts["stored_bytes"] for facts in [*tensors.values(), *inner.values()]
        ),
        "dimensions": dict(workspace.dimensions),
        "attrs": dict(workspace.attrs),
        "tensors": tensors,
        "workspaces": inner,
    }


def _tree(facts: dict[str, Any]) -> list[Text]:
    entries = list(_entries(facts, ""))
    table = iter(aligned([entry for entry in entries if isinstance(entry, list)], right=[3]))
    lines = [next(table) if isinstance(entry, list) else entry for entry in entries]
    return lines or [styled("(empty)", "dim")]


def _entries(facts: dict[str, Any], indent: str) -> Iterator[Text | list[Text]]:
    """Free lines, and the tensors' rows, which are aligned across the whole tree."""
    branch, last_branch, trunk, no_trunk = tree_marks()
    members = [*facts["tensors"].items(), *facts["workspaces"].items()]
    beside = indent + (trunk if members else no_trunk)
    if lengths := [f"{name} = {length:,}" for name, length in facts["dimensions"].items()]:
        yield styled(beside, "dim") + styled(", ".join(lengths), "cyan")
    yield from _attr_lines(beside, facts)
    for index, (name, inner) in enumerate(members, 1):
        mark, below = (last_branch, no_trunk) if index == len(members) else (branch, trunk)
        if "dtype" in inner:
            yield _tensor_row(indent + mark, name, inner)
        else:
            summary = f"  {size_text(inner['stored_bytes'])}"
            yield Text.assemble(
                styled(indent + mark, "dim"),
                styled(f"{name}/", "bold blue"),
                styled(summary, "dim"),
            )
            yield from _entries(inner, indent + below)


def _attr_lines(indent: str, facts: dict[str, Any]) -> list[Text]:
    return [
        styled(f"{indent}{key}: {brief(value)}", "dim") for key, value in facts["attrs"].items()
    ]


def _tensor_row(mark: str, name: str, facts: dict[str, Any]) -> list[Text]:
    sizes = (
        "ragged" if dim is None else f"{dim}={size}" if isinstance(dim, str) else str(size)
        for dim, size in zip(facts["dims"], facts["shape"], strict=True)
    )
    notes = [flag for flag in ("sparse", "nullable") if facts[flag]]
    notes += [facts["codec"]] if facts["codec"] not in ("auto", "none") else []
    return [
        Text.assemble(styled(mark, "dim"), styled(name, "bold")),
        styled(facts["dtype"], "green"),
        styled(f"({', '.join(sizes)})"),
        styled(size_text(facts["stored_bytes"])),
        styled(", ".join(notes), "dim"),
    ]
