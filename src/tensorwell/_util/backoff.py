"""Pauses between attempts."""

import random
import time

# Its own generator: the user's seeded one must not move, nor make rivals pause alike.
_jitter = random.SystemRandom()


def back_off(failures: int, first: float, longest: float, *, least_share: float = 0.0) -> None:
    """Sleep for a random share of a limit, which doubles from `first` to `longest` seconds."""
    limit = min(first * 2 ** min(failures, 16), longest)
    time.sleep(limit * _jitter.uniform(least_share, 1))
