"""How values travel to Ray's workers and back."""

import pickle
import socket
from typing import Any, NamedTuple

import numpy as np

from tensorwell._core.support.pickling import dumps
from tensorwell._core.values.dtypes import Array
from tensorwell.errors import NotFoundError, SchemaError, StateError, StorageError

# Larger arrays stay in Ray's object store, read-only, where the workers of a node share them.
_COPIED_BYTES = 16 << 20


class UnreachableError(StorageError):
    """A worker cannot open what the driver could."""


class Parcel(NamedTuple):
    """A pickle that Ray carries unopened, so that an error in opening it is ours to explain."""

    pickled: bytes
    buffers: list[Array]

    @classmethod
    def of(cls, value: object) -> "Parcel":
        buffers: list[pickle.PickleBuffer] = []
        pickled = dumps(value, buffers)
        return cls(pickled, [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers])

    @property
    def nbytes(self) -> int:
        return len(self.pickled) + sum(map(len, self.buffers))

    def copied(self) -> Any:
        """The value in writable memory of its own, which holds no place in the object store."""
        return pickle.loads(self.pickled, buffers=[buffer.copy() for buffer in self.buffers])


def pack_for_workers(value: object, what: str) -> Parcel:
    try:
        return Parcel.of(value)
    except (ImportError, StateError):
        raise
    except Exception as error:
        raise SchemaError(
            f"{what} cannot be sent to Ray's workers: {error}. Open files, locks and connections "
            "inside the function that uses them."
        ) from error


def open_on_worker(parcel: Parcel) -> Any:
    """Unpickling opens the databases and files that the value reads."""
    buffers = [b.copy() if len(b) <= _COPIED_BYTES else b for b in parcel.buffers]
    try:
        return pickle.loads(parcel.pickled, buffers=buffers)
    except ImportError as error:
        error.add_note(
            f"The Ray worker on {socket.gethostname()} lacks that module; install it on every "
            "node, or send it with ray.init(runtime_env=...)."
        )
        raise
    except (OSError, NotFoundError, StateError) as error:
        raise unreachable(error) from error


def unreachable(error: BaseException) -> UnreachableError:
    return UnreachableError(
        f"The Ray worker on {socket.gethostname()} cannot reach the data. A local path must be the "
        "same shared folder on every node. For s3://, each node needs the endpoint and "
        f"credentials of its own, as none are sent to it. The worker found: {error}"
    )
