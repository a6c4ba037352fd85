"""A cached property that takes no lock.

Python 3.11's holds one lock for all instances while it computes, so a process that forks while
another thread reads would hang at its own first use. Threads that race here may each compute the
value, and all get the one that was stored first.
"""

from typing import TYPE_CHECKING

__all__ = ["cached_property"]

if TYPE_CHECKING:
    from functools import cached_property
else:

    class cached_property:
        def __init__(self, compute):
            self._compute = compute
            self.__doc__ = compute.__doc__

        def __set_name__(self, owner, name):
            self._name = name

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            return instance.__dict__.setdefault(self._name, self._compute(instance))
