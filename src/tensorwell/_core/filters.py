"""Filter expressions: values that say which rows are wanted. The database evaluates them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from tensorwell.errors import SchemaError


class _AmbiguousError(SchemaError, TypeError):
    """NumPy raises ValueError for this mistake and other libraries TypeError."""


class Filter:
    """A condition on rank-1 tensors of one dimension. Join filters with `&`, `|`, `^` and `~`."""

    __array_ufunc__ = None

    def __and__(self, other: "Filter") -> "Filter":
        return self._join("&", other)

    def __or__(self, other: "Filter") -> "Filter":
        return self._join("|", other)

    def __xor__(self, other: "Filter") -> "Filter":
        return self._join("^", other)

    def __invert__(self) -> "Filter":
        return Not(self)

    def __bool__(self) -> NoReturn:
        raise _AmbiguousError(
            "A filter has no single truth value; join filters with &, | and ~ instead of and, or "
            "and not, put each comparison in brackets, and write a < x < b as (a < x) & (x < b)."
        )

    def _join(self, symbol: str, other: "Filter") -> "Filter":
        if not isinstance(other, Filter):
            raise _AmbiguousError(
                f"A filter cannot be joined by {symbol} to a {type(other).__name__}; put each "
                "comparison in brackets, as in (a > 1) & (b < 2)."
            )
        # Flat, so that a chain of thousands of terms needs no recursion.
        terms = [
            term
            for side in (self, other)
            for term in (side.terms if isinstance(side, Join) and side.symbol == symbol else [side])
        ]
        return Join(symbol, tuple(terms))

    def conditions(self) -> Iterator["Condition"]:
        """The leaves of the expression."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Condition(Filter):
    """`tensor symbol operand`, where `symbol` is a comparison, "isin" or "is_null"."""

    tensor: Any
    symbol: str
    operand: Any = None

    def conditions(self) -> Iterator["Condition"]:
        yield self


@dataclass(frozen=True, eq=False)
class Join(Filter):
    symbol: str
    terms: tuple[Filter, ...]

    def conditions(self) -> Iterator[Condition]:
        for term in self.terms:
            yield from term.conditions()


@dataclass(frozen=True, eq=False)
class Not(Filter):
    term: Filter

    def conditions(self) -> Iterator[Condition]:
        return self.term.conditions()
