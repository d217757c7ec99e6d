"""The rows of a CSV file, however it was saved."""

from __future__ import annotations

import csv
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias, TypeVar

from wengert.data.csv.header import Header, Row, cell_too_long, filled_width, find_header, key_of
from wengert.data.csv.numerals import Numerals
from wengert.data.snapshot import snapshot
from wengert.data.text import lines_of

Convert: TypeAlias = Callable[[str], object]
Wanted: TypeAlias = Mapping[str, Convert]
T = TypeVar("T")

MAX_ROW = 2**24  # characters; reading ahead stops at as many
_HEAD = 200  # lines among which the header is sought
_SAMPLE = 1000  # rows in which the decimal mark is sought before any is given out
_TRUTHS = dict.fromkeys(["true", "yes", "1"], True) | dict.fromkeys(["false", "no", "0"], False)
# As R, pandas, NumPy, spreadsheets and databases write a missing value, in lower case.
_MISSING = {"", "na", "n/a", "#n/a", "#na", "#n/a n/a", "<na>", "nan", "-nan", "nat", "null", "none", "\\n"}
_MISSING |= {"1.#ind", "-1.#ind", "1.#qnan", "-1.#qnan"}


def _is_missing(text: str) -> bool:
    return text.strip().lower() in _MISSING


def _truth(text: str) -> bool:
    if (truth := _TRUTHS.get(text.strip().casefold())) is None:
        raise ValueError("is not true, false, yes, no, 1 or 0")
    return truth


def _ahead(items: Iterator[T], count: int, size: Callable[[T], int]) -> list[T]:
    """The first `count` items, or fewer if they are large."""
    taken, total = [], 0
    for item in itertools.islice(items, count):
        taken.append(item)
        if (total := total + size(item)) >= MAX_ROW:
            break
    return taken


