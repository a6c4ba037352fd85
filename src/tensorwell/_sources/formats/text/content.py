"""A text file as UTF-8 bytes that can be read from any offset."""

import codecs
import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tensorwell._sources.compression import is_packed, open_unpacked
from tensorwell._util.scratch import Address, Scratch
from tensorwell.errors import FormatError

MAX_ROW_BYTES = 64 << 20
#: Divides cells once they are told apart. UTF-8 never uses this byte.
CELL = b"\xfe"

_CHUNK_BYTES = 1 << 20
_SAMPLE_BYTES = 64 << 10
_WORTH_NUMPY = 4 << 10
# Those that tables are saved in. Among all that chardet knows, a rare one often fits a short file.
_CANDIDATES = (
    *(f"utf-{form}" for form in ("8", "8-sig", "16", "16-le", "16-be", "32", "32-le", "32-be")),
    *(f"cp{page}" for page in (850, 866, 874, 932, 949, *range(1250, 1259))),
    *("gb18030", "big5hkscs", "euc_jis_2004", "koi8-r", "mac-roman"),
)
_NOT_TABLES = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a workbook or a zip archive; save or unpack it as CSV",
    rb"\x1f\x8b|\x04\x22\x4d\x18|7z\xbc\xaf": "packed twice, or with lz4 or 7-Zip; unpack it",
    rb"(?s).{257}ustar(\0|  \0)": "a tar archive; unpack it",
    rb"(?i)\s*<(!doctype|html|\?xml)": "a web page or XML; download or export it again",
    rb"version https://git-lfs": "a Git LFS pointer; fetch the file with 'git lfs pull'",
    rb"%PDF-|PAR1[\x00-\x1f]|\x89PNG|\x89HDF|\x93NUMPY": "not text; give format= or a true ending",
}
# Letters in UTF-8, which mean damage beside other high bytes; and bytes that Western text lacks.
_NOT_WESTERN = re.compile(
    rb"[\xc2-\xc5][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\x81\x83\x88\x8d-\x90\x98\x9d]"
)
_ASCII = bytes(range(128))
_CONTROL_BYTES = bytes([*range(1, 9), *range(14, 27)])


@dataclass(frozen=True)
class Content:
    """`size` bytes from `offset`: of a copy in scratch space if there is one, else of the file."""

    path: str
    offset: int
    size: int
    copy: tuple[Scratch, Address] | None = None

    @classmethod
    def of(cls, path: str, chunks: Iterator[bytes], scratch: Scratch) -> "Content":
        address = scratch.extend(chunks)
        return cls(path, 0, address[2], (scratch, address))

    def read(self, start: int, stop: int) -> bytes:
        count = min(stop, self.size) - start
        if self.copy is not None:
            return self.copy[0].read(self.copy[1], self.offset + start, count)
        with open(self.path, "rb", buffering=0) as file:
            return os.pread(file.fileno(), count, self.offset + start)

    def chunks(self) -> Iterator[bytes]:
        return (self.read(at, at + _CHUNK_BYTES) for at in range(0, self.size, _CHUNK_BYTES))


def open_content(path: str, encoding: str | None, scratch: Scratch) -> Content:
    """The file without its compression and its byte-order mark. All of it is valid UTF-8."""
    if os.path.isfile(path):
        raw = Content(path, 0, os.path.getsize(path))
    else:
        with open(path, "rb") as pipe:
            raw = Content.of(path, iter(lambda: pipe.read(_CHUNK_BYTES), b""), scratch)
    if raw.copy is None and is_packed(raw.read(0, 8)):
        raw = Content.of(path, _inflated(path), scratch)
    head = raw.read(0, 4096)
    _check_is_text(path, head)
    guess = None
    if encoding is None:
        encoding, guess = _encoding_of(raw, head)
    encoding = codecs.lookup(encoding).name
    if encoding in ("utf-8", "utf-8-sig"):
        _check_is_not_binary(path, head)
        for _ in _decoded(raw, "utf-8", guess):
            pass
        mark = len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
        return Content(path, raw.offset + mark, raw.size - mark, raw.copy)
    texts = enumerate(_decoded(raw, encoding))
    chunks = ((text if number else text.removeprefix("\ufeff")).encode() for number, text in texts)
    return Content.of(path, chunks, scratch)


