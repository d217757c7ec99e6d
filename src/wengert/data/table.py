"""The rows of a CSV file, however it was saved."""

from __future__ import annotations

import csv
import itertools
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from wengert.data.numerals import Numerals, readings
from wengert.data.text import lines_of

Convert: TypeAlias = Callable[[str], object]
Wanted: TypeAlias = Mapping[str, Convert]
Row: TypeAlias = tuple[int, list[str]]  # with the number of its first line

_DELIMITERS = ",;\t|"
_HEAD = 200  # lines among which the header is sought
_SAMPLE = 1000  # rows in which the decimal mark is sought before any is given out
_TRUTHS = dict.fromkeys(["true", "yes", "1"], True) | dict.fromkeys(["false", "no", "0"], False)


def _key(name: str) -> str:
    return "".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def _truth(text: str) -> bool:
    if (truth := _TRUTHS.get(text.strip().casefold())) is None:
        raise ValueError("is not true, false, yes, no, 1 or 0")
    return truth


def _parsed(lines: Iterable[str], delimiter: str, path: Path, skipped: int = 0) -> Iterator[Row]:
    """The rows that are not empty."""
    reader, first = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), skipped + 1
    try:
        for cells in reader:
            if cells and (cells[0].strip() or "".join(cells).strip()):
                yield first, cells
            first = skipped + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {first}: a quote is not closed where it should be ({error})") from None


def _width(cells: Sequence[str]) -> int:
    """Without the empty cells at the end."""
    return max((n for n, cell in enumerate(cells, 1) if cell.strip()), default=0)


class Header(NamedTuple):
    delimiter: str
    end: int  # the number of lines up to the first row
    names: Sequence[str]


