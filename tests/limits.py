"""Shrinks the product's internal sizes and pauses, so that small tests cross its boundaries.

A constant is found by its name alone, so the code around it is free to move.
"""

import re
from functools import cache
from importlib import import_module
from pathlib import Path

import tensorwell as tw

_SOURCE = Path(tw.__file__).parent


@cache
def _modules_with(name):
    paths = (p for p in _SOURCE.rglob("*.py") if re.search(rf"\b{name}\b", p.read_text()))
    names = (".".join(p.relative_to(_SOURCE.parent).with_suffix("").parts) for p in paths)
    modules = (import_module(dotted.removesuffix(".__init__")) for dotted in names)
    return [module for module in modules if hasattr(module, name)]


def set_limits(monkeypatch, **values):
    for name, value in values.items():
        assert _modules_with(name), f"the product has no constant {name}"
        for module in _modules_with(name):
            monkeypatch.setattr(module, name, value)
