"""CSV files in the dialects and encodings that people save them in."""

import gzip
import itertools
import math
import tracemalloc
from decimal import Decimal

import pytest

from wengert.data import Dataset

TABLE = 'name,unit price,count\ncafé,1.5,3\n"a, ""b""\nc",-0.25,1200\n€,2000.125,0\n'
ROWS = [("café", 1.5, 3), ('a, "b"\nc', -0.25, 1200), ("€", 2000.125, 0)]
COLUMNS = {"name": str, "unit_price": float, "count": int}
ENCODINGS = ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


def told(encoding):
    return None if encoding.startswith("utf-8") else encoding


def delimited(mark):
    return TABLE.replace(",", mark).replace(f"a{mark} ", "a, ")


LAYOUTS = {
    "plain": TABLE,
    "no last newline": TABLE[:-1],
    "semicolons": delimited(";").replace(".", ","),
    "semicolons and points": delimited(";"),
    "grouped": delimited(";").replace(".", ",").replace("1200", "1.200").replace("2000", "2.000"),
    "spaced": delimited("\t").replace(".", ",").replace("1200", "1\xa0200"),
    "quoted thousands": TABLE.replace("1200", '"1,200"').replace("2000.125", '"2,000.125"'),
    "bars": delimited("|"),
    "hint": "sep=;\n" + delimited(";"),
    "title": 'Prices; "new", all\n\n' + TABLE,
    "padded title": "Prices,,\n,,\n" + TABLE + ",,\n \n",
    "header": TABLE.replace("name,unit price,count", ' NAME , "Unit  Price",Count '),
    "trailing delimiters": TABLE.replace("count\n", "count,\n").replace("3\n", "3,\n").replace("0\n", "0,\n"),
    "whole floats": TABLE.replace("1200", "1.2E+03").replace(",3", ", 3.0 "),
}


