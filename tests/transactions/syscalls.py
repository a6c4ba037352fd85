"""Watches the calls by which this process changes files."""

import os
from contextlib import ExitStack, contextmanager
from unittest import mock

_CHANGES = ("open", "write", "fsync", "link", "replace", "unlink", "mkdir")


@contextmanager
def watching(before, after=lambda name, *paths: None):
    """Calls `before(name, *paths)`, then the real function, then `after` likewise."""
    opened = {}

    def wrap(name, real):
        def call(first, *rest, **options):
            paths = [opened.get(first, first), *(rest[:1] if name in ("link", "replace") else ())]
            is_change = name != "open" or rest[0] & os.O_CREAT
            if is_change:
                before(name, *paths)
            result = real(first, *rest, **options)
            if name == "open":
                opened[result] = first
            if is_change:
                after(name, *paths)
            return result

        return call

    with ExitStack() as stack:
        for name in _CHANGES:
            stack.enter_context(mock.patch.object(os, name, wrap(name, getattr(os, name))))
        # On macOS this takes the place of fsync.
        stack.enter_context(mock.patch("fcntl.F_FULLFSYNC", None, create=True))
        yield
