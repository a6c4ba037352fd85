"""Which open `transaction()` block encloses the code that is running.

A block is noted in the context of its thread or task, which the tasks made within it inherit. But a
generator runs in the context of whoever resumes it, so its block is found by its frame instead.
"""

import atexit
import sys
from contextlib import suppress
from contextvars import ContextVar, copy_context
from threading import get_ident
from types import FrameType
from typing import Any

from tensorwell._db.commit.connection import Connection
from tensorwell._db.scope.blocks import TransactionBlock
from tensorwell._db.scope.holders import Hold, Holder
from tensorwell._util import frames

_entered: ContextVar[tuple[TransactionBlock, ...]] = ContextVar("tensorwell_blocks", default=())
_inherited: ContextVar[tuple[TransactionBlock, ...]] = ContextVar(
    "tensorwell_inherited", default=()
)
"""The blocks that enclosed the making of this task."""
_held: dict[TransactionBlock, FrameType | None] = {}
"""The process's blocks that have holders, each with its key in `_by_generator`."""
_by_generator: dict[FrameType, list[TransactionBlock]] = {}


def enter(block: TransactionBlock) -> None:
    if holder := block.holder:
        _held[block] = generator = holder.generator
        if generator:
            _by_generator.setdefault(generator, []).append(block)
            _watch_tasks()
    _entered.set((*_entered.get(), block))


def leave(block: TransactionBlock) -> None:
    """Call it after clearing `is_open`: Ctrl-C can skip a call, but not a store."""
    block.release()
    if block.holder:
        if generator := _held.pop(block, None):
            if others := [other for other in _by_generator.get(generator, ()) if other.is_open]:
                _by_generator[generator] = others
            else:
                _by_generator.pop(generator, None)
        block.holder.let_go()
    # Not a reset to the old value: generators can leave their blocks in any order.
    _entered.set(tuple(other for other in _entered.get() if other.is_open))


def commit(block: TransactionBlock) -> None:
    for inner in reversed(list(block.inner)):
        _hold(inner)
    block.commit()


def end_forerunners(holder: Holder) -> None:
    """End the blocks that Ctrl-C left open when the holder's statement last ran."""
    for block in reversed(_entered.get()):
        if block.is_open and block.holder and holder.follows(block.holder):
            _abandon(block)


def enclosing(connection: Connection) -> tuple[TransactionBlock | None, TransactionBlock | None]:
    """The innermost block around the caller; and a stray one that may be meant instead."""
    found = stray = None
    for block in reversed(_entered.get()):
        if block.is_open and block.transaction.connection is connection:
            hold = _hold(block)
            if hold is Hold.STRAY and block.transaction.is_open:
                stray = stray or block
            elif hold is Hold.HELD and _reaches_here(block):
                found = block
                break
    running = _of_running_generator(connection) if _by_generator else None
    if running and not (found and running in found.lineage()):
        found = running
    return found, stray


def _hold(block: TransactionBlock) -> Hold:
    hold = block.holder.hold() if block.holder else Hold.HELD
    if hold is Hold.ABANDONED:
        _abandon(block)
    return hold if block.is_open else Hold.ABANDONED


def _abandon(block: TransactionBlock) -> None:
    block.undo()
    leave(block)


def _reaches_here(block: TransactionBlock) -> bool:
    """Whether a block in this context encloses the caller."""
    holder = block.holder
    if not (holder and (generator := holder.generator)) or block in _inherited.get():
        return True
    if holder.thread == get_ident():
        return generator in frames.upwards(sys._getframe())
    # As under `to_thread`: the generator waits for this thread, or else its caller does.
    return not frames.is_paused(generator)


def _of_running_generator(connection: Connection) -> TransactionBlock | None:
    for frame in frames.callers_in_task(sys._getframe()):
        for block in reversed(_by_generator.get(frame, ())):
            is_ours = block.is_open and block.transaction.connection is connection
            if is_ours and _hold(block) is Hold.HELD:
                return block
    return None


class _TaskFactory:
    """Gives a task just the blocks that enclose its making.

    A generator and its caller share one context, so later nothing shows which of them made it.
    """

    def __init__(self, previous: Any) -> None:
        self._previous = previous

    def __call__(self, loop: Any, coroutine: Any, **options: Any) -> Any:
        if not _by_generator and loop.get_task_factory() is self:
            loop.set_task_factory(self._previous)
        return copy_context().run(self._make, loop, coroutine, options)

    def _make(self, loop: Any, coroutine: Any, options: dict[str, Any]) -> Any:
        blocks: list[TransactionBlock] = []
        for connection in {block.transaction.connection for block in (*_entered.get(), *_held)}:
            found, stray = enclosing(connection)
            blocks += reversed(found.lineage()) if found else ()
            blocks += [stray] if stray else ()
        _entered.set(tuple(blocks))
        _inherited.set(tuple(blocks))
        if self._previous:
            return self._previous(loop, coroutine, **options)
        return sys.modules["asyncio"].Task(coroutine, loop=loop, **options)


def _watch_tasks() -> None:
    if asyncio := sys.modules.get("asyncio"):
        with suppress(RuntimeError):  # No loop is running.
            loop = asyncio.get_running_loop()
            if not isinstance(previous := loop.get_task_factory(), _TaskFactory):
                loop.set_task_factory(_TaskFactory(previous))


@atexit.register
def _end_at_exit() -> None:
    # Later, Python may have taken apart what removing their files needs.
    for block in reversed(list(_held)):
        if block.is_open:
            block.report_loss()
            _abandon(block)
