"""A write joins a transaction only where the code shows that it does."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager

import pytest

import tensorwell as tw
from tests.transactions.wrappers import WRAPPED, ByHand, wrapper


class Failure(Exception):
    pass


@pytest.fixture
def db(location):
    return tw.open(location, mode="a")


@pytest.fixture
def stored(db, location):
    """The names of the attributes that are committed."""
    other = tw.open(location)
    return lambda: set(other.attrs)


def note(db, name):
    db.attrs[name] = True


def stacked(db):
    stack = ExitStack()
    stack.enter_context(db.transaction())
    return stack


def pausing_directly(db):
    with db.transaction():
        yield note(db, "first")
        yield note(db, "second")


def pausing_in_a_wrapper(db):
    with wrapper(db):
        yield note(db, "first")
        yield note(db, "second")


def pausing_on_a_stack(db):
    with ExitStack() as stack:
        stack.enter_context(db.transaction())
        yield note(db, "first")
        yield note(db, "second")


def pausing_by_hand(db):
    block = db.transaction()
    block.__enter__()
    yield note(db, "first")
    yield note(db, "second")
    block.__exit__(None, None, None)


def delegating(db):
    yield from pausing_directly(db)


PAUSING = [pausing_directly, pausing_in_a_wrapper, pausing_on_a_stack, pausing_by_hand, delegating]


@pytest.mark.parametrize("generator", PAUSING)
def test_the_caller_of_a_paused_generator_is_outside_its_block(db, stored, generator):
    for step, _ in enumerate(generator(db)):
        note(db, f"alone {step}")
        with db.transaction():
            note(db, f"own {step}")
            assert f"own {step}" not in stored()
        assert {f"alone {step}", f"own {step}"} <= stored() == set(db.attrs)
        assert not {"first", "second"} & stored()
    assert {"first", "second"} <= stored() and db.version == 5


@pytest.mark.parametrize("generator", PAUSING)
def test_a_generator_keeps_its_block_on_any_thread(db, stored, generator):
    steps = generator(db)
    next(steps)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(next, steps).result()
        pool.submit(note, db, "alone").result()
        assert stored() == {"alone"}
        pool.submit(list, steps).result()
    assert stored() == {"alone", "first", "second"}


def test_a_generator_keeps_its_block_within_its_callers(db, stored):
    steps = pausing_directly(db)
    next(steps)
    with pytest.raises(Failure), db.transaction():
        next(steps)
        note(db, "undone")
        raise Failure
    list(steps)
    assert stored() == {"first", "second"}


def test_a_break_undoes_only_the_generators_writes(db, stored):
    for _ in pausing_directly(db):
        note(db, "alone")
        break
    assert stored() == {"alone"}


def test_a_generator_begun_in_a_block_is_part_of_it(db, stored):
    def reading():
        with db.transaction():
            yield from db.attrs

    with db.transaction():
        for _ in pausing_directly(db):
            note(db, "caller")
        for _ in reading():
            note(db, "before the break")
            break
        assert not stored()
    assert stored() == {"first", "second", "caller", "before the break"}
    with pytest.raises(tw.StateError, match="undone alone"), db.transaction():
        for _ in pausing_directly(db):
            note(db, "refused")
            break
    assert "refused" not in stored()


def test_half_of_a_generators_block_is_never_committed(db, stored):
    steps = pausing_directly(db)
    with db.transaction():
        with pytest.raises(Failure), db.transaction():
            next(steps)
            raise Failure
        note(db, "kept")
        with pytest.raises(tw.StateError, match="ended before"):
            list(steps)
    assert stored() == {"kept"}


async def later(db, name):
    await asyncio.sleep(0)
    note(db, name)
    await asyncio.to_thread(note, db, f"{name}, in a thread")


@asynccontextmanager
async def async_wrapper(db):
    async with AsyncExitStack() as stack:
        stack.enter_context(db.transaction())
        yield


@pytest.mark.parametrize("finishes", [False, True])
def test_tasks_belong_to_whichever_of_a_generator_and_its_caller_made_them(db, stored, finishes):
    made = {}

    async def steps():
        async with async_wrapper(db):
            made["inside"] = asyncio.create_task(later(db, "inside"))
            yield
            await made["outside"]
            await asyncio.to_thread(note, db, "inside, directly")
            yield

    async def main():
        generator = steps()
        await anext(generator)
        await made["inside"]
        await asyncio.to_thread(note, db, "directly")
        made["outside"] = asyncio.create_task(later(db, "outside"))
        await anext(generator)
        assert stored() == set(db.attrs) == {"directly", "outside", "outside, in a thread"}
        await (anext(generator, None) if finishes else generator.aclose())
        await asyncio.create_task(asyncio.sleep(0))
        assert asyncio.get_running_loop().get_task_factory() is None

    asyncio.run(main())
    inside = {name for name in stored() if name.startswith("inside")}
    assert len(inside) == (3 if finishes else 0)


def test_a_loop_that_a_generator_runs_is_in_its_block(db, stored):
    def steps():
        with db.transaction():
            yield asyncio.run(later(db, "inside"))

    for _ in steps():
        asyncio.run(later(db, "outside"))
        assert stored() == {"outside", "outside, in a thread"}
    assert len(stored()) == 4


def test_a_loops_own_task_factory_is_still_used(db):
    made = []

    def factory(loop, coroutine):
        made.append(asyncio.Task(coroutine, loop=loop))
        return made[-1]

    async def main():
        asyncio.get_running_loop().set_task_factory(factory)
        for _ in pausing_directly(db):
            assert await asyncio.gather(asyncio.sleep(0, 1)) == [1]
        assert len(made) == 2

    asyncio.run(main())


@pytest.mark.parametrize("within", WRAPPED)
def test_a_wrapped_block_commits_together_or_not_at_all(db, stored, within):
    def write(name):
        note(db, name)
        assert name in db.attrs and name not in stored()
        if name == "undone":
            raise Failure

    within(db, lambda: write("kept"))
    with pytest.raises(Failure):
        within(db, lambda: write("undone"))
    note(db, "alone")
    assert stored() == {"kept", "alone"}


def test_a_wrapper_writes_in_its_block_on_the_way_in_and_out(db, stored):
    @contextmanager
    def audited():
        with db.transaction():
            note(db, "in")
            yield
            note(db, "out")
            assert not stored()

    with audited():
        pass
    assert stored() == {"in", "out"} and db.version == 1


def test_a_stack_can_be_entered_after_it_was_filled(db, stored):
    stack = stacked(db)
    with stack:
        note(db, "first")
        moved = stack.pop_all()
    with moved:
        note(db, "second")
        assert not stored()
    assert stored() == {"first", "second"}


@pytest.fixture
def in_a_block(db, stored):
    with db.transaction():
        yield
    assert stored() == {"test"}


def test_a_fixture_encloses_its_test(db, stored, in_a_block):
    note(db, "test")
    assert not stored()


def test_a_decorator_encloses_a_coroutine_and_refuses_a_generator(db, stored):
    asyncio.run(db.transaction()(later)(db, "task"))
    assert len(stored()) == 2 and db.version == 1
    with pytest.raises(tw.SchemaError, match="generator"):
        db.transaction()(pausing_directly)


def entered(db):
    block = ByHand(db)
    block.__enter__()
    note(db, "first")
    return block


@pytest.mark.parametrize("leave_open", [stacked, entered])
def test_a_write_beside_a_block_that_may_yet_end_is_refused(db, stored, leave_open):
    block = leave_open(db)
    assert not db.attrs
    for write in (lambda: note(db, "x"), lambda: db.transact(int), db.transaction().__enter__):
        with pytest.raises(tw.StateError, match=r"test_enclosing\.py:\d+ is still open"):
            write()
    block.__exit__(None, None, None)
    note(db, "alone")
    assert stored() - {"first"} == {"alone"}


def test_a_stack_that_nothing_will_close_takes_no_writes(db, stored):
    stack = ExitStack()
    with pytest.raises(tw.StateError, match="still open"):
        stack.enter_context(db.transaction())
        note(db, "refused")
    del stack
    note(db, "alone")
    assert stored() == {"alone"}


def test_a_block_that_was_dropped_says_so_and_takes_no_more_writes(db, stored):
    entered(db)
    with pytest.warns(RuntimeWarning, match="never ended"):
        note(db, "alone")
    assert stored() == {"alone"}


def test_an_error_that_skips_an_exit_by_hand_ends_the_block(db, stored):
    block = db.transaction()

    def fail():
        block.__enter__()
        note(db, "undone")
        raise Failure

    with pytest.raises(Failure):
        fail()
    note(db, "alone")
    with pytest.raises(tw.StateError, match="outlasted"):
        block.__exit__(None, None, None)
    assert stored() == {"alone"}


@pytest.mark.parametrize("ending", ["block = db.transaction(); block.__enter__(); write()", "g()"])
def test_a_block_that_is_open_at_exit_says_so_and_leaves_nothing(db, location, tmp_path, ending):
    program = f"""
import numpy as np, tensorwell as tw
db, kept = tw.open({location!r}, mode="a"), []
write = lambda: db.create_tensor("x", data=np.arange(1_000_000), codec="none")
def steps():
    with db.transaction():
        yield write()
g = lambda: kept.append(steps()) or next(kept[0])
{ending}
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stderr.count("was never ended") == 1 and "Traceback" not in result.stderr
    assert db.version == 0 and not list(tmp_path.glob("*/data/*"))
