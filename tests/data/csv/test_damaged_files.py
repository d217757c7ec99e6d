"""Random and damaged CSV and text files give the right rows, or an error that was raised on purpose."""

import csv
import gzip
import io
import math
import os
from decimal import Decimal

import pytest

from tests.support.fuzzing import EXAMPLE_COUNT, is_error, mutate_bytes, result_or_error, seeded_generators
from wengert.data import Dataset


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("WENGERT_TRACEBACK", "full")
    monkeypatch.setattr(os, "fsync", lambda _: None)
    return tmp_path / "sample"


ENCODINGS = ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
WORDS = ["ox", "café", "a, b", "a;b", "x|y", "p\tq", 'say "no"', '"', "two\nlines", "€ 5", "1,5", "7", "it's", ""]
PIECES = [bytes([x]) for x in b'",;\t|\r\n\0\x1a .-_e\xff\x81']
PIECES += [b"sep=", b"sep=;\n", b"\xef\xbb\xbf", b"\xff\xfe", b"\x1f\x8b", b"e" + b"9" * 30, b"9" * 5000, b"nan"]


def rows_of(path, columns=None, **options):
    return [tuple(row.values()) for row in Dataset.from_csv(path, columns, **options)]


def read(path, content, columns=None, **options):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return rows_of(path, columns, **options)


