"""Ctrl-C at each moment of a write leaves a sound database, and handles that still commit."""

import re
from contextlib import ExitStack, nullcontext
from functools import partial
from itertools import count

import pytest

import tensorwell as tw
from tests.transactions.interrupting import interrupted
from tests.transactions.simulated import SimulatedStore
from tests.transactions.wrappers import IN_A_WITH, wrapper

COMMITTING = re.compile(
    r"contextlib|handles/(scope|blocks|enclosing)|commit/(transaction|log)|writer"
)
BLOCKS = re.compile(r"contextlib|guarded|handles/(scope|blocks|enclosing|database)")
WRAPPERS = re.compile(r"contextlib|guarded|wrappers|handles/(scope|blocks)")


# Python reports and drops an interrupt that lands in the clean-up of a generator.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupted_write_is_whole_or_absent_and_later_ones_commit():
    original = SimulatedStore()
    original.open().create_tensor("x", data=[1, 2])
    seen = set()
    for moment in count():
        store = SimulatedStore(original.files)
        db = store.open()
        tensor = db["x"]
        # A notebook keeps the traceback, and so every generator that was under way.
        kept = interrupted(partial(tensor.__setitem__, ..., 7), moment, COMMITTING)
        if kept is None:
            break
        db.attrs["later"] = True
        other = store.open()
        assert "later" in other.attrs, moment
        seen.add(tuple(other["x"][:].tolist()))
    assert seen == {(1, 2), (7, 7)}


def in_a_block(db):
    with db.transaction():
        db.attrs["first"] = True
        db.attrs["second"] = True


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("around", [nullcontext, tw.Database.transaction])
def test_an_interrupted_block_is_whole_or_absent_and_later_writes_commit(around):
    original = SimulatedStore()
    original.open()
    seen = set()
    for moment in count():
        store = SimulatedStore(original.files)
        db = store.open()
        with around(db):
            kept = interrupted(partial(in_a_block, db), moment, BLOCKS)
            db.attrs["later"] = True
        if kept is None:
            break
        seen.add(tuple(sorted(store.open().attrs)))
    assert seen == {("later",), ("first", "later", "second")}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("around", [nullcontext, tw.Database.transaction])
@pytest.mark.parametrize("within", IN_A_WITH)
def test_an_interrupted_wrapper_takes_no_later_writes(within, around):
    original = SimulatedStore()
    original.open()
    for moment in count():
        store = SimulatedStore(original.files)
        db = store.open()
        with around(db):
            work = partial(db.attrs.update, first=True)
            kept = interrupted(partial(within, db, work), moment, WRAPPERS)
            db.attrs["later"] = True
        if kept is None:
            break
        assert "later" in store.open().attrs, moment
    assert moment > 20


@pytest.mark.parametrize("on_a_stack", [False, True])
def test_a_statement_that_runs_again_does_not_join_the_block_that_it_left_open(on_a_stack):
    store = SimulatedStore()
    db, kept = store.open(), []

    def interrupt_first(exit):
        def interrupting(self, *error):
            if not kept:
                raise KeyboardInterrupt
            return exit(self, *error)

        return interrupting

    class Stack(ExitStack):
        __exit__ = interrupt_first(ExitStack.__exit__)

    class Wrapper(type(wrapper(db))):
        __exit__ = interrupt_first(type(wrapper(db)).__exit__)

    for name in ("interrupted", "again"):
        try:
            with Stack() if on_a_stack else Wrapper(wrapper.__wrapped__, (db,), {}) as stack:
                if on_a_stack:
                    stack.enter_context(db.transaction())
                db.attrs[name] = True
        except KeyboardInterrupt as error:
            kept.append(error)
    assert set(store.open().attrs) == {"again"}


def test_a_block_also_works_as_a_decorator_on_a_stack_and_by_hand():
    store = SimulatedStore()
    db = store.open()

    @db.transaction("decorated")
    def note(name):
        db.attrs[name] = True
        assert name not in store.open().attrs
        return name

    assert [note("a"), note("b")] == ["a", "b"]
    with ExitStack() as stack:
        stack.enter_context(db.transaction("stacked"))
        note("c")
    block = db.transaction("by hand")
    assert hasattr(block, "__exit__")
    block.__enter__()
    note("d")
    block.__exit__(None, None, None)
    messages = [commit.message for commit in store.open().history()]
    assert messages == ["decorated", "decorated", "stacked", "by hand"]
    with pytest.raises(tw.StateError, match="already ended"):
        block.__exit__(None, None, None)
