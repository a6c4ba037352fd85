"""Names from data as a format can spell them, so that none leads elsewhere or meets another."""

import re
import unicodedata
from collections.abc import Callable
from pathlib import Path

from tensorwell.errors import SchemaError

# What no format takes within one step of a path.
_STRUCTURE = r"[/\x00\ud800-\udfff]|^\.(?=\.?$)"
IN_HDF5 = re.compile(_STRUCTURE)
IN_ZARR = re.compile(rf"{_STRUCTURE}|[\x01-\x1f]")
IN_ARCHIVE = re.compile(rf"{_STRUCTURE}|[\x01-\x1f\\]")
IN_FOLDER = re.compile(rf"{IN_ARCHIVE.pattern}|^\.")
# Readers of Parquet pass over "_name", and take "key=value" for a partition.
IN_PARQUET_FOLDER = re.compile(rf"{IN_FOLDER.pattern}|^_|=")
_LONGEST_FILE_NAME = 240


def spelled(name: str, unfit: re.Pattern[str]) -> str:
    def escape(found: re.Match[str]) -> str:
        return "".join(f"%{byte:02X}" for byte in found[0].encode(errors="surrogatepass"))

    return unfit.sub(escape, name) or "%"


class Paths:
    """Gives each workspace and tensor a path of its own, under its true name where that can be.

    `folder` is where they will be files, if they will.
    """

    def __init__(self, unfit: re.Pattern[str], folder: Path | None = None) -> None:
        self._unfit, self._on_disk = unfit, folder is not None
        self._fold: Callable[[str], str] = _caseless if folder and _ignores_case(folder) else str
        self._taken: set[str] = set()
        self._workspaces: dict[tuple[str, ...], str] = {(): ""}
        self.true_steps: dict[str, list[str]] = {}
        """For each path given out, the names that it stands for."""
        self._tensors: set[tuple[str, ...]] = set()

    @property
    def respelled(self) -> dict[str, list[str]]:
        return {p: steps for p, steps in self.true_steps.items() if p.split("/") != steps}

    def workspace(self, place: str) -> str:
        steps = _steps(place)
        for depth in range(1, len(steps) + 1):
            if steps[:depth] not in self._workspaces:
                self._workspaces[steps[:depth]] = self._claim(steps[:depth], "")
        return self._workspaces[steps]

    def tensor(self, place: str, name: str, ending: str = "") -> str:
        """The path without its `ending`."""
        self.workspace(place)
        if (steps := (*_steps(place), name)) in self._tensors:
            raise SchemaError(f"Two tensors are named {name!r}; choose one with along=.")
        self._tensors.add(steps)
        return self._claim(steps, ending)

    def _claim(self, steps: tuple[str, ...], ending: str) -> str:
        name = spelled(steps[-1], self._unfit)
        if self._on_disk:
            name = name.encode()[:_LONGEST_FILE_NAME].decode(errors="ignore")
        path = wanted = f"{parent}/{name}" if (parent := self._workspaces[steps[:-1]]) else name
        while self._fold(path + ending) in self._taken:
            path = f"{wanted}~{len(self._taken)}" if path == wanted else f"{path}~"
        self._taken.add(self._fold(path + ending))
        if ending or path not in self.true_steps:
            self.true_steps[path] = list(steps)
        return path


def _steps(place: str) -> tuple[str, ...]:
    return tuple(place.split("/")) if place else ()


def _caseless(path: str) -> str:
    return unicodedata.normalize("NFD", path).casefold()


def _ignores_case(folder: Path) -> bool:
    return folder.with_name(folder.name.swapcase()).exists()
