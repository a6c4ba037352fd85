"""What the catalog knows about a dataset, and from its reader to one workspace for each split."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from tensorwell._api.database import Database
from tensorwell._dataset import Dataset, dataset
from tensorwell._model.field import Field
from tensorwell.errors import SchemaError

Reader: TypeAlias = Callable[..., Mapping[str, Any]]

SPLITS = ("train", "valid", "test")
_SCANNED_BYTES = 4 << 20


@dataclass(frozen=True)
class CatalogEntry:
    """`files` maps the names of the original files, which lie under `url`, to their SHA-256."""

    name: str
    read: Reader
    url: str | None = None
    files: Mapping[str, str | None] = field(default_factory=dict)
    num_classes: int | None = None
    maximum: float | None = None
    # The SHA-256 of other packings of the same files.
    repacked: tuple[str, ...] = ()
    # Other sets of files that the reader takes, for a URL that lacks `files`.
    unpacked: tuple[tuple[str, ...], ...] = ()
    # Whether the reader finds `files` itself when it is given no folder.
    bundled: bool = False


def fill(db: Database, entry: CatalogEntry, splits: Any) -> None:
    if not isinstance(splits, Mapping) or "train" not in splits or set(splits) - set(SPLITS):
        found = f"the keys {list(splits)}" if isinstance(splits, Mapping) else type(splits).__name__
        raise SchemaError(
            f"The reader of {entry.name!r} returned {found}; return a dict with 'train', and "
            "perhaps 'valid' and 'test'."
        )
    inputs, classes, maximum = None, 0, 1.0
    for split in SPLITS:
        if splits.get(split) is None and split != "train":
            continue
        what = f"The {split!r} split of {entry.name!r}"
        rows = _opened(splits[split], what)
        inputs = inputs or rows.schema["inputs"]
        if rows.schema["inputs"] != inputs:
            raise SchemaError(
                f"{what} has inputs of {rows.schema['inputs']}, but 'train' has {inputs}; give "
                "every split the same."
            )
        workspace = db.create_workspace(split)
        workspace.ingest(rows)
        classes = max(classes, _count_classes(workspace["label"][:], entry, what))
        maximum = max(maximum, _largest(workspace["inputs"]))
    db.attrs["num_classes"] = entry.num_classes or classes
    db.attrs["maximum"] = entry.maximum or maximum


def _opened(source: Any, what: str) -> Dataset:
    try:
        rows = dataset(source)
        rows.keep("inputs", "label", *rows._node.unreadable)
    except SchemaError as error:
        raise SchemaError(f"{what} must be rows of 'inputs' and 'label'. {error}") from None
    if "mask" in rows.schema:
        raise SchemaError(f"{what} has a field 'mask', which in a batch marks padding; rename it.")
    inputs, label = rows.schema["inputs"], rows.schema["label"]
    if inputs.row_bytes is None or inputs.nullable or inputs.dtype.kind not in "biufV":
        raise SchemaError(f"{what} has inputs of {inputs}; give real numbers of one shape.")
    if label != Field(label.dtype) or label.dtype.kind not in "iu":
        raise SchemaError(f"{what} has labels of {label}; give one integer for each row.")
    if not len(rows):
        raise SchemaError(f"{what} has no rows; give it some, or leave it out.")
    return rows


def _count_classes(labels: Any, entry: CatalogEntry, what: str) -> int:
    limit = entry.num_classes or np.iinfo(np.int32).max
    least, most = int(labels.min()), int(labels.max())
    if least < 0 or most >= limit:
        raise SchemaError(
            f"{what} has the label {least if least < 0 else most}; give labels from 0 to "
            f"{limit - 1}."
        )
    return most + 1


def _largest(inputs: Any) -> float:
    """The top of the range that images of this dtype use, or else the largest finite input."""
    if inputs.dtype in (np.uint8, np.uint16):
        return float(np.iinfo(inputs.dtype).max)
    step = max(1, _SCANNED_BYTES // max(1, inputs.field.row_bytes))
    parts = (inputs[row : row + step].astype(np.float64) for row in range(0, len(inputs), step))
    return max(float(part.max(where=np.isfinite(part), initial=0)) for part in parts)
