"""Keys and hashes that are the same on every machine and under every NumPy."""

from hashlib import blake2b
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorwell._core.values.dtypes import Array

Words: TypeAlias = NDArray[np.uint64]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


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
