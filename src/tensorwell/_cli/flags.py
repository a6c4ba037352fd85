"""The library's messages name Python's options. A user of the command needs the flags."""

import ast
import re
import shlex

from tensorwell._cli.reader_options import READER_OPTIONS

_SPELLED_ALIKE = "align along compression dim exclude join key memory overwrite widen"
_FLAGS = {
    **{name: f"--{name}" for name in _SPELLED_ALIKE.split()},
    **{name: option.flag for panel in READER_OPTIONS.values() for name, option in panel.items()},
    "fields": "--field",
    "X": "--matrix",
}
_REMEDIES = {
    "open it with mode='a' to create one": "create one with import",
    "tw.dataset and ingest read other formats": "import and head read other formats",
    "untag it first": "remove it first, with tag --delete",
    "or create it with nullable=True. Or give": "or give",
}
_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_VALUE = rf"{_STRING}|\[(?:{_STRING})\]|\{{(?:{_STRING}): (?:{_STRING})\}}|\d+|True"
# Quoted text is the user's own, and is passed over.
_OPTION = re.compile(rf"(?<!\w)(?:{_STRING}|(?P<name>{'|'.join(_FLAGS)})=(?P<value>{_VALUE})?)")


def with_flags(message: str) -> str:
    """Turn dates='day-first' into --dates day-first, and so on."""
    for in_python, in_shell in _REMEDIES.items():
        message = message.replace(in_python, in_shell)
    return _OPTION.sub(_as_flag, message)


def _as_flag(found: re.Match[str]) -> str:
    if found["name"] is None:
        return found[0]
    flag = _FLAGS[found["name"]]
    try:
        value = ast.literal_eval(found["value"] or "True")
    except (ValueError, SyntaxError):
        return found[0]
    if isinstance(value, dict):
        value = ["=".join(item) for item in value.items()]
    text = str(value[0] if isinstance(value, list) else value)
    return flag if value is True else f"{flag} {shlex.quote(text)}"
