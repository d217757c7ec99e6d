"""Random and damaged checkpoint files load correctly, or give an error that was raised on purpose."""

import enum
import json
import math
import os
import zlib

import numpy as np
import pytest

import wengert as wg
from tests.support.fuzzing import is_error, mutate_bytes, result_or_error, seeded_generators
from wengert import nn, optim
from wengert.checkpoint import format
from wengert.core import dtypes
from wengert.data import Dataset


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("WENGERT_TRACEBACK", "full")
    monkeypatch.setattr(os, "fsync", lambda _: None)
    return tmp_path / "sample"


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
            return mutate_bytes(r, content, JSON_PIECES)
        case 1:
            return packed(changed(r, header), body)
        case 2:
            return packed(header, body, mutate_bytes(r, notes.encode(), JSON_PIECES).decode("latin-1"))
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
    refused = []
    for r in seeded_generators():
        path.write_bytes(damaged(r, good))
        loaded = result_or_error(wg.load, path)
        refused.append(is_error(loaded))
        if not is_error(loaded):
            assert all(isinstance(x, wg.Tensor | int | float | str | None) for x in wg.tree.leaves(loaded))
    assert set(refused) == {False, True}  # the damage is neither always fatal nor always harmless


def test_a_damaged_checkpoint_restores_all_or_nothing(path):
    def run(seed):
        wg.random.seed(seed)
        model, count = nn.Sequential(nn.Dense(2), nn.BatchNorm()), wg.Variable(seed)
        optimizer, data = optim.Adam(model), iter(Dataset.from_tensor_slices(wg.eye(4)).shuffle().batch(2))
        optimizer.minimize(lambda: (model(next(data)) ** 3).mean())
        data_state = lambda: [data.state_dict()[name] for name in ("shuffles", "keys")]  # the rest may be derived anew
        state = lambda: [count, wg.random.stream.state(), model.state_dict(), optimizer.state_dict(), data_state()]
        checkpoint = wg.Checkpoint(model=model, optimizer=optimizer, data=data, counts=[count])
        return checkpoint, lambda: [x.numpy().tobytes() for x in wg.tree.leaves(state())]

    good, (checkpoint, state) = run(1)[0].save(path.parent).read_bytes(), run(2)
    own, before = checkpoint.save(path.parent), state()
    refused = []
    for r in seeded_generators(3):
        path.write_bytes(damaged(r, good))
        refused.append(is_error(result_or_error(checkpoint.restore, path)))
        if not refused[-1]:
            assert set(state()) <= {x.tobytes() for x in format.read(path).arrays.values()}
            checkpoint.restore(own)
        assert state() == before
    assert set(refused) == {False, True}  # the damage is neither always fatal nor always harmless


def test_a_damaged_index_is_loaded_or_refused(path):
    for name in "wz":
        wg.save({name: wg.ones(1)}, path.with_name(f"sample-{name}"))
    index = {"metadata": {}, "weight_map": {"w": "sample-w", "z": "sample-z"}}
    refused = []
    for r in seeded_generators():
        text = json.dumps(changed(r, index) if r.random() < 0.7 else index).encode()
        path.write_bytes(mutate_bytes(r, text, JSON_PIECES) if r.random() < 0.4 else text)
        loaded = result_or_error(wg.load, path, errors=(ValueError, FileNotFoundError))
        assert is_error(loaded) or loaded.keys() == json.loads(path.read_bytes())["weight_map"].keys()
        refused.append(is_error(loaded))
    assert set(refused) == {False, True}  # the damage is neither always fatal nor always harmless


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

    for r in seeded_generators(6):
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
        raise result_or_error(wg.load, path)


def test_unusual_leaves_have_the_right_values(path):
    wg.save({"\udce9": wg.ones(1), "rate": enum.Enum("Rate", {"low": 0.5}, type=float).low}, path)
    assert (wg.load(path)["\udce9"].tolist(), wg.load(path)["rate"]) == ([1], 0.5)
    path.write_bytes(one_tensor("BOOL", [3], b"\0\1\2"))
    assert wg.load(path)["w"].numpy().tobytes() == b"\0\1\1"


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
