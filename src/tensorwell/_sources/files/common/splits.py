"""The words with which people mark training and held-out data."""

import re

_SPLITS = {
    "train": "train",
    "training": "train",
    "test": "test",
    "testing": "test",
    "t10k": "test",
    "val": "val",
    "valid": "valid",
    "validation": "validation",
    "dev": "dev",
    "eval": "eval",
}
_WORD = re.compile(rf"(?:^|[-_./ ])({'|'.join(_SPLITS)})(?:$|[-_./ ])", re.IGNORECASE)


def is_split(name: str) -> bool:
    return name.lower() in _SPLITS


def split_of(name: str) -> tuple[str, str]:
    """The split that `name` mentions, or "", and the name without it: "x_train" is train's "x"."""
    found = _WORD.search(name)
    if found is None:
        return "", name
    rest = "_".join(filter(None, [name[: found.start()], name[found.end() :]]))
    return _SPLITS[found[1].lower()], rest or "data"
