"""Petastorm: the schema that it pickles beside its Parquet files, and the cells that it encodes."""

import io
import zipfile
from dataclasses import replace
from functools import partial
from math import prod
from typing import IO, Any, NamedTuple

import numpy as np

from tensorwell._model.field import BYTES, STRING, Field, parse_dtype
from tensorwell._sources.arrays.dense import as_dtype
from tensorwell._sources.arrays.stored import PICKLED
from tensorwell._sources.base import FileSource
from tensorwell._sources.files import reading
from tensorwell._sources.formats.npy import read_header
from tensorwell._sources.formats.parquet.inert_pickle import Call, Name, describe
from tensorwell._sources.locations import File, Files
from tensorwell._sources.tables.decoded import (
    DecodedSource,
    Decoder,
    cast_decoder,
    image_decoder,
    stack_cells,
)
from tensorwell._util.arrays import Array, DType
from tensorwell._util.extras import require
from tensorwell.errors import FormatError, SchemaError

_KEY = b"dataset-toolkit.unischema.v1"
_OLD_TYPES = {
    **dict.fromkeys(["unicode_", "unicode", "str_", "str"], STRING),
    **dict.fromkeys(["string_", "bytes_", "bytes"], BYTES),
    **dict.fromkeys(["bool_", "bool8"], np.dtype(bool)),
    **dict.fromkeys(["float_", "Decimal"], np.dtype(np.float64)),
    "long": np.dtype(np.int64),
}


class Declared(NamedTuple):
    """One field of the schema. `dtype` is None where Tensorwell has no match for it."""

    dtype: DType | None
    shape: tuple[int | None, ...]
    codec: str | None
    settings: dict[Any, Any]


def find_unischema(store: Files, first: File, root: str | None, schema: Any) -> dict[str, Declared]:
    """The fields that Petastorm declared for the dataset that holds `first`; none if it did not."""
    folder = root if root and root != first.path else first.path.rpartition("/")[0]
    while "=" in folder.rpartition("/")[2] and not store.find(f"{folder}/_common_metadata"):
        folder = folder.rpartition("/")[0]
    # The first releases wrote to _metadata.
    for file in filter(
        None, (store.find(f"{folder}/{n}") for n in ("_common_metadata", "_metadata"))
    ):
        with reading(file.path, "Petastorm metadata"), store.open(file) as stream:
            parquet = require("pyarrow.parquet", "parquet", "A Petastorm dataset")
            pickled = (parquet.read_metadata(stream).metadata or {}).get(_KEY)
            if pickled:
                return _declared(describe(pickled))
    pickled = (schema.metadata or {}).get(_KEY)
    with reading(first.path, "Petastorm metadata"):
        return _declared(describe(pickled)) if pickled else {}


def _kind(value: Any) -> str | None:
    """The class of a pickled object, whichever module held it and whichever protocol saved it."""
    if not isinstance(value, Call) or not isinstance(value.target, Name):
        return None
    if value.target.name in ("_reconstructor", "__newobj__"):
        return str(value.arguments[0].name)
    # PySpark replaces the pickling of named tuples.
    return str(value.arguments[0]) if value.target.name == "_restore" else value.target.name


def _declared(schema: Any) -> dict[str, Declared]:
    if _kind(schema) != "Unischema":
        raise ValueError("its pickle is not a Petastorm schema")
    fields = dict(schema.state.items)["_fields"]
    declared = {}
    for _, entry in [*(fields.arguments[0] if fields.arguments else ()), *fields.items]:
        wrapped = entry.target.name in ("_reconstructor", "_restore")
        members = (
            entry.arguments[2] if wrapped else entry.arguments[entry.target.name == "__newobj__" :]
        )
        name, dtype, shape, codec = (*members, None)[:4]
        settings = dict(codec.state.items) if codec is not None and codec.state else {}
        sizes = tuple(size if isinstance(size, int) and size > 0 else None for size in shape or ())
        declared[str(name)] = Declared(_dtype(dtype), sizes, _kind(codec), settings)
    return declared


