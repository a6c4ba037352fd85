"""Pickles that carry lambdas, and the functions of a notebook or a main script."""

import io
import marshal
import pickle
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import CodeType
from typing import Any

from tensorwell._util.extras import require

_GENERATOR_MODULES = {"Random": "random", "RandomState": "numpy.random"}


class UserFunction:
    """Lets plain `pickle` carry a lambda or a local function, where cloudpickle is installed."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.call = function

    def __reduce__(self) -> tuple[Any, ...]:
        if "<" in getattr(self.call, "__qualname__", "") and find_spec("cloudpickle"):
            return pickle.loads, (dumps(self),)
        return UserFunction, (self.call,)


def cloudpickle() -> Any:
    return require("cloudpickle", "process", "Sending a dataset to another process")


def _global_generator(module: str) -> object:
    return import_module(module).random.__self__


@cache
def _pickler_class() -> Any:
    class Pickler(cloudpickle().Pickler):  # type: ignore[misc]
        def reducer_override(self, value: object) -> Any:
            if isinstance(value, UserFunction):
                return UserFunction, (value.call,)
            # cloudpickle drops the file names of code, and with them the lines of a traceback.
            if isinstance(value, CodeType):
                return marshal.loads, (marshal.dumps(value),)
            # `from random import random` holds the global generator. As a copy, it would give
            # every worker the same draws.
            module = _GENERATOR_MODULES.get(type(value).__name__, "")
            if module in sys.modules and value is _global_generator(module):
                return _global_generator, (module,)
            return super().reducer_override(value)

    return Pickler


def dumps(value: object, buffers: list[pickle.PickleBuffer] | None = None) -> bytes:
    """With `buffers`, arrays' bytes are added to that list instead of being copied."""
    pickled = io.BytesIO()
    callback = None if buffers is None else buffers.append
    _pickler_class()(pickled, protocol=5, buffer_callback=callback).dump(value)
    return pickled.getvalue()
