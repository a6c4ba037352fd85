"""Attribute values as JSON text: JSON's own types, bytes, and NumPy arrays and scalars."""

import json
from base64 import b64decode, b64encode
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorwell._model.field import check_portable, dtype_name, parse_dtype
from tensorwell._model.limits import MAX_ATTRS_BYTES, MAX_NESTING
from tensorwell.errors import CorruptionError, SchemaError


def encode_attr(value: Any) -> str:
    return json.dumps(_Encoder().encode(value, 0), separators=(",", ":"))


def decode_attr(text: str) -> Any:
    try:
        return _decode(json.loads(text))
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise CorruptionError(
            f"The stored attribute {text:.60} is malformed ({error!s:.100}); set it again."
        ) from error


def too_large() -> SchemaError:
    return SchemaError(
        f"one object's attrs may take {MAX_ATTRS_BYTES >> 20} MiB; keep large values in a tensor"
    )


class _Encoder:
    def __init__(self) -> None:
        self._room = MAX_ATTRS_BYTES

    def _spend(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise too_large()

    def encode(self, value: Any, depth: int) -> Any:
        if depth > MAX_NESTING:
            raise SchemaError(f"it nests more than {MAX_NESTING} deep, or holds itself; flatten it")
        self._spend(2)
        if isinstance(value, np.ndarray | np.generic) and not isinstance(value, str | bytes):
            return self._encode_numpy(value, depth)
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, str | bytes):
            self._spend(len(value))
            return value if isinstance(value, str) else {"bytes": b64encode(value).decode()}
        if isinstance(value, list | tuple):
            if 2 * len(value) > self._room:
                raise too_large()
            return [self.encode(item, depth + 1) for item in value]
        if isinstance(value, Mapping):
            pairs = [self.encode(pair, depth) for pair in value.items()]
            if not all(isinstance(key, str | int) for key, _ in pairs):
                raise SchemaError("a dict in it has a key that is not a str or an int; convert it")
            return {"dict": pairs}
        raise SchemaError(
            f"a {type(value).__name__} cannot be stored; use None, bool, int, float, str, bytes, "
            "NumPy arrays, and lists and dicts of those"
        )

    def _encode_numpy(self, value: Any, depth: int) -> Any:
        self._spend(value.nbytes)
        if np.ma.is_masked(value):
            raise SchemaError("a masked array cannot be stored; use its tolist()")
        if isinstance(value, np.generic) and value.dtype.kind in "biuf" and value.itemsize <= 8:
            return value.item()
        if value.dtype.kind in "OSTU":
            dtype = value.dtype.kind if value.dtype.kind in "SU" else "O"
            items = self.encode(value.ravel().tolist(), depth)
            return {"items": items, "dtype": dtype, "shape": value.shape}
        check_portable(value.dtype)
        plain = np.asarray(value, dtype=parse_dtype(value.dtype))
        shape = None if isinstance(value, np.generic) else value.shape
        data = b64encode(plain.tobytes()).decode()
        return {"array": data, "dtype": dtype_name(plain.dtype), "shape": shape}


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_decode, value))
    if not isinstance(value, dict):
        return value
    if "dict" in value:
        return {key: _decode(item) for key, item in value["dict"]}
    if "bytes" in value:
        return b64decode(value["bytes"])
    if "items" in value:
        items = np.fromiter(_decode(value["items"]), dtype=object)
        return items.astype({"S": "S", "U": "U", "O": "O"}[value["dtype"]]).reshape(value["shape"])
    array = np.frombuffer(b64decode(value["array"]), dtype=parse_dtype(value["dtype"]))
    return array[0] if value["shape"] is None else array.reshape(value["shape"]).copy()
