"""`mix`: a concat with its own order, which interleaves the datasets in proportion."""

from collections.abc import Sequence
from math import fsum
from typing import Any

from tensorwell._core.support.arguments import proportions, whole_number
from tensorwell._dataset.node import Node
from tensorwell._dataset.recipes.concat import Concat, common_schema
from tensorwell._order.interleave import SMALLEST_SHARE, Interleaved, Pattern, slots_per_period
from tensorwell._order.orders import Order
from tensorwell._order.shuffler import Shuffler
from tensorwell.errors import SchemaError


class Mix(Concat):
    """`length` counts an epoch's places, while `read` takes rows of the datasets end to end."""

    recipe = "mix"

    def __init__(self, parts: Sequence[Node], pattern: Pattern, length: int | None) -> None:
        super().__init__(parts)
        if not all(part.length for part in parts):
            raise SchemaError(
                "mix cannot draw from an empty dataset; give it a weight of 0, or leave it out."
            )
        self._pattern, self._given_length = pattern, length
        sizes = [part.length for part in parts]
        self.length = pattern.natural_length(sizes) if length is None else length
        self.mixed = True

    @property
    def steady(self) -> bool:
        """Whether every epoch has the same rows, as it goes through each dataset whole."""
        quotas = self._pattern.quotas(self.length)
        return not any(n % part.length for n, part in zip(quotas, self.parents, strict=True))

    def order(self, shuffler: Shuffler) -> Order:
        orders = [part.order(shuffler.branch(n)) for n, part in enumerate(self.parents)]
        return Interleaved(
            self.length, self._pattern, orders, shuffler.key if shuffler.shuffle else None
        )

    def over(self, *parents: Node) -> Node:
        return Mix(parents, self._pattern, self._given_length)

    def describe(self) -> str:
        return f"mix({self._pattern.counts.tolist()}, length={self._given_length})"


def mix(parts: Sequence[Node], weights: Any, length: Any) -> Node:
    numbers = proportions(weights, "mix's weights")
    if len(numbers) != len(parts):
        raise SchemaError(
            f"mix has {len(parts)} datasets but {len(numbers)} weights; give one each."
        )
    common_schema(parts, "mix")
    total = fsum(numbers)  # `sum` rounds differently before Python 3.12.
    shares = [weight / total for weight in numbers if weight]
    if min(shares) < SMALLEST_SHARE:
        raise SchemaError(
            f"mix's weights {numbers} give a dataset under one row in {1 / SMALLEST_SHARE:,.0f}; "
            "raise its weight, or make it 0."
        )
    used = [part for part, weight in zip(parts, numbers, strict=True) if weight]
    length = None if length is None else whole_number(length, "mix's length")
    return Mix(used, Pattern(slots_per_period(shares)), length)
