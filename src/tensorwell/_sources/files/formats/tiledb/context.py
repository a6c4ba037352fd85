"""The TileDB library and this process's context."""

import os
from functools import cache
from typing import Any

from tensorwell._core.support.extras import require

_READ_BUFFER = 8 << 20


def library() -> Any:
    return require("tiledb", "tiledb", "A TileDB array")


def context() -> Any:
    return _lasting_context(os.getpid(), _READ_BUFFER)


@cache
def _lasting_context(process: int, buffer: int) -> Any:
    """One per process, never freed: a context owns threads, which can outlast a query."""
    return library().Ctx({"py.init_buffer_bytes": str(buffer), "config.logging_level": "0"})
