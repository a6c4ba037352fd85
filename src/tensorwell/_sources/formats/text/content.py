"""A text file as UTF-8 bytes that can be read from any offset."""

import codecs
import gzip
import os
import re
import tempfile
import warnings
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO

from tensorwell._sources.registry import GZIP_MAGIC
from tensorwell._util.locks import cached_property
from tensorwell.errors import FormatError, StorageError

MAX_ROW_BYTES = 64 << 20
#: Divides cells once they are told apart. UTF-8 never uses this byte.
CELL = b"\xfe"

_CHUNK_BYTES = 1 << 20
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TABLES = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a workbook or a zip archive; save or unpack it as CSV",
    rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd": "compressed, but not with gzip; unpack it",
    rb"(?i)\s*<(!doctype|html|\?xml)": "a web page or XML; download or export it again",
    rb"version https://git-lfs": "a Git LFS pointer; fetch the file with 'git lfs pull'",
    rb"%PDF-|PAR1[\x00-\x1f]|\x89PNG|\x89HDF|\x93NUMPY": "not text; give format= or a true ending",
}
_CONTROL_BYTES = bytes([*range(1, 9), *range(14, 27)])
# Western text has its accents one or two at a time, inside ASCII words. Other scripts, and the
# Mac and DOS code pages, give runs of high bytes, or bytes that are rare in Windows-1252.
_NOT_WESTERN = re.compile(
    rb"[\xa1-\xff]{4}|(?<![A-Za-z\xa1-\xff])[\xa1-\xff]{2,}+(?![A-Za-z])"
    rb"|[\x81-\x84\x86-\x89\x8b\x8d-\x90\x98\x9b\x9d\x9f]|[A-Za-z][\xa3\xa5\xb3\xb9][a-z]"
)
_UTF8_LETTER = re.compile(rb"[\xc2-\xc5][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")


class Spool:
    """One nameless temporary file for all the text of a source that had to be converted."""

    @cached_property
    def file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def add(self, path: str, chunks: Iterable[bytes]) -> "Content":
        start = self.file.tell()
        for chunk in chunks:
            try:
                while chunk:
                    chunk = chunk[self.file.write(chunk) :]
            except OSError as error:
                raise StorageError(
                    f"Cannot unpack {path!r} into {tempfile.gettempdir()!r} ({error}); "
                    "set TMPDIR to a folder with more room."
                ) from error
        return Content(path, start, self.file.tell() - start, self)


@dataclass(frozen=True)
class Content:
    """`size` bytes from `offset`, in the spool if there is one, and else in the file itself."""

    path: str
    offset: int
    size: int
    spool: Spool | None = None

    def read(self, start: int, stop: int) -> bytes:
        count = min(stop, self.size) - start
        if self.spool is not None:
            return os.pread(self.spool.file.fileno(), count, self.offset + start)
        with open(self.path, "rb", buffering=0) as file:
            return os.pread(file.fileno(), count, self.offset + start)

    def chunks(self) -> Iterator[bytes]:
        return (self.read(at, at + _CHUNK_BYTES) for at in range(0, self.size, _CHUNK_BYTES))


def open_content(path: str, encoding: str | None, spool: Spool) -> Content:
    """The file without its compression and its byte-order mark. All of it is valid UTF-8."""
    if os.path.isfile(path):
        raw = Content(path, 0, os.path.getsize(path))
    else:
        with open(path, "rb") as pipe:
            raw = spool.add(path, iter(lambda: pipe.read(_CHUNK_BYTES), b""))
    if raw.read(0, 2) == GZIP_MAGIC:
        raw = spool.add(path, _inflated(path))
    head = raw.read(0, 4096)
    marked = next((name for mark, name in _BYTE_ORDER_MARKS.items() if head.startswith(mark)), None)
    encoding = marked or encoding or _unmarked_utf16(head)
    _check_is_text(path, head, wide=bool(encoding and b"\0" in "a".encode(encoding)))
    if encoding is None or codecs.lookup(encoding).name == "utf-8":
        try:
            for _ in _decoded(raw, "utf-8"):
                pass
        except FormatError:
            if encoding is not None or not _is_western(raw):
                raise
            encoding = "cp1252"
            note(
                f"{path!r} is not UTF-8, and is read as Western European text; if letters look "
                "wrong, give its encoding, such as encoding='cp1250'."
            )
        else:
            mark = len(codecs.BOM_UTF8) if marked else 0
            return Content(path, raw.offset + mark, raw.size - mark, raw.spool)
    return spool.add(path, (text.encode() for text in _decoded(raw, encoding)))


