"""Calls that read and write at once, when another commit gets in between."""

from contextlib import suppress
from datetime import timedelta

import numpy as np
import pytest

import tensorwell as tw
from tests.limits import set_limits
from tests.transactions.simulated import SimulatedStore


@pytest.fixture
def store():
    """Four rows, of which the one whose `serial` is 1 is flagged."""
    store = SimulatedStore()
    db = store.open()
    with db.transaction():
        db.create_dimension("rows")
        db.create_tensor("serial", dims=("rows",), data=np.arange(4))
        db.create_tensor("flag", dims=("rows",), data=np.arange(4) == 1)
        db.create_tensor("value", "int64", ("rows",), fill=-1)
        db.create_tensor("pair", "int64", ("rows", 2), fill=-1)
        db.create_tensor("where", data=[1])
    return store


def shift(store):
    """Move every row up by one, and keep the length."""
    db = store.open()
    with db.transaction():
        db.delete("rows", [0])
        db.append("rows", {"serial": [4], "flag": [False]})
        db["where"][0] = 0


def racing(store):
    db = store.open()
    store.before["create"] = lambda: shift(store)
    return db


def test_a_copy_of_one_tensor_to_another_stays_aligned(store):
    db = racing(store)
    db["value"][:] = db["serial"]
    assert db["value"][:].tolist() == db["serial"][:].tolist() == [1, 2, 3, 4]


def test_literal_positions_keep_their_rows_beside_values_from_another_dimension(store):
    db = racing(store)
    db["value"][[2]] = db["where"]
    assert db["value"][:].tolist() == [-1, 0, -1, -1]


@pytest.mark.parametrize("index", ["flag", "where"])
def test_a_tensor_as_an_index_writes_the_rows_that_it_names(store, index):
    db = racing(store)
    db["pair"][db[index], :] = 9
    assert db["serial"][db["pair"][:, 0] == 9].tolist() == [1]


USES = {
    "delete": lambda db, index: (db.delete("rows", index), {1, 2, 3} - set(db["serial"]))[1],
    "select": lambda db, index: set(db.select(rows=index)["serial"]),
    "read": lambda db, index: set(db["serial"][index, ...]),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("index", ["flag", "where"])
def test_a_tensor_as_an_index_comes_from_the_version_of_the_rows(store, use, index):
    for moment in range(12):
        copy = SimulatedStore(store.files)
        db = copy.open()

        def wait(reads, copy=copy):
            copy.before["read"] = (lambda: wait(reads - 1)) if reads else lambda: shift(copy)

        tensor = db[index]
        wait(moment)
        assert USES[use](db, tensor) == {1}, moment


def test_of_rivals_for_an_attribute_only_one_wins(store):
    db, rival, got = store.open(), store.open(), []
    store.before["create"] = lambda: got.append(rival.attrs.setdefault("owner", "rival"))
    got.append(db.attrs.setdefault("owner", "me"))
    store.before["create"] = lambda: got.append(rival.attrs.pop("owner", None))
    got.append(db.attrs.pop("owner", None))
    assert got == ["rival", "rival", "rival", None]
    with pytest.raises(tw.NotFoundError, match="owner"):
        db.attrs.pop("owner")


def test_attributes_are_listed_and_cleared_at_once(store):
    db = store.open()
    db.attrs.update(a=1, b=2, c=3)
    items, version = iter(db.attrs.items()), db.version
    assert next(items) == db.attrs.popitem() == ("a", 1)
    db.attrs.clear()
    assert list(items) == [("b", 2), ("c", 3)] and not db.attrs and db.version == version + 2


def test_a_write_into_ragged_rows_skips_those_that_were_deleted_and_compacted(store):
    db = store.open()
    tokens = db.create_tensor("tokens", "int8", ("rows", None), data=[[1], [2, 2], [3], [4]])
    version = db.version
    db.delete("rows", [0])
    db.compact()
    tokens.write(([0, 1, 2], 0), [7, 8, 9], as_of=version)
    tokens.write(([0], 0), 7, as_of=version)
    assert tokens[:].tolist() == [[8, 2], [9], [4]]


def test_tags_made_together_name_one_version(store):
    db, rival = store.open(), store.open()
    with db.transaction():
        db.tag("a")
        db.tag("b")
        db.attrs["x"] = 1
        db.tag("c")
        db.tag("c")
        db.tag("d", "c")
        rival.attrs["y"] = 1
    assert db.tags == {"a": 1, "b": 1, "c": 3, "d": 3}


@pytest.mark.parametrize("sparse", [False, True])
def test_merging_a_transactions_own_writes_claims_no_other_cell(sparse):
    store, random = SimulatedStore(), np.random.default_rng(0)
    db, model = store.open(), np.full((40, 40), 7)
    tensor = db.create_tensor("x", data=model * 0, sparse=sparse)
    cells = [(row, column) for row in range(0, 40, 2) for column in (1, 5, 6)]
    cells += [(row, column) for column in range(10, 40) for row in (3, 9)]
    with db.transaction():
        for cell in cells + cells[::3]:
            tensor[cell] = model[cell] = random.integers(100)
        store.open()["x"][...] = 7
    found = store.open()["x"][:]
    np.testing.assert_array_equal(found.toarray() if sparse else found, model)
    [node] = db._scope.connection.log.known.tensors()
    assert len(node.columns["values"].patches) < len(cells) * 0.6


def work(db, seed):
    """A few steps that name rows by value, so that they mean the same at any version."""
    random = np.random.default_rng(seed)
    for step in random.integers(8, size=random.integers(1, 4)):
        number, serial = int(random.integers(10**6)), db["serial"]
        if step < 3:
            db.append("rows", {"serial": [number, number + 1], "flag": [True, False]})
        elif step == 3:
            for turn in range(5):
                db["pair"][serial > number + turn, turn % 2] = number
        elif step == 4:
            db.delete("rows", (serial > number) & (serial < number + 10**5))
        elif step == 5:
            db.create_index("serial")
        elif step == 6:
            for turn in range(5):
                db["where"][0] = number + turn
        elif seed % 3 == 0:
            db.restore("mark")
        else:
            db.attrs["total"] = int(serial[:].sum() + db["where"][0])


@pytest.mark.parametrize("seed", range(4))
def test_transactions_among_upkeep_equal_those_that_committed_run_in_order(
    store, seed, monkeypatch
):
    set_limits(monkeypatch, MAX_DEPTH=4)
    random = np.random.default_rng(seed)
    store.open().tag("mark")
    serial, handles = SimulatedStore(store.files).open(), [store.open() for _ in range(3)]

    def act(depth):
        db, choice, number = handles[depth], random.random(), int(random.integers(2**31))
        if depth + 1 < len(handles):
            moment = random.choice(["put", "create", "entries", "delete"])
            store.before[moment] = lambda: (store.before.clear(), act(depth + 1), act(depth + 1))
        if choice < 0.15:
            db.compact()
        elif choice < 0.35:
            db.gc(keep=timedelta(0))
        elif choice < 0.4:
            db.transact(lambda: (db.untag("mark"), db.tag("mark")))
            serial.transact(lambda: (serial.untag("mark"), serial.tag("mark")))
        else:
            with suppress(tw.ConflictError):
                with db.transaction():
                    work(db, number)
                serial.transact(lambda: work(serial, number))
        store.before.clear()

    for _ in range(25):
        act(0)
        db = store.open()
        assert dict(db.attrs) == dict(serial.attrs)
        for name in serial:
            np.testing.assert_array_equal(db[name][...], serial[name][...])
    store.open().verify()
