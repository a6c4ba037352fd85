"""The errors that Tensorwell raises. Each class stands for the caller's next move."""

import typing as _typing

__all__ = [
    "CommitUnknownError",
    "ConflictError",
    "CorruptionError",
    "ExpiredError",
    "FormatError",
    "MissingExtraError",
    "NotFoundError",
    "ReadOnlyError",
    "SchemaError",
    "StateError",
    "StorageError",
    "TensorwellError",
    "WorkerError",
]


class TensorwellError(Exception):
    """The base of every Tensorwell error. All survive pickling, and derive from a built-in too."""

    # For the code that adds to a message, which never parses one.
    _subject: str | None = None
    """The uid of the tensor, or the path of the file, that the message names."""
    _problem: str | None = None
    """What is wrong, without that name."""

    def _about(self, subject: str | None = None, *, problem: str | None = None) -> _typing.Self:
        self._subject, self._problem = subject or self._subject, problem or self._problem
        return self


class SchemaError(TensorwellError, ValueError):
    """A value, shape, name or argument does not fit. Nothing was changed."""


class NotFoundError(TensorwellError, KeyError):
    """No database, tensor, workspace, dimension, field, version or tag has that name."""

    # KeyError would show the message in quotes, with its own quotes escaped.
    __str__ = Exception.__str__


class UnknownNameError(NotFoundError, SchemaError):
    """A definition or a set of values mentions an unknown name. Callers catch either base."""


class ReadOnlyError(TensorwellError, PermissionError):
    """A write went to a view, a past version, or a database opened for reading."""


class ConflictError(TensorwellError, RuntimeError):
    """A later commit changed what the transaction read. It had no effect: run it again."""


class CommitUnknownError(TensorwellError, OSError):
    """The commit may or may not have happened. Look at the history before trying again."""


class ExpiredError(TensorwellError, LookupError):
    """`gc` has removed that version. Use a later one, and tag those that must stay."""


class CorruptionError(TensorwellError, OSError):
    """A file of the database is damaged or missing. `verify()` lists all the damage."""


class FormatError(TensorwellError, ValueError):
    """An input file cannot be read, or the database needs a newer Tensorwell."""


class StateError(TensorwellError, ValueError):
    """A saved state does not fit, or an object is used when it cannot be (closed, forked)."""


class StorageError(TensorwellError, OSError):
    """The disk or the object store refused a request. The database is unchanged."""


class MissingExtraError(TensorwellError, ImportError):
    """A feature needs an optional package. The message names the extra to install."""


class WorkerError(TensorwellError, RuntimeError):
    """A loader's worker died, or raised an error that cannot be pickled."""