def count_lines(data: bytes) -> int:
    """The line ends in `data`, of any of the three kinds."""
    ends = data.count(b"\n")
    return ends + data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else ends


def whole_lines(data: bytes) -> bytes:
    """`data` up to its last line end. A final CR is not one: its LF may follow."""
    return data[: max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1]


def row_too_long(path: str, line: int) -> FormatError:
    return FormatError(
        f"The row at line {line} of {path!r} does not end within {MAX_ROW_BYTES >> 20} MiB; "
        "if a quote there is plain text, give quote='none'."
    )


def _inflated(path: str) -> Iterator[bytes]:
    unbroken = 0
    with gzip.open(path) as file:
        while chunk := file.read(_CHUNK_BYTES):
            unbroken = 0 if b"\n" in chunk or b"\r" in chunk or b"}" in chunk else unbroken + 1
            if unbroken * _CHUNK_BYTES > MAX_ROW_BYTES:
                raise FormatError(f"{path!r} has a line of over {MAX_ROW_BYTES >> 20} MiB.")
            yield chunk


def _unmarked_utf16(head: bytes) -> str | None:
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 and min(even, odd) < len(head) / 40:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _check_is_text(path: str, head: bytes, *, wide: bool) -> None:
    for pattern, what in _NOT_TABLES.items():
        if re.match(pattern, head):
            raise FormatError(f"{path!r} is {what}.")
    controls = len(head) - len(head.translate(None, _CONTROL_BYTES))
    if not wide and (head.startswith(b"\0") or (b"\0" in head and controls > len(head) / 50)):
        raise FormatError(f"{path!r} holds binary data, not text; give format= or a true ending.")


def _decoded(raw: Content, encoding: str) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder(encoding)()
    done = 0
    try:
        for chunk in raw.chunks():
            done += len(chunk)
            yield decoder.decode(chunk, final=done >= raw.size)
    except UnicodeDecodeError as error:
        at = done - len(error.object) + error.start
        before = Content(raw.path, raw.offset, at, raw.spool).chunks()
        line = 1 + sum(chunk.count(b"\n") for chunk in before)
        raise FormatError(
            f"Line {line} of {raw.path!r} is not {encoding} text, at the bytes "
            f"{raw.read(at, at + 8).hex(' ')}. If the file is not cut or damaged, give its "
            "encoding, such as encoding='cp1252' (Western), 'cp1250' (Central European), 'cp1251' "
            "(Cyrillic), 'gb18030', 'cp932' (Japanese), 'cp949' (Korean) or 'mac_roman'."
        ) from None


def _is_western(raw: Content) -> bool:
    # UTF-8 beside other high bytes means damage, a cut letter, or two files joined.
    return raw.read(raw.size - 1, raw.size) not in (b"\xc2", b"\xc3") and not any(
        _NOT_WESTERN.search(chunk) or _UTF8_LETTER.search(chunk)
        for chunk in raw.chunks()
        if not chunk.isascii()
    )


def note(message: str) -> None:
    """Tell the user of a guess, or of a column that is kept as text."""
    warnings.warn(message, UserWarning, stacklevel=2)


def shown(cell: bytes) -> str:
    """A cell or a line, quoted and shortened for a message."""
    text = cell[:400].decode(errors="replace")
    return repr(text if len(text) <= 60 else text[:57] + "...")
