"""Forks, limits and pickles."""

import pickle

import pytest

import tensorwell as tw
from tensorwell import errors
from tests.transactions import local_workers
from tests.transactions.processes import run_together
from tests.transactions.workers import rows_of, serials_of


def test_both_sides_of_a_fork_read_and_write(table, location):
    assert run_together((local_workers.read_on_both_sides_of_a_fork, location)) == [[0, 0, 0]]
    assert len(set(serials_of(table))) == 6 + 4
    table.verify()


def test_a_fork_while_another_thread_reads_does_not_hang(table, location):
    assert run_together((local_workers.fork_while_threads_read, location, 150)) == [0]


def test_a_forked_child_can_neither_use_nor_harm_its_parents_transaction(table, location):
    assert run_together((local_workers.fork_in_a_transaction, location)) == [3]
    assert table["large"][-1] == 999_999 and table.version == 3 and not table.tags
    table.verify()


def test_5000_files_are_read_with_256_descriptors(location):
    assert run_together((local_workers.read_many_files, location, 5000)) == [[sum(range(5000))] * 3]


def test_a_pickled_version_stays_at_it(table):
    sent = pickle.dumps(table.at(table.version))
    table.append("rows", rows_of([6]))
    assert serials_of(pickle.loads(sent)) == list(range(6))


def test_uncommitted_changes_cannot_be_pickled(table):
    with table.transaction():
        table.append("rows", rows_of([6]))
        with pytest.raises(tw.StateError, match="uncommitted"):
            pickle.dumps(table.select())


def subclasses(cls):
    return {cls}.union(*map(subclasses, cls.__subclasses__()))


def test_every_error_of_the_database_survives_pickling(table):
    homes = ("tensorwell.errors", "tensorwell._db.", "tensorwell._layout.")
    classes = [cls for cls in subclasses(tw.TensorwellError) if cls.__module__.startswith(homes)]
    assert errors.CommitUnknownError in classes
    for cls in classes:
        copy = pickle.loads(pickle.dumps(cls("the 'message'")))
        assert (type(copy), str(copy)) == (cls, "the 'message'")


def test_a_storage_error_keeps_its_number_through_pickling(table, location):
    with pytest.raises(tw.StorageError) as raised:
        table._scope.connection.store.read("data")
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (str(copy), copy.errno) == (str(raised.value), raised.value.errno)


def test_a_child_reads_what_a_thread_of_its_parent_went_on_to_commit(table, location):
    assert run_together((local_workers.fork_beside_a_writer, location)) == [0]
    assert serials_of(table) == list(range(9))
    table.verify()


def test_a_child_does_not_keep_the_turn_of_a_parent_that_dies(table, location):
    assert run_together((local_workers.fork_during_a_turn, location)) == [False]
