"""The history of the frozen database: every kind of tensor, put through every operation."""

import io
from datetime import timedelta

import numpy as np
import scipy.sparse
from PIL import Image

from tests.release.model import numpy_dtype

NUMBERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
NUMBERS += ["bool", "bfloat16", "float16", "float32", "float64", "complex64", "complex128"]
NUMBERS += ["datetime64[s]", "datetime64[ns]", "timedelta64[ms]"]

# Each tensor on the dimension "rows": its dtype, its dims and its options.
TENSORS = {f"dtypes/{dtype}": (dtype, ("rows",), {}) for dtype in NUMBERS} | {
    "dense/cube": ("int16", ("rows", 2, 3), {}),
    "dense/tiled": ("float32", ("rows", 5, 4), {"chunks": (4, 2, 3)}),
    "dense/tiled zstd": ("int32", ("rows", 5), {"chunks": (4, 2), "codec": "zstd"}),
    "dense/wide": ("uint8", ("rows", 1100), {}),
    "dense/raw": ("uint8", ("rows", 3), {"codec": "none"}),
    "dense/by column": ("int32", ("wells", "rows"), {}),
    "dense/counts": ("int32", ("rows", "genes"), {"fill": -1}),
    "dense/graph": ("uint8", ("rows", "rows"), {}),
    "dense/nullable": ("float64", ("rows", 2), {"nullable": True}),
    "dense/nullable fill": ("int8", ("rows",), {"nullable": True, "fill": 7}),
    "text/string": ("string", ("rows",), {}),
    "text/bytes": ("bytes", ("rows",), {"codec": "zstd"}),
    "text/grid": ("string", ("rows", "genes"), {"fill": "?"}),
    "text/nullable": ("string", ("rows",), {"nullable": True}),
    "ragged/tokens": ("int32", ("rows", None), {}),
    "ragged/boxes": ("float32", ("rows", None, 2), {"codec": "zstd", "nullable": True}),
    "ragged/patches": ("uint8", ("rows", None, None), {}),
    "ragged/words": ("string", ("rows", None), {}),
    "ragged/blobs": ("bytes", ("rows", None), {}),
    "sparse/counts": ("float32", ("rows", "genes"), {"sparse": True}),
    "sparse/zstd": ("int64", ("rows", 9), {"sparse": True, "codec": "zstd"}),
    "images/png": ("uint8", ("rows", 3, 4, 3), {"codec": "png"}),
    "images/any size": ("uint8", ("rows", None, None), {"codec": "png", "nullable": True}),
    "images/jpeg": ("uint8", ("rows", 8, 8, 3), {"codec": "jpeg"}),
}
ATTRS = {
    "json": {"list": [1, 2.5, None, True, "é"], 7: {"nested": float("nan")}},
    "bytes": b"\0\xff\r\n",
    "array": np.arange(6, dtype="float32").reshape(2, 3),
    "scalar": np.datetime64("2020-02-29"),
    "byte strings": np.array([b"a", b"bc"]),
    "objects": np.array(["a", None], object),
    "strings": np.array(["a", "bc"]),
    "long": "kept in a page of its own " * 200,
}
# Of text, bytes and integers, and enough to fill a page of a checkpoint.
KEYS = ["first", b"\0second", *range(34)]
# The only version that a tag spares from gc, and the first of the others that are kept.
SPARED, HORIZON = 3, 7


def cells(dtype, shape, start):
    """Values that differ with `start`, and reach each integer type's extremes."""
    count = int(np.prod(shape))
    numbers = (np.arange(count) * 7 + start * 13) % 101
    if dtype in ("string", "bytes"):
        words = [f"{n}é\0😀"[: n % 6] for n in numbers]
        found = np.array([word if dtype == "string" else word.encode() for word in words], object)
    elif (kind := numpy_dtype(dtype).kind) in "iu":
        found = numbers.astype(dtype)
        found[numbers % 9 == 1], found[numbers % 9 == 2] = np.iinfo(dtype).max, np.iinfo(dtype).min
    elif kind in "bmM":
        found = (numbers % 3 if kind == "b" else (numbers - 50) * 10**7).astype(dtype)
    else:
        real = np.where(numbers % 11 == 3, np.nan, (numbers - 50) / 4)
        found = (real + 1j * numbers if kind == "c" else real).astype(numpy_dtype(dtype))
    return found.reshape(shape)


