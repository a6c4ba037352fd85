import io
import pickle
import sys
import types
from collections import OrderedDict, namedtuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import tensorwell as tw
from tests.formats.support import DATA, Trap, check, ingested, needs_data, refuses, why_unreadable

REAL = DATA / "petastorm-0.7.6"
KEY = b"dataset-toolkit.unischema.v1"


@needs_data
def test_a_dataset_written_by_spark():
    dataset, table = tw.dataset(REAL), pq.read_table(REAL)
    found = dataset[:]
    assert sorted(found["id"]) == list(range(100))
    assert (found["id2"] == found["id"] % 2).all()
    assert found["partition_key"].tolist() == [f"p_{i // 10}" for i in found["id"]]
    assert dataset.schema["image_png"] == tw.Field("uint8", (32, 16, 3))
    assert dataset.schema["python_primitive_uint8"] == tw.Field("uint8")
    assert dataset.schema["matrix_string"] == tw.Field("bytes", (None, None))
    assert found["integer_nullable"].mask.sum() == 50 and found["matrix_nullable"].mask.all()
    assert found["string_array_nullable"].nulls.sum() == 20
    assert (found["id"] == table["id"].to_numpy()).all()
    for index, row in enumerate(table.to_pylist()):
        assert (found["image_png"][index] == Image.open(io.BytesIO(row["image_png"]))).all()
        for name in ("matrix", "matrix_uint16", "matrix_string", "sensor_name"):
            assert found[name][index].tolist() == np.load(io.BytesIO(row[name])).tolist()
    check(REAL, found)


@needs_data
def test_one_partition_is_decoded_too():
    assert tw.dataset(REAL / "partition_key=p_3").schema["matrix"] == tw.Field(
        "float32", (32, 16, 3)
    )


def _restore(name, fields, values):
    raise AssertionError("this stands for PySpark's function, and is never called")


def schema_pickle(fields, protocol, package="petastorm", pyspark=False):
    """The pickle that a release would write. Its modules exist only while it is made."""
    module = types.ModuleType(package)

    def make(name, *bases):
        setattr(module, name, type(name, bases, {"__module__": package}))
        return getattr(module, name)

    record = make("UnischemaField", namedtuple("Base", "name numpy_dtype shape codec nullable"))
    if pyspark:
        record.__reduce__ = lambda self: (_restore, ("UnischemaField", self._fields, tuple(self)))
    codecs = {codec: make(codec) for _, _, _, codec in fields if codec}
    schema = make("Unischema")()
    schema._name, schema._fields = "Test", OrderedDict()
    for name, dtype, shape, codec in fields:
        schema._fields[name] = record(name, dtype, shape, codec and codecs[codec](), True)
        if codec == "CompressedImageCodec":
            schema._fields[name].codec._image_codec = ".png"
    sys.modules[package] = module
    try:
        return pickle.dumps(schema, protocol)
    finally:
        del sys.modules[package]


def write(folder, pickled, **columns):
    table = pa.table(columns)
    pq.write_table(table, folder / "part-0.parquet")
    pq.write_metadata(table.schema.with_metadata({KEY: pickled}), folder / "_common_metadata")
    return folder


def saved(save, *arguments, **options):
    buffer = io.BytesIO()
    save(buffer, *arguments, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize(("package", "pyspark"), [("petastorm", False), ("dataset_toolkit", True)])
def test_every_pickle_protocol_and_codec(tmp_path, protocol, package, pyspark):
    clouds = [np.ones((2, 3), "f4"), None]
    depth = np.arange(24, dtype="u2").reshape(2, 3, 4) * 1000
    fields = [
        ("id", np.uint16, (), None),
        ("cloud", np.float32, (None, 3), "CompressedNdarrayCodec"),
        ("grid", np.dtype("i8"), (2, 2), "NdarrayCodec"),
        ("depth", np.uint16, (3, 4), "CompressedImageCodec"),
        ("secret", np.uint8, (2,), "HomeMadeCodec"),
    ]
    grid = np.asfortranarray([[1, 2], [3, 4]])
    write(
        tmp_path,
        schema_pickle(fields, protocol, package, pyspark),
        id=pa.array([1, 65535], "int32"),
        cloud=[saved(np.savez_compressed, arr=clouds[0]), None],
        grid=[saved(np.save, grid)] * 2,
        depth=[saved(Image.fromarray(image).save, "png") for image in depth],
        secret=[b"", b""],
    )
    expected = {"id": [1, 65535], "cloud": clouds, "grid": [grid, grid], "depth": depth}
    assert check(tmp_path, expected, unreadable=["secret"]).schema["id"] == tw.Field("uint16")
    with ingested(tmp_path, exclude="secret") as db:
        images = {name: t.codec for name, t in db.tensors.items() if t.codec in ("png", "jpeg")}
    assert images == {"depth": "png"}
    assert "HomeMadeCodec" in why_unreadable(tmp_path, "secret")
    assert package not in sys.modules


def test_pickles_run_nothing(tmp_path):
    trap = Trap(tmp_path / "sprung")
    refuses(write(tmp_path, pickle.dumps(trap), x=[1]), "not a Petastorm schema")
    cell = saved(np.save, np.array([trap]), allow_pickle=True)
    schema = schema_pickle([("x", np.uint8, (1,), "NdarrayCodec")], 2)
    refuses(write(tmp_path, schema, x=[cell]), "pickled")
    assert not trap.path.exists()


@pytest.mark.parametrize(
    "cell", [saved(np.save, np.zeros(3, "u1")), saved(np.save, np.zeros(2, "u1"))[:-1]]
)
def test_a_cell_that_does_not_fit_is_refused(tmp_path, cell):
    refuses(write(tmp_path, schema_pickle([("x", np.uint8, (2,), "NdarrayCodec")], 2), x=[cell]))
