"""Keyed permutations of `range(size)`, computed for the positions asked about."""

from functools import lru_cache
from hashlib import shake_128

import numpy as np

from tensorwell._core.values.dtypes import Ints
from tensorwell._kernel import permute
from tensorwell._order.hashing import derive, scramble

# Below this, a Feistel network's grid is too small for all orders to be equally likely.
_SMALLEST_NETWORK = 1024


@lru_cache(maxsize=64)
def _sorted_by_hash(size: int, key: bytes) -> Ints:
    hashes = np.frombuffer(shake_128(key).digest(8 * size), "<u8")
    return hashes.argsort(kind="stable").astype(np.int64)


def permuted(places: Ints, size: int, key: bytes) -> Ints:
    """What the permutation that `key` picks puts at each place."""
    if size < _SMALLEST_NETWORK:
        return _sorted_by_hash(size, key).take(places)
    images = places.copy()
    permute(images, size, key)
    return images


def permuted_each(places: Ints, size: int, key: bytes, members: Ints) -> Ints:
    """As `permuted`, with each place under its own member of a family of permutations.

    A member turns the places by its own amount before each of two shared permutations, so any
    number of members costs two calls.
    """
    for step in range(2):
        step_key = derive(key, step)
        turns = (scramble(members, step_key) % np.uint64(size)).astype(np.int64)
        places = permuted((places + turns) % size, size, step_key)
    return places
