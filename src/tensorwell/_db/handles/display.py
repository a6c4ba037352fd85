"""Workspaces, views and tensors as text and as HTML. Users' text is always escaped."""

from collections.abc import Iterator
from itertools import islice

from tensorwell._db.query.views import Cut
from tensorwell._db.state.snapshot import TensorNode, WorkspaceNode

_MOST_ROWS = 100
_MOST_CHARACTERS = 80
Row = tuple[str, str, str]


def _plain(text: str) -> str:
    """Shortened, with anything that a terminal would act on spelled out."""
    short = text if len(text) <= _MOST_CHARACTERS else text[: _MOST_CHARACTERS - 3] + "..."
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in short)


class Summary:
    def __init__(self, noun: str, cut: Cut, uid: str) -> None:
        snapshot = cut.reading.snapshot
        self._cut, self._node = cut, snapshot.nodes[uid]
        name = snapshot.path(uid) or cut.reading.connection.store.location
        self._title = f"{noun} '{_plain(name)}' at version {snapshot.version}"

    def _length(self, axis: str | int | None) -> int:
        pick = self._cut.picks.get(axis) if isinstance(axis, str) else None
        return len(self._cut.reading.snapshot.ids(axis) if pick is None else pick)

    def _tensor_row(self, tensor: TensorNode) -> Row:
        nodes, spec = self._cut.reading.snapshot.nodes, tensor.spec
        axes = [
            f"{_plain(nodes[axis].name)}: {self._length(axis)}"
            if isinstance(axis, str)
            else str(axis)
            for axis in tensor.axes
        ]
        traits = {"sparse": spec.sparse, "nullable": spec.nullable, "indexed": tensor.indexed}
        traits[spec.codec] = spec.codec != "auto" and spec.codec != "none"
        details = ", ".join(
            [f"({', '.join(axes)})", *(name for name, has in traits.items() if has)]
        )
        return _plain(tensor.name), spec.dtype, details

    def _rows(self) -> Iterator[Row]:
        node, nodes = self._node, self._cut.reading.snapshot.nodes
        if isinstance(node, TensorNode):
            yield self._tensor_row(node)
        else:
            for name, uid in node.dimensions.items():
                fixed = ", fixed" if nodes[uid].fixed else ""
                yield _plain(name), "dimension", f"{self._length(uid)}{fixed}"
            for child in map(nodes.get, node.children.values()):
                if isinstance(child, WorkspaceNode):
                    yield f"{_plain(child.name)}/", "workspace", f"{len(child.children)} items"
                elif child:
                    yield self._tensor_row(child)
        for name in node.attrs:
            yield _plain(name), "attribute", ""

    def _shown(self) -> list[Row]:
        rows = list(islice(self._rows(), _MOST_ROWS + 1))
        return rows if len(rows) <= _MOST_ROWS else [*rows[:_MOST_ROWS], ("...", "", "")]

    def text(self) -> str:
        rows = self._shown()
        first, second = (max((len(row[i]) for row in rows), default=0) for i in (0, 1))
        lines = [f"  {a:<{first}}  {b:<{second}}  {c}".rstrip() for a, b, c in rows]
        return "\n".join([self._title, *lines])

    def html(self) -> str:
        from html import escape

        cell = '<td style="text-align:left">{}</td>'.format
        body = "".join(f"<tr>{''.join(cell(escape(t)) for t in row)}</tr>" for row in self._shown())
        # Notebooks would otherwise typeset text between dollar signs.
        return (
            '<table class="tex2jax_ignore mathjax_ignore"><caption style="text-align:left">'
            f"{escape(self._title)}</caption>{body}</table>"
        )
