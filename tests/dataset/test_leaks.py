"""No row of a source is in two parts of a split, at one version or across several."""

import numpy as np
import pytest

import tensorwell as tw
from tests.dataset.rows import saved

HALVES = [0.5, 0.5]


def columns(first, stop, width=3):
    x = np.arange(first, stop)
    return {"x": x, "group": x // 10, "tokens": [np.full(width, n) for n in x]}


@pytest.fixture
def db(tmp_path):
    db = tw.open(tmp_path / "rows.tw", mode="a")
    db.create_dimension("rows")
    db.create_tensor("x", "int64", ("rows",))
    db.create_tensor("group", "int64", ("rows",))
    db.create_tensor("tokens", "int64", ("rows", None))
    db.append("rows", columns(0, 200))
    return db


def seen(ds):
    batch = ds[:]
    return set(batch.get("x", batch.get("tokens")).ravel().tolist())


def with_group(windows):
    return windows.map(lambda batch: {"x": batch["x"], "group": batch["group"][:, 0]})


SAFE = {
    "rows": lambda db: tw.dataset(db).split(HALVES),
    "view": lambda db: tw.dataset(db.select(db["x"] > 4, rows=slice(3, None))).split(HALVES),
    "tensors": lambda db: tw.dataset({"x": db["x"]}).split(HALVES),
    "repeats": lambda db: tw.dataset(db).take(np.arange(300) % 150).split(HALVES),
    "sort": lambda db: tw.dataset(db).sort("x", descending=True).map(dict).split(HALVES),
    "filter": lambda db: tw.dataset(db).filter(lambda b: b["x"] % 3 > 0).split(HALVES),
    "concat": lambda db: tw.concat([tw.dataset(db).take(slice(7, None)), tw.dataset(db)]).split(
        HALVES
    ),
    "groups": lambda db: tw.concat([tw.dataset(db)] * 2).split(HALVES, by="group"),
    "index": lambda db: tw.dataset(db).with_index().split(HALVES, by="index"),
    "windows of one": lambda db: tw.dataset(db).keep("x").windows(1).split(HALVES),
    "windows of groups": lambda db: with_group(tw.dataset(db).windows(3, by="group")).split(
        HALVES, by="group"
    ),
    "whole documents": lambda db: tw.dataset(db).pack("tokens", 3).split(HALVES),
    "then pack": lambda db: [part.pack("tokens", 7) for part in tw.dataset(db).split(HALVES)],
}


@pytest.mark.parametrize("name", SAFE)
def test_a_row_keeps_its_side_through_every_edit(db, name):
    first, (train, test) = db.version, SAFE[name](db)
    loader, trained, tested = tw.Loader(train, 16), seen(train), seen(test)
    state = saved(loader)
    for edit in (
        lambda: db.delete("rows", [0, 1, 57]),
        lambda: db.append("rows", columns(200, 230)),
        db.compact,
        lambda: db.restore(first),
        lambda: db.append("rows", columns(230, 260)),
    ):
        edit()
        loader.refresh()
        again = SAFE[name](db)
        assert seen(again[0]) == seen(loader.dataset) == seen(train.at(None))
        resumed = tw.Loader(again[0], 16)
        resumed.load_state_dict(state)
        trained |= seen(again[0]) | seen(resumed.dataset)
        tested |= seen(again[1])
    assert not trained & tested and min(len(trained), len(tested)) > 50


SHARING = {
    "windows": lambda ds: ds.windows(2).split(HALVES),
    "windows, by offset": lambda ds: ds.windows({0: "x", 9: "x"}).split(HALVES),
    "windows, then more": lambda ds: ds.windows(4).map(dict).take(slice(90)).split(HALVES),
    "windows, across groups": lambda ds: with_group(ds.windows(3)).split(HALVES, by="group"),
    "windows, joined": lambda ds: tw.concat(
        [ds.take(slice(n, None)).windows(2, stride=2) for n in (0, 1)]
    ).split(HALVES),
    "pack": lambda ds: ds.pack("tokens", 4).split(HALVES),
    "pack, in pieces": lambda ds: ds.pack("tokens", 1).split(HALVES),
    "concat": lambda ds: tw.concat([ds, ds.map(lambda b: {**b, "group": -b["group"]})]).split(
        HALVES, by="group"
    ),
}


@pytest.mark.parametrize("name", SHARING)
def test_parts_that_would_share_a_row_are_refused(db, name):
    for source in (db, columns(0, 200)):
        with pytest.raises(tw.SchemaError, match=f"follow {name.split(',')[0]} .*split first"):
            SHARING[name](tw.dataset(source))


REGROUPED = {
    "windows": lambda ds: ds.keep("x").windows(4, stride=4).split(HALVES),
    "keyed windows": lambda ds: with_group(ds.windows(10, stride=10)).split(HALVES, by="group"),
    "pack": lambda ds: ds.pack("tokens", 6).split(HALVES),
}


@pytest.mark.parametrize("name", REGROUPED)
def test_groups_that_a_delete_would_shift_are_split_only_without_versions(db, name):
    train, test = map(seen, REGROUPED[name](tw.dataset(columns(0, 200))))
    assert train and test and sorted([*train, *test]) == list(range(200))
    with pytest.raises(tw.SchemaError, match="after an edit; split first"):
        REGROUPED[name](tw.dataset(db))


def test_packed_rows_do_not_move_to_where_they_would_share_documents(db):
    train, _ = tw.dataset(db).pack("tokens", 3).split(HALVES)
    db["tokens"][0] = [0]
    with pytest.raises(tw.SchemaError, match="then pack each part"):
        train.at(None)


def test_a_changed_key_takes_no_row_into_another_part(db):
    def parts(ds):
        return ds.split(HALVES, by="group")

    before, (train, test) = db.version, parts(tw.dataset(db))
    loaders = [tw.Loader(part, 8) for part in (train, test)]
    state, row = saved(loaders[1]), int(test[0]["x"])
    db["group"][row] = train[0]["group"]
    for move in (lambda: train.at(None), loaders[0].refresh):
        with pytest.raises(tw.SchemaError, match="1 of the other parts' rows"):
            move()
    assert loaders[0].version == before
    assert seen(test.at(None)) == seen(test) - {row}

    with pytest.raises(tw.StateError, match=rf"ds.at\({before}\).split"):
        tw.Loader(parts(tw.dataset(db))[1], 8).load_state_dict(state)
    tw.Loader(parts(tw.dataset(db).at(before))[1], 8).load_state_dict(state)


class Editions(tw.Source):
    schema = {"x": tw.Field("int64")}  # noqa: RUF012
    ROWS = np.arange(100), np.arange(150), np.arange(1, 160)

    def __init__(self, version):
        self.version = version

    def __len__(self):
        return len(self.ROWS[self.version])

    def read(self, rows, fields):
        return {"x": self.ROWS[self.version][rows]}

    def at(self, version):
        return Editions(version)


def test_a_users_source_may_grow_but_needs_a_key_to_lose_rows():
    train, test = tw.dataset(Editions(0)).split(HALVES)
    assert seen(train) < seen(train.at(1)) and not seen(train.at(1)) & seen(test)
    with pytest.raises(tw.SchemaError, match="by= naming a field"):
        train.at(2)
    train, test = tw.dataset(Editions(0)).split(HALVES, by="x")
    assert not seen(train.at(2)) & seen(test)
