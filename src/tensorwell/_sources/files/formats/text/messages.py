"""Warnings about guesses, and cells as messages quote them."""

import warnings


def note(message: str) -> None:
    """Tell the user of a guess, or of a column that is kept as text."""
    warnings.warn(message, UserWarning, stacklevel=2)


def shown(cell: bytes) -> str:
    """A cell or a line, quoted and shortened for a message."""
    text = cell[:400].decode(errors="replace")
    return repr(text if len(text) <= 60 else text[:57] + "...")
