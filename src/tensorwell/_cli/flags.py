"""The library's messages name Python's options. A user of the command needs the flags."""

import ast
import re
import shlex

from tensorwell._cli.options import READER_OPTIONS

_FLAGS = {
    **{
        name: f"--{name}"
        for name in ("align", "along", "dim", "join", "key", "memory", "overwrite")
    },
    **{name: option[0] for panel in READER_OPTIONS.values() for name, option in panel.items()},
    "fields": "--field",
}
_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_VALUE = rf"{_STRING}|\[(?:{_STRING})\]|\{{(?:{_STRING}): (?:{_STRING})\}}|\d+|True"
# Quoted text is the user's own, and is passed over.
_OPTION = re.compile(rf"(?<!\w)(?:{_STRING}|(?P<name>{'|'.join(_FLAGS)})=(?P<value>{_VALUE})?)")


def with_flags(message: str) -> str:
    """Turn dates='day-first' into --dates day-first, and so on."""
    message = message.replace("open it with mode='a' to create one", "create one with import")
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
