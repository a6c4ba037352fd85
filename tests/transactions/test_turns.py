"""Taking turns saves writers work, and never decides or blocks a commit."""

import errno
import fcntl
import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import pytest

import tensorwell as tw
from tensorwell._storage import turns
from tests.limits import set_limits
from tests.transactions.interrupting import interrupted
from tests.transactions.syscalls import watching
from tests.transactions.workers import rows_of, serials_of


@contextmanager
def holding_the_turn(location):
    with open(Path(location, "tensorwell.json"), "rb") as marker:
        fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def test_writers_that_take_turns_write_each_record_once(table, location, monkeypatch):
    set_limits(monkeypatch, _PATIENCE_SECONDS=60)
    slots = []

    def write(first):
        db = tw.open(location, mode="a")
        for serial in range(first, first + 10):
            db.append("rows", rows_of([serial]))

    def note(name, *paths):
        if name == "link" and "/log/" in paths[1]:
            slots.append(paths[1])

    with watching(note), ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(6, 46, 10)))
    assert sorted(serials_of(table)) == list(range(46))
    assert len(slots) == len(set(slots)) == 40


def test_a_writer_that_keeps_its_turn_stops_nobody(table, rival, location):
    with holding_the_turn(location):
        for serial in range(6, 12):
            (table if serial % 2 else rival).append("rows", rows_of([serial]))
    assert serials_of(table) == list(range(12))


def test_a_commit_that_conflicts_gives_its_turn_up(table, rival, location):
    with pytest.raises(tw.ConflictError), table.transaction():
        table.append("rows", rows_of([len(serials_of(table))]))
        rival.append("rows", rows_of([6]))
    with holding_the_turn(location):
        assert serials_of(table) == list(range(7))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupted_writer_gives_its_turn_up(location):
    Path(location).mkdir(exist_ok=True)
    (marker := Path(location, "tensorwell.json")).touch()

    def take():
        with turns.Turns().taking(str(marker), list):
            pass

    for moment in count():
        kept = interrupted(take, moment, re.compile("guarded"))
        with holding_the_turn(location):
            if kept is None:
                break
    assert moment > 4


def test_a_file_system_without_locks_works(table, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert table.append("rows", rows_of([6])) == range(6, 7)
