"""Where tasks run. Each executor has a module here, and a line in `_EXECUTORS`."""

from importlib import import_module
from typing import Any

from tensorwell._core.support.names import suggest
from tensorwell._loader.executors.base import Executor
from tensorwell.errors import SchemaError

__all__ = ["Executor", "executor_named"]

_EXECUTORS = {"thread": "ThreadExecutor", "process": "ProcessExecutor", "ray": "RayExecutor"}


def executor_named(name: Any) -> type[Executor]:
    if not isinstance(name, str) or name not in _EXECUTORS:
        raise SchemaError(f"No executor is named {name!r}; {suggest(name, _EXECUTORS)}")
    executor: type[Executor] = getattr(import_module(f"{__name__}.{name}"), _EXECUTORS[name])
    return executor
