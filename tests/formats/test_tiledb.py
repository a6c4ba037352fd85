import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import tiledb
from scipy import sparse
from tiledb.multirange_indexing import MultiRangeIndexer

import tensorwell as tw
from tests.formats.support import check, cut, ingested, refuses
from tests.limits import set_limits

GRID = np.random.default_rng(0).random((20, 4, 3))
MATRIX = sparse.random_array((20, 6), density=0.2, random_state=0, format="coo")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    set_limits(monkeypatch, _SMALLEST_BLOCK=64)


def create(path, domains, attrs, **options):
    dims = [tiledb.Dim(f"d{n}", span, 2, dtype="i8") for n, span in enumerate(domains)]
    tiledb.Array.create(str(path), tiledb.ArraySchema(tiledb.Domain(*dims), attrs, **options))
    return tiledb.open(str(path), "w")


def test_a_dense_array_stays_as_it_was_opened(tmp_path):
    path = tmp_path / "images"
    tiledb.from_numpy(str(path), GRID).close()
    with tiledb.open(str(path), "w") as array:
        array.meta["unit"] = "m"
    check(path, {"images": GRID})
    with ingested(path) as db:
        assert dict(db.attrs) == {"unit": "m"}
    dataset = tw.dataset(path)
    with tiledb.open(str(path), "w") as array:
        array[:] = GRID * 0
    assert (dataset[:]["images"] == GRID).all()


@pytest.mark.parametrize("first", [1, 50])
def test_the_written_region_of_each_attribute(tmp_path, first):
    holes = np.ma.masked_equal([1.5, 0, 2.5], 0)
    runs = np.array([np.arange(n, dtype="i2") for n in (1, 3, 2)], object)
    pairs = np.array([(1, 2), (3, 4), (5, 6)], "i1,i1")
    attrs = [
        tiledb.Attr("holes", "f8", nullable=True),
        tiledb.Attr("text", str),
        tiledb.Attr("runs", "i2", var=True),
        tiledb.Attr("pairs", pairs.dtype),
    ]
    values = {
        "holes": holes.filled(np.nan),
        "text": np.array(["a", "é", "c"], object),
        "runs": runs,
    }
    with create(tmp_path / "a", [(first, 1000)], attrs) as array:
        array[first + 4 : first + 7] = values | {"pairs": pairs}
    check(
        tmp_path / "a",
        values
        | {
            "holes": holes,
            "runs": list(runs),
            "pairs": [[1, 2], [3, 4], [5, 6]],
            "d0": np.arange(first + 4, first + 7),
        },
    )


@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_data_frame(tmp_path, is_sparse):
    times = np.array([5, 6, 7], "M8[ns]")
    frame = pd.DataFrame(
        {"kind": pd.Categorical(["x", "y", "x"]), "n": pd.array([1, None, 3], "Int32"), "t": times}
    )
    tiledb.from_pandas(str(tmp_path / "f"), frame.rename_axis("row"), sparse=is_sparse)
    expected = {"kind": ["x", "y", "x"], "n": [1, None, 3], "t": times}
    check(tmp_path / "f", expected | ({"row": [0, 1, 2]} if is_sparse else {}))


def test_a_dense_axis_of_times(tmp_path):
    days = np.array(["2020-01-01", "2020-01-09"], "M8[D]")
    dim = tiledb.Dim("day", tuple(days), np.timedelta64(2, "D"), dtype=days.dtype)
    tiledb.Array.create(
        str(tmp_path / "a"), tiledb.ArraySchema(tiledb.Domain(dim), [tiledb.Attr("v", "i8")])
    )
    with tiledb.open(str(tmp_path / "a"), "w") as array:
        array[days[0] : days[1]] = np.arange(9)
    check(tmp_path / "a", {"v": np.arange(9), "day": days[0] + np.arange(9)})


@pytest.mark.parametrize("last", [19, 2**40])
def test_a_sparse_matrix(tmp_path, last):
    with create(
        tmp_path / "m", [(0, last), (1, 6)], [tiledb.Attr("v", "f8")], sparse=True, capacity=4
    ) as array:
        array[MATRIX.row, MATRIX.col + 1] = MATRIX.data
    rows = 20 if last == 19 else MATRIX.row.max() + 1
    assert check(tmp_path / "m", {"v": MATRIX.tocsr()[:rows]}).schema["v"].sparse
    cells = MATRIX.tocsr().tocoo()
    check(tmp_path / "m", {"d0": cells.row, "d1": cells.col + 1, "v": cells.data}, cells=True)


def test_many_cells_with_nulls_come_in_pieces(tmp_path, monkeypatch):
    set_limits(monkeypatch, _READ_BUFFER=1024)
    values = np.ma.masked_array(np.arange(1000.0), np.arange(1000) % 7 == 0)
    with create(
        tmp_path / "a", [(0, 5000)], [tiledb.Attr("v", "f8", nullable=True)], sparse=True
    ) as array:
        array[np.arange(1000) * 3] = {"v": values.filled(np.nan)}
    check(tmp_path / "a", {"d0": np.arange(1000) * 3, "v": values})


def test_repeated_cells_are_not_summed(tmp_path):
    with create(
        tmp_path / "m", [(0, 3)] * 2, [tiledb.Attr("v", "i4")], sparse=True, allows_duplicates=True
    ) as array:
        array[[1, 1], [2, 2]] = np.array([5, 6], "i4")
    refuses(tmp_path / "m", "cells=True")


