"""Reads the rows of a CSV file, and converts their fields to Python values."""

from __future__ import annotations

import csv
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias, TypeVar

from wengert.data.csv.header import CsvHeader, field_too_long_error, filled_width, find_header, normalize_name
from wengert.data.csv.numerals import NumberParser
from wengert.data.snapshot import snapshot
from wengert.data.text import read_lines

FieldConverter: TypeAlias = Callable[[str], object]
ColumnTypes: TypeAlias = Mapping[str, FieldConverter]
NumberedRow: TypeAlias = tuple[int, list[str]]  # the number of the row's first line, and its fields
T = TypeVar("T")

MAX_ROW = 2**24  # in characters. Looking ahead for the header or the decimal mark also stops after this many.
_HEADER_SEARCH_LINES = 200
_DECIMAL_MARK_SEARCH_ROWS = 1000
_BOOLEANS = dict.fromkeys(["true", "yes", "1"], True) | dict.fromkeys(["false", "no", "0"], False)
# The markers that R, pandas, NumPy, spreadsheets and databases write for a missing value, in lower case.
_MISSING = {"", "na", "n/a", "#n/a", "#na", "#n/a n/a", "<na>", "nan", "-nan", "nat", "null", "none", "\\n"}
_MISSING |= {"1.#ind", "-1.#ind", "1.#qnan", "-1.#qnan"}


class CsvReader:
    """Reads files with the options of one call to `Dataset.from_csv`, which describes them."""

    def __init__(
        self,
        columns: ColumnTypes | None,
        defaults: Mapping[str, object],
        names: Sequence[str] | None,
        delimiter: str | None,
        quoted: bool,
        decimal: str | None,
        encoding: str,
    ) -> None:
        is_dict_of_types = isinstance(columns, Mapping) and columns and all(map(callable, columns.values()))
        if columns is not None and not is_dict_of_types:
            raise TypeError(f'from_csv: columns must be a dict like {{"name": str, "size": float}}, not {columns!r}')
        if (delimiter is not None and len(delimiter) != 1) or decimal not in (None, ".", ","):
            raise ValueError(
                f'from_csv: delimiter must be one character and decimal "." or ",", not {delimiter, decimal}'
            )
        if delimiter in ("\r", "\n") or (quoted and delimiter == '"'):
            raise ValueError(
                f'from_csv: delimiter cannot be {delimiter!r}, which has another meaning; pass one like ","'
            )
        self.columns = dict(columns or {})  # Empty means all columns, as text.
        if unknown := defaults.keys() - self.columns.keys():
            raise ValueError(f"from_csv: defaults has {sorted(unknown)}, which are not among the columns")
        self.defaults = dict(defaults)
        for name, default in defaults.items():
            if type(default) is int and self.columns[name] is float:
                self.defaults[name] = float(default)  # Otherwise a batch of only defaults would have an int dtype.
        self.names = None if names is None else list(names)
        self.delimiter = delimiter
        self.quoted = quoted
        self.decimal = decimal
        self.encoding = encoding

    def read(self, path: Path) -> Iterator[dict[str, object]]:
        """Yield each row of the file as a dict of the requested columns."""
        header, rows = self._open(path)
        columns = self.columns or {_parse_text(name): str for name in header.names if name.strip()}
        indices = _column_indices(columns, header, path)
        # A requested column may have an empty name, and so lie beyond the header's last filled field.
        width = max(filled_width(header.names), 1 + max(indices.values(), default=0))
        all_may_be_empty = all(name in self.defaults or convert is str for name, convert in columns.items())
        rows = _drop_spacer_rows(rows, width, bool(self.defaults), all_may_be_empty)

        # The decimal mark is a point or a comma. It is inferred from a sample of the first rows.
        numbers = NumberParser(self.decimal, usual_mark="," if header.delimiter == ";" else ".")
        sample = _take_limited(rows, _DECIMAL_MARK_SEARCH_ROWS, _row_characters)
        numeric_indices = [indices[name] for name, convert in columns.items() if convert in (int, float)]
        for _, fields in sample:
            for index in numeric_indices:
                if index < len(fields):
                    numbers.infer_mark(fields[index])

        parsers: dict[FieldConverter, FieldConverter] = {
            float: numbers.parse_float,
            int: numbers.parse_int,
            bool: _parse_bool,
            str: _parse_text,
        }
        converters = {name: parsers.get(kind) or _with_snapshot(kind) for name, kind in columns.items()}
        wanted_fields = [(name, indices[name], convert) for name, convert in converters.items()]
        for line, fields in itertools.chain(sample, rows):
            if len(fields) != width and (len(fields) < width or filled_width(fields) > width):
                raise ValueError(
                    f"{path}, line {line}, column {min(len(fields), width) + 1}: the row has {len(fields)} cells, but "
                    f"the header {width}; a cell that holds {header.delimiter!r} needs quotes"
                )
            row = {}
            for name, index, convert in wanted_fields:
                field = fields[index]
                if self.defaults and name in self.defaults and _takes_default(field, columns[name]):
                    row[name] = snapshot(self.defaults[name])  # Each row gets its own copy of a mutable default.
                    continue
                try:
                    row[name] = convert(field)
                except (ValueError, LookupError, ArithmeticError) as error:
                    if name in self.defaults and _is_missing(field):  # The user's function has failed on `NA`.
                        row[name] = snapshot(self.defaults[name])
                        continue
                    problem = _describe_problem(field, error, is_builtin_type=columns[name] in parsers)
                    raise ValueError(
                        f"{path}, line {line}, column {index + 1} ({name:.80}): {field!r:.80} {problem}"
                    ) from None
            yield row

    def _open(self, path: Path) -> tuple[CsvHeader, Iterator[NumberedRow]]:
        """Return the file's header, and an iterator over the rows below it."""
        lines = read_lines(path, self.encoding, MAX_ROW)
        head = _take_limited(lines, _HEADER_SEARCH_LINES, len)
        is_numeric = bool(self.columns) and set(self.columns.values()) <= {int, float}
        header = find_header(head, path, list(self.columns), self.names, self.delimiter, self.quoted, is_numeric)
        if any("\n" in name or "\r" in name for name in header.names):
            # A stray quote may have pulled data rows into the header. Parsing it again strictly raises in that case.
            header_lines = head[header.start : header.end]
            list(_parse_rows(header_lines, header.delimiter, self.quoted, path, head[: header.start]))
        body = itertools.chain(head[header.end :], lines)
        return header, _parse_rows(body, header.delimiter, self.quoted, path, head[: header.end])


