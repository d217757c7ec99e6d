"""The lines of a text file, which may be gzipped."""

from __future__ import annotations

import gzip
import io
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TypeAlias

from wengert.utils.arguments import as_path
from wengert.utils.lfs import refuse_lfs_pointer

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

MAX_LINE = 2**27  # characters; some corpora are one line of 100 MB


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


def describe(files: Sequence[Path]) -> str:
    """The files' sizes and order, without their folders, which may differ from host to host."""
    sizes, order = [file.stat().st_size for file in files], sorted(range(len(files)), key=files.__getitem__)
    return f"files whose sizes and order have the checksum {zlib.crc32(repr([sizes, order]).encode()):08x}"


def check_encoding(encoding: str | None) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(), "utf-8" if encoding is None else encoding).encoding
    except (LookupError, TypeError, ValueError):
        raise LookupError(f'encoding={encoding!r} is not one of text files; pass one such as "utf-8"') from None


def _not_text(path: Path, line: int, encoding: str) -> ValueError:
    return ValueError(
        f'{path}, near line {line}: this is not {encoding} text; pass the file\'s encoding, such as encoding="cp1252", '
        '"utf-16", or without a byte order mark "utf-16-le". Save an Excel workbook as CSV, and unpack an archive'
    )


def lines_of(path: Path, encoding: str, limit: int = MAX_LINE) -> Iterator[str]:
    """With their ends, which may be LF, CRLF or CR. No more of a line is read than shows that it is too long."""
    number = 0
    with ExitStack() as files:
        stream = files.enter_context(io.BufferedReader(io.FileIO(path), 1 << 16))
        refuse_lfs_pointer(head := stream.peek(2), path)
        source = files.enter_context(gzip.GzipFile(fileobj=stream)) if head.startswith(b"\x1f\x8b") else stream
        text = files.enter_context(io.TextIOWrapper(source, encoding, newline=""))
        try:
            for number, line in enumerate(iter(partial(text.readline, limit + 1), ""), 1):
                if len(line) > limit:
                    raise ValueError(
                        f"{path}, line {number}: the line is longer than {limit:,} characters, which is the limit; "
                        "check that the file is text with line ends, or read it in a from_generator function"
                    )
                if number <= 2 and "\0" in line:  # UTF-16 without its mark can be valid UTF-8
                    raise _not_text(path, number, encoding)
                line = line.removeprefix("\ufeff")  # files that were joined have a byte order mark in the middle too
                if line not in ("", "\x1a"):  # DOS marks the end of a file so
                    yield line
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path}, line {number + 1}: the gzip data is damaged or cut short ({error})") from None
        except UnicodeError as error:
            ahead = error.object[: error.start].count(b"\n") if isinstance(error, UnicodeDecodeError) else 0
            raise _not_text(path, number + 1 + ahead, encoding) from None
