"""Versions, tags, restore and gc."""

import os
import shutil
import time
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path

import numpy as np
import pytest

import tensorwell as tw
from tests.transactions.samples import contents, full_sample
from tests.transactions.workers import rows_of, serials_of

NOTHING = timedelta(0)
START = list(range(6))


def data_files(location):
    return set(Path(location, "data").iterdir())


def test_history_lists_each_commit(table):
    with table.transaction("relabel"):
        table["name"][0] = "zero"
        table.delete("rows", [1, 2])
    first, second, third = table.history()
    assert (first.version, second.message, third.message) == (1, None, "relabel")
    assert second.changes == ("append 6 to dimension 'rows'",)
    assert third.changes == ("write to tensor 'name'", "delete 2 from dimension 'rows'")
    assert first.time < second.time < third.time <= datetime.now(UTC)
    assert table.history(1) == [third] and table.history(0) == []
    assert table.at(2).history(9) == [first, second]
    with pytest.raises(tw.SchemaError, match="limit"):
        table.history(-1)


def test_what_changes_nothing_makes_no_version(table):
    with table.transaction("nothing"):
        table.append("rows", rows_of([]))
    table.delete("rows", [])
    assert (table.compact(), table.gc().files, table.version) == (0, 0, 2)


def test_time_does_not_go_back_with_the_clock(table, monkeypatch):
    monkeypatch.setattr(time, "time_ns", lambda: 10**18)
    table.attrs["x"] = 1
    assert table.history()[-1].time > table.history()[-2].time


def test_at_takes_a_number_a_tag_or_a_time(table):
    table.tag("six")
    table.delete("rows", [0])
    moment, tick = table.history()[1].time, timedelta(microseconds=1)
    zoned = moment.astimezone(timezone(timedelta(hours=9)))
    local = moment.astimezone().replace(tzinfo=None)
    for ref in (
        2,
        np.int8(2),
        "six",
        moment,
        zoned,
        local,
        np.datetime64(moment.replace(tzinfo=None)),
    ):
        assert table.at(ref).version == 2 and serials_of(table.at(ref)) == START
    assert table.at(moment - tick).version == 1
    assert table.at(datetime.max).version == table.at(datetime.now()).version == 4
    assert list(table.at(0)) == []


@pytest.mark.parametrize(
    ("ref", "error", "message"),
    [
        (3, tw.NotFoundError, "from 0 to 2"),
        (-1, tw.NotFoundError, "from 0 to 2"),
        ("best", tw.NotFoundError, "no tag 'best'"),
        (datetime.min, tw.NotFoundError, "later time"),
        (np.datetime64("NaT", "s"), tw.NotFoundError, "later time"),
        (1.0, tw.SchemaError, "names no version"),
        (True, tw.SchemaError, "names no version"),
    ],
)
def test_a_ref_that_names_no_version_is_refused(table, ref, error, message):
    for use in (table.at, table.restore, lambda ref: table.tag("new", ref)):
        with pytest.raises(error, match=message):
            use(ref)


def test_restore_needs_a_version(table):
    with pytest.raises(tw.SchemaError, match="names no version"):
        table.restore(None)


def test_a_past_version_is_read_only(table):
    past = table.at(2)
    for write in (past.compact, past.gc, lambda: past.tag("t"), lambda: past.delete("rows", [0])):
        with pytest.raises(tw.ReadOnlyError, match="version 2"):
            write()


def test_tags(table):
    table.tag("a")
    table.tag("a", 2)
    with table.transaction():
        table.append("rows", rows_of([6]))
        table.tag("b")
    table.tag("c", "a")
    assert table.tags == {"a": 2, "b": 4, "c": 2} and len(table.at("b")["serial"]) == 7
    with pytest.raises(tw.SchemaError, match="already names version 2"):
        table.tag("a")
    with pytest.raises(tw.SchemaError, match="cannot be a tag"):
        table.tag("a/b")
    table.untag("a")
    with pytest.raises(tw.NotFoundError, match="no tag 'a'"):
        table.untag("a")


