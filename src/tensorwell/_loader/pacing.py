"""How many batches go into a task, and how many tasks are under way. It never affects results."""

from tensorwell._dataset.node import schema_bytes
from tensorwell._dataset.versions import leaves
from tensorwell._loader.job import Job
from tensorwell._loader.schedule import Cursor, Task
from tensorwell._model.spans import units_within
from tensorwell._util.arrays import Ints
from tensorwell.errors import TensorwellError

# Large enough that a task's Python and thread hand-overs do not show, and no larger.
_GROUP_BYTES = 16 << 20
_GROUP_ROWS = 1 << 14
_MOST_SOURCES_COUNTED = 4
# Positions, rows and addresses, as they pass through the recipe.
_BOOKKEEPING_PER_ROW = 48
_PYTHON_BYTES_PER_COLUMN = 160
_FASTEST_GROWTH = 16
# Short tasks keep the workers evenly busy. A costly source needs long ones to hide its latency.
_TASK_SECONDS, _COSTLY_TASK_SECONDS = 0.15, 1.0
_SLOW_BATCH_SECONDS = 0.005


class Pacer:
    """Starts from one batch, so that the first comes quickly, and learns from finished tasks."""

    def __init__(self, job: Job, workers: int, budget: int) -> None:
        self._job, self._workers, self._budget = job, workers, budget
        rows = job.schedule.batch_rows
        self._overhead = rows * _BOOKKEEPING_PER_ROW + len(job.schema) * _PYTHON_BYTES_PER_COLUMN
        self._least_bytes = rows * max(job.node.row_bytes, schema_bytes(job.schema))
        if not job.node.plain:
            self._least_bytes += rows * job.node.row_bytes
        self._batch_bytes = self._least_bytes
        # Each source of a mix or concat is a call of its own, for a part of the rows.
        scale = min(len(leaves(job.node)), _MOST_SOURCES_COUNTED)
        self._group_bytes = _GROUP_BYTES * min(scale, 2)
        self._room = min(self._group_bytes, budget // (2 * workers + 2))
        self._most_steps = max(1, _GROUP_ROWS * scale // rows)
        self._seconds = _COSTLY_TASK_SECONDS if job.node.costly else _TASK_SECONDS
        self._submitted, self._slow = 0, False
        # Set by a loader whose own work on each batch would delay an epoch's first.
        self.starts_small = False
        self.steps = 1
        self.depth = min(workers, self._depth())

    def _depth(self) -> int:
        # The consumer holds one task's batches, and often the last batch of the one before.
        fitting = self._budget // (self.steps * (self._batch_bytes + self._overhead)) - 2
        return max(1, min(2 * self._workers, fitting))

    def next_steps(self, start: Cursor) -> int:
        """The size of the next task, such that the workers end an epoch together.

        Quick tasks are evened out. Slow ones grow from the start of an epoch and shrink to its end.
        """
        left = self._job.schedule.steps(start.position)
        if self._slow:
            steps = min(self.steps, 1 + self._submitted, -(-left // (2 * self._workers)))
        else:
            tasks = -(-left // self.steps)
            steps = -(-left // (tasks + -(self._submitted + tasks) % self._workers))
        if self.starts_small:
            steps = min(steps, 1 + 3 * self._submitted)
        if steps > 1 and self._job.node.varying:
            steps = self._fitting(Task(start, steps))
        self._submitted = self._submitted + 1 if steps < left else 0
        return steps

    def _fitting(self, task: Task) -> int:
        """The coming rows may be far larger than those seen so far."""
        schedule, node = self._job.schedule, self._job.node
        positions = schedule.positions(task)

        def weigh(places: Ints) -> int:
            return node.weigh(schedule.rows(task.start.epoch, positions[places]))

        try:
            # The estimate is rough, and what has been seen already keeps tasks within the room.
            return units_within(2 * self._room, weigh, 0, len(positions), schedule.batch_rows)
        except TensorwellError:
            return 1  # The read will raise it, after the batches that come first.

    def observe(self, steps: int, nbytes: int, seconds: float) -> None:
        # Sizes that vary are followed upwards at once, and downwards slowly.
        self._batch_bytes = max(self._least_bytes, nbytes // steps, self._batch_bytes * 7 // 8)
        by_bytes = self._room // (self._batch_bytes + self._overhead)
        by_time = int(steps * self._seconds / max(seconds, 1e-9))
        self.steps = max(1, min(by_bytes, by_time, self._most_steps, self.steps * _FASTEST_GROWTH))
        self.depth = self._depth()
        self._slow = seconds > steps * _SLOW_BATCH_SECONDS
