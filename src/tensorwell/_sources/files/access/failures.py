"""Other libraries' errors about a file, as Tensorwell's."""

from collections.abc import Iterator
from contextlib import contextmanager

from tensorwell.errors import FormatError, StateError, TensorwellError


def changed(path: str) -> StateError:
    return StateError(f"{path!r} changed after it was opened; open it again.")


@contextmanager
def reading(path: str, kind: str = "") -> Iterator[None]:
    """Turn whatever a library raises about a file into a `FormatError` that names the file."""
    try:
        yield
    except FormatError as error:
        if repr(path)[1:-1] in str(error):
            raise
        raise FormatError(f"{error} (in {path!r})") from error
    except (TensorwellError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).strip() or type(error).__name__
        hint = "check that it is there and may be read"
        if not isinstance(error, FileNotFoundError | PermissionError):
            hint = "it is cut short, damaged or in another format: get a new copy, or give format="
        what = f"{path!r} as {kind}" if kind else repr(path)
        raise FormatError(f"Cannot read {what} ({cause[:300]}); {hint}.") from error