def _take_limited(items: Iterator[T], count: int, characters: Callable[[T], int]) -> list[T]:
    """Return the next `count` items, or fewer once they add up to `MAX_ROW` characters."""
    taken = []
    total = 0
    for item in itertools.islice(items, count):
        taken.append(item)
        total += characters(item)
        if total >= MAX_ROW:
            break
    return taken


def _row_characters(row: NumberedRow) -> int:
    _, fields = row
    return len(fields) + sum(map(len, fields))


def _parse_rows(
    lines: Iterable[str], delimiter: str, quoted: bool, path: Path, lines_above: Sequence[str]
) -> Iterator[NumberedRow]:
    """Yield the rows in `lines`, which follow `lines_above` in the file. A blank line is a row without fields."""
    previous_line = ""
    current_line = lines_above[-1] if lines_above else ""
    first_line_number = len(lines_above) + 1
    row_length = 0

    def checked_lines() -> Iterator[str]:
        nonlocal row_length, previous_line, current_line
        for line in lines:
            previous_line, current_line = current_line, line
            row_length += len(line)
            if row_length > MAX_ROW:  # With quotes, one row can span any number of lines.
                raise ValueError(
                    f"{path}, line {first_line_number}: the row is longer than {MAX_ROW:,} characters, which is the "
                    "limit; if quotes are text, pass quoted=False"
                )
            yield line

    quote = '"' if quoted else None
    reader = csv.reader(checked_lines(), delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=True)
    try:
        for fields in reader:
            if len(fields) > 1 or not current_line.isspace():
                yield first_line_number, fields
            # On Windows, Python's csv module may end each row with CR CR LF. The CR LF is then not a blank line.
            elif not (current_line == "\r\n" and previous_line.endswith("\r")):
                yield first_line_number, []
            first_line_number = len(lines_above) + reader.line_num + 1
            row_length = 0
    except csv.Error as error:
        if "field limit" in str(error):
            raise field_too_long_error(path, first_line_number) from None
        problem = "there is text after a closing quote" if "expected after" in str(error) else "a quote is not closed"
        raise ValueError(
            f"{path}, line {first_line_number}: {problem}; double the quotes inside a cell, or if quotes are text, "
            "pass quoted=False"
        ) from None


