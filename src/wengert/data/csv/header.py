"""Finding the header and the delimiter among the first lines of a CSV file."""

from __future__ import annotations

import csv
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from wengert.data.csv.numerals import readings

Row: TypeAlias = tuple[int, list[str]]  # with the number of a line
_DELIMITERS = ",;\t|"
_TELLING = ",;"  # in a lone column of numbers a comma is no delimiter, and no semicolon vouches for a decimal comma


class Header(NamedTuple):
    delimiter: str
    start: int  # the number of lines before it
    end: int  # the number of lines up to the first row
    names: Sequence[str]


def key_of(name: str) -> str:
    return "".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def filled_width(cells: Sequence[str]) -> int:
    """Without the empty cells at the end."""
    return max((n for n, cell in enumerate(cells, 1) if cell.strip()), default=0)


def cell_too_long(path: Path, line: int) -> str:
    return (
        f"{path}, line {line}: a cell is longer than {csv.field_size_limit():,} characters; "
        "close its quote if it has one, or raise csv.field_size_limit"
    )


def _has_number(cells: Sequence[str]) -> bool:
    return any(map(readings, cells))


class Reading:
    """The rows that one delimiter gives, each with its last line.

    Attributes:
        width: The commonest number of cells, or 1 if few rows are cut at all.
        support: The number of rows that have it, or 0 for a width of 1.
        stop: The line at which a cell that is too long ended the reading, or 0.
    """

    def __init__(self, lines: Sequence[str], skipped: int, delimiter: str, quoted: bool) -> None:
        self.delimiter, self.rows = delimiter, list[Row]()
        quote = '"' if quoted else None
        reader = csv.reader(lines[skipped:], delimiter=delimiter, quotechar=quote, skipinitialspace=True)
        self.starts, self.stop, start = dict[int, int](), 0, skipped
        try:
            for cells in reader:
                if filled_width(cells):
                    self.rows.append((skipped + reader.line_num, cells))
                    self.starts[skipped + reader.line_num] = start
                start = skipped + reader.line_num
        except csv.Error:  # with the right delimiter it is reported later
            self.stop = start + 1
        counts = Counter(len(cells) for _, cells in self.rows if len(cells) > 1)
        support, width = max(((count, width) for width, count in counts.items()), default=(0, 1))
        is_table = 2 * support > len(self.rows) or (support and len(self.rows[-1][1]) > 1)
        self.support, self.width = (support, width) if is_table else (0, 1)
        widths = sorted(filled_width(cells) for _, cells in self.rows if len(cells) == self.width)
        self.reach = widths[len(widths) // 2] if widths else 1

    def is_full(self, cells: Sequence[str]) -> bool:
        """Whether a row reaches as far as most do. A title does not, even if a spreadsheet has padded it."""
        return filled_width(cells) >= self.reach

    def header(self, line: int, cells: Sequence[str]) -> Header:
        return Header(self.delimiter, self.starts[line], line, cells)

    def with_names(self, keys: set[str]) -> Header | None:
        fitting = [row for row in self.rows if keys <= set(map(key_of, row[1]))]
        best = [row for row in fitting if self.is_full(row[1])] or fitting
        return self.header(*best[0]) if best else None

    def by_looks(self, path: Path) -> Header:
        """Rows count as a title only if an empty row, or a header's lack of numbers, shows where that ends."""
        rows = self.rows
        first = next(n for n, (_, cells) in enumerate(rows) if self.is_full(cells))
        (line, cells), below = rows[first], [cells for _, cells in rows[first + 1 : first + 3]]
        is_set_apart = first == 0 or self.starts[line] > rows[first - 1][0]
        heads_numbers = not _has_number(cells) and any(map(_has_number, below))
        looks_like_title = _has_number(cells) and list(map(_has_number, below)) == [False, True]
        is_data = all(readings(cell) for cell in cells if cell.strip())
        if is_data or looks_like_title or not (is_set_apart or heads_numbers):
            raise ValueError(
                f"{path}, line {line}, column 1: it is not clear whether {cells!r:.100} is the header; "
                "pass columns, or for a file without a header, names"
            )
        return self.header(line, cells)


def find_header(
    lines: Sequence[str],
    path: Path,
    wanted: Sequence[str],
    names: Sequence[str] | None,
    delimiter: str | None,
    quoted: bool,
    is_numeric: bool,
) -> Header:
    """The row with all the `wanted` names. With `names` there is none."""
    hint = lines[0].strip('"\r\n') if lines else ""
    is_hint = len(hint) == 5 and hint.lower().startswith("sep=")  # as Excel writes it
    options = [Reading(lines, is_hint, mark, quoted) for mark in delimiter or (hint[4] if is_hint else _DELIMITERS)]
    if names is not None:  # of two that fit, the comma is the decimal mark
        unlikely = _TELLING if len(names) == 1 else ","
        best = min(options, key=lambda x: (abs(x.width - len(names)), -x.support, x.delimiter in unlikely))
        return Header(best.delimiter, is_hint, is_hint, names)
    if all(x.stop and not x.rows for x in options):
        raise ValueError(cell_too_long(path, options[0].stop))
    options = sorted((x for x in options if x.rows), key=lambda x: (-x.support, -x.width))
    if not options:
        raise ValueError(f"{path} is empty, without even a header")
    if not wanted:
        # Decimal commas cut rows too, but no header.
        return next((x for x in options if x.support and len(x.rows[0][1]) == x.width), options[0]).by_looks(path)
    keys = set(map(key_of, wanted))
    found = [header for x in options if (header := x.with_names(keys))]
    if not found:
        closest = lambda row: (len(keys & set(map(key_of, row[1]))), options[0].is_full(row[1]))
        line, cells = max(options[0].rows, key=closest)
        absent = keys - set(map(key_of, cells))
        missing = ", ".join(repr(name) for name in wanted if key_of(name) in absent)
        raise ValueError(
            f"{path}, line {line}: there is no column {missing:.200} among {cells!r:.200}; "
            "for a file without a header, pass names"
        )
    return max(
        found,
        key=lambda x: (filled_width(x.names) > 1, is_numeric and len(x.names) == 1 and x.delimiter not in _TELLING),
    )