def _dtype(described: Any) -> DType | None:
    name = described.name if isinstance(described, Name) else described.arguments[0]
    try:
        return _OLD_TYPES[name] if name in _OLD_TYPES else parse_dtype(name)
    except SchemaError:
        return None


def decode_petastorm(table: FileSource, declared: dict[str, Declared]) -> FileSource:
    decoders: dict[str, Decoder] = {}
    refused: dict[str, str] = {}
    for name, stored in table.schema.items():
        if name in declared:
            try:
                decoders[name] = _decoder(name, stored, declared[name])
            except FormatError as error:
                refused[name] = f"The field {name!r} of {table.files[0]!r} cannot be read: {error}"
    source = DecodedSource(table, decoders)
    source.unreadable = source.unreadable | refused
    for name in refused:
        del source.schema[name]
    return source


def _decoder(name: str, stored: Field, declared: Declared) -> Decoder:
    dtype, shape, codec, settings = declared
    if codec in (None, "ScalarCodec"):
        return _scalar_decoder(name, stored, dtype)
    if codec not in ("NdarrayCodec", "CompressedNdarrayCodec", "CompressedImageCodec"):
        raise FormatError(
            f"its codec, {codec}, is not one of Petastorm's; leave it out with fields=."
        )
    if dtype is None:
        raise FormatError("its type is neither numbers nor text; leave it out with fields=.")
    field = Field(dtype, shape, nullable=stored.nullable)
    if codec != "CompressedImageCodec":
        load = _load_npy if codec == "NdarrayCodec" else _load_npz
        return Decoder(field, (name,), partial(stack_cells, field, partial(load, dtype)))
    ending = str(settings.get("_image_codec", "png")).lstrip(".").lower()
    if ending in ("png", "jpg", "jpeg"):
        return image_decoder(name, field, "png" if ending == "png" else "jpeg")
    return Decoder(field, (name,), partial(stack_cells, field, _load_other_image))


def _scalar_decoder(name: str, stored: Field, dtype: DType | None) -> Decoder:
    """Spark has no unsigned types, and a partition's type is only guessed from its folders."""
    as_stored = Decoder(stored, (name,), lambda column: column)
    if dtype is None or stored.dtype.kind in "mM" or stored.shape:
        return as_stored
    if dtype.kind == "O":
        field = replace(stored, dtype=STRING)
        return as_stored if stored.dtype.kind == "O" else Decoder(field, (name,), _as_strings)
    if stored.dtype.kind == "O":
        field = replace(stored, dtype=dtype)
        return Decoder(field, (name,), partial(stack_cells, field, partial(_parse, dtype)))
    return cast_decoder(name, replace(stored, dtype=dtype))


def _as_strings(column: Array) -> Array:
    return np.array([None if value is None else str(value) for value in column.tolist()], object)


def _parse(dtype: DType, text: Any) -> Array:
    return np.array(text.lower() == "true" if dtype.kind == "b" else text).astype(dtype)


def _load(dtype: DType, file: IO[bytes]) -> Array:
    shape, stored, order = read_header(file)
    if stored.hasobject:
        raise FormatError(f"An array cell cannot be read: {PICKLED}.")
    data = file.read(prod(shape) * stored.itemsize + 1)
    array = np.frombuffer(data, stored).reshape(shape, order="F" if order == "F" else "C")
    return as_dtype(array, dtype) if dtype.kind == "O" and stored.kind in "SU" else array


def _load_npy(dtype: DType, cell: bytes) -> Array:
    return _load(dtype, io.BytesIO(cell))


def _load_npz(dtype: DType, cell: bytes) -> Array:
    with zipfile.ZipFile(io.BytesIO(cell)) as archive, archive.open(archive.namelist()[0]) as file:
        return _load(dtype, file)


def _load_other_image(cell: bytes) -> Array:
    module = require("PIL.Image", "images", "An image that is neither PNG nor JPEG")
    with module.open(io.BytesIO(cell), formats=["BMP", "JPEG2000", "PPM", "TIFF", "WEBP"]) as image:
        return np.asarray(image)
