"""Help with mistyped names."""

from collections.abc import Iterable

_MOST_LISTED = 12


def suggest(name: object, known: Iterable[str]) -> str:
    """The end of a message about the unknown `name`: near matches, or else what there is."""
    from difflib import get_close_matches

    names = list(known)
    if not names:
        return "there are none"
    near = get_close_matches(str(name)[:256], names, n=3)
    if near:
        return f"did you mean {' or '.join(map(repr, near))}?"
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return f"choose from {', '.join(map(repr, names[:_MOST_LISTED]))}{more}"
