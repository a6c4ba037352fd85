"""Runs the functions of `workers` in new interpreters, which all start at one moment."""

import json
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATIENCE_SECONDS = 120


class Worker:
    def __init__(self, function, *arguments):
        command = [sys.executable, "-m", function.__module__, function.__name__]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen([*command, json.dumps(arguments)], cwd=ROOT, **pipes)

    def wait_for_pause(self):
        assert self.process.stdout.readline() == "paused\n"

    def resume(self):
        self.process.stdin.write("\n")
        self.process.stdin.flush()

    def result(self):
        """Closes the worker's input, which tells those that loop to stop."""
        output, _ = self.process.communicate(timeout=PATIENCE_SECONDS)
        assert self.process.returncode == 0
        return json.loads(output)


@contextmanager
def started(*calls):
    """Each call is a function and its arguments."""
    with ExitStack() as stack:
        workers = []
        for call in calls:
            workers.append(Worker(*call))
            stack.enter_context(workers[-1].process)
            stack.callback(workers[-1].process.kill)
        for worker in workers:
            worker.wait_for_pause()
        for worker in workers:
            worker.resume()
        yield workers


def run_together(*calls):
    with started(*calls) as workers:
        return [worker.result() for worker in workers]
