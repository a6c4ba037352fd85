"""Attributes of other formats as attrs, and the note in which an export keeps what they cannot."""

import base64
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorwell._model.field import dtype_name, parse_dtype
from tensorwell.errors import SchemaError

#: The attribute, or Parquet metadata key, that holds the note as JSON.
NOTE = "tensorwell"
#: The file that holds the note in a folder of .npy files, if a name there needs one.
NOTE_FILE = ".tensorwell-names.json"


class _Dropped:
    pass


def plain_attrs(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    """Those of `attrs` that are JSON-like values or arrays. References are left out."""
    pairs = ((str(key), _plain(value)) for key, value in attrs.items())
    return {key: value for key, value in pairs if value is not _Dropped}


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "cmM" or (value.ndim and value.dtype.kind in "biuf"):
            try:
                return np.array(value, parse_dtype(value.dtype))
            except SchemaError:
                return _Dropped
        if value.dtype.names:
            records: Any = np.asarray(value)
            return plain_attrs({name: records[name] for name in value.dtype.names})
        value = value.tolist()
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, Mapping):
        return plain_attrs(value)
    if isinstance(value, list | tuple):
        items = [_plain(item) for item in value]
        return _Dropped if any(item is _Dropped for item in items) else items
    return value if value is None or isinstance(value, str | int | float) else _Dropped


def dump_note(note: Mapping[str, Any]) -> str:
    return json.dumps(_unmistakable(note), default=_encode)


def _unmistakable(value: Any) -> Any:
    """A dict goes as pairs if JSON would change a key, or `_decode` take one for its own."""
    if isinstance(value, list | tuple):
        return [_unmistakable(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    pairs = [(key, _unmistakable(item)) for key, item in value.items()]
    plain = all(isinstance(key, str) and key not in ("$array", "$bytes", "$dict") for key in value)
    return dict(pairs) if plain else {"$dict": pairs}


def load_note(text: str | bytes | None) -> dict[str, Any]:
    note: dict[str, Any] = json.loads(text or "{}", object_hook=_decode)
    return note


def _encode(value: Any) -> Any:
    if isinstance(value, bytes):
        return {"$bytes": base64.b64encode(value).decode()}
    array = np.asarray(value)
    if array.dtype.kind in "OSUT":
        if not isinstance(value, np.ndarray):
            raise TypeError(f"a {type(value).__name__} cannot be saved")
        return {"$array": "object", "shape": array.shape, "cells": array.reshape(-1).tolist()}
    data = array.astype(parse_dtype(array.dtype)).tobytes()
    return {"$array": dtype_name(array.dtype), "shape": array.shape, "cells": data}


def _decode(value: dict[str, Any]) -> Any:
    if set(value) == {"$dict"}:
        return dict(value["$dict"])
    if set(value) == {"$bytes"}:
        return base64.b64decode(value["$bytes"])
    if set(value) != {"$array", "shape", "cells"}:
        return value
    if value["$array"] == "object":
        return np.array(value["cells"], object).reshape(value["shape"])
    return (
        np.frombuffer(value["cells"], parse_dtype(value["$array"])).reshape(value["shape"]).copy()
    )
