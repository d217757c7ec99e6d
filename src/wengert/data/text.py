"""The lines of a text file, however it was saved."""

from __future__ import annotations

import codecs
import gzip
import io
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TypeAlias

from wengert.core.arguments import as_path

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

MAX_LINE = 2**27  # characters; some corpora are one line of 100 MB
_MARKS = {  # the longer ones first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1\x15": "Parquet",
    b"\xfd7zXZ": "xz data",
    b"\x28\xb5\x2f\xfd": "Zstandard data",
    **{b"BZh%d1AY&SY" % level: "bzip2 data" for level in range(1, 10)},
}
_PEEK = 4096
_ESCAPED = "wengert.escape"
codecs.register_error(_ESCAPED, lambda error: ("\udcff", error.end if isinstance(error, UnicodeDecodeError) else 0))


def as_paths(paths: Paths, caller: str) -> list[Path]:
    files = [
        as_path(x, caller) for x in (paths if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths])
    ]
    if not files:
        raise ValueError(f"{caller}: no file was given")
    for file in files:
        if file.is_dir() or not file.exists():
            raise (IsADirectoryError if file.is_dir() else FileNotFoundError)(f"{caller}: there is no file {file}")
    return [file.absolute() for file in files]


def check_encoding(encoding: str | None) -> str | None:
    if encoding is None:
        return None
    try:
        b"a".decode(encoding, _ESCAPED)  # some codecs give no text, or take no error handler
    except (LookupError, TypeError, ValueError):
        raise LookupError(f'encoding={encoding!r} is not one of text files; pass one such as "utf-8"') from None
    return codecs.lookup(encoding).name


def _recognised(head: bytes, path: Path) -> str | None:
    """The encoding, if the first bytes tell it."""
    for mark, kind in _NOT_TEXT.items():
        if head.startswith(mark):
            raise ValueError(f"{path} is not text but {kind}; unpack it, or save it as CSV")
    if marked := next((name for mark, name in _MARKS.items() if head.startswith(mark)), None):
        return marked
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > 8 * min(even, odd) + len(head) // 32:  # the high bytes of ASCII characters
        return "utf-16-be" if even > odd else "utf-16-le"
    if even or odd:
        raise ValueError(f"{path} is not text: it holds zero bytes; if it is, pass its encoding")
    return None


def lines_of(path: Path, encoding: str | None, limit: int = MAX_LINE) -> Iterator[str]:
    """With their ends, which may be LF, CRLF or CR. No more of a line is read than shows that it is too long."""
    number = 0
    with ExitStack() as files:
        stream = files.enter_context(io.BufferedReader(io.FileIO(path), 1 << 16))
        try:
            source = files.enter_context(gzip.GzipFile(fileobj=stream)) if stream.peek(2)[:2] == b"\x1f\x8b" else stream
            encoding = encoding or _recognised(source.peek(_PEEK)[:_PEEK], path)
            decoder = Decoder(path, encoding)
            text = files.enter_context(io.TextIOWrapper(source, encoding or "latin-1", _ESCAPED, newline=""))
            for number, line in enumerate(iter(partial(text.readline, limit + 1), ""), 1):
                if len(line) > limit:
                    raise ValueError(
                        f"{path}, line {number}: the line is longer than {limit:,} characters, which is the limit; "
                        "check that the file is text with line ends, or read it in a from_generator function"
                    )
                if not line.isascii():
                    line = decoder.decoded(line, number)
                if line not in ("", "\x1a"):  # DOS marks the end of a file so
                    yield line
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path}, line {number + 1}: the gzip data is damaged or cut short ({error})") from None
        except UnicodeError:  # all others go to the error handler
            raise ValueError(
                f"{path} has no byte order mark, which {encoding} needs; "
                f'pass encoding="{encoding}-le" or "{encoding}-be"'
            ) from None


class Decoder:
    """Where the encoding is not known, lines come as Latin-1, and the first that is not ASCII decides it."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path, self.encoding, self.is_known = path, encoding, encoding is not None
        self.since = 0

    def decoded(self, line: str, number: int) -> str:
        if not self.is_known:
            raw = line.encode("latin-1")
            line = raw.decode("utf-8", _ESCAPED)
            found = "Windows-1252" if "\udcff" in line else "UTF-8"
            if self.encoding is None:
                self.encoding, self.since = found, number
            if found != self.encoding:
                column = 1 + (
                    line.index("\udcff") if "\udcff" in line else next(n for n, x in enumerate(raw) if x > 127)
                )
                raise ValueError(
                    f"{self.path}, line {number}, column {column}: this looks like {found}, but line {self.since} like "
                    f"{self.encoding}; save the file as UTF-8, or pass its encoding"
                )
            line = line if found == "UTF-8" else raw.decode("cp1252", _ESCAPED)
        if (column := line.find("\udcff") + 1) > 0:
            raise ValueError(
                f"{self.path}, line {number}, column {column}: not valid {self.encoding}; pass the encoding"
            )
        return line.removeprefix("\ufeff")  # files that were joined have a mark in the middle too
