"""Finds the delimiter and the header among the first lines of a CSV file.

The lines are parsed once with each candidate delimiter, and the delimiter that gives the most rows of equal width is
preferred. The header is not always the first row, because a spreadsheet may have a title above the table. It is the
row with the column names that the user asked for or, without such names, the first row that is as wide as the table.
"""

from __future__ import annotations

import csv
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from wengert.data.csv.numerals import number_readings

_DELIMITERS = ",;\t|"
# A file with a single column has no delimiter, so any candidate fits it. Two candidates must not be
# chosen: a comma would split `2,5`, and a semicolon would make the number parser assume a decimal comma.
_BAD_FOR_SINGLE_COLUMN = ",;"


class CsvHeader(NamedTuple):
    """The column names of a file, which are in `lines[start:end]`, and the file's delimiter."""

    delimiter: str
    start: int
    end: int
    names: Sequence[str]


class _TrialRow(NamedTuple):
    """A row that was parsed from `lines[start:end]`. Quoted fields may span several lines."""

    start: int
    end: int
    fields: list[str]


def normalize_name(name: str) -> str:
    """Return a column name in a form that ignores case, spaces, underscores and Unicode variants."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def _normalize_names(names: Iterable[str]) -> set[str]:
    return set(map(normalize_name, names))


def filled_width(fields: Sequence[str]) -> int:
    """Return the number of fields, not counting empty fields at the end."""
    return max((n for n, field in enumerate(fields, 1) if field.strip()), default=0)


def field_too_long_error(path: Path, line: int) -> ValueError:
    return ValueError(
        f"{path}, line {line}: a cell is longer than {csv.field_size_limit():,} characters; "
        "close its quote if it has one, or raise csv.field_size_limit"
    )


def _has_number(fields: Sequence[str]) -> bool:
    """Return whether any field is a number, with either a decimal point or a decimal comma."""
    return any(map(number_readings, fields))


class _TrialParse:
    """The first lines of a file, parsed with one candidate delimiter.

    Attributes:
        rows: The rows that are not empty.
        error_line: The line at which a field that is too long stopped the parser, or 0.
        width: The most common number of fields in a row, or 1 if the delimiter splits too few rows.
        rows_of_width: The number of rows that have `width` fields, or 0 if `width` is 1.
        typical_filled_width: The median `filled_width` of the rows that have `width` fields.
    """

    def __init__(self, lines: Sequence[str], first_line: int, delimiter: str, quoted: bool) -> None:
        self.delimiter = delimiter
        self.rows: list[_TrialRow] = []
        self.error_line = 0
        quote = '"' if quoted else None
        reader = csv.reader(lines[first_line:], delimiter=delimiter, quotechar=quote, skipinitialspace=True)
        start = first_line
        try:
            for fields in reader:
                end = first_line + reader.line_num
                if filled_width(fields):
                    self.rows.append(_TrialRow(start, end, fields))
                start = end
        except csv.Error:  # If this is the right delimiter, reading the rows reports the error.
            self.error_line = start + 1

        width_counts = Counter(len(row.fields) for row in self.rows if len(row.fields) > 1)
        rows_of_width, width = max(((count, width) for width, count in width_counts.items()), default=(0, 1))
        # The delimiter fits if it splits most rows alike. A long title may have more rows than the table below it, so
        # a delimiter also fits if it splits the last row.
        is_table = 2 * rows_of_width > len(self.rows) or (rows_of_width > 0 and len(self.rows[-1].fields) > 1)
        self.rows_of_width = rows_of_width if is_table else 0
        self.width = width if is_table else 1
        widths = sorted(filled_width(row.fields) for row in self.rows if len(row.fields) == self.width)
        self.typical_filled_width = widths[len(widths) // 2] if widths else 1

    def is_full(self, row: _TrialRow) -> bool:
        """Return whether `row` has a nonempty field as far to the right as a typical row does. A title does not."""
        return filled_width(row.fields) >= self.typical_filled_width

    def _as_header(self, row: _TrialRow) -> CsvHeader:
        return CsvHeader(self.delimiter, row.start, row.end, row.fields)

    def header_with_names(self, normalized_names: set[str]) -> CsvHeader | None:
        """Return the first row that contains all the names, preferring a full row."""
        matching = [row for row in self.rows if normalized_names <= _normalize_names(row.fields)]
        best = [row for row in matching if self.is_full(row)] or matching
        return self._as_header(best[0]) if best else None

    def guess_header(self, path: Path) -> CsvHeader:
        """Return the first full row as the header. Raise if that row could as well be a title or data."""
        index, row = next((index, row) for index, row in enumerate(self.rows) if self.is_full(row))
        has_number = _has_number(row.fields)
        numbers_below = [_has_number(below.fields) for below in self.rows[index + 1 : index + 3]]
        # The rows above count as a title only if an empty line follows them, or if this row is text above numbers.
        is_set_apart = index == 0 or row.start > self.rows[index - 1].end
        is_text_above_numbers = not has_number and any(numbers_below)
        # `Report,2024` is a title if a row of text and then a row with numbers follow.
        looks_like_title = has_number and numbers_below == [False, True]
        looks_like_data = all(number_readings(field) for field in row.fields if field.strip())
        if looks_like_data or looks_like_title or not (is_set_apart or is_text_above_numbers):
            raise ValueError(
                f"{path}, line {row.end}, column 1: it is not clear whether {row.fields!r:.100} is the header; "
                "pass columns, or for a file without a header, names"
            )
        return self._as_header(row)

    def missing_columns_error(self, path: Path, requested: Sequence[str]) -> ValueError:
        """Return an error that shows the row with the most requested names, and the names that this row lacks."""
        normalized = _normalize_names(requested)
        closest = max(self.rows, key=lambda row: (len(normalized & _normalize_names(row.fields)), self.is_full(row)))
        present = _normalize_names(closest.fields)
        missing = ", ".join(repr(name) for name in requested if normalize_name(name) not in present)
        return ValueError(
            f"{path}, line {closest.end}: there is no column {missing:.200} among {closest.fields!r:.200}; "
            "for a file without a header, pass names"
        )


def _declared_delimiter(lines: Sequence[str]) -> str | None:
    """Return the delimiter that a first line such as `sep=;` declares, as Excel writes it."""
    first_line = lines[0].strip('"\r\n') if lines else ""
    return first_line[-1] if first_line[:-1].lower() == "sep=" else None


def find_header(
    lines: Sequence[str],
    path: Path,
    requested: Sequence[str],
    names: Sequence[str] | None,
    delimiter: str | None,
    quoted: bool,
    is_numeric: bool,
) -> CsvHeader:
    """Return the header of a file that starts with `lines`.

    Args:
        lines: The first lines of the file.
        path: The file, for error messages.
        requested: The names of the columns that the user wants, or an empty list for all columns.
        names: The names of all columns, if the file has no header. The result then spans no lines.
        delimiter: The delimiter, if the user has given it.
        quoted: Whether fields may be enclosed in double quotes.
        is_numeric: Whether all requested columns are `int` or `float`.
    """
    declared = _declared_delimiter(lines)
    first_line = 0 if declared is None else 1
    candidates = delimiter or declared or _DELIMITERS
    trials = [_TrialParse(lines, first_line, candidate, quoted) for candidate in candidates]
    if names is not None:
        # If both a comma and another delimiter fit, as in `1,5;2`, the comma is probably the decimal mark.
        unlikely = _BAD_FOR_SINGLE_COLUMN if len(names) == 1 else ","
        best = min(trials, key=lambda x: (abs(x.width - len(names)), -x.rows_of_width, x.delimiter in unlikely))
        return CsvHeader(best.delimiter, first_line, first_line, names)

    if all(trial.error_line and not trial.rows for trial in trials):
        raise field_too_long_error(path, trials[0].error_line)
    trials = sorted((trial for trial in trials if trial.rows), key=lambda trial: (-trial.rows_of_width, -trial.width))
    if not trials:
        raise ValueError(f"{path} is empty, without even a header")
    if not requested:
        # Decimal commas split the data rows evenly too, but not the first row. So prefer a delimiter that splits both.
        consistent = [trial for trial in trials if trial.rows_of_width and len(trial.rows[0].fields) == trial.width]
        return (consistent or trials)[0].guess_header(path)

    normalized = _normalize_names(requested)
    headers = [header for trial in trials if (header := trial.header_with_names(normalized))]
    if not headers:
        raise trials[0].missing_columns_error(path, requested)

    def preference(header: CsvHeader) -> tuple[bool, bool]:
        has_several_columns = filled_width(header.names) > 1
        is_single_numeric_column = is_numeric and len(header.names) == 1
        return has_several_columns, is_single_numeric_column and header.delimiter not in _BAD_FOR_SINGLE_COLUMN

    return max(headers, key=preference)