def test_a_group(tmp_path):
    tiledb.Group.create(str(tmp_path / "g"))
    tiledb.from_numpy(str(tmp_path / "g/image"), GRID).close()
    tiledb.from_numpy(str(tmp_path / "g/0001"), np.arange(20)).close()
    with tiledb.Group(str(tmp_path / "g"), "w") as group:
        group.add("0001", name="label", relative=True)
        group.meta["title"] = "t"
    check(tmp_path / "g", {"image": GRID, "label": np.arange(20)})
    with ingested(tmp_path / "g") as db:
        assert dict(db.attrs) == {"title": "t"}


def test_a_cut_fragment(tmp_path):
    tiledb.from_numpy(str(tmp_path / "a"), GRID).close()
    cut(next(tmp_path.glob("a/__fragments/*/a0.tdb")))
    refuses(tmp_path / "a")


def test_queries_of_one_sparse_array_take_turns(tmp_path, monkeypatch):
    attrs = [tiledb.Attr("v", "f8"), tiledb.Attr("w", "f8")]
    with create(tmp_path / "m", [(0, 19), (0, 5)], attrs, sparse=True, capacity=4) as array:
        array[MATRIX.row, MATRIX.col] = {"v": MATRIX.data, "w": MATRIX.data}
    dataset, running, most = tw.dataset(tmp_path / "m"), [], []
    submit = MultiRangeIndexer._run_query

    def watched(indexer):
        running.append(indexer)
        time.sleep(0.005)
        found = submit(indexer)
        most.append(len(running))
        running.remove(indexer)
        return found

    monkeypatch.setattr(MultiRangeIndexer, "_run_query", watched)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda name: dataset.keep(name)[:], "vw"))
    assert len(most) > 2 and set(most) == {1}


@pytest.mark.parametrize("along", [0, 1])
def test_an_open_array_in_a_dict_gives_its_written_region(tmp_path, along):
    values = np.arange(400.0).reshape(20, 20)
    with create(tmp_path / "a", [(1, 1000)] * 2, [tiledb.Attr("v", "f8")]) as array:
        assert len(tw.dataset({"v": tiledb.open(array.uri)})) == 0
        array[5:25, 3:23] = values
    dataset = tw.dataset({"v": tiledb.open(str(tmp_path / "a"))}, along=along)
    assert len(dataset) == 20
    for rows in ([19, 0], [3, 2, 3]):
        for reader in (dataset, pickle.loads(pickle.dumps(dataset))):
            assert (reader[rows]["v"] == np.moveaxis(values, along, 0)[rows]).all()


def test_an_open_array_with_nulls_is_not_read_as_numbers(tmp_path):
    with create(tmp_path / "a", [(0, 1)], [tiledb.Attr("v", "f8", nullable=True)]) as array:
        array[:] = np.array([1, np.nan])
    with pytest.raises(tw.SchemaError, match="give the array's path"):
        tw.dataset({"v": tiledb.open(str(tmp_path / "a"))})


def scatter(path, rows, domain=(0, 999_999)):
    with create(path, [domain, (0, 2)], [tiledb.Attr("v", "f8")], sparse=True) as array:
        array[rows, np.arange(len(rows)) % 3] = np.arange(1.0, len(rows) + 1)
    return path


@pytest.mark.parametrize("keys", [np.arange(10), np.arange(500, 510), np.arange(10) * 111_111])
def test_a_sparse_array_has_the_rows_that_were_written(tmp_path, keys):
    batch = tw.dataset(scatter(tmp_path / "a", keys))[:]
    assert batch["v"].sum(axis=1).tolist() == list(range(1, 11))
    assert batch.get("d0", np.arange(10)).tolist() == keys.tolist()
    assert len(tw.dataset(tmp_path / "a", empty_rows=True)) == 10**6


@pytest.mark.parametrize("along", [1, "d1"])
def test_key_dim_is_along(tmp_path, along):
    found = tw.dataset(scatter(tmp_path / "s", np.arange(4), (0, 3)), along=along)[:]["v"]
    assert found.toarray().tolist() == [[1, 0, 0, 4], [0, 2, 0, 0], [0, 0, 3, 0]]
    with create(tmp_path / "d", [(0, 19), (0, 3)], [tiledb.Attr("v", "f8")]) as array:
        array[:] = GRID[..., 0]
    with tiledb.open(str(tmp_path / "d")) as array:
        for source in tmp_path / "d", {"v": array}:
            assert tw.dataset(source, along=along)[:]["v"].tolist() == GRID[..., 0].T.tolist()
    with ingested(tmp_path / "d") as db:
        assert db["v"].dims == ("d0", "d1")


def test_arrays_with_other_keys_are_not_paired(tmp_path):
    tiledb.group_create(str(tmp_path / "g"))
    for name, first in ("x", 0), ("y", 5):
        with create(tmp_path / "g" / name, [(0, 99)], [tiledb.Attr("v", "f8")]) as array:
            array[first : first + 10] = np.arange(10.0)
    with tiledb.open(str(tmp_path / "g/x")) as x, tiledb.open(str(tmp_path / "g/y")) as y:
        for source in tmp_path / "g", {"x": x, "y": y}:
            with pytest.raises(tw.FormatError, match="0 to 9 and 5 to 14"):
                tw.dataset(source)


def test_cells_that_were_never_written_are_no_values(tmp_path):
    with create(tmp_path / "a", [(0, 99)], [tiledb.Attr("v", "f8")]) as array:
        array[0:2] = np.ones(2)
        array[4:6] = np.ones(2)
    refuses(tmp_path / "a", "empty_rows=True")
    assert np.isnan(tw.dataset(tmp_path / "a", empty_rows=True)[:]["v"]).sum() == 2
