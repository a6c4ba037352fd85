"""Who is in a transaction: handles, inner blocks, threads and tasks."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import tensorwell as tw
from tests.transactions.workers import create_table, rows_of, serials_of

START = list(range(6))


class Failure(Exception):
    pass


def add(db, serial):
    return db.append("rows", rows_of([serial]))


def test_a_block_reads_its_own_writes_and_commits_them_together(table, rival):
    name = table["name"]
    with table.transaction("both"):
        add(table, 6)
        name[0] = "changed"
        assert name[[0, -1]].tolist() == ["changed", "row 6"]
        assert serials_of(rival) == START
    assert rival.version == 3 and rival["name"][[0, -1]].tolist() == ["changed", "row 6"]


def test_an_error_undoes_the_block(table):
    with pytest.raises(Failure), table.transaction():
        rows, made = add(table, 6), table.create_tensor("new", data=[1])
        raise Failure
    assert table.version == 2 and serials_of(table) == START
    with pytest.raises(tw.StateError, match="did not commit"):
        rows[0]
    with pytest.raises(tw.NotFoundError, match="never committed"):
        made[0]


def test_an_error_undoes_only_the_inner_block(table):
    with table.transaction():
        add(table, 6)
        with pytest.raises(Failure), table.transaction():
            undone = add(table, 7)
            table.transact(lambda: add(table, 8))
            raise Failure
        with pytest.raises(tw.SchemaError):
            table.append("rows", rows_of([9]) | {"name": [9]})
        kept = table.transact(lambda: add(table, 10))
    assert table.version == 3 and serials_of(table) == [*START, 6, 10] and kept == range(7, 8)
    with pytest.raises(tw.StateError, match="undid"):
        undone[0]


def test_what_an_undone_block_read_still_counts(table, rival):
    with pytest.raises(tw.ConflictError), table.transaction():
        with suppress(Failure), table.transaction():
            raise Failure(table["serial"][0])
        add(table, 6)
        rival["serial"][0] = 9


def test_transact_runs_again_after_a_conflict_only(table, rival):
    def copy_length():
        table.attrs["length"] = length = len(table["serial"])
        if length < 8:
            add(rival, length)
        return length

    assert table.transact(copy_length, "count") == table.attrs["length"] == 8
    assert table.history()[-1].message == "count"
    with pytest.raises(ZeroDivisionError):
        table.transact(lambda: add(table, 9).start / 0)
    assert serials_of(table) == list(range(8))


def test_transact_refuses_what_would_run_after_it(table):
    async def coroutine():
        add(table, 6)

    def generator():
        yield add(table, 6)

    for function in (coroutine, generator, None):
        with pytest.raises(tw.SchemaError, match="function"):
            table.transact(function)


def test_a_database_open_for_reading_has_transactions_that_read(table, location):
    reader = tw.open(location)
    assert reader.transact(lambda: [add(table, 6), serials_of(reader)])[1] == START
    with pytest.raises(tw.ReadOnlyError, match="mode='a'"), reader.transaction():
        add(reader, 7)


@pytest.mark.parametrize("name", ["compact", "gc"])
def test_upkeep_is_refused_within_a_block(table, name):
    with pytest.raises(tw.StateError, match="outside"), table.transaction():
        getattr(table, name)()


def test_closing_within_a_block_commits_nothing(table, rival):
    with pytest.raises(tw.StateError, match="closed"), table.transaction():
        add(table, 6)
        table.close()
    assert serials_of(rival) == START


def test_blocks_of_two_databases_can_end_in_any_order(table, tmp_path):
    other = create_table(tw.open(tmp_path / "other.tw", mode="a"))

    def writing():
        with table.transaction():
            yield add(table, 6)

    first = writing()
    next(first)
    with pytest.raises(Failure), other.transaction():
        list(first)
        add(other, 1)
        raise Failure
    assert (serials_of(table), serials_of(other)) == ([*START, 6], [])


def test_another_thread_is_outside_the_block(table):
    with ThreadPoolExecutor(1) as pool, pytest.raises(Failure), table.transaction():
        add(table, 6)
        assert pool.submit(serials_of, table).result() == START
        pool.submit(add, table, 7).result()
        raise Failure
    assert serials_of(table) == [*START, 7]


def test_threads_share_one_handle(table):
    table.attrs["count"] = 0

    def work(serial):
        table.transact(lambda: table.attrs.update(count=table.attrs["count"] + 1))
        position = add(table, serial).start
        assert serials_of(table)[position] == serial

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6, 54)))
    assert sorted(serials_of(table)) == list(range(54)) and table.attrs["count"] == 48


def test_tasks_have_their_own_transactions(table):
    async def work(serial):
        with table.transaction():
            add(table, serial)
            await asyncio.sleep(0)
            add(table, serial + 1)
            if serial == 20:
                raise Failure

    async def main():
        return await asyncio.gather(work(10), work(20), work(30), return_exceptions=True)

    assert [type(result) for result in asyncio.run(main())] == [type(None), Failure, type(None)]
    assert serials_of(table) == [*START, 10, 11, 30, 31]


def test_tasks_made_within_a_block_join_it_until_it_ends(table):
    async def later():
        add(table, 99)

    async def main():
        with table.transaction():
            await asyncio.gather(*(asyncio.to_thread(add, table, n) for n in range(6, 12)))
            task = asyncio.create_task(later())
        assert table.version == 3
        await task

    asyncio.run(main())
    assert table.version == 4 and sorted(serials_of(table)) == [*range(12), 99]


def test_a_failing_task_cannot_silently_undo_anothers_writes(table):
    async def work(serial):
        with table.transaction():
            add(table, serial)
            await asyncio.sleep(0)
            if serial == 6:
                raise Failure

    async def main():
        with table.transaction():
            await asyncio.gather(work(6), work(7), return_exceptions=True)

    with pytest.raises(tw.StateError, match="could not be undone alone"):
        asyncio.run(main())
    assert serials_of(table) == START


def test_half_of_a_tasks_block_is_never_committed(table):
    async def work():
        with table.transaction():
            add(table, 6)
            await asyncio.sleep(0)
            add(table, 7)

    async def main():
        with pytest.raises(tw.StateError, match="still in an inner"), table.transaction():
            task = asyncio.create_task(work())
            await asyncio.sleep(0)
        with pytest.raises(tw.StateError, match="ended before"):
            await task

    asyncio.run(main())
    assert serials_of(table) == START
