"""The rows of a CSV file, however it was saved."""

from __future__ import annotations

import csv
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from wengert.data.header import Header, Row, filled_width, find_header, key_of
from wengert.data.numerals import Numerals
from wengert.data.text import lines_of

Convert: TypeAlias = Callable[[str], object]
Wanted: TypeAlias = Mapping[str, Convert]

_HEAD = 200  # lines among which the header is sought
_SAMPLE = 1000  # rows in which the decimal mark is sought before any is given out
_TRUTHS = dict.fromkeys(["true", "yes", "1"], True) | dict.fromkeys(["false", "no", "0"], False)


def _truth(text: str) -> bool:
    if (truth := _TRUTHS.get(text.strip().casefold())) is None:
        raise ValueError("is not true, false, yes, no, 1 or 0")
    return truth


def _parsed(lines: Iterable[str], delimiter: str, quoted: bool, path: Path, skipped: int) -> Iterator[Row]:
    """The rows that are not empty."""
    reader, first = (
        csv.reader(lines, delimiter=delimiter, quotechar='"' if quoted else None, skipinitialspace=True, strict=True),
        skipped + 1,
    )
    try:
        for cells in reader:
            if cells and (cells[0].strip() or "".join(cells).strip()):
                yield first, cells
            first = skipped + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {first}: a quote is not closed ({error}); if quotes are text, pass quoted=False"
        ) from None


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
        if unknown := defaults.keys() - (columns or {}).keys():
            raise ValueError(f"from_csv: defaults has {sorted(unknown)}, which are not among the columns")
        self.columns, self.defaults, self.names = columns and dict(columns), dict(defaults), names and list(names)
        self.delimiter, self.quoted, self.decimal, self.encoding = delimiter, quoted, decimal, encoding

    def rows(self, path: Path) -> Iterator[dict[str, object]]:
        lines = lines_of(path, self.encoding)
        head = list(itertools.islice(lines, _HEAD))
        is_numeric = self.columns is not None and set(self.columns.values()) <= {int, float}
        header = find_header(head, path, list(self.columns or ()), self.names, self.delimiter, self.quoted, is_numeric)
        wanted = self.columns or {_text(name): str for name in header.names if name.strip()}
        places = {name: self._place(name, header, path) for name in wanted}
        rows = _parsed(itertools.chain(head[header.end :], lines), header.delimiter, self.quoted, path, header.end)
        numerals = Numerals(self.decimal, "," if header.delimiter == ";" else ".")
        sample = list(itertools.islice(rows, _SAMPLE))
        for (_, cells), name in itertools.product(sample, [name for name in wanted if wanted[name] in (int, float)]):
            numerals.learn("".join(cells[places[name] : places[name] + 1]))
        built_in: dict[Convert, Convert] = {float: numerals.real, int: numerals.whole, bool: _truth, str: _text}
        fields = [(name, places[name], built_in.get(convert, convert)) for name, convert in wanted.items()]
        width = filled_width(header.names)
        for line, cells in itertools.chain(sample, rows):
            if len(cells) != width and (len(cells) < width or filled_width(cells) > width):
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
        places = exact or [n for n, found in enumerate(header.names) if key_of(found) == key_of(name)]
        if not places:
            raise ValueError(f"{path}: there is no column {name!r} among {list(header.names)}")
        if len(places) > 1:
            raise ValueError(
                f"{path}, line {header.end}: columns {places[0] + 1} and {places[1] + 1} are both {name!r}"
            )
        return places[0]


def _text(cell: str) -> str:
    return cell.replace("\r\n", "\n").replace("\r", "\n").strip() if "\r" in cell else cell.strip()
