"""Saved tensors and checkpoints."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import wengert as wg
from tests.support.assertions import assert_close, assert_same
from tests.support.heavy import safetensors_torch, torch
from tests.support.inputs import normal
from tests.support.jit import eager_and_heavy_jit
from tests.support.paths import TESTS
from tests.support.processes import run_python
from wengert import nn, optim
from wengert.core import dtypes
from wengert.data import Dataset
from wengert.utils import files

FORMAT_1 = TESTS / "format_1"  # written by earlier releases; never to be written again


def test_every_dtype_layout_and_container_comes_back(tmp_path):
    arrays = [wg.arange(6).astype(dtype).reshape(2, 3).T[::-1] for dtype in (*dtypes.ALL, wg.bfloat16)]
    arrays += [wg.tensor(1j, dtype=wg.complex128), wg.zeros((0, 2)), wg.broadcast_to(wg.tensor(2.0), (3,))]
    data = {"a": arrays, "a.0": np.float32(7), 5: (None, "é", 1.5, float("inf"), True, {}), "__metadata__": wg.ones(1)}
    for saved in (data, arrays[3], []):
        wg.save(saved, tmp_path / "x")
        loaded = wg.load(str(tmp_path / "x"))
        assert wg.tree.structure(loaded) == wg.tree.structure(saved)
        for a, b in zip(wg.tree.leaves(loaded), wg.tree.leaves(saved), strict=True):
            assert (a.dtype, a.shape, a.tolist()) == (b.dtype, b.shape, b.tolist()) if hasattr(b, "dtype") else a == b


@pytest.mark.heavy
def test_files_pass_to_and_from_pytorch(tmp_path):
    theirs = {str(x): torch.tensor([1.5, -2]).to(x) for x in (torch.bfloat16, torch.float8_e4m3fn, torch.float64)}
    safetensors_torch.save_file(theirs, tmp_path / "theirs", {"format": "pt"})
    assert run_python(
        f"import wengert as wg; print([x.tolist() for x in wg.load({str(tmp_path / 'theirs')!r}).values()])"
    ) == str([[1.5, -2.0]] * 3)
    wg.save({"w": wg.tensor([1.5, -2], dtype=wg.bfloat16)}, tmp_path / "ours")
    assert torch.equal(safetensors_torch.load_file(tmp_path / "ours")["w"], theirs["torch.bfloat16"])


@pytest.mark.heavy
def test_damage_pickles_and_later_formats_are_refused_by_name(tmp_path):
    path = tmp_path / "w.safetensors"
    wg.save({"w": wg.ones(9)}, path)
    good = path.read_bytes()
    torch.save({}, path)
    later = safetensors.numpy.save({}, {"wengert.format": "2"})
    for content, words in [
        (path.read_bytes(), "pickle"),
        (good[:-1] + b"\0", "checksum"),
        (b"", "damaged"),
        (later, "upgrade"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=rf"w\.safetensors.*{words}"):
            wg.load(path)
    with pytest.raises(TypeError, match="state_dict"):
        wg.save({"model": nn.Flatten()}, path)


class Run:
    def __init__(self, seed, wrap=lambda f: f):
        wg.random.seed(seed)
        self.model = nn.Sequential(nn.Dense(3), nn.BatchNorm(), nn.Dropout(0.3), nn.Dense(1, dtype=wg.bfloat16))
        self.optimizer, self.epoch = optim.Adam(self.model, lr=optim.cosine_decay(0.1, 20)), wg.Variable(0)
        noisy = lambda x: x + wg.random.normal(wg.random.next_key(), x.shape)
        self.data = iter(Dataset.from_tensor_slices(normal(12, 2)).map(noisy).shuffle(5).batch(4).repeat(3).prefetch())
        self.checkpoint = wg.Checkpoint(model=self.model, optimizer=self.optimizer, data=self.data, counts=[self.epoch])
        self.step = wrap(lambda x: self.optimizer.minimize(lambda: (self.model(x) ** 2).mean()))

    def finish(self, folder):
        paths = []
        for x in self.data:
            self.step(x)
            self.epoch.assign(self.optimizer.steps // 3)
            paths.append(self.checkpoint.save(folder))
        return paths


@eager_and_heavy_jit
def test_a_run_resumes_bit_for_bit_from_any_step_into_a_built_or_unbuilt_model(wrap, tmp_path):
    first = Run(0, wrap)
    paths = first.finish(tmp_path)
    expected = wg.load(paths[-1])
    for n, run in [(0, Run(1, wrap)), (2, Run(2, wrap)), (4, Run(3, wrap)), (3, first)]:
        assert run.checkpoint.restore(paths[n]) is True
        found = wg.load(run.finish(tmp_path / str(n))[-1])
        assert {key: x.tolist() for key, x in found.items()} == {key: x.tolist() for key, x in expected.items()}


@pytest.mark.heavy
def test_a_checkpoint_of_format_1_restores_completely():
    path, run = FORMAT_1 / "checkpoint-000005.safetensors", Run(9)
    run.checkpoint.restore(wg.latest_checkpoint(FORMAT_1))
    saved = safetensors_torch.load_file(path)
    assert wg.random.stream.state().tolist() == saved["random stream"].tolist()
    run.model.build(wg.zeros((2, 2)))
    found = {
        f"{name}/{key}": x for name in ("model", "optimizer") for key, x in getattr(run, name).state_dict().items()
    }
    state = run.data.state_dict()
    found |= {"data/position": state["position"], "data/key": state["keys"][0], "data/shuffles": state["shuffles"]}
    del saved["data/length"]
    assert {key: x.tolist() for key, x in found.items()} == {key: x.tolist() for key, x in saved.items() if "/" in key}
    assert (run.epoch.item(), run.optimizer.steps.item(), len(list(run.data))) == (1, 5, 4)
    tree = wg.load(FORMAT_1 / "tree.safetensors")
    assert (tree["z"].tolist(), tree[3][0].tolist(), tree[3][1:]) == ([1 + 2j], [[True]], (None, "é", [0.5]))


def test_a_stored_dataset_position_restores_with_any_batch_size():
    """The file was saved after 7 batches of 3, which are a pass and 9 rows."""
    for size, expected in [(3, [[9, 10, 11], [0, 1, 2]]), (2, [[9, 10], [11]])]:
        data = iter(Dataset.from_tensor_slices(np.arange(12)).batch(size).repeat())
        wg.Checkpoint(data=data).restore(FORMAT_1 / "with-types-and-place.safetensors")
        assert [next(data).tolist(), next(data).tolist()] == expected


def test_a_position_saved_by_the_first_release_needs_a_dataset_of_the_same_length():
    state = {"position": 1, "length": 4, "key": 0, "shuffles": np.zeros((0, 2), np.int64)}
    with pytest.raises(ValueError, match="1 of 4"):
        iter(Dataset.from_tensor_slices(np.arange(8)).batch(4)).load_state_dict(state)


def test_a_failed_restore_changes_nothing(tmp_path):
    path, run = Run(0).finish(tmp_path)[-1], Run(1)
    run.step(next(iter(run.data)))
    state = lambda: [
        run.model.state_dict(),
        run.optimizer.state_dict(),
        run.data.state_dict(),
        wg.random.stream.state(),
    ]
    before = state()
    parts = {"model": run.model, "optimizer": run.optimizer, "data": run.data}
    for extra, words in [
        ({"counts": [wg.Variable(0.5)]}, r"counts.0.*int64.*float32"),
        ({"counts": [wg.Variable(0), wg.Variable(0)]}, r"lacks counts.1"),
        ({"other": wg.Variable(0)}, "no other"),
        ({"optimizer": optim.SGD(run.model, momentum=0.5)}, "optimizer.*no use for"),
    ]:
        with pytest.raises(ValueError, match=words):
            wg.Checkpoint(**parts | extra).restore(path)
        assert_same(state(), before)
    assert wg.Checkpoint(model=run.model).restore(None) is False
    assert wg.Checkpoint(model=run.model).restore(path)


def test_keep_deletes_only_older_checkpoints_and_the_files_of_killed_saves(tmp_path):
    others = [tmp_path / "notes.txt", tmp_path / "checkpoint-best.safetensors"]
    for path in [
        *others,
        tmp_path / "checkpoint-999999.safetensors",
        tmp_path / ".checkpoint-1000000.safetensors.ab.partial",
    ]:
        path.touch()
    paths = [wg.Checkpoint(w=wg.ones(1)).save(tmp_path, keep=2) for _ in range(3)]
    assert set(tmp_path.iterdir()) == {*others, *paths[1:]}
    assert wg.latest_checkpoint(str(tmp_path)) == paths[-1]
    assert paths[-1].stat().st_mode == others[0].stat().st_mode


def test_a_checkpoint_in_a_subfolder_warns(tmp_path):
    assert wg.latest_checkpoint(tmp_path / "none") is None
    wg.Checkpoint(w=wg.ones(1)).save(tmp_path / "run")
    with pytest.warns(UserWarning, match="subfolder.*run"):
        assert wg.latest_checkpoint(tmp_path) is None


def test_the_file_is_synced_before_it_gets_its_name_and_the_folder_after(tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(os, "fsync", lambda _: seen.append(wg.latest_checkpoint(tmp_path)))
    path = wg.Checkpoint(w=wg.ones(1)).save(tmp_path)
    assert seen == [None, path]


def test_a_full_disk_loses_nothing(tmp_path):
    path = wg.Checkpoint(w=wg.ones(10_000)).save(tmp_path)
    program = f"""
        import pathlib, resource, wengert as wg
        path = pathlib.Path({str(path)!r})
        checkpoint = wg.Checkpoint(w=wg.zeros(10_000))
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        for save in (lambda: checkpoint.save(path.parent, keep=1), lambda: wg.save(wg.zeros(9999), path)):
            try:
                save()
            except OSError as error:
                print("could not write" in str(error))
    """
    assert run_python(program).split() == ["True", "True"]
    assert list(tmp_path.iterdir()) == [path]
    assert_close(wg.load(path)["w"], np.ones(10_000))


def test_what_cannot_be_restored_in_place_is_refused():
    with pytest.raises(TypeError, match=r"epoch.*Variable"):
        wg.Checkpoint(epoch=3)
    with pytest.raises(TypeError, match="snapshot"):
        wg.Checkpoint(model=nn.Dense(1, input_size=1).state_dict())


def test_a_changed_python_number_fails_the_checksum(tmp_path):
    wg.save({"epoch": 1234}, path := tmp_path / "x")
    path.write_bytes(path.read_bytes().replace(b"1234", b"1235"))
    with pytest.raises(ValueError, match="checksum"):
        wg.load(path)


@pytest.mark.parametrize(("old", "new"), [(b'"F32"', b'"I32"'), (b"[2,3]", b"[3,2]"), (b'"w":', b'"x":')])
def test_a_changed_dtype_shape_or_name_is_detected(tmp_path, old, new):
    path = wg.Checkpoint(w=wg.ones((2, 3))).save(tmp_path)
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(ValueError, match="checksum"):
        wg.load(path)


def test_an_index_opens_all_its_files_and_must_match_them(tmp_path):
    safetensors.numpy.save_file({"a": np.ones(1), "b": np.zeros(2)}, tmp_path / "1.safetensors")
    safetensors.numpy.save_file({"c": np.arange(3)}, tmp_path / "2.safetensors")
    (tmp_path / "3.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    good = {"a": "1.safetensors", "c": "2.safetensors", "b": "1.safetensors"}

    def load(weight_map):
        (index := tmp_path / "model.safetensors.index.json").write_text(
            json.dumps({"weight_map": weight_map}, indent=2)
        )
        return wg.load(index)

    assert {name: x.tolist() for name, x in load(good).items()} == {"a": [1], "b": [0, 0], "c": [0, 1, 2]}
    for weight_map, error, words in [
        (good | {"d": "2.safetensors"}, ValueError, "lacks the tensor 'd'"),
        ({"a": "1.safetensors"}, ValueError, "unlisted tensor 'b'"),
        (good | {"d": "4.safetensors"}, FileNotFoundError, "4.safetensors"),
        (good | {"d": "3.safetensors"}, ValueError, "3.safetensors is a Git LFS pointer"),
        (good | {"c": f"../{tmp_path.name}/2.safetensors"}, ValueError, "not inside"),
        (good | {"c": str(tmp_path / "2.safetensors")}, ValueError, "not inside"),
        (None, ValueError, "weight_map"),
    ]:
        with pytest.raises(error, match=words):
            load(weight_map)


def test_a_header_whose_size_looks_like_a_brace_is_no_index(tmp_path):
    (tmp_path / "x").write_bytes(ord("{").to_bytes(8, "little") + b"{}".ljust(ord("{")))
    assert wg.load(tmp_path / "x") == {}


def test_the_next_save_removes_what_a_killed_one_left_but_not_a_save_in_progress(tmp_path):
    program = """if True:
        import pathlib, sys, safetensors.numpy, wengert as wg
        def stall(arrays, draft, metadata):
            pathlib.Path(draft).with_name(".tmp").write_text("the library's own temporary file")
            print(flush=True)
            input()
        safetensors.numpy.save_file = stall
        wg.save(1, sys.argv[1])
    """
    command = [sys.executable, "-c", program, tmp_path / "killed"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        wg.save(2, tmp_path / "other")
        kept = list(tmp_path.rglob(".tmp"))
        child.kill()
    wg.save(3, tmp_path / "other")
    assert (len(kept), list(tmp_path.iterdir())) == (1, [tmp_path / "other"])


def test_the_temporary_file_of_another_host_is_removed_once_it_is_old(tmp_path):
    (scratch := tmp_path / f".w.00000000_00000000{files.PARTIAL}").mkdir()
    for name in ("lock", "draft"):
        (scratch / name).touch()
    wg.save(1, tmp_path / "w")
    for path in (scratch, scratch / "lock", scratch / "draft"):
        os.utime(path, (0, 0))
    wg.save(1, tmp_path / "w")
    assert not scratch.exists()


def test_a_long_name_of_wide_characters(tmp_path):
    wg.save(1, tmp_path / ("重" * 80))
    assert wg.load(tmp_path / ("重" * 80)) == 1
