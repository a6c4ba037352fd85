"""Numbers as programs, spreadsheets and people spell them."""

import re
from typing import NamedTuple

import numpy as np

from tensorwell._util.arrays import Array, DType

_TO_ASCII = str.maketrans(
    {chr(0xFF00 + ord(mark) - 0x20): mark for mark in "0123456789+-.,"}
    | dict.fromkeys("\u2212\u2013", "-")
    | dict.fromkeys("\u00a0\u202f\u2009\u2019", "'")
)
_CURRENCY = "[$\u20ac\u00a3\u00a5\u20b9\u20a9\u20bd]"
_UNIT = re.compile(
    rf"(?P<before>(?:[A-Z]{{1,2}}(?=\$))?{_CURRENCY}[ ']?)"
    rf"|(?P<after>[ ']?(?:{_CURRENCY}|%|\u00b0[CF]?)|[ '][^\W\d_]{{1,4}}(?:/[^\W\d_]{{1,3}})?)$"
)
_SIGNED = re.compile(r"\((?P<a>.+)\)|(?P<b>.+)-|[-+]?(?P<c>.+)")
_PLAIN = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_INFINITE = re.compile(r"[-+]?inf(?:inity)?", re.IGNORECASE)
_TRAILING_MINUS = re.compile(r"(?<![^ ])([^ ]+)-(?![^ ])")
_DIGITS_THAT_FIT = 15
EXACT_IN_FLOAT = 2**53


def _unsigned(decimal: str, group: str) -> re.Pattern[str]:
    thousands = rf"[1-9][0-9]{{0,2}}(?P<group>[{group} '])[0-9]{{3}}(?:(?P=group)[0-9]{{3}})*"
    lakhs = r"|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}" if group == "," else ""
    return re.compile(
        rf"(?=[{decimal}]?[0-9])(?:{thousands}{lakhs}|[0-9]*)"
        rf"(?P<fraction>(?:[{decimal}][0-9]*)?(?:[eE][-+]?[0-9]+)?)"
    )


_UNSIGNED = {".": _unsigned(".", ","), ",": _unsigned(",", ".")}


class NumberForm(NamedTuple):
    """What the spelling of a number says, whatever its digits."""

    #: The decimal marks under which it is a number, and those under which it is a whole one.
    marks: str
    whole_under: str
    #: Python's `float` reads it as it stands.
    plain: bool
    #: It has a leading zero, or looks like a phone number.
    code: bool = False
    #: It may as well be an address or a label, unless surer numbers stand beside it.
    doubtful: bool = False
    #: It is whole, and may not fit a float, or 64 bits.
    long: bool = False
    unit: str = ""
    negative: bool = False
    #: It may as well be a list: of several numbers of three digits, or of two of any.
    triples: bool = False
    pair: bool = False


def number_form(shape: str) -> NumberForm | None:
    if _INFINITE.fullmatch(shape):
        return NumberForm(".,", "", plain=True)
    text, unit = shape.strip("\u00a0").translate(_TO_ASCII), ""
    if found := _UNIT.search(text):
        text, unit = text[: found.start()] + text[found.end() :], found[0].strip(" '")
    signed = _SIGNED.fullmatch(text)
    if signed is None:
        return None
    digits = signed["a"] or signed["b"] or signed["c"]
    fits = {mark: m for mark, pattern in _UNSIGNED.items() if (m := pattern.fullmatch(digits))}
    if not fits:
        return None
    whole_under = "".join(mark for mark, match in fits.items() if not match["fraction"])
    looks_like_label = " " in digits or digits.count(".") > 2 or not signed["c"]
    return NumberForm(
        marks="".join(fits),
        whole_under=whole_under,
        plain=bool(_PLAIN.fullmatch(shape)),
        code=bool(re.match(r"[-+]?0[0-9]|\+[0-9]{9,}$", text)),
        doubtful=bool(whole_under and looks_like_label) or digits.endswith(","),
        long=bool(whole_under) and sum(map(str.isdigit, digits)) > _DIGITS_THAT_FIT,
        unit=unit,
        negative=bool(whole_under) and (not signed["c"] or text.startswith("-")),
        triples=bool(re.fullmatch(r"[0-9]{3}(,[0-9]{3})+", shape)),
        pair=bool(re.fullmatch(r"[0-9]+,[0-9]+", shape)),
    )


def plain_numbers(cells: list[bytes], decimal: str, unit: str = "") -> list[bytes]:
    """Cells that have a `number_form`, in Python's spelling."""
    text = b"\n".join(cells).decode()
    if not text.isascii():
        text = text.translate(_TO_ASCII)
    for mark in (unit, " ", "'", ")", "," if decimal == "." else "."):
        text = text.replace(mark, "") if mark else text
    text = text.replace(",", ".").replace("(", "-").replace("\n", " ")
    if "- " in text or text.endswith("-"):
        text = _TRAILING_MINUS.sub(r"-\1", text)
    return text.encode().split()


def parse_numbers(cells: list[bytes], dtype: DType) -> Array:
    """Numbers in Python's spelling, as int64, uint64 or float64."""
    if dtype == np.int64:
        return np.fromstring(b" ".join(cells), dtype, sep=" ")
    return np.array(cells, dtype)
