"""Workers that fork, die or change their limits."""

import multiprocessing
import os
import resource
import shutil
import signal
import threading
from itertools import count
from unittest import mock

import numpy as np

import tensorwell as tw
from tensorwell._db.commit.marker import MARKER
from tensorwell._storage import disk, mapping, turns
from tests.transactions import scenarios
from tests.transactions.syscalls import watching
from tests.transactions.workers import main, pause, rows_of, serials_of

_HUNG_SECONDS = 60


def in_child(function):
    """The exit code of a forked child that runs `function`; negative for a signal."""
    if not (child := os.fork()):
        try:
            signal.alarm(_HUNG_SECONDS)
            function()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def kill_at_each_step(template, action):
    """Returns the copies of the database, one for each step at which a child was killed."""
    copies = []

    def work():
        steps = count(1)

        def maybe_die(*_):
            if next(steps) == len(copies):
                os.kill(os.getpid(), signal.SIGKILL)

        with watching(maybe_die):
            db = tw.open(copies[-1], mode="a")
            if action != "create":
                scenarios.ACTIONS[action](db)

    while True:
        copies.append(shutil.copytree(template, f"{template}-{len(copies)}", copy_function=os.link))
        if not (code := in_child(work)):
            return copies[:-1]
        assert code == -signal.SIGKILL


def append_until_killed(location, first):
    db = tw.open(location, mode="a")
    for serial in count(first, 2):
        db.append("rows", rows_of([serial, serial + 1]))
        print(serial, flush=True)


def append_past_file_size_limit(location):
    db = tw.open(location, mode="a")
    _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, most))
    try:
        db.append("rows", rows_of(range(1000)))
    except tw.StorageError as error:
        db.append("rows", rows_of([6]))
        return str(error)


def read_many_files(location, files):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, most))
    db = tw.open(location, mode="a")
    db.create_dimension("rows")
    db.create_tensor("serial", "int64", ("rows",))
    with mock.patch.object(disk, "sync_file"):
        for serial in range(files):
            db.append("rows", {"serial": [serial]})
    db.close()
    sums = []
    for maps in (mapping.MAX_MAPS, 100, 0):
        with mock.patch.object(mapping, "MAX_MAPS", maps), tw.open(location) as db:
            np.testing.assert_array_equal(db["serial"][:], np.arange(files))
            loader = tw.Loader(tw.dataset(db), 500, shuffle=True)
            sums.append(sum(int(batch["serial"].sum()) for batch in loader))
    tw.open(location).verify()
    return sums


def read_on_both_sides_of_a_fork(location):
    db = tw.open(location, mode="a")
    dataset, before = tw.dataset(db), serials_of(db)

    def work():
        assert dataset[np.arange(len(before))]["serial"].tolist() == before
        assert serials_of(db)[: len(before)] == before
        db.append("rows", rows_of([os.getpid()]))

    children = [multiprocessing.get_context("fork").Process(target=work) for _ in range(3)]
    for child in children:
        child.start()
    work()
    for child in children:
        child.join(_HUNG_SECONDS)
    return [child.exitcode for child in children]


def fork_while_threads_read(location, forks):
    done = threading.Event()

    def read():
        assert serials_of(tw.open(location)) == list(range(6))

    def keep_reading():
        while not done.is_set():
            read()

    read()
    thread = threading.Thread(target=keep_reading)
    thread.start()
    try:
        return next(filter(None, (in_child(read) for _ in range(forks))), 0)
    finally:
        done.set()
        thread.join()


def fork_in_a_transaction(location):
    """The child tries to read, to write and to commit. The parent then commits."""
    db, parent, refusals = tw.open(location, mode="a"), os.getpid(), 0
    try:
        with db.transaction():
            db.create_tensor("large", data=np.arange(1_000_000), codec="none")
            if child := os.fork():
                refusals = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            for attempt in () if child else (lambda: db["serial"], lambda: db.tag("child")):
                try:
                    attempt()
                except tw.StateError:
                    refusals += 1
    except tw.StateError:
        refusals += 1
    finally:
        if os.getpid() != parent:
            os._exit(refusals)
    return refusals


def fork_beside_a_writer(location):
    db, begun, forked = tw.open(location, mode="a"), threading.Event(), threading.Event()
    reading, writing = os.pipe()

    def write():
        with db.transaction():
            db.append("rows", rows_of([6]))
            begun.set()
            forked.wait()
            db.append("rows", rows_of([7]))
        os.write(writing, b".")

    def read():
        os.read(reading, 1)
        assert serials_of(db) == list(range(8))
        db.append("rows", rows_of([8]))

    threading.Thread(target=write).start()
    begun.wait()
    os.register_at_fork(after_in_parent=forked.set)
    return in_child(read)


def fork_during_a_turn(location):
    """Whether the turn is still taken once the process that had it has died."""
    path, (reading, writing), begun = f"{location}/{MARKER}", os.pipe(), threading.Event()

    def take():
        with turns.Turns().taking(path, int):
            begun.set()
            threading.Event().wait()

    def fork_and_die():
        threading.Thread(target=take).start()
        begun.wait()
        if not os.fork():
            os.close(writing)
            os.write(started, b".")
            os.read(reading, 1)

    has_started, started = os.pipe()
    in_child(fork_and_die)
    os.read(has_started, 1)
    with open(path, "rb") as file:
        return turns._is_taken(file)


def hold_a_transaction(location):
    db = tw.open(location, mode="a")
    with db.transaction():
        db.create_tensor("large", data=np.arange(1_000_000), codec="none")
        pause()


if __name__ == "__main__":
    main(globals())
