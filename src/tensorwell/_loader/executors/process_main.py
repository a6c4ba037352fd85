"""The program that a worker process runs."""

import os
import sys
import threading
import time
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from multiprocessing.connection import Connection

from tensorwell._loader.executors.worker import Worker
from tensorwell._util.pickling import Parcel

_WATCH_SECONDS = 0.25


class _ParentModules(MetaPathFinder):
    """Finds, as a last resort, the modules that the parent loaded from outside its path."""

    def __init__(self, files: dict[str, str]) -> None:
        self._files = files

    def find_spec(self, fullname: str, *_: object) -> ModuleSpec | None:
        if fullname in self._files:
            return spec_from_file_location(fullname, self._files[fullname])
        if any(name.startswith(f"{fullname}.") for name in self._files):
            return ModuleSpec(fullname, None, is_package=True)
        return None


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_WATCH_SECONDS)
    os._exit(1)


def main(parent: int, socket: int, job_file: int, reply_file: int) -> None:
    for descriptor in (socket, job_file, reply_file):
        os.set_inheritable(descriptor, False)
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    connection = Connection(socket)
    try:
        extents, files, cache_bytes = connection.recv()
        sys.meta_path.append(_ParentModules(files))
        worker = Worker(lambda: Parcel.mapped(job_file, extents).opened(), cache_bytes)
        while True:
            connection.send(worker.run(connection.recv()).write(reply_file))
    except (EOFError, ConnectionError):
        return
