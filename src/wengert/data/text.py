"""Reads the lines of a text file, which may be gzipped."""

from __future__ import annotations

import gzip
import io
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TypeAlias

from wengert.utils.arguments import as_path
from wengert.utils.lfs import refuse_lfs_pointer

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

MAX_LINE = 2**27  # in characters. Some corpora are a single line of 100 MB.
_BUFFER_BYTES = 1 << 16
_GZIP_MAGIC = b"\x1f\x8b"
_BYTE_ORDER_MARK = "\ufeff"
_DOS_END_OF_FILE = "\x1a"


def as_paths(paths: Paths, caller: str) -> list[Path]:
    """Return one path or several as a list of absolute paths. Raise unless each is an existing file."""
    if isinstance(paths, str) or not isinstance(paths, Iterable):
        paths = [paths]
    files = [as_path(path, caller) for path in paths]
    if not files:
        raise ValueError(f"{caller}: no file was given")
    for file in files:
        if file.is_dir() or not file.exists():
            error_class = IsADirectoryError if file.is_dir() else FileNotFoundError
            raise error_class(f"{caller}: there is no file {file}")
    return [file.absolute() for file in files]


def as_encoding(encoding: str | None) -> str:
    """Return the name of the encoding, which is UTF-8 by default. Raise if Python cannot read text files in it."""
    try:
        return io.TextIOWrapper(io.BytesIO(), "utf-8" if encoding is None else encoding).encoding
    except (LookupError, TypeError, ValueError):
        raise LookupError(f'encoding={encoding!r} is not a text encoding; pass one such as "utf-8"') from None


def _encoding_error(path: Path, line: int, encoding: str) -> ValueError:
    return ValueError(
        f'{path}, near line {line}: this is not {encoding} text; pass the file\'s encoding, such as encoding="cp1252", '
        '"utf-16", or without a byte order mark "utf-16-le". Save an Excel workbook as CSV, and unpack an archive'
    )


def read_lines(path: Path, encoding: str, max_length: int = MAX_LINE) -> Iterator[str]:
    """Yield the lines of a file with their endings, which may be LF, CRLF or CR.

    A line of more than `max_length` characters raises an error before the rest of that line is read into memory.
    """
    line_number = 0
    with ExitStack() as files:
        raw = files.enter_context(io.BufferedReader(io.FileIO(path), _BUFFER_BYTES))
        head = raw.peek(len(_GZIP_MAGIC))  # This returns the whole buffer.
        refuse_lfs_pointer(head, path)  # A clone without Git LFS has a small text stub in place of the data.
        binary = files.enter_context(gzip.GzipFile(fileobj=raw)) if head.startswith(_GZIP_MAGIC) else raw
        text = files.enter_context(io.TextIOWrapper(binary, encoding, newline=""))
        try:
            for line_number, line in enumerate(iter(partial(text.readline, max_length + 1), ""), 1):
                if len(line) > max_length:
                    raise ValueError(
                        f"{path}, line {line_number}: the line is longer than {max_length:,} characters, which is the "
                        "limit; check that the file is text with line ends, or read it in a from_generator function"
                    )
                if line_number <= 2 and "\0" in line:  # UTF-16 without a byte order mark can decode as valid UTF-8.
                    raise _encoding_error(path, line_number, encoding)
                line = line.removeprefix(_BYTE_ORDER_MARK)  # Concatenated files have such marks in the middle too.
                if line and line != _DOS_END_OF_FILE:
                    yield line
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(
                f"{path}, line {line_number + 1}: the gzip data is damaged or cut short ({error})"
            ) from None
        except UnicodeError as error:
            # The decoder works in chunks, so the bad byte may lie several lines after the last line that was read.
            lines_ahead = error.object[: error.start].count(b"\n") if isinstance(error, UnicodeDecodeError) else 0
            raise _encoding_error(path, line_number + 1 + lines_ahead, encoding) from None
