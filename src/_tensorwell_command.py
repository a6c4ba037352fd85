"""Starts the `tensorwell` command. It lies outside the package so that it runs before that."""

import signal


def main() -> None:
    # While the package loads there is nothing to undo, so Ctrl-C just ends the process.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    from tensorwell._cli import main as run_command

    run_command()
