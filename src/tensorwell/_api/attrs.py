"""The attributes of a workspace or tensor."""

from collections.abc import ItemsView, Iterator, Mapping, MutableMapping, ValuesView
from typing import Any

from tensorwell._db.commit.reading import SnapshotReader
from tensorwell._db.commit.transaction import Transaction
from tensorwell._db.scope.scope import Scope
from tensorwell._db.state.attrs import decode_attr, encode_attr, too_large
from tensorwell._db.state.footprint import About
from tensorwell._db.state.ops import SetAttr
from tensorwell._model.limits import MAX_ATTRS_BYTES, MAX_NAME_LENGTH
from tensorwell._util.arguments import suggest
from tensorwell.errors import NotFoundError, SchemaError

_REQUIRED: Any = object()


class Attrs(MutableMapping[str, Any]):
    """Small values by name: JSON's types, bytes and NumPy arrays. A read gives a copy.

    Each method is one read of one version, or one write.
    """

    def __init__(self, scope: Scope, uid: str) -> None:
        self._scope = scope
        self._uid = uid

    def _text(self, reading: SnapshotReader, name: str) -> str:
        reading.note(About.ATTR, self._uid, name)
        attrs: Mapping[str, str] = reading.node(self._uid).attrs
        if name not in attrs:
            owner = reading.describe(self._uid)
            raise NotFoundError(
                f"There is no attribute {name!r} of {owner}; {suggest(name, attrs)}"
            )
        return attrs[name]

    def _all(self) -> Mapping[str, str]:
        def look(reading: SnapshotReader) -> Any:
            reading.note(About.ATTRS, self._uid)
            return reading.node(self._uid).attrs

        attrs: Mapping[str, str] = self._scope.read(look)
        return attrs

    def _decoded(self) -> dict[str, Any]:
        return {name: decode_attr(text) for name, text in self._all().items()}

    def __getitem__(self, name: str) -> Any:
        return decode_attr(self._scope.read(lambda reading: self._text(reading, name)))

    def __iter__(self) -> Iterator[str]:
        return iter(self._all())

    def __len__(self) -> int:
        return len(self._all())

    def items(self) -> ItemsView[str, Any]:
        return self._decoded().items()

    def values(self) -> ValuesView[Any]:
        return self._decoded().values()

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def update(self, other: Any = (), /, **more: Any) -> None:
        """Set several attributes in one commit."""
        values = dict(other, **more)

        def change(transaction: Transaction) -> None:
            for name, value in values.items():
                self._set(transaction, name, value)

        self._scope.write(change)

    def _set(self, transaction: Transaction, name: Any, value: Any) -> None:
        attrs, owner = transaction.node(self._uid).attrs, transaction.describe(self._uid)
        try:
            if not isinstance(name, str) or len(name) > MAX_NAME_LENGTH:
                raise SchemaError(f"its name must be a str of up to {MAX_NAME_LENGTH} characters")
            text = encode_attr(value)
            if sum(len(k) + len(v) for k, v in {**attrs, name: text}.items()) > MAX_ATTRS_BYTES:
                raise too_large()
        except ValueError as error:
            problem = str(error).rstrip(".")
            raise SchemaError(f"Cannot set attribute {name!r:.80} of {owner}: {problem}.") from None
        transaction.apply(SetAttr(self._uid, str(name), text), f"set attribute {name!r} of {owner}")

    def __delitem__(self, name: str) -> None:
        def change(transaction: Transaction) -> None:
            self._text(transaction, name)
            what = f"delete attribute {name!r} of {transaction.describe(self._uid)}"
            transaction.apply(SetAttr(self._uid, name, None), what)

        self._scope.write(change)

    # The inherited methods read and then write, so each is given a transaction to do that in.

    def setdefault(self, name: str, default: Any = None, /) -> Any:
        """The attribute, which is first set if it is missing. Of rivals, all get one value."""
        return self._scope.write(lambda _: MutableMapping.setdefault(self, name, default))

    def pop(self, name: str, /, default: Any = _REQUIRED) -> Any:
        """Remove the attribute and return it. Of rivals, only one gets it."""
        rest = () if default is _REQUIRED else (default,)
        return self._scope.write(lambda _: MutableMapping.pop(self, name, *rest))

    def popitem(self) -> tuple[str, Any]:
        return self._scope.write(lambda _: MutableMapping.popitem(self))

    def clear(self) -> None:
        self._scope.write(lambda _: MutableMapping.clear(self))

    def __repr__(self) -> str:
        return repr(self._decoded())