def values_for(path, lengths, start):
    """A tensor's values, for dimensions of these lengths."""
    dtype, dims, options = TENSORS[path]
    shape = [lengths.get(dim, dim) for dim in dims]
    if path in ("images/jpeg", "dense/wide"):
        # One colour an image, which JPEG keeps; and runs so long that "auto" compresses them.
        few = cells(dtype, [shape[0], *[1] * (len(shape) - 2), shape[-1] % 1099], start)
        return np.broadcast_to(few % 200 + 20, shape).copy()
    if None not in dims and not options.get("nullable"):
        found = cells(dtype, shape, start)
        return found * (cells("bool", shape, start) == 0) if options.get("sparse") else found
    least = int(options.get("codec") == "png")
    rows = []
    for row in range(start, start + shape[0]):
        sizes = [least + (row + axis) % 4 if n is None else n for axis, n in enumerate(shape[1:])]
        null = options.get("nullable") and row % 3 == 1
        rows.append(None if null else cells(dtype, sizes, row)[()])
    return rows


def append_rows(both, count, start, *, leave_out=(), key=None):
    lengths = both.now.lengths | {"rows": count}
    given = [path for path in TENSORS if path not in ("dense/graph", *leave_out)]
    both.append("rows", count, {p: values_for(p, lengths, start) for p in given}, key=key)


def append_genes(both, count, start):
    lengths = both.now.lengths | {"genes": count}
    paths = ["dense/counts", "sparse/counts"]
    both.append("genes", count, {path: values_for(path, lengths, start) for path in paths})


def overwrite_rows(both, positions, start):
    lengths = both.now.lengths | {"rows": len(positions)}
    for path, (_, dims, _) in TENSORS.items():
        where = [list(range(3)), positions] if dims[0] == "wells" else [positions]
        where += [positions] * (path == "dense/graph")
        both.write(path, where, values_for(path, lengths, start))


def as_file(pixels, format):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format, quality=100)
    return file.getvalue()


def expire_the_first_versions(both):
    with both.commit():
        both.dimension("old")
        both.tensor("early", "int32", ("old",))
    for start in range(4):
        with both.commit():
            both.append("old", 3, {"early": cells("int32", [3], start)})
        if start == 1:
            both.db.tag("spared")
    both.db.compact()
    both.db.gc(keep=timedelta(0))
    both.note()


def create_every_kind(both):
    with both.commit("every kind"):
        for name, size in {"rows": None, "genes": None, "wells": 3}.items():
            both.dimension(name, size)
        both.tensor("gene", "string", ("genes",), fill="unnamed")
        both.append("genes", 4, {"gene": ["a", "b", "c", "d"]})
        for path, (dtype, dims, options) in TENSORS.items():
            both.tensor(path, dtype, dims, **options)
        append_rows(both, 12, 0, key="rows")
        both.tensor("fixed/scalar", "float64", (), data=2.5)
        both.tensor("fixed/word", "string", (), data="only")
        both.tensor("fixed/unwritten", "int16", ("wells", 2), fill=9)
        both.tensor(
            "fixed/chunks", "int64", (700, 4), data=cells("int64", (700, 4), 1), codec="zstd"
        )
        entries = np.array([5, 6], "int8"), ([0, 1], [3, 2**32])
        vast = scipy.sparse.csr_array(entries, shape=(2, 2**33))
        both.tensor("fixed/vast", "int8", vast.shape, data=vast, sparse=True)
        for name, value in ATTRS.items():
            both.attr("", name, value)
        both.attr("dense", "note", "of a workspace")
        both.attr("dense/cube", "unit", "of a tensor")
        both.db.tag("in its own commit")