class Table:
    """What a user has said about some files."""

    def __init__(
        self,
        columns: Wanted | None,
        defaults: Mapping[str, object],
        names: Sequence[str] | None,
        delimiter: str | None,
        decimal: str | None,
        encoding: str | None,
    ) -> None:
        if columns is not None and not (
            isinstance(columns, Mapping) and columns and all(map(callable, columns.values()))
        ):
            raise TypeError(f'from_csv: columns must be a dict like {{"name": str, "size": float}}, not {columns!r}')
        if (delimiter is not None and len(delimiter) != 1) or decimal not in (None, ".", ","):
            raise ValueError(
                f'from_csv: delimiter must be one character and decimal "." or ",", not {delimiter, decimal}'
            )
        if columns is not None and (unknown := defaults.keys() - columns.keys()):
            raise ValueError(f"from_csv: defaults has {sorted(unknown)}, which are not among the columns")
        self.columns, self.defaults, self.names = columns and dict(columns), dict(defaults), names and list(names)
        self.delimiter, self.decimal, self.encoding = delimiter, decimal, encoding

    def rows(self, path: Path) -> Iterator[dict[str, object]]:
        lines = lines_of(path, self.encoding)
        head = list(itertools.islice(lines, _HEAD))
        header = self._header(head, path)
        wanted = self.columns or {name.strip(): str for name in header.names if name.strip()}
        places = {name: self._place(name, header, path) for name in wanted}
        rows = _parsed(itertools.chain(head[header.end :], lines), header.delimiter, path, header.end)
        numerals = Numerals(self.decimal, "," if header.delimiter == ";" else ".")
        sample = list(itertools.islice(rows, _SAMPLE))
        for (_, cells), name in itertools.product(sample, [name for name in wanted if wanted[name] in (int, float)]):
            numerals.learn("".join(cells[places[name] : places[name] + 1]))
        built_in: dict[Convert, Convert] = {float: numerals.real, int: numerals.whole, bool: _truth, str: _text}
        fields = [(name, places[name], built_in.get(convert, convert)) for name, convert in wanted.items()]
        width = _width(header.names)
        for line, cells in itertools.chain(sample, rows):
            if len(cells) != width and (len(cells) < width or _width(cells) > width):
                raise ValueError(
                    f"{path}, line {line}, column {min(len(cells), width) + 1}: the row has {len(cells)} cells, but "
                    f"the header {width}; a cell that holds {header.delimiter!r} needs quotes"
                )
            row = {}
            for name, place, convert in fields:
                if self.defaults and name in self.defaults and not cells[place].strip():
                    row[name] = self.defaults[name]
                    continue
                try:
                    row[name] = convert(cells[place])
                except (ValueError, LookupError) as error:
                    fault = str(error) if convert is not wanted[name] else f"cannot be converted: {error!r}"
                    fault = fault if cells[place].strip() else "is empty; say in `defaults` what that stands for"
                    raise ValueError(
                        f"{path}, line {line}, column {place + 1} ({name}): {cells[place]!r:.80} {fault}"
                    ) from None
            yield row

    def _place(self, name: str, header: Header, path: Path) -> int:
        exact = [n for n, found in enumerate(header.names) if found.strip() == name]
        places = exact or [n for n, found in enumerate(header.names) if _key(found) == _key(name)]
        if not places:
            raise ValueError(f"{path}: there is no column {name!r} among {list(header.names)}")
        if len(places) > 1:
            raise ValueError(
                f"{path}, line {header.end}: columns {places[0] + 1} and {places[1] + 1} are both {name!r}"
            )
        return places[0]

    def _header(self, head: list[str], path: Path) -> Header:
        """The first row with all the wanted names, or with as many cells as most rows, by the best delimiter."""
        hint = head[0].strip('"\r\n') if head else ""
        is_hint = len(hint) == 5 and hint.lower().startswith("sep=")  # as Excel writes it
        delimiters = self.delimiter or (hint[4] if is_hint else _DELIMITERS)
        lines = [(n, line) for n, line in enumerate(head, 1) if n > is_hint]
        tables = {mark: [(n, cells) for n, x in lines if _width(cells := _cells(x, mark))] for mark in delimiters}
        usual = {mark: _usual_width(rows) for mark, rows in tables.items()}
        if self.names is not None:
            # Of two that fit, the comma is the decimal mark.
            misfit = lambda mark: (abs(usual[mark][1] - len(self.names or ())), -usual[mark][0], mark == ",")
            return Header(min(delimiters, key=misfit), is_hint, self.names)
        if not any(tables.values()):
            raise ValueError(f"{path} is empty, without even a header")
        keys = set(map(_key, self.columns or ()))
        found = []
        for mark, rows in tables.items():
            fitting = [(n, cells) for n, cells in rows if keys <= set(map(_key, cells))]
            whole = [(n, cells) for n, cells in fitting if _is_full(cells, rows, usual[mark][1])]
            found += [Header(mark, *row) for row in (whole or fitting * bool(keys))[:1]]
        if not found:
            best = max(delimiters, key=usual.__getitem__)
            line, cells = max(
                tables[best], key=lambda row: (len(keys & set(map(_key, row[1]))), _width(row[1]) >= usual[best][1])
            )
            missing = [name for name in self.columns or () if _key(name) not in map(_key, cells)]
            raise ValueError(
                f"{path}, line {line}: there is no column {', '.join(map(repr, missing))} among {cells!r:.200}; "
                "for a file without a header, pass names"
            )
        header = max(found, key=lambda x: (_width(x.names) > 1, usual[x.delimiter]))
        if not keys and all(readings(name) for name in header.names if name.strip()):
            raise ValueError(f"{path}, line {header.end}: the first row holds only numbers; pass the columns' names")
        return header


def _text(cell: str) -> str:
    return cell.replace("\r\n", "\n").replace("\r", "\n").strip() if "\r" in cell else cell.strip()


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def _usual_width(rows: Sequence[Row]) -> tuple[int, int]:
    """How many rows have the commonest number of cells above 1, and that number; 0 and 1 if that is a minority."""
    counts = Counter(len(cells) for _, cells in rows if len(cells) > 1)
    count, width = max(((count, width) for width, count in counts.items()), default=(0, 1))
    return (count, width) if (rows and len(rows[-1][1]) > 1) or 2 * count > len(rows) else (0, 1)


def _is_full(cells: Sequence[str], rows: Sequence[Row], width: int) -> bool:
    """Whether a row reaches as far as most do. A title does not, even if a spreadsheet has padded it."""
    widths = sorted(_width(other) for _, other in rows if len(other) == width)
    return len(cells) >= width - 1 and _width(cells) >= (widths[len(widths) // 2] if widths else 1)
