"""Whether two columns hold the same values."""

import numpy as np

from tensorwell._core.values.columns import Column, is_sparse, null_rows
from tensorwell._core.values.ragged import Ragged


def same_values(first: Column, second: Column) -> bool:
    """NaN equals NaN, NaT equals NaT, and a null equals a null. Dtypes may differ."""
    if isinstance(first, Ragged) or isinstance(second, Ragged):
        return (
            type(first) is type(second)
            and same_values(null_rows(first), null_rows(second))
            and same_values(first.shapes, second.shapes)
            and same_values(first.values, second.values)
        )
    if np.shape(first) != np.shape(second) or is_sparse(first) != is_sparse(second):
        return False
    if is_sparse(first):
        places = (first != second).nonzero()
        return not len(places[0]) or same_values(first[places], second[places])
    missing = np.ma.getmaskarray(first)
    ours, theirs = np.asarray(first), np.asarray(second)
    equal = (ours == theirs) | ((ours != ours) & (theirs != theirs))
    return bool((missing == np.ma.getmaskarray(second)).all() and (equal | missing).all())
