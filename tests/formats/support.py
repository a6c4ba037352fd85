"""What every format is held to."""

import os
import pickle
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse

import tensorwell as tw
from tensorwell._model.columns import concat_rows
from tensorwell._sources.opening import open_files

DATA = Path(__file__).parents[3] / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.exists(), reason="the outside files are absent")


class Trap:
    """Creates a file if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def everything(source):
    return source.read(np.arange(len(source)), list(source.schema))


def as_lists(column):
    """Plain values that compare exactly: None for a null, text for NaN, NaT and -0.0."""
    if sparse.issparse(column):
        column = column.toarray()
    if isinstance(column, tw.Ragged | list):
        return [None if row is None else as_lists(row) for row in column]
    if isinstance(column, str | bytes):
        return column
    array = np.asanyarray(column)
    if array.dtype.kind in "fcmMV":
        text = np.asarray(array).astype(complex if array.dtype.kind in "fcV" else array.dtype)
        text = np.array([str(cell) for cell in text.flat], object).reshape(array.shape)
        array = np.ma.MaskedArray(text, np.ma.getmaskarray(array))
    return array.tolist()


def assert_same(found, expected, name=""):
    assert as_lists(found) == as_lists(expected), name


def check(location, expected, **options):
    """The source holds `expected`, however it is read: shuffled, in order, threaded, pickled."""
    source = open_files(location, **options)
    assert set(source.schema) == set(expected)
    names = list(expected)
    rows = np.random.default_rng(0).integers(len(source), size=40) if len(source) else np.arange(0)
    wanted = {name: as_lists(column) for name, column in expected.items()}
    assert {len(cells) for cells in wanted.values()} == {len(source)}
    twin = pickle.loads(pickle.dumps(source))
    assert twin.identity == source.identity
    with ThreadPoolExecutor(3) as pool:
        batches = list(pool.map(lambda s: s.read(rows, names), [source, source, twin]))
    streamed = list(source.stream(names))
    for name in names:
        field = source.schema[name]
        for batch in (*batches, source.read(rows[:0], names)):
            column = batch[name]
            assert column.dtype == field.dtype
            assert isinstance(column, tw.Ragged) == field.ragged
            assert sparse.issparse(column) == field.sparse
            assert np.ma.isMaskedArray(column) == (field.nullable and field.row_bytes is not None)
            assert not isinstance(column, np.ndarray) or column.flags.writeable or not len(column)
        for batch in batches:
            assert as_lists(batch[name]) == [wanted[name][row] for row in rows], name
        if streamed and name not in source.images:
            assert as_lists(concat_rows([batch[name] for batch in streamed])) == wanted[name], name
    return source


def refuses(path, *words, **options):
    """Opening or reading fails with a FormatError that names the file."""
    with pytest.raises(tw.FormatError) as caught:
        source = open_files(path, **options)
        list(source.stream(list(source.schema)))
    for word in (Path(path).name, *words):
        assert word in str(caught.value)


def cut(path, keep=0.6):
    data = Path(path).read_bytes()
    Path(path).write_bytes(data[: int(len(data) * keep)])


def in_fork(job):
    """Whether `job` returns, in a forked child, without raising or hanging."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        child = os.fork()
    if not child:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(30)
        try:
            job()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0
