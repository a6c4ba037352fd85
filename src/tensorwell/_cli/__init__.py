"""The `tensorwell` command."""

import signal
import sys
from collections.abc import Sequence
from typing import NoReturn


class _Stopped(BaseException):
    """A signal asked the command to end. Unwinding undoes whatever is not committed."""


def _stop(number: int, _: object) -> NoReturn:
    # A second signal ends the process at once, in case the clean-up is stuck.
    signal.signal(number, signal.SIG_DFL)
    raise _Stopped(number)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command and exit."""
    handlers = {number: signal.signal(number, _stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        # Imported only now, so that an early Ctrl-C gives no traceback either.
        from tensorwell._cli.app import run

        run(arguments)
    except _Stopped as stopped:
        print("Interrupted: what was committed is kept, and nothing else.", file=sys.stderr)
        sys.exit(128 + stopped.args[0])
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
