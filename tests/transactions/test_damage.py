"""A damaged file gives `CorruptionError` or the right data."""

import json
import os
import shutil
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
from xxhash import xxh64_hexdigest

import tensorwell as tw
from tensorwell._db.commit.checkpoints import checkpoint_key
from tensorwell._db.commit.frames import seal, unseal
from tensorwell._db.commit.log import record_key
from tensorwell._storage import local
from tests.transactions.samples import contents, full_sample, plain, small_sample
from tests.transactions.simulated import SimulatedStore
from tests.transactions.workers import create_table, rows_of, serials_of


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sample")
    return folder, full_sample(tw.open(folder, mode="a")).model


@pytest.fixture(params=["mapped", "pread"])
def access(request, monkeypatch):
    monkeypatch.setattr(local, "is_on_network", lambda _: request.param == "pread")


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]


def overwrite(path, data):
    """As a new file, since cutting one that is mapped would cut the map too."""
    path.unlink(missing_ok=True)
    if data is not None:
        path.write_bytes(data)


def unreadable(folder, model, names=None):
    """The tensors that raise `CorruptionError`. The others must be right."""
    try:
        db = tw.open(folder)
    except tw.CorruptionError:
        return set(model)
    found = set()
    for name in names or model:
        try:
            assert plain(db[name][...]) == model[name], name
        except tw.CorruptionError:
            found.add(name)
    return found


def verdict(folder):
    try:
        tw.open(folder).verify()
    except tw.CorruptionError as error:
        return str(error)
    return ""


def streams_by_tensor(db):
    snapshot = db._scope.connection.log.known
    return {snapshot.path(node.uid): set(node.streams()) for node in snapshot.tensors()}


def test_a_flip_in_each_stream_of_each_kind_is_caught(location, access):
    model = small_sample(db := tw.open(location, mode="a")).model
    for name, streams in streams_by_tensor(db).items():
        caught = 0
        for stream in streams:
            path = Path(location, stream.key)
            data = path.read_bytes()
            for at in (stream.offset, stream.offset + stream.stored - 1, stream.end - 1):
                overwrite(path, flipped(data, at))
                caught += len(unreadable(location, model, [name]))
            if stream == min(streams):
                assert f"tensor {name!r}" in verdict(location)
            overwrite(path, data)
        assert caught >= 3 or not streams, name