def random_table(r):
    """A file in a random dialect, the arguments that read it, and its rows."""
    delimiter, mark = r.choice(",;\t|"), r.choice(".,")
    other = "," if mark == "." else "."
    group = r.choice(["", "", other, other, " ", "'", "\xa0"])
    kinds = {
        name: r.choice([int, float, str]) for name in r.sample(["id", "Größe", "unit price", "n"], r.randint(1, 4))
    }

    def cell(kind):
        if kind is str:
            return (r.choice(WORDS[:-1] if len(kinds) == 1 else WORDS),) * 2
        whole = r.choice([r.randint(-9, 9), r.randint(-2000, 2000), 1000 * r.randint(1, 9), r.randint(0, 10**9)])
        text = f"{whole:,}" if kind is int else f"{whole / r.choice([1, 8, 1000]):,.{r.choice([0, 1, 3, 3, 5])}f}"
        return kind(text.replace(",", "")), text.translate({ord(","): group, ord("."): mark})

    cells = [[cell(kind) for kind in kinds.values()] for _ in range(r.choice([1, 1, 2, 3, 8]))]
    out, end, options = io.StringIO(), r.choice(["\n", "\r\n", "\r"]), {}
    writer = csv.writer(out, delimiter=delimiter, quoting=r.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    if is_hinted := r.random() < 0.1:
        out.write(f"sep={delimiter}\r\n")
    if r.random() < 0.15:
        options["names"] = list(kinds)
    else:
        writer.writerows([*r.choice([[], [], [["Report, 2024"], []], [["All"] + [""] * (len(kinds) - 1)]]), kinds])
    writer.writerows([text for _, text in row] for row in cells)
    wanted = {name: kinds[name] for name in r.sample(list(kinds), r.randint(1, len(kinds)))}
    column_indices = [list(kinds).index(name) for name in wanted]
    # Between its delimiters `1.234` has a documented reading, so a file that means the other one has to say so.
    usual = "," if delimiter == ";" and (is_hinted or len(kinds) > 1) else "."
    if r.random() < 0.2 or (group == usual and float in wanted.values()):
        options["decimal"] = mark
    if "names" in options and len(kinds) > 1 and str in kinds.values():
        options["delimiter"] = delimiter  # without a header, `a;b,1` fits two
    content = out.getvalue().replace("\r\n", "\n").replace("\n", end).encode(encoding := r.choice(ENCODINGS))
    options["encoding"] = None if encoding.startswith("utf-8") else encoding
    filled = [row for row in cells if any(text for _, text in row)]
    return content, {"columns": wanted, **options}, [tuple(row[n][0] for n in column_indices) for row in filled]


def test_a_table_in_any_dialect_comes_back_or_is_refused(path):
    refused = 0
    for r in seeded_generators():
        content, options, rows = random_table(r)
        found = result_or_error(read, path, r.choice([bytes, gzip.compress])(content), **options)
        assert is_error(found) or found == rows, (content, options)
        refused += is_error(found)
    assert refused <= 5 + EXAMPLE_COUNT // 10


def test_damaged_text_is_read_or_refused(path):
    refused = []
    for r in seeded_generators():
        content, options, _ = random_table(r)
        content = mutate_bytes(r, r.choice([content, content, content, gzip.compress(content, mtime=0), b""]), PIECES)
        path.write_bytes(gzip.compress(content) if r.random() < 0.1 else content)
        encoding = r.choice([options.pop("encoding")] * 12 + [None, *ENCODINGS, "ascii", "shift_jis", "utf-7"])
        options |= r.choice([{}, {}, {"columns": None}, {"quoted": False}, {"columns": {"": int}}, {"delimiter": " "}])
        refused.append(is_error(result_or_error(rows_of, path, encoding=encoding, **options)))
        lines = result_or_error(list, Dataset.from_text_lines(path, encoding=encoding))
        assert is_error(lines) or not {"\r", "\n", "\udcff"} & set("".join(lines))
    assert set(refused) == {False, True}  # the damage is neither always fatal nor always harmless


@pytest.mark.parametrize(
    ("content", "columns", "options", "words"),
    [
        ('a\n"1,234"\n', {"a": float}, {}, "line 2.*1234.0 or 1.234.*decimal"),
        ("1,234\n", {"a": float}, {"names": ["a"]}, "line 1.*1234.0 or 1.234.*decimal"),
        ("a;b\n1,000;x\n", {"a": int}, {}, "line 2.*1000.0 or 1.000.*decimal"),
        ("a\tb\n1.500\t2.000\n", {"a": float, "b": int}, {}, "line 2, column 2.*2.000 or 2000.0.*decimal"),
        ("a\n1e999\n", {"a": float}, {}, "line 2.*too large"),
        ("a;b\n-1,5e999;1\n", {"a": float}, {}, "line 2.*too large"),
        ("a\n1e" + "9" * 30, {"a": int}, {}, "line 2.*exponent"),
        ("a\n" + "9" * 5000, {"a": int}, {}, "line 2.*640 digits"),
        ("a\n" + "9" * 130_000 + "x", {"a": float}, {}, "line 2.*not a number"),
        ('a,"b\n1,2\n3,4\n', {"a": int}, {}, "line 1.*quote is not closed"),
        ('a,"b\n1,2\n3,"x"\n5,y\n', {"a": int}, {}, "line 1.*after a closing quote"),
        ('a,b\n"x"y,2\n', {"a": str}, {}, "line 2.*after a closing quote"),
        ("a,b\n" + "x" * 140_000 + ",1\n", {"a": str}, {}, "line 2.*131,072.*field_size_limit"),
        ("x" * 140_000, None, {}, "line 1.*131,072.*field_size_limit"),
        ('a,b\n"x\ny",p,q\nr,s,t\nu,v,w\n', None, {}, "line 3.*not clear.*header"),
        ("a,b,\n1,2\n", {"": int}, {}, "line 2, column 3.*2 cells"),
        ("a,b\n1,2\n", None, {"encoding": "utf-16"}, "byte order mark.*utf-16-le"),
        (b"BZh91AY&SY\x81", None, {}, "unpack"),
        (b"\x28\xb5\x2f\xfd\x04", None, {}, "unpack"),
    ],
    ids=lambda x: ascii(x)[:24],
)
def test_malformed_content_raises_a_value_error_that_names_the_file(path, content, columns, options, words):
    with pytest.raises(ValueError, match=f"sample.*{words}"):
        raise result_or_error(read, path, content, columns, **options)


def test_unusual_tables_have_the_right_values(path):
    assert read(path, "a\n1.234\n", {"a": float}) == [(1.234,)]
    assert read(path, "sep=;\na\n1,234\n", {"a": float}) == [(1.234,)]
    assert read(path, "a;b\n1.000;2,5\n", {"a": int, "b": float}) == [(1000, 2.5)]
    assert read(path, "a\n-inf\n1e308\n1e-999\n", {"a": float}) == [(-math.inf,), (1e308,), (0,)]
    assert read(path, f"a\n{10**200}\n-{10**200}\n0e999\n", {"a": int}) == [(10**200,), (-(10**200),), (0,)]
    assert read(path, "PAR1,PAR2\n1,2\n") == [("1", "2")]
    wide = ",".join(f"c{n}" for n in range(20_000))
    assert read(path, f"{wide}\n{wide}\n") == [tuple(wide.split(","))]


def test_options_that_no_file_could_satisfy_are_refused(path):
    with pytest.raises(ValueError, match=r"line 2.*cannot be converted"):
        read(path, "a\nx\n", {"a": Decimal})
    for encoding in ["utf-9", "hex"]:
        with pytest.raises(LookupError, match=f"encoding.*{encoding}.*such as"):
            Dataset.from_text_lines(path, encoding=encoding)
    for delimiter in '\n"':
        with pytest.raises(ValueError, match="from_csv: delimiter"):
            Dataset.from_csv(path, delimiter=delimiter)


def test_a_line_and_a_row_may_reach_their_limits(path, monkeypatch):
    monkeypatch.setattr("wengert.data.csv.table.MAX_ROW", 10)
    assert read(path, "a,b\r\n" + "123456,1\r\n" * 9 + '"1\n\n\n4",1\n', {"b": int}) == [(1,)] * 10
    for row in ["1234567,1\r\n", '"1\n\n\n45",1\n']:
        with pytest.raises(ValueError, match=r"line 2.*longer than 10 "):
            read(path, "a,b\n" + row, {"b": int})
