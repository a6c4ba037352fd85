"""What `import tensorwell` gives, and what it leaves unimported."""

import subprocess
import sys
import tomllib
from pathlib import Path

import tensorwell as tw

NAMES = """
BlockShuffle Commit CommitUnknownError ConflictError CorruptionError Database Dataset ExpiredError
Field Filter FormatError Loader MissingExtraError NotFoundError Ragged ReadOnlyError SchemaError
Source StateError StorageError Tensor TensorwellError View WorkerError Workspace concat dataset
export kernel mix open
"""
PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


def test_the_public_names_are_pinned():
    assert tw.__all__ == NAMES.split()
    assert all(getattr(tw, name).__doc__ for name in tw.__all__)


def test_importing_loads_no_optional_package():
    program = """
import sys, numpy
before = set(sys.modules)
from tensorwell import *
print(*{name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert set(loaded) <= {"numpy", "tensorwell", "xxhash"}


def test_the_extra_all_holds_every_other():
    extras = PROJECT["optional-dependencies"]
    (everything,) = extras["all"]
    listed = everything.removeprefix("tensorwell[").removesuffix("]").split(",")
    assert set(listed) == extras.keys() - {"all"}


def test_public_modules_need_no_import_of_their_own():
    program = "import tensorwell as tw; print(tw.catalog.load.__name__, hasattr(tw, 'other'))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "load False\n"
