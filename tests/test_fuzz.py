"""Random and damaged input for every parser: the right result, or an error that was raised on purpose.

WENGERT_FUZZ is the number of examples for each property, and WENGERT_SEED picks other ones.
"""

import csv
import enum
import gzip
import io
import json
import linecache
import math
import os
import random
import re
import traceback
import zlib
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
from support import python

import wengert as wg
from wengert import nn, optim
from wengert.checkpoint import format
from wengert.core import dtypes
from wengert.data import Dataset

EXAMPLES = int(os.environ.get("WENGERT_FUZZ", 120))
SEED = os.environ.get("WENGERT_SEED", "0")
FOREIGN_WORDS = ("Error(", "codec", "field larger", "expected after", "Expecting", "' object", "sys.set_int")


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("WENGERT_TRACEBACK", "full")
    monkeypatch.setattr(os, "fsync", lambda _: None)
    return tmp_path / "sample"


def examples(share=1):
    """A generator for each example, so that one can be run again without those before it."""
    return (random.Random(f"{SEED} {n}") for n in range(EXAMPLES // share))


def attempt(f, *args, errors=ValueError, naming="sample", **options):
    """The result, or the error if one of our own `raise` statements made it."""
    try:
        return f(*args, **options)
    except errors as error:
        frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
        file = frame.f_code.co_filename
        is_ours = Path(wg.__file__).parent in Path(file).parents and "raise" in linecache.getline(file, line)
        message = str(error)
        if not is_ours or naming not in message or len(message) > 1000 or any(x in message for x in FOREIGN_WORDS):
            raise
        return error


def failed(result):
    return isinstance(result, Exception)


def mutated(r, content, pieces):
    content = bytearray(content)
    for _ in range(r.choice([1, 1, 2, 5])):
        at, other = r.randint(0, len(content)), r.randint(0, len(content))
        new = r.choice([b"", r.randbytes(1), r.choice(pieces), r.choice(pieces), content[other : other + 20]])
        content[at : at + r.choice([0, 0, 1, 1, 4, 30])] = new
    return bytes(content[: r.randint(0, len(content))] if r.random() < 0.1 else content)


# Text and CSV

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
    places = [list(kinds).index(name) for name in wanted]
    # Between its delimiters `1.234` has a documented reading, so a file that means the other one has to say so.
    usual = "," if delimiter == ";" and (is_hinted or len(kinds) > 1) else "."
    if r.random() < 0.2 or (group == usual and float in wanted.values()):
        options["decimal"] = mark
    if "names" in options and len(kinds) > 1 and str in kinds.values():
        options["delimiter"] = delimiter  # without a header, `a;b,1` fits two
    content = out.getvalue().replace("\r\n", "\n").replace("\n", end).encode(encoding := r.choice(ENCODINGS))
    options["encoding"] = None if encoding.startswith("utf-8") else encoding
    filled = [row for row in cells if any(text for _, text in row)]
    return content, {"columns": wanted, **options}, [tuple(row[n][0] for n in places) for row in filled]


def test_a_table_in_any_dialect_comes_back_or_is_refused(path):
    refused = 0
    for r in examples():
        content, options, rows = random_table(r)
        found = attempt(read, path, r.choice([bytes, gzip.compress])(content), **options)
        assert failed(found) or found == rows, (content, options)
        refused += failed(found)
    assert refused <= 5 + EXAMPLES // 10


def test_damaged_text_is_read_or_refused(path):
    for r in examples():
        content, options, _ = random_table(r)
        content = mutated(r, r.choice([content, content, content, gzip.compress(content, mtime=0), b""]), PIECES)
        path.write_bytes(gzip.compress(content) if r.random() < 0.1 else content)
        encoding = r.choice([options.pop("encoding")] * 12 + [None, *ENCODINGS, "ascii", "shift_jis", "utf-7"])
        options |= r.choice([{}, {}, {"columns": None}, {"quoted": False}, {"columns": {"": int}}, {"delimiter": " "}])
        attempt(rows_of, path, encoding=encoding, **options)
        lines = attempt(list, Dataset.from_text_lines(path, encoding=encoding))
        assert failed(lines) or not {"\r", "\n", "\udcff"} & set("".join(lines))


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
def test_what_once_gave_a_wrong_number_or_a_foreign_error(path, content, columns, options, words):
    with pytest.raises(ValueError, match=f"sample.*{words}"):
        raise attempt(read, path, content, columns, **options)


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


# Saved tensors and checkpoints

ODD = [None, True, 0, -1, 2, 2**31, 2**62, 2**64, 1.5, math.nan, "", "w", "z", "1e", "x" * 5000, "\udcff", [], {}]
ODD += [[[]], [0], [2], ["z", "z"], ["w"], [1] * 70, [0, 2**62, 2**62], [0, 2**63], [2**32] * 2, {"value": [1]}]
ODD += ["F64", "I32", "BOOL", "BF16", "C64", "F8_E4M3", "F8_E8M0", "F4", {"tensor": "w"}, {"float": 1}, {"list": "ab"}]
JSON_PIECES = [bytes([x]) for x in b'[]{}",:\\-09e'] + [b"[" * 2000, b'{"a":' * 2000, b"9" * 5000, b"\\ud800"]
SAVED = {"w": np.ones((2, 2), "f"), "z": np.array([1j]), "e": np.ones((0, 3)), 3: [(np.True_, 0.5), None, "é"]}


def unpacked(content):
    size = int.from_bytes(content[:8], "little")
    return json.loads(content[8 : 8 + size]), content[8 + size :]


def packed(header, body=b"", notes=None):
    """With `notes`, as the text of the metadata and under a valid checksum."""
    if notes is not None:
        parts = [body[slice(*header[name]["data_offsets"])] for name in sorted(header.keys() - {"__metadata__"})]
        checksum = f"{zlib.crc32(b''.join([notes.encode(), *parts])):08x}"
        header = header | {"__metadata__": {"wengert.format": "1", "wengert": notes, "wengert.crc32": checksum}}
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body


def one_tensor(dtype, shape, body=b"", notes=None):
    return packed({"w": {"dtype": dtype, "shape": shape, "data_offsets": [0, len(body)]}}, body, notes)


def changed(r, x):
    """JSON with one part replaced, dropped, doubled or renamed."""
    if not isinstance(x, list | dict) or not x or r.random() < 0.1:
        return r.choice(ODD)
    items = list(x.items() if isinstance(x, dict) else enumerate(x))
    key, value = items[at := r.randrange(len(items))]
    name = r.choice([f"{key}.0", str(key)[:-1], str(key).replace("0", "7"), "tree", "parts", "list", "dict", "tensor"])
    items[at : at + 1] = r.choice([[], [(key, value)] * 2, [(name, value)], *[[(key, changed(r, value))]] * 9])
    return dict(items) if isinstance(x, dict) else [value for _, value in items]


def damaged(r, content):
    header, body = unpacked(content)
    notes = header["__metadata__"]["wengert"]
    if r.random() < 0.8:  # as the first release wrote them, so that the damage reaches the checks behind the checksum
        notes = json.dumps({key: x for key, x in json.loads(notes).items() if key != "types"})
    match r.randrange(6):
        case 0:
            return mutated(r, content, JSON_PIECES)
        case 1:
            return packed(changed(r, header), body)
        case 2:
            return packed(header, body, mutated(r, notes.encode(), JSON_PIECES).decode("latin-1"))
        case 3:
            return packed(header, body, json.dumps(changed(r, json.loads(notes))))
        case 4:
            return packed(header, bytes(r.randrange(256) if r.random() < 0.05 else x for x in body), notes)
    name = r.choice(sorted(header.keys() - {"__metadata__"}))
    entry = header.pop(name)
    entry |= r.choice([{}, {"shape": [1, *entry["shape"]]}, {r.choice(["shape", "dtype"]): r.choice(ODD)}])
    return packed(header | {r.choice([name, name, name[:-1] + "~", name.replace("0", "7")]): entry}, body, notes)


def test_a_damaged_file_is_loaded_or_refused(path):
    wg.save(SAVED, path)
    good = path.read_bytes()
    for r in examples():
        path.write_bytes(damaged(r, good))
        if not failed(loaded := attempt(wg.load, path)):
            assert all(isinstance(x, wg.Tensor | int | float | str | None) for x in wg.tree.leaves(loaded))


def test_a_damaged_checkpoint_restores_all_or_nothing(path):
    def run(seed):
        wg.random.seed(seed)
        model, count = nn.Sequential(nn.Dense(2), nn.BatchNorm()), wg.Variable(seed)
        optimizer, data = optim.Adam(model), iter(Dataset.from_tensor_slices(wg.eye(4)).shuffle().batch(2))
        optimizer.minimize(lambda: (model(next(data)) ** 3).mean())
        place = lambda: [data.state_dict()[name] for name in ("shuffles", "keys")]  # the rest may be derived anew
        state = lambda: [count, wg.random.stream.state(), model.state_dict(), optimizer.state_dict(), place()]
        checkpoint = wg.Checkpoint(model=model, optimizer=optimizer, data=data, counts=[count])
        return checkpoint, lambda: [x.numpy().tobytes() for x in wg.tree.leaves(state())]

    good, (checkpoint, state) = run(1)[0].save(path.parent).read_bytes(), run(2)
    own, before = checkpoint.save(path.parent), state()
    for r in examples(3):
        path.write_bytes(damaged(r, good))
        if not failed(attempt(checkpoint.restore, path)):
            assert set(state()) <= {x.tobytes() for x in format.read(path).arrays.values()}
            checkpoint.restore(own)
        assert state() == before


def test_a_damaged_index_is_loaded_or_refused(path):
    for name in "wz":
        wg.save({name: wg.ones(1)}, path.with_name(f"sample-{name}"))
    index = {"metadata": {}, "weight_map": {"w": "sample-w", "z": "sample-z"}}
    for r in examples():
        text = json.dumps(changed(r, index) if r.random() < 0.7 else index).encode()
        path.write_bytes(mutated(r, text, JSON_PIECES) if r.random() < 0.4 else text)
        loaded = attempt(wg.load, path, errors=(ValueError, FileNotFoundError))
        assert failed(loaded) or loaded.keys() == json.loads(path.read_bytes())["weight_map"].keys()


def test_whatever_is_saved_comes_back(path):
    keys = ["", "a", "a.0", "0", 0, True, -(10**30), "__metadata__", "tensor", "\udce9", '\0"\\', "[" * 700, "\\"]

    def tree(r, depth):
        if depth and r.random() < 0.7:
            items = [tree(r, depth - 1) for _ in range(r.randint(0, 3))]
            return r.choice([items, tuple(items), {r.choice(keys): x for x in items}])
        array = wg.ones([r.randint(0, 2) for _ in range(r.randint(0, 3))], r.choice(dtypes.ALL))
        return r.choice([array, array, r.choice(keys), r.choice([None, -0.0, math.nan, -math.inf, 10**4000])])

    def plain(x):
        if isinstance(x, dict | list | tuple):
            return type(x), [plain(item) for item in (x.items() if isinstance(x, dict) else x)]
        return (x.dtype, x.shape, x.tolist()) if isinstance(x, wg.Tensor) else repr(x)

    for r in examples(6):
        wg.save(data := tree(r, 3), path)
        assert plain(wg.load(path)) == plain(data)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (packed({}, notes="[]"), "metadata"),
        (packed({}, notes='{"tree": {"value": ' + "9" * 5000 + "}}"), "metadata"),
        (packed({}, notes='{"parts": [1]}'), "metadata"),
        (packed({}, notes='{"tree": {"value": [1]}}'), "tree"),
        (packed({}, notes='{"tree": {"float": ' + "9" * 400 + "}}"), "tree"),
        (packed({}, notes='{"tree": {"dict": [[null, {"value": 1}]]}}'), "tree"),
        (packed({}, notes="{}").replace(b"wengert.format", b"wengert.formal"), "metadata"),
        (one_tensor("U8", [1], b"a", "{}")[:-1] + b"b", "checksum"),
        (one_tensor("U8", [1], b"a", '{"tree": {"list": []}}'), "tree"),
        (one_tensor("I64", [2], bytes(16), '{"complex128": ["w"]}'), "complex"),
        (one_tensor("F64", [4], bytes(32), '{"complex128": ["w"]}'), "complex"),
        (one_tensor("F32", [0, 2**62, 2**62]), "'w'.*shape"),
        (one_tensor("U8", [1] * 70, b"a"), "'w'.*shape"),
        (one_tensor("F8_E8M0", [1], b"a"), "'w'.*F8_E8M0"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_inconsistent_metadata_is_refused(path, content, words):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=f"sample.*{words}"):
        raise attempt(wg.load, path)


def test_unusual_leaves_have_the_right_values(path):
    wg.save({"\udce9": wg.ones(1), "rate": enum.Enum("Rate", {"low": 0.5}, type=float).low}, path)
    assert (wg.load(path)["\udce9"].tolist(), wg.load(path)["rate"]) == ([1], 0.5)
    path.write_bytes(one_tensor("BOOL", [3], b"\0\1\2"))
    assert wg.load(path)["w"].numpy().tobytes() == b"\0\1\1"


# Limits


def nested(depth, wrap):
    data = 1
    for _ in range(depth):
        data = wrap(data)
    return data


def test_saving_refuses_what_loading_would(path, monkeypatch):
    for wrap in [lambda x: [x], lambda x: {"a": x}]:
        wg.save(deepest := nested(200, wrap), path)
        with pytest.raises(ValueError, match=r"save.*200 levels"):
            wg.save(wrap(deepest), path)
        assert wg.load(path) == deepest
    (cycle := []).append(cycle)
    with pytest.raises(ValueError, match=r"save.*contains itself"):
        wg.save(cycle, path)
    for data in [[10**4300], {-(10**4300): 1}]:
        with pytest.raises(ValueError, match=r"save.*4,300 digits"):
            wg.save(data, path)
    monkeypatch.setattr(format, "MAX_HEADER", 2000)
    for data in ["x" * 2000, [wg.ones(1)] * 40]:
        with pytest.raises(ValueError, match=r"save.*header.*2,000 bytes"):
            wg.save(data, path)
    monkeypatch.undo()
    assert (wg.load(path), list(path.parent.iterdir())) == (deepest, [path])
    path.write_bytes(packed({}, notes=json.dumps({"tree": nested(201, lambda x: {"list": [x]})})))
    with pytest.raises(ValueError, match="200 levels"):
        wg.load(path)


def test_a_line_and_a_row_may_reach_their_limits(path, monkeypatch):
    monkeypatch.setattr("wengert.data.csv.table.MAX_ROW", 10)
    assert read(path, "a,b\r\n" + "123456,1\r\n" * 9 + '"1\n\n\n4",1\n', {"b": int}) == [(1,)] * 10
    for row in ["1234567,1\r\n", '"1\n\n\n45",1\n']:
        with pytest.raises(ValueError, match=r"line 2.*longer than 10 "):
            read(path, "a,b\n" + row, {"b": int})


def test_huge_input_is_refused_in_bounded_memory(tmp_path):
    pytest.importorskip("resource")
    if not Path("/proc/self/statm").exists():
        pytest.skip("the size of a process is not known here")
    many = lambda piece, count: gzip.compress(piece * (2**22 // len(piece))) * count  # members of 4 MB
    deep = '{"tree": ' + "[" * 10**6 + "]" * 10**6 + "}"
    files = {
        "line.gz": (many(b"a", 1000), "line 1.*longer than 134,217,728"),
        "line.csv.gz": (many(b"a,", 1000), "line 1.*longer than 16,777,216"),
        "line.csv": (b"a,b\n" + b"1,2\n" * 2000, "line 2002.*longer than 16,777,216"),
        "row.csv.gz": (gzip.compress(b"a,b\n") + many(b'"' + b"x" * 999 + b'\n",', 1000), "line 2.*16,777,216"),
        "rows.csv.gz": (gzip.compress(b"a,b\n") + (many(b"x" * 9999 + b",", 1) + gzip.compress(b"\n")) * 1000, "cells"),
        "header.safetensors": ((2**31).to_bytes(8, "little") + b"{", "header.*100,000,000 bytes"),
        "deep.safetensors": (packed({}, notes=deep), "200 levels"),
    }
    for name, (content, _) in files.items():
        (tmp_path / name).write_bytes(content)
    for name in ["line.csv", "header.safetensors"]:
        os.truncate(tmp_path / name, 2**32)  # a hole, which takes no room
    messages = python(f"""
        import os, pathlib, resource, sys, wengert as wg
        from wengert.data import Dataset
        used = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**29, used + 2**29))
        sys.setrecursionlimit(10**7)  # so that Python does not stop the parser before the stack overflows
        os.chdir({str(tmp_path)!r})
        table = lambda name: Dataset.from_csv(name, dict(a=str))
        for name in {list(files)}:
            try:
                list((table if "csv" in name else Dataset.from_text_lines if "gz" in name else wg.load)(name))
            except ValueError as error:
                print(error)""")
    for message, (name, (_, words)) in zip(messages.splitlines(), files.items(), strict=True):
        assert re.search(f"{name}.*{words}", message)


# Subscripts and indices


def agree(ours, theirs, naming, case):
    """Both give the same array, or both an error. It returns the two classes."""
    try:
        expected = np.asarray(theirs())
    except (ValueError, IndexError, TypeError, OverflowError) as error:
        expected = error
    try:
        found = attempt(ours, errors=(ValueError, IndexError, TypeError, OverflowError), naming=naming)
    except Exception as error:
        error.add_note(repr(case))
        raise
    assert failed(found) == failed(expected), (case, found, expected)
    if not failed(found):
        assert (found.shape, found.dtype, found.tolist()) == (expected.shape, expected.dtype, expected.tolist()), case
    return type(found), type(expected)


def random_einsum(r):
    sizes = {label: r.choice([0, 1, 2, 2, 3, 3]) for label in "abcAZ"}
    batch, terms, arrays = [r.randint(1, 3) for _ in range(2)], [], []
    for _ in range(r.choice([1, 1, 2, 2, 3, 5])):
        parts = [(label, [sizes[label]]) for label in r.choices(list(sizes), k=r.randint(0, 3))]
        if r.random() < 0.3:
            parts.insert(r.randint(0, len(parts)), ("...", batch[r.randint(0, 2) :]))
        terms.append("".join(label for label, _ in parts))
        shape = [size if r.random() < 0.93 else r.choice([1, 1, 2]) for _, part in parts for size in part]
        values = np.array(r.choices(range(-2, 4), k=math.prod(shape))).reshape(shape)
        arrays.append(values.astype(r.choice(["int64", "int64", "int8", "bool", "float64"])))
    text = ",".join(terms)
    if r.random() < 0.7:
        labels = [label for label in [*sizes, "..."] if label in text and r.random() < 0.6]
        text += "->" + "".join(r.sample(labels, len(labels)))
    for _ in range(r.choice([0, 0, 0, 1, 2])):
        at = r.randint(0, len(text))
        text = text[:at] + r.choice(["", "...", "->", *"   .,->ab1é\t\nĀ"]) + text[at + r.randint(0, 1) :]
    return text, arrays


def check_einsum(text, arrays, wrap=lambda f: f):
    if any(0 in x.shape and any(x.shape) for x in arrays) and re.search(r"(\w)[^,>]*\1", text):
        return  # NumPy takes a diagonal of shape (0, 2), and reads memory that is not the array's
    ours = lambda: wrap(lambda *xs: wg.einsum(text, *xs))(*map(wg.tensor, arrays))
    found, expected = agree(ours, lambda: np.einsum(text, *arrays), "einsum", (text, arrays))
    assert found is wg.Tensor or issubclass(expected, found), (text, found, expected)


def test_einsum_agrees_with_numpy(path):
    for n, r in enumerate(examples()):
        check_einsum(*random_einsum(r), *[wg.jit] * (n % 30 == 0))


def random_index(r, shape):
    parts, axis = [], 0
    for _ in range(r.randint(0, len(shape) + 1)):
        size = shape[axis] if axis < len(shape) else 1
        position = lambda size=size: r.randint(-size, size - 1) if size and r.random() < 0.95 else r.choice([size, -9])
        end = lambda: r.choice([None, None, r.randint(-5, 5), r.randint(-5, 5), np.int8(1), 10**30, -(10**30)])
        places = r.choice([(), (0,), (1,), (2,), (2,), (2, 1), (1, 2), (2, 0)])
        array = np.array([position() for _ in range(math.prod(places))], "int64").reshape(places)
        covered = shape[axis : axis + r.randint(0, 2)] if r.random() < 0.9 else places
        mask = np.array(r.choices([True, False], k=math.prod(covered)), bool).reshape(covered)
        odd = [1.0, "a", b"a", 2**63, -(10**30), [2**70], [0.5], [[0], [0, 0]], [None], [slice(1)], {}, np.ones(0)]
        odd += [slice(0.5), slice("a", 1), slice(None, None, 0), slice(True), slice(np.ones(2, int)), [True, 0], (0,)]
        odd += [range(size), np.float32(0), np.array(["a"]), np.uint64(0), np.True_, [np.int8(0)], [[]], 1j]
        usual = [position(), slice(end(), end(), end()), slice(end(), end()), None, ..., array, array.tolist(), mask]
        usual += [array.astype(r.choice(["int8", "uint8", "uint32", ">i4"])), mask.tolist()]
        parts.append(part := r.choice(odd if r.random() < 0.05 else usual))
        axis += mask.ndim if part is mask else part is not None and part is not ...
    return parts[0] if len(parts) == 1 and r.random() < 0.5 else tuple(parts)


def check_index(r, x, index, is_traced=False):
    def written(x, index, value):
        x = x + 0
        x[index] = value
        return x

    def ours(f, *args):
        if not is_traced:
            return f(wg.tensor(x), index, *args)
        parts = index if isinstance(index, tuple) else (index,)
        arrays = {n: wg.tensor(i) for n, i in enumerate(parts) if isinstance(i, np.ndarray) and i.dtype.kind in "biu"}
        traced = lambda x, arrays: f(x, tuple(arrays.get(n, part) for n, part in enumerate(parts)), *args)
        return wg.jit(traced)(wg.tensor(x), arrays)

    found, _ = agree(lambda: ours(lambda x, i: x[i]), lambda: x[index], "index", (x.shape, index))
    shape = x[index].shape if found is wg.Tensor else ()
    shape = r.choice([shape, shape, (), shape[1:], (*shape[:-1], 1), (*shape[:-1], 5)][: 6 if shape else 1])
    value = -1 - np.arange(math.prod(shape)).reshape(shape)

    def theirs():
        y = x.copy()
        y[index] = value
        return y

    agree(lambda: ours(written, value), theirs, "", (x.shape, index, shape))


def test_indexing_agrees_with_numpy(path):
    for n, r in enumerate(examples()):
        shape = tuple(r.choice([0, 1, 2, 2, 3, 3, 4]) for _ in range(r.randint(0, 4)))
        check_index(r, np.arange(math.prod(shape)).reshape(shape), random_index(r, shape), n % 30 == 0)


def test_rare_subscripts_and_indices(path):
    x = wg.ones((2, 3))
    for text, words in [("...j->j", "add `...`"), ("ij- >j", "letters"), (". ..j", "letters")]:
        with pytest.raises(ValueError, match=f"einsum.*{words}"):
            wg.einsum(text, x)
    assert wg.einsum(" ... j -> ... ", x).tolist() == [3, 3]
    assert wg.einsum("...ij->j", x).tolist() == [2, 2, 2]
    with pytest.raises(ValueError, match=r"einsum.*65 axes"):
        wg.einsum("...,ab", wg.ones((1,) * 63), x)
    for index, error, words in [
        (slice(3 / 2), TypeError, "not 1.5"),
        (slice(None, None, 0), ValueError, "zero"),
        ((None,) * 63, IndexError, "65 axes"),
        (([], 3), IndexError, "out of range"),
    ]:
        with pytest.raises(error, match=f"index: .*{words}"):
            x[index]
    picked = lambda x, i: x[[], i]
    assert picked(x, [7]).shape == wg.jit(picked)(x, wg.tensor([7])).shape == (0,)
    assert wg.grad(lambda x: picked(x, [7]).sum())(x).tolist() == [[0] * 3] * 2
