"""Which commits make a transaction fail, and what comes of the ones that do not."""

import shutil
from contextlib import suppress
from datetime import timedelta

import numpy as np
import pytest

import tensorwell as tw
from tests.transactions.samples import contents
from tests.transactions.simulated import SimulatedStore
from tests.transactions.workers import rows_of, serials_of


def put(name, key, value):
    return lambda db: db[name].__setitem__(key, value)


def create(name, *dims, **options):
    return lambda db: db.create_tensor(name, "int64", dims, **options).name


def append_row(db):
    db.append("rows", {"a": [7], "b": [8]})


def append_column(db):
    db.append("columns", {"m": np.full((len(db["a"]), 1), 9)})


CHANGES = {
    "append": append_row,
    "keyed": lambda db: db.append("rows", {"a": [17], "b": [18]}, key="k") and None,
    "column": append_column,
    "a0": put("a", 0, 50),
    "a3": put("a", 3, 53),
    "b0": put("b", 0, 60),
    "m01": put("m", (0, 1), 70),
    "delete0": lambda db: db.delete("rows", [0]),
    "delete3": lambda db: db.delete("rows", [3]),
    "attr": lambda db: db.attrs.update(x=2),
    "other_attr": lambda db: db.attrs.update(y=2),
    "create": create("c", "rows", fill=0),
    "inner": create("w/d", "rows", fill=0),
    "drop": lambda db: db.__delitem__("m"),
    "move": lambda db: db.move("m", "w/n"),
    "tag": lambda db: db.tag("t", 1),
    "restore": lambda db: db.restore(1),
    "compact": lambda db: db.compact(),
    "index": lambda db: db.create_index("a"),
    "gc": lambda db: db.gc(),
}
LENGTH = "append keyed delete0 delete3 "
TENSORS = "create inner drop move "
# What a transaction does, and the changes (besides a restore) that it then conflicts with.
MATRIX = {
    "nothing": (lambda db: None, ""),
    "append": (append_row, TENSORS),
    "append with the key": (CHANGES["keyed"], TENSORS + "keyed"),
    "append and look": (lambda db: db.append("rows", {"a": [1], "b": [1]})[0], TENSORS + LENGTH),
    "append a whole row": (
        lambda db: bool(db.append("rows", {"a": [1], "b": [1], "m": [[1, 1]]})),
        TENSORS + "column",
    ),
    "append a column": (append_column, LENGTH + "drop move"),
    "write a row": (put("a", 0, 5), ""),
    "write the last row": (put("a", -1, 5), LENGTH),
    "write every row": (put("a", slice(None), 5), ""),
    "write by a filter": (lambda db: put("b", db["a"] < 2, 5)(db), "delete0 delete3 a0 a3"),
    "write a cell": (put("m", (0, 1), 5), "drop move"),
    "delete a row": (CHANGES["delete3"], "delete3"),
    "read a row": (lambda db: db["a"][1], "delete0"),
    "read the first row": (lambda db: db["a"][0], "delete0 a0"),
    "read a cell": (lambda db: db["m"][0, 0], "delete0 drop move"),
    "read a matrix row": (lambda db: db["m"][0], "delete0 drop move m01 column"),
    "read everything": (lambda db: db["a"][:], LENGTH + "a0 a3"),
    "read through a view": (lambda db: db.select(rows=[0])["b"][:], "delete0 b0"),
    "read a dataset": (lambda db: tw.dataset(db["b"])[0]["b"], LENGTH + "b0"),
    "read a length": (lambda db: len(db["a"]), LENGTH),
    "read an attribute": (lambda db: db.attrs["x"], "attr"),
    "miss an attribute": (lambda db: db.attrs.get("y"), "other_attr"),
    "list attributes": (lambda db: list(db.attrs), "attr other_attr"),
    "set an attribute": (lambda db: db.attrs.update(x=3), ""),
    "miss a name": (lambda db: "c" in db, "create"),
    "list names": (list, "create drop move"),
    "create": (create("c", "rows", fill=1), "create move"),
    "create with data": (create("e", "rows", data=[1, 2, 3, 4]), LENGTH + "move"),
    "shadow a dimension": (lambda db: db.create_dimension("w/rows"), TENSORS),
    "drop": (CHANGES["drop"], "drop move"),
    "move": (lambda db: db.move("m", "k"), TENSORS),
    "list tags": (lambda db: db.tags, "tag"),
    "tag": (lambda db: db.tag("t", 2), "tag"),
    "index": (lambda db: db.create_index("a"), "compact index"),
}
# A position in a blind write means the row that it meant when it was written.
MEANS_ITS_ROW = {"write a row", "write a cell", "delete a row"}


@pytest.fixture(scope="module")
def files():
    store = SimulatedStore()
    db = store.open()
    with db.transaction():
        db.create_workspace("w")
        db.create_dimension("rows")
        db.create_dimension("columns")
        db.create_tensor("m", dims=("rows", "columns"), data=np.ones((4, 2), int), fill=0)
        db.create_tensor("a", dims=("rows",), data=np.arange(4))
        db.create_tensor("b", dims=("rows",), data=np.arange(4))
        db.attrs["x"] = 1
    db["a"][1] = 1
    return store.files


def state(db):
    return contents(db), dict(db.attrs), db.tags, db.dimensions


