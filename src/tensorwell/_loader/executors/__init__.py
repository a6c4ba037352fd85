"""Where tasks run. Each executor has a line in `_EXECUTORS`."""

from importlib import import_module
from typing import Any

from tensorwell._loader.executors.base import Executor
from tensorwell._util.arguments import suggest
from tensorwell.errors import SchemaError

__all__ = ["Executor", "executor_named"]

_EXECUTORS = {
    "thread": ("base", "ThreadExecutor"),
    "process": ("process", "ProcessExecutor"),
    "ray": ("ray", "RayExecutor"),
}


def executor_named(name: Any) -> type[Executor]:
    if not isinstance(name, str) or name not in _EXECUTORS:
        raise SchemaError(f"No executor is named {name!r}; {suggest(name, _EXECUTORS)}")
    module, class_name = _EXECUTORS[name]
    executor: type[Executor] = getattr(import_module(f"{__name__}.{module}"), class_name)
    return executor