def _drop_spacer_rows(
    rows: Iterable[NumberedRow], width: int, has_defaults: bool, all_may_be_empty: bool
) -> Iterator[NumberedRow]:
    """Yield the rows that are data, and drop the empty rows that only space the table out.

    An empty row such as `,,` may also be a record in which every value is missing. The row counts as a record only if
    the user has given defaults, and either more data follows or every requested column may be empty. In a file with one
    column, a blank line is a record if there are defaults and more data follows, and `""` is always a record.
    """
    pending = range(0)  # the line numbers of the empty rows that are records if more data follows
    for line, fields in rows:
        may_be_record = has_defaults and max(len(fields), 1) >= width
        # The first field is tested alone because that is faster, and decides nearly every row.
        has_text = fields and (fields[0].strip() or "".join(fields).strip())
        if has_text or len(fields) == width == 1 or (fields and may_be_record and all_may_be_empty):
            if pending:
                yield from ((number, [""] * width) for number in pending)
                pending = range(0)
            yield line, fields
        elif may_be_record:
            pending = range(pending.start, pending.stop + 1) if pending else range(line, line + 1)


def _column_indices(requested: Iterable[str], header: CsvHeader, path: Path) -> dict[str, int]:
    """Return the index of each requested column. An exact match wins over a match of the normalized names."""
    by_exact_name: dict[str, list[int]] = {}
    by_normalized_name: dict[str, list[int]] = {}
    for index, name in enumerate(header.names):
        by_exact_name.setdefault(name.strip(), []).append(index)
        by_normalized_name.setdefault(normalize_name(name), []).append(index)
    indices = {}
    for name in requested:
        matches = by_exact_name.get(name) or by_normalized_name.get(normalize_name(name))
        if not matches:
            raise ValueError(f"{path}: there is no column {name!r:.80} among {list(header.names)!r:.200}")
        if len(matches) > 1:
            raise ValueError(
                f"{path}, line {header.end}: columns {matches[0] + 1} and {matches[1] + 1} are both {name!r:.80}"
            )
        indices[name] = matches[0]
    return indices


def _is_missing(field: str) -> bool:
    return field.strip().lower() in _MISSING


def _takes_default(field: str, column_type: FieldConverter) -> bool:
    """Return whether the column's default replaces `field` without any attempt to convert it."""
    if column_type in (float, int, bool):  # Converting first would not do, because `float` accepts `NaN`.
        return _is_missing(field)
    # In a text column, `NA` may be Namibia. A user's function also gets to see `NA` and the like.
    return not field.strip()


def _describe_problem(field: str, error: Exception, is_builtin_type: bool) -> str:
    """Return the end of a sentence that starts with the field, and says why the field cannot be converted."""
    if _is_missing(field):
        return f"is {'missing' if field.strip() else 'empty'}; say in `defaults` what that stands for"
    return str(error) if is_builtin_type else f"cannot be converted: {error!r:.200}"


def _with_snapshot(convert: FieldConverter) -> FieldConverter:
    """Wrap a user's function so that its results are copied, in case it reuses a buffer."""
    return lambda field: snapshot(convert(field))


def _parse_bool(field: str) -> bool:
    value = _BOOLEANS.get(field.strip().casefold())
    if value is None:
        raise ValueError("is not true, false, yes, no, 1 or 0")
    return value


def _parse_text(field: str) -> str:
    """Return the field without surrounding spaces, and with LF for each line break inside it."""
    if "\r" in field:
        field = field.replace("\r\n", "\n").replace("\r", "\n")
    return field.strip()