def _encoding_of(raw: Content, head: bytes) -> tuple[str, str | None]:
    """What to read the file as; and chardet's answer, if that is one to refuse.

    Its sample starts near the first byte that is not ASCII.
    """
    at: int | None = 0
    if b"\0" not in head[:4]:
        chunks = enumerate(raw.chunks())
        found = (
            n * _CHUNK_BYTES + len(c) - len(c.lstrip(_ASCII)) for n, c in chunks if not c.isascii()
        )
        at = next(found, None)
    if at is None:
        return "utf-8", None
    import chardet

    sample = raw.read(max(at - 256, 0), at + _SAMPLE_BYTES)
    answer = chardet.detect(sample, include_encodings=_CANDIDATES, no_match_encoding=None)[
        "encoding"
    ]
    name = codecs.lookup(answer).name if answer else None
    if name and name.startswith("utf"):
        return name, None
    # A few Western letters are spelled alike in several code pages.
    text = sample.decode("cp1252", "replace")
    if not name or sample.decode(name, "replace") != text or _NOT_WESTERN.search(sample):
        return "utf-8", name
    note(
        f"{raw.path!r} is not UTF-8, and is read as Western European text; if letters look wrong, "
        "give its encoding, such as encoding='cp1250'."
    )
    return "cp1252", None


def count_lines(data: bytes) -> int:
    """The line ends in `data`, of any of the three kinds."""
    if len(data) < _WORTH_NUMPY:
        return data.count(b"\n") + data.count(b"\r") - data.count(b"\r\n")
    feeds = (codes := np.frombuffer(data, np.uint8)) == ord("\n")
    if b"\r" in data:
        returns = codes == ord("\r")
        returns[:-1] &= ~feeds[1:]
        feeds |= returns
    return int(np.count_nonzero(feeds))


def whole_lines(data: bytes) -> bytes:
    """`data` up to its last line end. A final CR is not one: its LF may follow."""
    feed = data.rfind(b"\n")
    return data[: max(feed, data.rfind(b"\r", feed + 1, -1)) + 1]


def row_too_long(path: str, line: int) -> FormatError:
    return FormatError(
        f"The row at line {line} of {path!r} does not end within {MAX_ROW_BYTES >> 20} MiB; "
        "if a quote there is plain text, give quote='none'."
    )


def _inflated(path: str) -> Iterator[bytes]:
    unbroken = 0
    with open_unpacked(path) as file:
        while chunk := file.read(_CHUNK_BYTES):
            unbroken = 0 if b"\n" in chunk or b"\r" in chunk or b"}" in chunk else unbroken + 1
            if unbroken * _CHUNK_BYTES > MAX_ROW_BYTES:
                raise FormatError(f"{path!r} has a line of over {MAX_ROW_BYTES >> 20} MiB.")
            yield chunk


def _check_is_text(path: str, head: bytes) -> None:
    for pattern, what in _NOT_TABLES.items():
        if re.match(pattern, head):
            raise FormatError(f"{path!r} is {what}.")


def _check_is_not_binary(path: str, head: bytes) -> None:
    controls = len(head) - len(head.translate(None, _CONTROL_BYTES))
    if head.startswith(b"\0") or (b"\0" in head and controls > len(head) / 50):
        raise FormatError(f"{path!r} holds binary data, not text; give format= or a true ending.")


def _decoded(raw: Content, encoding: str, guess: str | None = None) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder(encoding)()
    done = 0
    try:
        for chunk in raw.chunks():
            done += len(chunk)
            yield decoder.decode(chunk, final=done >= raw.size)
    except UnicodeDecodeError as error:
        at = done - len(error.object) + error.start
        before = Content(raw.path, raw.offset, at, raw.copy).chunks()
        line = 1 + sum(chunk.count(b"\n") for chunk in before)
        likely = f" It looks like {guess}." if guess else ""
        raise FormatError(
            f"Line {line} of {raw.path!r} is not {encoding} text, at the bytes "
            f"{raw.read(at, at + 8).hex(' ')}.{likely} If the file is not cut or damaged, give its "
            "encoding, such as encoding='cp1252' (Western), 'cp1250' (Central European), 'cp1251' "
            "(Cyrillic), 'gb18030', 'cp932' (Japanese), 'cp949' (Korean) or 'mac_roman'."
        ) from None


def note(message: str) -> None:
    """Tell the user of a guess, or of a column that is kept as text."""
    warnings.warn(message, UserWarning, stacklevel=2)


def shown(cell: bytes) -> str:
    """A cell or a line, quoted and shortened for a message."""
    text = cell[:400].decode(errors="replace")
    return repr(text if len(text) <= 60 else text[:57] + "...")