@pytest.mark.parametrize("name", MATRIX)
def test_a_transaction_conflicts_with_what_it_read_and_otherwise_comes_after(files, name):
    action, expected = MATRIX[name]

    def run(db):
        db.attrs["seen"] = repr(action(db))

    conflicts = set()
    for change_name, change in CHANGES.items():
        store, serial = SimulatedStore(files), SimulatedStore(files).open()
        db = store.open()
        change(serial)
        try:
            with db.transaction():
                run(db)
                change(store.open())
        except tw.ConflictError:
            conflicts.add(change_name)
        else:
            if name in MEANS_ITS_ROW and change_name == "delete0":
                continue
            serial.transact(lambda serial=serial: run(serial))
        assert state(store.open()) == state(db) == state(serial), change_name
    assert conflicts == {"restore", *expected.split()}


def test_a_conflict_names_what_changed_and_leaves_no_file(table, rival, location, tmp_path):
    before = shutil.copytree(location, tmp_path / "before")
    message = r"Version 3 changed the length of dimension 'rows'.* begun at version 2.*db\.transact"
    with pytest.raises(tw.ConflictError, match=message), table.transaction():
        table.create_tensor("large", data=np.arange(10**6) * len(table["serial"]), codec="none")
        rival.delete("rows", [0])
    assert table.gc(keep=timedelta(0)).files == 0
    assert len(list(before.glob("data/*"))) == 1


def test_blind_writes_apply_in_commit_order_to_the_rows_that_they_meant(table, rival):
    with table.transaction():
        table["name"][[1, 2, 3]] = "late"
        rival["name"][[3, 4]] = "early"
        rival.delete("rows", [0, 2])
        rival.compact()
    assert table["name"][:].tolist() == ["late", "late", "early", "row 5"]


def test_a_reader_keeps_its_version_and_never_conflicts(table, rival):
    with table.transaction():
        rival.append("rows", rows_of([6]))
        rival.delete("rows", [0])
        assert serials_of(table) == list(range(6)) and table.version == 2
    assert table.version == 4


def test_positions_are_final_at_commit(table, rival):
    with table.transaction():
        first, second = (table.append("rows", rows_of(serials)) for serials in ([10, 11], [12]))
        assert len(first) == 2
        rival.append("rows", rows_of([6, 7, 8]))
        rival.delete("rows", [0])
    assert (first, second) == (range(8, 10), range(10, 11))
    assert table["serial"][first].tolist() == [10, 11]


def test_writing_to_ones_own_new_rows_conflicts_with_an_append(table, rival):
    with pytest.raises(tw.ConflictError), table.transaction():
        table.append("rows", rows_of([10]))
        table["name"][6] = "mine"
        rival.append("rows", rows_of([6]))
    assert serials_of(table) == list(range(7))


def test_a_key_adds_once_and_finds_its_rows_as_they_move(table, rival):
    assert table.append("rows", rows_of([6, 7]), key="k") == range(6, 8)
    table.delete("rows", [0])
    version = table.version
    assert rival.append("rows", rows_of([8]), key="k") == rival.appended("rows", "k") == range(5, 7)
    assert table.version == version
    keys = [1, "1", b"1"]
    assert [table.append("rows", rows_of([9]), key=key).start for key in keys] == [7, 8, 9]
    assert table.appended("rows", np.int8(1)) == range(7, 8) and table.appended("rows", 2) is None
    table.create_dimension("others")
    table.create_tensor("other", "int8", ("others",))
    assert table.append("others", {"other": [1]}, key="k") == range(1)


def test_a_write_as_of_a_version_skips_the_rows_deleted_since(table, rival):
    dataset = tw.dataset(table).with_index()
    batch = next(iter(tw.Loader(dataset, 6, shuffle=True)))
    rival.delete("rows", [0, 3])
    rival.append("rows", rows_of([6]))
    rival.compact()
    with table.transaction():
        table["vector"].write(batch["index"], -batch["vector"], as_of=dataset.version)
        rival.delete("rows", [1])
    assert table["serial"][:].tolist() == [1, 4, 5, 6]
    assert table["vector"][:, 0].tolist() == [-10, -40, -50, 60]


def test_reading_a_tag_conflicts_with_moving_it(table, rival):
    table.tag("best", 1)
    with pytest.raises(tw.ConflictError, match="tags"), table.transaction():
        rival.untag("best")
        rival.tag("best", 2)
        table.attrs["best rows"] = len(table.at("best")["serial"])
        assert table.attrs["best rows"] == 0


def test_a_write_that_is_tried_again_keeps_the_rows_of_an_iterator(db):
    rival = tw.open(db._scope.connection.store.location, mode="a")
    db.create_dimension("rows")
    db.create_tensor("tokens", "int8", ("rows", None))

    def rows():
        yield [1]
        with suppress(tw.SchemaError):
            rival.create_tensor("other", "int8", ("rows",), fill=0)
        yield [2, 3]

    assert db.append("rows", {"tokens": rows()}) == range(2)
    assert contents(db)["tokens"] == [[1], [2, 3]]


def test_patches_merged_by_racing_writers_and_compactions_keep_the_last_write():
    store, random = SimulatedStore(), np.random.default_rng(0)
    handles, model = [store.open() for _ in range(3)], np.zeros((12, 3), np.int64)
    handles[0].create_tensor("x", data=model)

    def race(depth):
        db = handles[depth]
        if depth + 1 < len(handles) and random.random() < 0.5:
            store.before["create"] = lambda: [race(depth + 1) for _ in range(random.integers(4))]
        if random.random() < 0.03:
            db.compact()
        else:
            key = random.integers(12), slice(random.integers(3), 3)
            db["x"][key] = value = random.integers(1, 10**9)
            model[key] = value
        store.before.clear()

    for _ in range(120):
        race(0)
        np.testing.assert_array_equal(handles[0]["x"][:], model)
    np.testing.assert_array_equal(store.open()["x"][:], model)