@pytest.fixture
def read(tmp_path):
    def read(content, columns=COLUMNS, **options):
        (tmp_path / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return [tuple(row.values()) for row in Dataset.from_csv(tmp_path / "t.csv", columns, **options)]

    return read


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_reads_the_same_in_every_encoding(read, layout):
    for encoding, end, pack in itertools.product(ENCODINGS, ["\n", "\r\n", "\r"], [bytes, gzip.compress]):
        assert read(pack(LAYOUTS[layout].replace("\n", end).encode(encoding)), encoding=told(encoding)) == ROWS
    assert [row[0] for row in read(LAYOUTS[layout], None)] == [row[0] for row in ROWS]
    assert read(LAYOUTS[layout], {"name": str}) == [row[:1] for row in ROWS]


@pytest.mark.parametrize("missing", ['""', "NA", " N/A", "#N/A", "NaN", "nan", "<NA>", "NULL", "None", "\\N"])
def test_a_missing_value_takes_its_default(read, missing):
    columns, defaults = {"a": float, "b": int, "c": bool, "d": Decimal}, {"a": -1.0, "b": -2, "c": None, "d": 0}
    del columns["d" if "nan" in missing.lower() else "c"]
    defaults = {name: defaults[name] for name in columns}
    row = ",".join([missing] * 4)
    assert read(f"a,b,c,d\n{row}\n\n{row}\n", columns, defaults=defaults) == [tuple(defaults.values())] * 2
    assert read(f"a\n{missing}\n2\n{missing}\n", {"a": int}, defaults={"a": 0}) == [(0,), (2,), (0,)]
    with pytest.raises(ValueError, match=r"line 2.*defaults"):
        read(f"a\n{missing}\n", {"a": int})


def test_which_empty_rows_are_data(read):
    assert read("a\n1\n\n\n3\n\n", {"a": int}, defaults={"a": 0}) == [(1,), (0,), (0,), (3,)]
    assert read("a\r\r\n1\r\r\n3\r\r\n", {"a": int}, defaults={"a": 0}) == [(1,), (3,)]
    assert read("a\n1\n\n \n3\n", {"a": int}) == [(1,), (3,)]
    assert read('a\nx\n""\n\ny\n', {"a": str}) == [("x",), ("",), ("y",)]
    assert read("a,b\n,\nNA,NA\n", {"a": str, "b": int}, defaults={"b": 0}) == [("", 0), ("NA", 0)]
    both = {"a": float, "b": float}
    assert read("a,b\n1,2\n\n3,4\n,\n\n,,\n", both, defaults={"a": 0.0}) == [(1, 2), (3, 4)]
    assert read("a,b\n1,2\n,\n3,4\n", both) == [(1, 2), (3, 4)]
    assert read("a,b\n,\n,\n3,x\n,\n", {"a": int, "b": len}, defaults={"a": 0}) == [(0, 0), (0, 0), (3, 1)]
    with pytest.raises(ValueError, match=r"line 4, column 2 \(b\).*defaults"):
        read("a,b\n1,2\n\n,\n3,4\n", both, defaults={"a": 0.0})
    first, second = read("a,b\n,1\n,2\n", {"a": str.split}, defaults={"a": []})
    assert first[0] is not second[0]


def test_options(read):
    assert read("1;2,5\n", {"b": float}, names=["a", "b"]) == [(2.5,)]
    assert read("a;b\n1.234;x\n", {"a": float}, decimal=",") == [(1234,)]
    assert read("a:b\nYes:7\n", {"a": bool, "b": lambda x: 2 * x}, delimiter=":") == [(True, "77")]
    assert read("a\nж\n".encode("cp1251"), {"a": str}, encoding="cp1251") == [("ж",)]
    assert read("a,b\n,1\n", {"a": float}, defaults={"a": math.inf}) == [(math.inf,)]
    assert read("a,b\n", {"a": float}) == []
    assert read("name\nsmith; john\nlee\n", None) == [("smith; john",), ("lee",)]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (TABLE.replace("2000.125", "lots"), r"line 5, column 2 \(unit_price\): 'lots' is not a number"),
        (TABLE.replace("1.5", "1_5"), "line 2, column 2"),
        (TABLE.replace("1200", "12.5"), "line 3, column 3.*whole"),
        (TABLE.replace("1.5", ""), "line 2, column 2.*empty.*defaults"),
        (TABLE.replace("1.5", "1,5"), "line 2, column 4.*4 cells"),
        (TABLE.replace(",3", ""), "line 2, column 3.*2 cells"),
        (TABLE.replace('c"', "c"), "line 3.*quote"),
        (TABLE.replace("count", "total"), "line 1.*no column 'count'.*total"),
        (TABLE.replace("name,", "Name,NAME,"), "line 1.*columns 1 and 2"),
        ("name;unit price;count\na;1.234;1\n", "line 2, column 2.*1.234 or 1234.*decimal"),
        ("name;unit price;count\na;1,5;1\nb;2.5;1\n", "line 3, column 2.*comma.*1,5"),
        (TABLE.encode() + "é,1,1\n".encode("cp1252"), "line 6.*encoding="),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        (gzip.compress(TABLE.encode(), mtime=0)[:-9], "line.*cut short"),
        (b"PK\x03\x04\x00", "Excel"),
        ("", "empty"),
    ],
)
def test_an_error_in_a_file_is_reported_with_its_location(read, content, words):
    with pytest.raises(ValueError, match=rf"t\.csv.*{words}"):
        read(content)


@pytest.mark.parametrize(
    "content",
    [
        "id,name,\n1,x,note\n2,y,note\n",
        "text\nhello, you\nbye, now\n",
        "Sales, 2024\nname,score\nann,1\n",
        "1,2\n3,4\n",
    ],
)
def test_without_columns_a_doubtful_header_is_not_guessed(read, content):
    with pytest.raises(ValueError, match=r"line \d.*header"):
        read(content, None)


def test_wrapped_headers_lone_columns_and_bare_quotes(read):
    assert read('"a\n(kg)",b\n1,2\n', {"a (kg)": float}) == [(1,)]
    assert read('"a\n(kg)",b\n1,2\n', None) == [("1", "2")]
    assert read("a\n1,5\n\uff12,5\n", {"a": float}) == [(1.5,), (2.5,)]
    assert read('a\tb\n"Hi" he said\t1\n', {"a": str}, quoted=False) == [('"Hi" he said',)]


def test_a_missing_file_is_reported_at_once(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        Dataset.from_csv(tmp_path / "absent")


@pytest.mark.heavy
def test_a_file_is_streamed(tmp_path):
    (tmp_path / "big.csv").write_text("a,b\n" + f"{'x' * 200},1\n" * 50_000)
    tracemalloc.start()
    total = sum(row["b"] for row in Dataset.from_csv(tmp_path / "big.csv", {"a": str, "b": int}))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == 50_000
    assert peak < 2_000_000
