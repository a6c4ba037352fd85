"""What the caller asked of a format."""

import os
from dataclasses import dataclass

from tensorwell._sources.picking import Picker
from tensorwell.errors import SchemaError


@dataclass(frozen=True)
class Request:
    """What the caller asked for. Only a format whose files hold choices needs more than `paths`.

    `paths` are absolute, and exist, unless they are URLs. `fields` picks from a list of names,
    within the workspace `split` if that is given.
    """

    paths: tuple[str, ...]
    along: str | None = None
    fields: Picker | None = None
    split: str | None = None

    @property
    def stem(self) -> str:
        """The name for an array that has none of its own."""
        return os.path.splitext(os.path.basename(self.paths[0]))[0]

    def only_path(self, kind: str) -> str:
        if len(self.paths) > 1:
            raise SchemaError(
                f"{len(self.paths)} paths were given, but {kind} is opened one at a time; "
                "join datasets with tw.concat, or ingest them in turn."
            )
        return self.paths[0]
