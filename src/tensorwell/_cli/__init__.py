"""The `tensorwell` command."""

import signal
import sys
from collections.abc import Sequence
from typing import NoReturn


class _Stopped(BaseException):
    """A signal asked the command to end. Unwinding undoes whatever is not committed."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command and exit."""
    received: list[int] = []

    def stop(number: int, _: object) -> NoReturn:
        # A second signal ends the process at once, in case the clean-up is stuck.
        signal.signal(number, signal.SIG_DFL)
        received.append(number)
        raise _Stopped

    handlers = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        # Imported only now, so that an early Ctrl-C gives no traceback either.
        from tensorwell._cli.app import run

        run(arguments, stopping=lambda: bool(received))
    except BaseException:
        # An extension module that is being imported may turn `_Stopped` into an error of its own.
        if not received:
            raise
        print("Interrupted: what was committed is kept, and nothing else.", file=sys.stderr)
        sys.exit(128 + received[0])
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
