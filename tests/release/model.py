"""Makes each change to a database and to plain NumPy arrays, which then say what it must hold."""

import copy
from contextlib import contextmanager
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import scipy.sparse

import tensorwell as tw

TEXT = {"string": "", "bytes": b""}


def plain(value):
    """A value as JSON's types, which compare equal exactly when the values are the same."""
    if value is np.ma.masked:
        return None
    if scipy.sparse.issparse(value):
        cells = value.tocoo()
        entries = zip(cells.row.tolist(), cells.col.tolist(), plain(cells.data), strict=True)
        return {"shape": list(value.shape), "entries": sorted(map(list, entries))}
    if isinstance(value, np.ma.MaskedArray):
        nulls = np.ma.getmaskarray(value).reshape(len(value), -1).any(axis=1)
        return [None if null else row for null, row in zip(nulls, plain(value.data), strict=True)]
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "biu":
            return value.tolist()
        if value.dtype.kind in "mM":
            return value.astype(np.int64).tolist()
        return plain((value.astype(float) if value.dtype == ml_dtypes.bfloat16 else value).tolist())
    if isinstance(value, list | tuple | tw.Ragged):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {repr(key): plain(item) for key, item in value.items()}
    return repr(value) if isinstance(value, bytes | float | complex) else value


def plain_attrs(attrs):
    """With each value's type, which `plain` does not keep."""
    return {
        name: [type(value).__name__, str(getattr(value, "dtype", "")), plain(value)]
        for name, value in attrs.items()
    }


def numpy_dtype(name):
    return np.dtype(object if name in TEXT else getattr(ml_dtypes, name, name))


@dataclass
class Tensor:
    """`cells` is the whole tensor, or where rows are ragged or nullable, one object for each."""

    dtype: str
    dims: tuple
    options: dict
    cells: np.ndarray = None

    @property
    def by_row(self):
        return None in self.dims or self.options.get("nullable", False)

    @property
    def axes(self):
        return self.dims[:1] if self.by_row else self.dims

    def as_cells(self, values):
        if not self.by_row:
            return np.array(values, numpy_dtype(self.dtype))
        cells = np.empty(len(values), object)
        for index, row in enumerate(values):
            cells[index] = None if row is None else np.array(row, numpy_dtype(self.dtype))
        return cells

    def unwritten(self, lengths):
        shape = [lengths.get(dim, dim) or 0 for dim in self.dims]
        fill = self.options.get("fill")
        blank = np.zeros(shape, numpy_dtype(self.dtype))
        if fill is not None or self.dtype in TEXT:
            blank[...] = TEXT[self.dtype] if fill is None else fill
        null = self.options.get("nullable") and fill is None
        return self.as_cells([None] * len(blank) if null else blank)

    def describe(self):
        sparse = self.options.get("sparse", False)
        return {
            "dtype": self.dtype,
            "dims": list(self.dims),
            "codec": self.options.get("codec", "auto"),
            "sparse": sparse,
            "nullable": self.options.get("nullable", False),
            "indexed": self.options.get("indexed", False),
            "values": plain(scipy.sparse.csr_array(self.cells) if sparse else self.cells),
        }


@dataclass
class Contents:
    """Every dimension has a name of its own, whichever workspace holds it."""

    lengths: dict = field(default_factory=dict)
    tensors: dict = field(default_factory=dict)
    attrs: dict = field(default_factory=dict)


class Mirrored:
    """Every change happens inside `commit`, which notes what the new version must hold."""

    def __init__(self, db):
        self.db, self.now, self.versions = db, Contents(), {0: Contents()}

    @contextmanager
    def commit(self, message=None):
        with self.db.transaction(message):
            yield
        self.note()

    def note(self):
        """Versions that upkeep or tags add hold what the one before does."""
        for version in range(len(self.versions), self.db.version + 1):
            self.versions[version] = copy.deepcopy(self.now)

    def _at(self, path):
        return self.db[path] if path else self.db

    def dimension(self, name, size=None, *, within=""):
        self._at(within).create_dimension(name, size)
        self.now.lengths[name] = size or 0

    def tensor(self, path, dtype, dims, *, data=None, **options):
        self.db.create_tensor(path, dtype, dims, data=data, **options)
        tensor = self.now.tensors[path] = Tensor(dtype, dims, options)
        if data is None:
            tensor.cells = tensor.unwritten(self.now.lengths)
        else:
            tensor.cells = data if scipy.sparse.issparse(data) else tensor.as_cells(data)

    def index(self, path):
        self.db.create_index(path)
        self.now.tensors[path].options["indexed"] = True

    def append(self, dim, count, values, *, key=None, within=""):
        prefix = f"{within}/" if within else ""
        given = {path.removeprefix(prefix): rows for path, rows in values.items()}
        self._at(within).append(dim, given, key=key)
        first = self.now.lengths[dim]
        self.now.lengths[dim] += count
        for path, tensor in self.now.tensors.items():
            if dim in tensor.axes:
                grown = tensor.unwritten(self.now.lengths)
                grown[tuple(map(slice, tensor.cells.shape))] = tensor.cells
                if path in values:
                    before = [slice(None)] * tensor.axes.index(dim)
                    grown[*before, first:] = tensor.as_cells(values[path])
                tensor.cells = grown

    def write(self, path, positions, values, *, encoded=None):
        """`positions` has a list for each leading axis. `encoded` are files that hold `values`."""
        self.db[path].oindex[tuple(positions)] = values if encoded is None else encoded
        tensor = self.now.tensors[path]
        tensor.cells[np.ix_(*positions)] = tensor.as_cells(values)

    def delete(self, dim, positions, *, within=""):
        self._at(within).delete(dim, positions)
        self.now.lengths[dim] -= len(positions)
        for tensor in self.now.tensors.values():
            for axis in (axis for axis, name in enumerate(tensor.axes) if name == dim):
                tensor.cells = np.delete(tensor.cells, positions, axis)

    def attr(self, path, name, value):
        self._at(path).attrs[name] = value
        self.now.attrs.setdefault(path, {})[name] = value

    def remove_attr(self, path, name):
        del self._at(path).attrs[name]
        del self.now.attrs[path][name]

    def move(self, old, new):
        self.db.move(old, new)
        for table in (self.now.tensors, self.now.attrs):
            for path in _under(table, old):
                table[new + path.removeprefix(old)] = table.pop(path)

    def drop(self, path, *, dimensions=()):
        del self.db[path]
        for table in (self.now.tensors, self.now.attrs):
            for gone in _under(table, path):
                del table[gone]
        for name in dimensions:
            del self.now.lengths[name]

    def restore(self, version):
        self.db.restore(version)
        self.now = copy.deepcopy(self.versions[version])
        self.note()

    def describe(self, version):
        contents = self.versions[version]
        return {
            "dimensions": contents.lengths,
            "attrs": {path: plain_attrs(attrs) for path, attrs in contents.attrs.items() if attrs},
            "tensors": {path: tensor.describe() for path, tensor in contents.tensors.items()},
        }


def _under(paths, top):
    return [path for path in paths if f"{path}/".startswith(f"{top}/")]
