"""A store in memory that can fail at any call, and that forgets what was not synced."""

import time

import numpy as np

from tensorwell._api.database import Database
from tensorwell._db.commit.connection import Connection
from tensorwell._db.scope.scope import Scope
from tensorwell._db.state.snapshot import ROOT
from tensorwell._storage.store import Entry, Store, UnclearWriteError
from tensorwell.errors import StorageError

FAULTS = ("refused", "request lost", "reply lost", "outage", "reply lost in outage", "power cut")


class PowerCut(BaseException):
    pass


class SimulatedStore(Store):
    location = "simulated"

    def __init__(self, files=(), *, remote=False, mapped=True):
        self.files = dict(files)
        self.durable = dict(files)
        self.remote, self.mapped = remote, mapped
        self.calls = self.bytes = 0
        self.fault, self.at = None, 0
        self.before = {}
        """What to run, once, just before the next call of a method."""

    def open(self):
        return Database(Scope(Connection(self, writable=True, create=True)), ROOT, self.location)

    def fail(self, fault, after):
        self.fault, self.at = fault, self.calls + after + 1

    def after_restart(self):
        """Each way that the disk could look: with none, or any one, of the unsynced changes."""
        yield SimulatedStore(self.durable)
        for key in sorted(self.files.keys() | self.durable.keys()):
            data = self.files.get(key)
            if data is None:
                yield SimulatedStore({k: v for k, v in self.durable.items() if k != key})
            elif data != self.durable.get(key):
                atomic = not key.startswith("data/") and key != "checkpoints/latest"
                yield SimulatedStore(self.durable | {key: data if atomic else data[:-1]})

    def _call(self, name, effect, *, finish=lambda: None):
        self.before.pop(name, lambda: None)()
        self.calls += 1
        lasting = self.fault in ("outage", "reply lost in outage", "power cut")
        if not self.fault or not (self.calls == self.at or (lasting and self.calls > self.at)):
            result = effect()
            finish()
            return result
        if self.calls == self.at and self.fault.startswith(("reply lost", "power cut")):
            effect()
        if self.fault == "power cut":
            raise PowerCut
        unclear = name == "create" and self.fault != "refused"
        raise (UnclearWriteError if unclear else StorageError)(f"{name}: {self.fault}")

    def _counted(self, data):
        self.bytes += len(data or b"")
        return data

    def _persist(self, keys):
        """Syncing a file syncs its folder, and so the names of the records before it."""
        for key in keys:
            if key not in self.files:
                raise StorageError(f"{key} is gone")
            self.durable[key] = self.files[key]
            if key.startswith("log/") and len(self.durable) != len(self.files):
                folder = key.rpartition("/")[0]
                unsynced = self.files.keys() - self.durable.keys()
                self.durable |= {k: self.files[k] for k in unsynced if k.startswith(folder)}

    def read(self, key):
        return self._call("read", lambda: self._counted(self.files.get(key)))

    def read_many(self, keys):
        if not self.remote:
            return super().read_many(keys)
        return self._call("read", lambda: [self._counted(self.files.get(key)) for key in keys])

    def read_ranges(self, ranges):
        def cut(key, start, length):
            return self.files[key][start : start + length] if key in self.files else None

        return self._call("read_ranges", lambda: [self._counted(cut(*r)) for r in ranges])

    def map(self, key):
        if self.mapped and not self.remote and self.files.get(key):
            return np.frombuffer(self.files[key], np.uint8)
        return None

    def create(self, key, data):
        is_new = []

        def effect():
            is_new.append(key not in self.files)
            self.files.setdefault(key, self._counted(data))
            if self.remote:
                self._persist([key])
            return is_new[0]

        return self._call("create", effect, finish=lambda: is_new[0] and self._persist([key]))

    def put(self, key, buffers):
        assert key not in self.files
        data = self._counted(b"".join(map(bytes, buffers)))
        self._call("put", lambda: self.files.update({key: data}))

    def sync(self, keys):
        self._call("sync", lambda: None, finish=lambda: self._persist(keys))

    def replace(self, key, data):
        self._call("replace", lambda: self.files.update({key: self._counted(data)}))

    def entries(self, folder):
        found = [Entry(k, len(v), time.time()) for k, v in self.files.items()]
        return iter(self._call("entries", lambda: [e for e in found if e.key.startswith(folder)]))

    def delete(self, keys):
        for key in keys:
            self._call("delete", lambda key=key: self.files.pop(key, None))
