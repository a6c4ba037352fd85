"""Single requests to one bucket, with retries. Keys count from the top of the bucket."""

import ctypes
import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from itertools import count
from operator import methodcaller
from typing import Any, Literal, TypeAlias, TypeVar

from tensorwell._storage.pool import Pool
from tensorwell._storage.s3.failures import Failure
from tensorwell._storage.s3.settings import Settings
from tensorwell._storage.store import UnclearWriteError
from tensorwell._util.backoff import back_off
from tensorwell._util.extras import require
from tensorwell.errors import SchemaError, StateError, StorageError

T = TypeVar("T")
Use: TypeAlias = Literal["plain", "conditional", "parts"]
"""obstore sets timeouts and retries for a whole store, so each kind of request has its own."""

_PART_BYTES = 8 << 20
_PARTS_AT_ONCE = 8
_RETRIES_PER_PART = 10
_BYTES_PER_TIMEOUT = 512 << 10
_TRANSFER_TIMEOUT = timedelta(minutes=5)
_CONNECT_SECONDS = 4.0
_KEYS_PER_PAGE = 1000
_SHORT_PATIENCE_SECONDS = 2.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 2.0

_runtime_process: int | None = None
_clients: "weakref.WeakSet[Client]" = weakref.WeakSet()


class Client:
    """Thread-safe. Fails with `StorageError`."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.pool = Pool(2 * settings.options["concurrency"])
        self._module = require("obstore.store", "s3", f"Opening {settings.location!r}")
        self._stores: dict[tuple[Use, int], Any] = {}
        self._answered = self._gave_up = False
        _clients.add(self)

    def get(self, key: str) -> bytes | None:
        def request(store: Any) -> bytes:
            return bytes(store.get(key).bytes())

        return self._send("read", key, request, instead=_none_if_absent)

    def get_range(self, key: str, start: int, length: int, tag: str | None = None) -> Any:
        """A buffer, shorter where the object ends first; None if none is there with that `tag`."""
        options = {"range": (start, start + length)} | ({"if_match": tag} if tag else {})

        def instead(failure: Failure) -> tuple[Any] | None:
            if failure.status == 416:
                return (b"",)
            return (None,) if failure.is_absent or failure.status == 412 else None

        def request(store: Any) -> memoryview:
            return memoryview(store.get(key, options=options).bytes())

        return self._send("read", key, request, instead=instead)

    def describe(self, key: str) -> dict[str, Any] | None:
        """The object's entry as `list` gives it, or None."""
        return self._send("read", key, lambda store: store.head(key), instead=_none_if_absent)

    def put(self, key: str, buffers: Iterable[Any]) -> None:
        views = [memoryview(buffer).cast("B") for buffer in buffers if len(buffer)]
        size = sum(map(len, views))

        def request(store: Any) -> None:
            # Copies, since obstore can hold on to a buffer after a failure.
            if size <= _PART_BYTES:
                store.put(key, b"".join(views), use_multipart=False)
                return
            parts = (
                bytes(view[start : start + _PART_BYTES])
                for view in views
                for start in range(0, len(view), _PART_BYTES)
            )
            store.put(key, parts, chunk_size=_PART_BYTES, max_concurrency=_PARTS_AT_ONCE)

        if size <= _PART_BYTES:
            self._send("write", key, request, upload=size)
        else:
            self._send("write", key, request, use="parts", upload=_PART_BYTES * _PARTS_AT_ONCE)

    def create(self, key: str, data: bytes) -> bool:
        """As `Store.create`.

        After an attempt that may land, only a success is certain, or another's bytes under the key.
        """
        unclear: list[Failure] = []

        def instead(failure: Failure) -> tuple[bool] | None:
            if failure.may_have_landed:
                unclear.append(failure)
            if failure.status == 501:
                raise self.without_conditions()
            return (False,) if failure.status == 412 else None

        def request(store: Any) -> bool:
            store.put(key, data, mode="create")
            return True

        try:
            # On connections of their own, since some servers hang up after refusing one.
            won = self._send("write", key, request, instead, "conditional", len(data))
            if won or not unclear or self.get(key) not in (data, None):
                return won
        except StorageError:
            if not unclear:
                raise
        raise UnclearWriteError(unclear[-1].explain(self.settings))

    def without_conditions(self) -> StorageError:
        return StorageError(
            f"{self.settings.server} does not honour conditional puts (If-None-Match), so writers "
            f"to {self.settings.location!r} could overwrite each other's commits. Open it with "
            "mode='r', or use a store that supports them."
        )

    def list(self, folder: str) -> Iterator[dict[str, Any]]:
        """obstore's entries for the objects under `folder`, a page at a time."""
        pages: Any = None
        last: str | None = None

        def request(store: Any) -> Any:
            nonlocal pages
            current, pages = pages, None  # One that fails is not asked again.
            if current is None:
                current = store.list(folder or None, offset=last, chunk_size=_KEYS_PER_PAGE)
            page, pages = next(current, None), current
            return page

        while page := self._send("list", folder, request):
            last = page[-1]["path"]
            yield from page

    def delete(self, keys: Sequence[str]) -> None:
        for start in range(0, len(keys), _KEYS_PER_PAGE):
            page = keys[start : start + _KEYS_PER_PAGE]
            # A full page can keep the server busy for as long as a large upload does.
            work = _PART_BYTES * len(page) // _KEYS_PER_PAGE
            self._send("delete", page[0], methodcaller("delete", page), upload=work)

    def _send(
        self,
        verb: str,
        key: str,
        request: Callable[[Any], T],
        instead: Callable[[Failure], tuple[T] | None] = lambda failure: None,
        use: Use = "plain",
        upload: int = 0,
    ) -> T:
        """Try until patience runs out. `instead` gives the result that a failure stands for."""
        store, began = self._store(use, upload), time.monotonic()
        for attempt in count():
            try:
                result = (request(store),)
            except Exception as error:
                failure = Failure.of(error)
            else:
                break
            self._answered |= bool(failure.status)
            if settled := instead(failure):
                result = settled
                break
            if not failure.may_pass or time.monotonic() - began >= self._patience(attempt):
                self._gave_up = failure.may_pass
                place = f"s3://{self.settings.bucket}/{key}"
                raise StorageError(f"Cannot {verb} {place!r}: {failure.explain(self.settings)}")
            # A connection that the server had closed is no reason to wait.
            if attempt or failure.status:
                back_off(attempt, _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS, least_share=0.5)
        self._answered, self._gave_up = True, False
        return result[0]

    def _patience(self, attempt: int) -> float:
        """A server that has never answered, or is known to be down, gets little."""
        seconds: float = self.settings.options["retry_seconds"]
        if self._gave_up or not self._answered:
            return min(seconds, _SHORT_PATIENCE_SECONDS)
        return seconds if attempt else float("inf")

    def _store(self, use: Use, upload: int) -> Any:
        global _runtime_process
        _runtime_process = _runtime_process or os.getpid()
        if _runtime_process != os.getpid():
            raise StateError(
                f"{self.settings.location!r} cannot be reached from a process forked after "
                "S3 was first used. Start processes with 'spawn' or 'forkserver' (in a torch "
                "DataLoader, multiprocessing_context='spawn'), or use tw.Loader."
            )
        # The clock for silence also runs while a body is being sent, so an upload gets longer.
        kind = use, 1 << (max(upload - 1, 0) // _BYTES_PER_TIMEOUT).bit_length()
        return self._stores.get(kind) or self._stores.setdefault(kind, self._connect(*kind))

    def _connect(self, use: Use, timeouts: int) -> Any:
        options, config = self.settings.options, self.settings.obstore_config
        http = {
            "allow_http": options.get("allow_http", False),
            "connect_timeout": timedelta(seconds=min(options["timeout"], _CONNECT_SECONDS)),
            "timeout": max(_TRANSFER_TIMEOUT, timedelta(seconds=options["timeout"])),
            "read_timeout": timedelta(seconds=options["timeout"] * timeouts),
        }
        if "proxy_url" in options:
            http["proxy_url"] = options["proxy_url"]
        # obstore's own retries would hide a first attempt, so only multipart uploads have them.
        retries = {
            "max_retries": _RETRIES_PER_PART if use == "parts" else 0,
            "retry_timeout": timedelta(seconds=options["retry_seconds"]),
        }
        try:
            if "ca_bundle" in options and not self.settings.server.startswith("http://"):
                with open(os.path.expanduser(options["ca_bundle"]), "rb") as bundle:
                    http["root_certificate"] = bundle.read()
            return self._module.S3Store(
                self.settings.bucket,
                config=config,
                client_options=http,
                retry_config=retries,
                credential_provider=self.settings.provider,
            )
        except OSError as error:
            problem = f"ca_bundle {options.get('ca_bundle')!r} cannot be read ({error.strerror})"
        except Exception:  # Its message may quote a secret.
            names = sorted({*config, *http}.intersection(options) - {"allow_http", "timeout"})
            problem = f"obstore refuses an AWS_* variable, or one of {', '.join(names)}"
        raise SchemaError(f"Cannot open {self.settings.location!r}: {problem}; correct it.")


def _none_if_absent(failure: Failure) -> tuple[None] | None:
    return (None,) if failure.is_absent else None


def _abandon_after_fork() -> None:
    # Freeing a connection here would take it off the event queue that the parent shares.
    for client in _clients:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(client._stores))


os.register_at_fork(after_in_child=_abandon_after_fork)
