"""What every format is held to."""

import os
import pickle
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from scipy import sparse

import tensorwell as tw

DATA = Path(__file__).parents[3] / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.exists(), reason="the outside files are absent")


class Trap:
    """Creates a file if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@contextmanager
def ingested(location, *arguments, **options):
    """A new database of the files. It lies outside `tmp_path`, which is often what is read."""
    with TemporaryDirectory() as folder, tw.open(Path(folder, "new.tw"), mode="a") as db:
        db.ingest(location, *arguments, **options)
        yield db


def dims_of(workspace):
    return {name: tensor.dims for name, tensor in workspace.tensors.items()}


def saved_recipe(dataset):
    """The words by which a loader's saved state knows the data."""
    return tw.Loader(dataset, 1).state_dict()["recipe"]


def read_uncached(dataset):
    """Every row in one batch, from a loader with no memory to keep a decoded block in."""
    with tw.Loader(dataset, len(dataset), workers=0, memory=1) as loader:
        (batch,) = loader
    return batch


def warns_of_exact_shuffle(dataset):
    """A loader does where a random row costs a whole block, and the blocks outgrow its memory."""
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        with tw.Loader(dataset, 1, shuffle=True, workers=0, memory=1) as loader:
            next(iter(loader))
    return any("reads a whole block for each row" in str(note.message) for note in notes)


def block_edges(dataset):
    """Where a block shuffle parts the rows. With a buffer of one row, each block stays in order."""
    positions, edges = dataset.with_index().keep("index"), {0, len(dataset)}
    with tw.Loader(positions, len(dataset), shuffle=tw.BlockShuffle(1), workers=0) as loader:
        for batch in loader.repeat(20):
            order = batch["index"]
            edges.update(order[np.diff(order, prepend=-1) != 1].tolist())
    return sorted(edges)


def why_unreadable(location, name, **options):
    """The message for whoever asks for a column that is there, but has no array form."""
    with pytest.raises((tw.FormatError, tw.SchemaError), match=r"array form|cannot be read") as why:
        tw.dataset(location, [name], **options)
    assert repr(name) in str(why.value)
    return str(why.value)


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


def check(location, expected, unreadable=(), **options):
    """The files hold `expected`, however they are read. `unreadable` names all other columns."""
    dataset = check_reads(location, expected, unreadable, **options)
    # An ingest reads in order, and refuses any column with no array form that is not excluded.
    with ingested(location, "checked", exclude=list(unreadable) or None, **options) as db:
        stored = tw.dataset(db, list(expected), along="checked")[:]
    for name, column in expected.items():
        assert_same(stored[name], column, name)
    return dataset


def check_reads(location, expected, unreadable=(), **options):
    """As `check`, where the files lie: shuffled, threaded and pickled."""
    if unreadable:
        with pytest.raises(tw.FormatError, match="fields="):
            tw.dataset(location, **options)
    dataset = tw.dataset(location, **options, **{"fields": list(expected)} if unreadable else {})
    assert set(dataset.schema) == set(expected)
    count = len(dataset)
    rows = np.random.default_rng(0).integers(count, size=40) if count else np.arange(0)
    wanted = {name: as_lists(column) for name, column in expected.items()}
    assert {len(cells) for cells in wanted.values()} == {count}
    twin = pickle.loads(pickle.dumps(dataset))
    assert saved_recipe(twin) == saved_recipe(dataset)
    with ThreadPoolExecutor(3) as pool:
        batches = list(pool.map(lambda reader: reader[rows], [dataset, dataset, twin]))
    no_rows = dataset[rows[:0]]
    for name, field in dataset.schema.items():
        for batch in (*batches, no_rows):
            column = batch[name]
            assert column.dtype == field.dtype
            assert isinstance(column, tw.Ragged) == field.ragged
            assert sparse.issparse(column) == field.sparse
            assert np.ma.isMaskedArray(column) == (field.nullable and field.row_bytes is not None)
            assert not isinstance(column, np.ndarray) or column.flags.writeable or not len(column)
        for batch in batches:
            assert as_lists(batch[name]) == [wanted[name][row] for row in rows], name
    for name in unreadable:
        why_unreadable(location, name, **options)
    return dataset


def refuses(path, *words, **options):
    """Reading the rows and ingesting them both fail, with a FormatError that names the file."""
    with pytest.raises(tw.FormatError) as reading:
        tw.dataset(path, **options)[:]
    with pytest.raises(tw.FormatError) as ingesting, ingested(path, **options):
        pass
    for word in (Path(path).name, *words):
        assert word in str(reading.value) and word in str(ingesting.value)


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