def _parsed(lines: Iterable[str], delimiter: str, quoted: bool, path: Path, above: Sequence[str]) -> Iterator[Row]:
    """The rows that follow the lines `above`. A blank line has no cells."""
    skipped, previous, line = len(above), "", "".join(above[-1:])
    first, size = skipped + 1, 0

    def measured() -> Iterator[str]:
        nonlocal size, previous, line
        for following in lines:
            previous, line = line, following
            if (size := size + len(line)) > MAX_ROW:  # quotes let one row go on over any number of lines
                raise ValueError(
                    f"{path}, line {first}: the row is longer than {MAX_ROW:,} characters, which is the limit; "
                    "if quotes are text, pass quoted=False"
                )
            yield line

    quote = '"' if quoted else None
    reader = csv.reader(measured(), delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            if len(cells) > 1 or not line.isspace():
                yield first, cells
            elif not (line == "\r\n" and previous.endswith("\r")):  # Python's csv module can end a row with CR CR LF
                yield first, []
            first, size = skipped + reader.line_num + 1, 0
    except csv.Error as error:
        if "field limit" in str(error):
            raise ValueError(cell_too_long(path, first)) from None
        fault = "there is text after a closing quote" if "expected after" in str(error) else "a quote is not closed"
        raise ValueError(
            f"{path}, line {first}: {fault}; double the quotes inside a cell, or if quotes are text, pass quoted=False"
        ) from None


def _with_data(rows: Iterable[Row], width: int, has_defaults: bool, covers_all: bool) -> Iterator[Row]:
    """Without the rows that only space a table out.

    With defaults, a row of empty cells before the last row is data, and so is a blank line in a lone column. After the
    last row, empty cells are padding unless the defaults cover all columns. In a lone column `""` is always data.
    """
    empty = range(0)  # the lines of the empty rows that are data if another row follows
    for line, cells in rows:
        is_full = has_defaults and max(len(cells), 1) >= width
        if cells and (
            cells[0].strip() or "".join(cells).strip() or len(cells) == width == 1 or (is_full and covers_all)
        ):
            if empty:
                yield from ((number, [""] * width) for number in empty)
                empty = range(0)
            yield line, cells
        elif is_full:
            empty = range(empty.start, empty.stop + 1) if empty else range(line, line + 1)


def _places(wanted: Iterable[str], header: Header, path: Path) -> dict[str, int]:
    exact, alike, places = dict[str, list[int]](), dict[str, list[int]](), {}
    for n, name in enumerate(header.names):
        exact.setdefault(name.strip(), []).append(n)
        alike.setdefault(key_of(name), []).append(n)
    for name in wanted:
        if not (found := exact.get(name) or alike.get(key_of(name))):
            raise ValueError(f"{path}: there is no column {name!r:.80} among {list(header.names)!r:.200}")
        if len(found) > 1:
            raise ValueError(
                f"{path}, line {header.end}: columns {found[0] + 1} and {found[1] + 1} are both {name!r:.80}"
            )
        places[name] = found[0]
    return places


class Table:
    """What a user has said about some files."""

    def __init__(
        self,
        columns: Wanted | None,
        defaults: Mapping[str, object],
        names: Sequence[str] | None,
        delimiter: str | None,
        quoted: bool,
        decimal: str | None,
        encoding: str,
    ) -> None:
        if columns is not None and not (
            isinstance(columns, Mapping) and columns and all(map(callable, columns.values()))
        ):
            raise TypeError(f'from_csv: columns must be a dict like {{"name": str, "size": float}}, not {columns!r}')
        if (delimiter is not None and len(delimiter) != 1) or decimal not in (None, ".", ","):
            raise ValueError(
                f'from_csv: delimiter must be one character and decimal "." or ",", not {delimiter, decimal}'
            )
        if delimiter in ("\r", "\n") or (quoted and delimiter == '"'):
            raise ValueError(
                f'from_csv: delimiter cannot be {delimiter!r}, which has another meaning; pass one like ","'
            )
        if unknown := defaults.keys() - (columns or {}).keys():
            raise ValueError(f"from_csv: defaults has {sorted(unknown)}, which are not among the columns")
        self.columns, self.defaults, self.names = columns and dict(columns), dict(defaults), names and list(names)
        for name, default in defaults.items():
            if type(default) is int and (columns or {})[name] is float:  # or a batch of defaults would be of integers
                self.defaults[name] = float(default)
        self.delimiter, self.quoted, self.decimal, self.encoding = delimiter, quoted, decimal, encoding

    def rows(self, path: Path) -> Iterator[dict[str, object]]:
        lines = lines_of(path, self.encoding, MAX_ROW)
        head = _ahead(lines, _HEAD, len)
        is_numeric = self.columns is not None and set(self.columns.values()) <= {int, float}
        header = find_header(head, path, list(self.columns or ()), self.names, self.delimiter, self.quoted, is_numeric)
        if any("\n" in name or "\r" in name for name in header.names):  # a stray quote would swallow rows
            list(_parsed(head[header.start : header.end], header.delimiter, self.quoted, path, head[: header.start]))
        wanted = self.columns or {_text(name): str for name in header.names if name.strip()}
        places = _places(wanted, header, path)
        below = itertools.chain(head[header.end :], lines)
        rows = _parsed(below, header.delimiter, self.quoted, path, head[: header.end])
        width = max(filled_width(header.names), 1 + max(places.values(), default=0))  # a name may be empty
        may_be_empty = all(name in self.defaults or convert is str for name, convert in wanted.items())
        rows = _with_data(rows, width, bool(self.defaults), may_be_empty)
        numerals = Numerals(self.decimal, "," if header.delimiter == ";" else ".")
        sample = _ahead(rows, _SAMPLE, lambda row: len(row[1]) + sum(map(len, row[1])))
        for (_, cells), name in itertools.product(sample, [name for name in wanted if wanted[name] in (int, float)]):
            numerals.learn("".join(cells[places[name] : places[name] + 1]))
        built_in: dict[Convert, Convert] = {float: numerals.real, int: numerals.whole, bool: _truth, str: _text}
        fields = [(name, places[name], built_in.get(convert) or _copying(convert)) for name, convert in wanted.items()]
        for line, cells in itertools.chain(sample, rows):
            if len(cells) != width and (len(cells) < width or filled_width(cells) > width):
                raise ValueError(
                    f"{path}, line {line}, column {min(len(cells), width) + 1}: the row has {len(cells)} cells, but "
                    f"the header {width}; a cell that holds {header.delimiter!r} needs quotes"
                )
            row = {}
            for name, place, convert in fields:
                cell = cells[place]
                if self.defaults and name in self.defaults and _takes_default(cell, wanted[name]):
                    row[name] = snapshot(self.defaults[name])
                    continue
                try:
                    row[name] = convert(cell)
                except (ValueError, LookupError, ArithmeticError) as error:
                    fault = str(error) if wanted[name] in built_in else f"cannot be converted: {error!r:.200}"
                    if _is_missing(cell):
                        if name in self.defaults:
                            row[name] = snapshot(self.defaults[name])
                            continue
                        fault = f"is {'missing' if cell.strip() else 'empty'}; say in `defaults` what that stands for"
                    raise ValueError(
                        f"{path}, line {line}, column {place + 1} ({name:.80}): {cell!r:.80} {fault}"
                    ) from None
            yield row


def _takes_default(cell: str, convert: Convert) -> bool:
    """As text, `NA` is Namibia. The user's own function is asked first too, and `float` would accept `NaN`."""
    return _is_missing(cell) if convert in (float, int, bool) else not cell.strip()


def _copying(convert: Convert) -> Convert:
    return lambda cell: snapshot(convert(cell))


def _text(cell: str) -> str:
    return cell.replace("\r\n", "\n").replace("\r", "\n").strip() if "\r" in cell else cell.strip()