def test_restore_brings_back_contents_and_keys_but_no_ids(table, location):
    before, name = contents(table), table["name"]
    table.append("rows", rows_of([6, 7]), key="batch")
    table.delete("rows", [0])
    del table["name"]
    table.tag("later")
    table.restore(2)
    assert contents(table) == before and name[0] == "row 0" and table.tags == {"later": 5}
    assert table.append("rows", rows_of([8]), key="batch") == range(6, 7)
    table["serial"].write([6], [-1], as_of=3)
    assert serials_of(tw.open(location)) == [*START, 8]
    table.restore("later")
    assert table["serial"][:].tolist() == [1, 2, 3, 4, 5, 6, 7]


def test_a_restore_and_later_writes_make_one_commit(table):
    table.append("rows", rows_of([6]))
    with table.transaction():
        table.restore(2)
        rows = table.append("rows", rows_of([7]))
    assert rows == range(6, 7) and serials_of(table) == [*START, 7] and table.version == 4


def test_every_version_reads_alike_with_and_without_checkpoints(location):
    db = tw.open(location, mode="a")
    model = full_sample(db).model
    kept = [db.tags["small"], *range(db.version - 22, db.version + 1, 3), db.version]
    expected = [contents(tw.open(location).at(version)) for version in kept]
    assert expected[-1] == contents(db) == model
    shutil.rmtree(Path(location, "checkpoints"))
    assert [contents(tw.open(location).at(version)) for version in kept] == expected


def test_gc_keeps_the_latest_version_and_the_tags(table, location):
    table.tag("first")
    for serial in range(6, 50):
        table.append("rows", rows_of([serial]))
    table.tag("middle", 25)
    table.delete("rows", slice(0, 40))
    table.compact()
    before, version = data_files(location), table.version
    planned = table.gc(keep=NOTHING, dry_run=True)
    assert (data_files(location), table.version) == (before, version)
    assert table.gc(keep=NOTHING) == planned
    assert planned.expired_versions == version - 2 and len(before - data_files(location)) == 22
    fresh = tw.open(location)
    assert serials_of(fresh) == list(range(40, 50)) and len(fresh.history()) == version + 1
    assert (serials_of(fresh.at("first")), serials_of(fresh.at(25))) == (START, list(range(28)))
    with pytest.raises(tw.ExpiredError, match=f"Version 24 .* use version {version} or later"):
        fresh.at(24)
    fresh.verify()
    table.untag("first")
    table.untag("middle")
    table.gc(keep=NOTHING)
    assert len(data_files(location)) == 1


def test_gc_keeps_the_versions_that_were_live_within_keep(table, location, monkeypatch):
    day, now = 86_400 * 10**9, time.time_ns()
    for days in (1, 2, 3):
        monkeypatch.setattr(time, "time_ns", lambda days=days: now + days * day)
        table["serial"][:] = days
        table.compact()
    assert table.gc().expired_versions == table.gc(keep=timedelta.max).expired_versions == 0
    assert table.gc(keep=timedelta(hours=36)).expired_versions == 4
    fresh = tw.open(location)
    assert [fresh.at(version)["serial"][0] for version in (4, 5, 7)] == [1, 2, 3]
    table.gc(keep=timedelta(days=30))
    with pytest.raises(tw.ExpiredError):
        fresh.at(3)
    fresh.verify()


@pytest.mark.parametrize("keep", [0, None, timedelta(-1)])
def test_gc_refuses_a_bad_keep(table, keep):
    with pytest.raises(tw.SchemaError, match="timedelta"):
        table.gc(keep=keep)


def test_views_and_datasets_of_a_removed_version_say_so(table, rival):
    view, dataset = rival.select(), tw.dataset(rival)
    table.delete("rows", [0])
    table.compact()
    table.gc(keep=NOTHING)
    for read in (lambda: dataset[0], lambda: view["serial"][:], lambda: next(iter(view["name"]))):
        with pytest.raises(tw.ExpiredError, match="tag a version"):
            read()


def test_gc_lets_go_of_the_files_that_it_removes(table, location):
    maps = Path("/proc/self/maps")
    if not maps.exists():
        pytest.skip("only Linux lists a process's maps")
    table.delete("rows", [0])
    assert serials_of(table.at(2)) == START
    [old] = data_files(location)
    table.compact()
    table.gc(keep=NOTHING)
    assert os.fspath(old) not in maps.read_text()