def index_and_key(both):
    with both.commit("indexes"):
        both.db.create_workspace("search")
        both.dimension("items", within="search")
        dtypes = {"search/number": "int16", "search/real": "float32", "search/word": "string"}
        for path, dtype in dtypes.items():
            both.tensor(path, dtype, ("items",))
        both.index("search/number")
        values = {path: cells(dtype, [1100], 5) for path, dtype in dtypes.items()}
        both.append("items", 1100, values, within="search")
    with both.commit():
        both.index("search/real")
        both.index("search/word")
    with both.commit("keys"):
        both.dimension("events")
        both.tensor("event", "uint8", ("events",))
        for number, key in enumerate(KEYS):
            both.append("events", 1, {"event": [number]}, key=key)


def change_every_kind(both, start):
    with both.commit():
        append_rows(both, 5, start, leave_out=["dense/counts", "text/grid", "ragged/boxes"])
    with both.commit():
        append_genes(both, 2, start)
    with both.commit("corrections"):
        overwrite_rows(both, [9, 2, 3], start + 1)
    with both.commit():
        both.write("dense/counts", [[0, 5], [4, 1]], [[1, 2], [3, start]])
        both.write("dense/tiled", [[1], [0, 4], [3]], [[[0.5], [start]]])
        both.write("sparse/counts", [[4], [0, 2]], [[0, start]])
        for path, format in {"images/png": "PNG", "images/jpeg": "JPEG"}.items():
            pixels = values_for(path, {"rows": 1}, start + 2)
            both.write(path, [[0]], pixels, encoded=[as_file(pixels[0], format)])
    with both.commit():
        both.delete("rows", [1, 3, 6, 8, 11])
        both.delete("genes", [2])


def pile_up_patches(both):
    """Enough that writers merge them, within a transaction and then across commits."""
    with both.commit():
        for number in range(len(KEYS)):
            both.write("event", [[5 * number % len(KEYS)]], [100 + number])
    for number in range(17):
        with both.commit():
            both.write("search/number", [[50 * number, 7]], [-number, number])


def rearrange_and_restore(both):
    before = both.db.version
    with both.commit("to be undone"):
        append_rows(both, 2, 40, key="undone")
        both.move("dense/cube", "moved/deeper/cube")
        both.move("ragged", "moved/ragged")
        both.remove_attr("", "bytes")
        both.drop("search", dimensions=["items"])
        both.dimension("passing")
    both.db.tag("removed")
    both.db.untag("removed")
    both.note()
    both.restore(before)
    with both.commit():
        both.move("early", "fixed/early")
        both.drop("fixed/word")


def append_training_rows(both, ids):
    values = {
        "train/id": ids,
        "train/sensor": [f"s{n % 5}" for n in ids],
        "train/time": (ids // 5 + ids // 70).astype("datetime64[s]"),
        "train/score": (ids * 37 % 100 * 50_000).astype("float32"),
        "train/tokens": [np.arange(n % 7) + 10 * n for n in ids],
    }
    both.append("samples", len(ids), values, within="train")


def write_until_training(both):
    expire_the_first_versions(both)
    create_every_kind(both)
    index_and_key(both)
    change_every_kind(both, 20)
    pile_up_patches(both)
    with both.commit("rows to train on"):
        both.db.create_workspace("train")
        both.dimension("samples", within="train")
        dtypes = {"id": "int64", "sensor": "string", "time": "datetime64[s]", "score": "float32"}
        for name, dtype in dtypes.items():
            both.tensor(f"train/{name}", dtype, ("samples",))
        both.tensor("train/tokens", "int32", ("samples", None))
        append_training_rows(both, np.arange(260))
        both.delete("samples", list(range(3, 200, 10)), within="train")


def write_after_training(both):
    """Saved states must find their way back across all of this."""
    with both.commit():
        append_training_rows(both, np.arange(260, 300))
        both.delete("samples", [0, 100], within="train")
        both.tensor("train/weight", "float32", ("samples",), fill=1.0)
    rearrange_and_restore(both)
    both.db.compact()
    both.note()
    change_every_kind(both, 60)
    both.db.tag("last")
    both.note()
