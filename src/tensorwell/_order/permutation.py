"""Keys, hashes and permutations that are the same on every machine and under every NumPy."""

from functools import lru_cache
from hashlib import blake2b, shake_128
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorwell._kernel import permute
from tensorwell._util.arrays import Array, Ints

Words: TypeAlias = NDArray[np.uint64]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
# Below this, a Feistel network's grid is too small for all orders to be equally likely.
_SMALLEST_NETWORK = 1024


def derive(key: bytes, *coordinates: int | str) -> bytes:
    """A 24-byte key that is unrelated to `key`, and to that of any other coordinates."""
    return blake2b("/".join(map(str, coordinates)).encode(), key=key, digest_size=24).digest()


def word(key: bytes) -> np.uint64:
    return np.uint64(int.from_bytes(key[:8], "little"))


def scramble(values: Array, key: bytes) -> Words:
    """A keyed 64-bit hash of each 64-bit integer, by SplitMix64's finaliser."""
    mixed: Words = values.view(np.uint64) * _GOLDEN + word(key)
    mixed = (mixed ^ mixed >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ mixed >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return mixed ^ mixed >> np.uint64(31)


def fractions_of(words: Words) -> NDArray[np.float64]:
    """Each hash as a number from 0 up to, but short of, 1."""
    return (words >> np.uint64(11)).astype(np.float64) * 2.0**-53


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
