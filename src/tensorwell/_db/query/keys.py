"""Indexing keys. A key selects a block that has every axis, and then gives it NumPy's shape."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from tensorwell._model.positions import ALL, BadIndexError, Selector, as_selector
from tensorwell._util.arrays import Array, is_masked
from tensorwell.errors import SchemaError


class IndexKey:
    def __init__(self, key: Any, rank: int, *, orthogonal: bool, label: str) -> None:
        items = [
            item if item is None or item is ... else as_selector(item)
            for item in (key if isinstance(key, tuple) else (key,))
        ]
        given = sum(item is not None and item is not ... for item in items)
        ellipses = [index for index, item in enumerate(items) if item is ...]
        if given > rank or len(ellipses) > 1:
            problem = f"{given} indices" if given > rank else "more than one ellipsis"
            raise BadIndexError(f"{label} has {rank} axes, and cannot take {problem}.")
        lists = [index for index, item in enumerate(items) if _is_list(item)]
        if len(lists) > 1 and not orthogonal:
            raise BadIndexError(
                f"{label} was indexed with {len(lists)} lists, masks or filters; use "
                "tensor.oindex[...], which selects along each axis independently."
            )
        # As in NumPy, a list that stands apart from an int brings its axis to the front.
        advanced = [index for index, item in enumerate(items) if isinstance(item, int)] + lists
        self._list_first = (
            bool(lists) and not orthogonal and max(advanced) - min(advanced) >= len(advanced)
        )
        self.gives_scalar = not ellipses and all(isinstance(item, int) for item in items)
        cut = ellipses[0] if ellipses else len(items)
        self._items: list[Any] = [*items[:cut], *[ALL] * (rank - given), *items[cut + 1 :]]
        self.selectors: list[Selector] = [item for item in self._items if item is not None]

    @property
    def is_flat(self) -> bool:
        """Whether it only selects, and adds no axis."""
        return all(item is not None and getattr(item, "ndim", 1) == 1 for item in self._items)

    def _shapes(self, block: Sequence[int]) -> tuple[list[int], int | None, tuple[int, ...]]:
        """The block's shape without ints and with new axes; the axis to move; the final shape."""
        sizes, groups, moved = iter(block), list[tuple[int, ...]](), None
        for item in self._items:
            size = 1 if item is None else next(sizes)
            if self._list_first and _is_list(item):
                moved = len(groups)
            if not isinstance(item, int):
                groups.append(item.shape if getattr(item, "ndim", 1) > 1 else (size,))
        plain = list(map(prod, groups))
        if moved is not None:
            groups.insert(0, groups.pop(moved))
        return plain, moved, sum(groups, ())

    def shape_result(self, block: Array) -> Any:
        plain, moved, final = self._shapes(block.shape)
        if moved:
            block = rearranged(block, lambda a: np.moveaxis(a.reshape(plain), moved, 0).copy())
        if is_masked(block) or not block.flags.owndata or not block.flags.c_contiguous:
            block = block.reshape(final)
        elif block.shape != final:
            block.resize(final, refcheck=False)  # In place, so that the result owns its memory.
        return block[()] if self.gives_scalar and not final else block

    def shape_values(self, values: Array, block: Sequence[int]) -> Array:
        """Broadcast what is assigned, and undo `shape_result` on it. Copies nothing large."""
        plain, moved, final = self._shapes(block)

        def spread(array: Array) -> Array:
            while array.ndim > len(final) and array.shape[0] == 1:
                array = array[0, ...]
            try:
                array = np.broadcast_to(array, final)
            except ValueError:
                raise SchemaError(
                    f"values of the shape {values.shape} do not fit a selection of the shape "
                    f"{final}; give that shape, or one that broadcasts to it"
                ) from None
            if moved:
                fronted = [plain[moved], *plain[:moved], *plain[moved + 1 :]]
                array = np.moveaxis(array.reshape(fronted), 0, moved)
            return array.reshape(block)

        return rearranged(values, spread)


def _is_list(item: Any) -> bool:
    return not (item is None or item is ... or isinstance(item, int | slice))


def rearranged(array: Array, change: Callable[[Array], Array]) -> Array:
    """Apply a change of layout to an array and to its mask."""
    if not is_masked(array):
        return change(array)
    return np.ma.MaskedArray(change(np.asarray(array)), change(np.ma.getmaskarray(array)))