def test_each_data_file_flipped_cut_or_lost(sample, access):
    folder, model = sample
    held = streams_by_tensor(tw.open(folder))
    for path in sorted(folder.glob("data/*")):
        data, key = path.read_bytes(), f"data/{path.name}"
        names = [name for name in model if any(stream.key == key for stream in held[name])]
        try:
            for damaged in (
                flipped(data, len(data) // 2),
                data[:-1],
                b"",
                None,
                data[: len(data) // 2],
            ):
                overwrite(path, damaged)
                lost = unreadable(folder, model, names or ["dense"])
            if lost:
                assert key in (message := verdict(folder))
                assert all(f"tensor {name!r}" in message for name in lost)
        finally:
            overwrite(path, data)


def test_each_other_file_flipped_or_cut(sample):
    folder, model = sample
    paths = [p for p in folder.rglob("*") if p.is_file() and p.parent.name != "data"]
    assert {"pages", "checkpoints"} < {path.parent.name for path in paths}
    random = np.random.default_rng(0)
    for path in sorted(paths):
        data = path.read_bytes()
        try:
            for damaged in (b"", data[:-1], flipped(data, random.integers(len(data)))):
                overwrite(path, damaged)
                unreadable(folder, model, ["more/loss", "matrix"])
            # The hint is only that, and a power cut may leave anything in it.
            assert path.name in verdict(folder) or path.name == "latest"
        finally:
            overwrite(path, data)


def test_every_bit_of_the_marker_and_of_a_record_matters():
    store = SimulatedStore()
    store.open().attrs["x"] = 1
    for key in ("tensorwell.json", record_key(1)):
        for at in range(len(store.files[key])):
            with pytest.raises(tw.CorruptionError):
                SimulatedStore(store.files | {key: flipped(store.files[key], at)}).open()


@pytest.mark.parametrize(
    "read",
    [
        lambda db: db.select(db["serial"] == 3),
        lambda db: db.select(db["name"] == "row 3"),
        lambda db: db.groupby("serial").agg("vector", "sum"),
        lambda db: list(tw.Loader(tw.dataset(db), 2, shuffle=True)),
        lambda db: db.create_tensor("copy", data=db["vector"]),
        lambda db: db.compact(),
    ],
)
def test_every_way_of_reading_checks(table, location, access, read):
    table.delete("rows", [0])
    [path] = Path(location, "data").iterdir()
    overwrite(path, bytes(byte ^ 1 for byte in path.read_bytes()))
    with pytest.raises(tw.CorruptionError, match=path.name):
        read(tw.open(location, mode="a"))
    assert table.version == 3


def test_files_that_swap_places_are_caught(table, location):
    table.append("rows", rows_of(range(10, 16)))
    first, second = Path(location, "data").iterdir()
    data = first.read_bytes()
    overwrite(first, second.read_bytes())
    overwrite(second, data)
    with pytest.raises(tw.CorruptionError):
        tw.open(location)["serial"][0]


def test_verify_names_every_file_with_its_tensors_and_rows(table, location):
    files = [set(os.listdir(Path(location, "data")))]
    table.append("rows", rows_of(range(6, 10)))
    files.append(set(os.listdir(Path(location, "data"))))
    table.create_tensor("old", data=[1, 2])
    [old] = set(os.listdir(Path(location, "data"))) - files[1]
    del table["old"]
    table.delete("rows", [0])
    assert serials_of(table) and table.verify().files == 3 + table.version
    [second] = files[1] - files[0]
    Path(location, "data", second).unlink()
    overwrite(Path(location, "data", old), bytes(24))
    overwrite(Path(location, record_key(1)), b"")
    with pytest.raises(tw.CorruptionError) as raised:
        table.verify()
    heading, record, latest, earlier = str(raised.value).splitlines()
    assert location in heading and record_key(1) in record
    assert second in latest and "is missing" in latest
    assert "tensor 'serial', rows 5 to 8; tensor 'vector', rows 5 to 8" in latest
    assert old in earlier and "fails its checksum" in earlier


def test_verify_names_the_version_that_needs_a_damaged_file(table, location):
    [path] = Path(location, "data").iterdir()
    table.tag("kept")
    table.delete("rows", slice(None))
    table.compact()
    table.gc(keep=timedelta(0))
    path.unlink()
    assert "tensor 'name', rows 0 to 5, as of version 2" in verdict(location)


def test_damaged_checkpoints_can_be_deleted(sample, location):
    folder, model = sample
    shutil.copytree(folder, location)
    for page in Path(location, "checkpoints", "pages").iterdir():
        page.write_bytes(page.read_bytes()[1:])
    assert "delete the folder 'checkpoints'" in verdict(location)
    shutil.rmtree(Path(location, "checkpoints"))
    assert contents(tw.open(location)) == model and not verdict(location)


@pytest.mark.parametrize("lost", [1, 30])
def test_lost_records_do_not_make_gc_remove_later_data(lost):
    store = SimulatedStore()
    stale, db = create_table(store.open()), store.open()
    for serial in range(35):
        db.append("rows", rows_of([serial]))
    for version in range(2, 2 + lost):
        del store.files[record_key(version)]
    before = dict(store.files)
    for action in [stale.verify, lambda: stale.gc(keep=timedelta(0))]:
        with pytest.raises(tw.CorruptionError, match=f"{record_key(2)} .* is missing"):
            action()
    if lost == 1:
        with pytest.raises(tw.CorruptionError, match="is missing"):
            stale.append("rows", rows_of([99]))
    assert store.files == before


def test_the_histories_of_two_copies_cannot_be_mixed():
    store = SimulatedStore()
    db = create_table(store.open())
    copy = SimulatedStore(store.files)
    copy.open().append("rows", rows_of([1, 2]))
    db.append("rows", rows_of([3]))
    db.delete("rows", [0])
    with pytest.raises(tw.CorruptionError, match="follows"):
        SimulatedStore(store.files | copy.files).open()


def test_a_slot_that_is_taken_but_cannot_be_read_ends_the_commit(monkeypatch, no_pauses):
    store = SimulatedStore()
    db = create_table(store.open())
    monkeypatch.setattr(store, "create", lambda *_: False)
    with pytest.raises(tw.CorruptionError, match=record_key(2)):
        db.append("rows", rows_of([6]))


def test_a_lost_marker_is_not_replaced(table, location):
    Path(location, "tensorwell.json").unlink()
    with pytest.raises(tw.CorruptionError, match=r"lost its tensorwell\.json"):
        tw.open(location, mode="a")


class TestNewerDatabases:
    @pytest.fixture(autouse=True)
    def twenty_commits(self):
        self.store = SimulatedStore()
        db = create_table(self.store.open())
        for serial in range(20):
            db.append("rows", rows_of([serial]))
        self.identity = db._scope.connection.identity

    def amend(self, key, **fields):
        document = unseal(self.store.files[key], self.identity, key)
        self.store.files[key] = seal(document | fields, self.identity, key)

    def test_a_newer_format_asks_for_an_upgrade(self):
        checksum = xxh64_hexdigest(f"2 {self.identity}".encode())
        marker = {"format": 2, "id": self.identity, "checksum": checksum}
        self.store.files["tensorwell.json"] = json.dumps(marker).encode()
        with pytest.raises(tw.FormatError, match=r"format 2.*upgrade Tensorwell\.$"):
            self.store.open()

    @pytest.mark.parametrize("key", [record_key(21), checkpoint_key(20)])
    def test_an_unknown_reader_feature_stops_readers(self, key):
        self.amend(key, readers=["encryption"], ops="unreadable", snapshot="unreadable")
        with pytest.raises(tw.FormatError, match=r"'encryption'.*cannot read; upgrade"):
            self.store.open()

    @pytest.mark.parametrize("key", [record_key(21), checkpoint_key(20)])
    def test_an_unknown_writer_feature_stops_only_writers(self, key):
        self.amend(key, writers=["constraints"])
        db, before = self.store.open(), dict(self.store.files)
        assert serials_of(db) == list(range(20))
        for write in (lambda: db.append("rows", rows_of([1])), db.compact, db.gc):
            with pytest.raises(tw.FormatError, match=r"'constraints'.*cannot write; upgrade"):
                write()
        assert self.store.files == before

    def test_unknown_fields_are_ignored(self):
        self.amend(record_key(21), author="someone")
        assert serials_of(self.store.open()) == list(range(20))
