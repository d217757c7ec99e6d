"""The cache of compiled code on disk."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.processes import run_python
from wengert.backends.cpu import disk_cache

PROGRAM = """
    import wengert as wg
    from wengert.backends.cpu.toolchain import ObjectCompiler
    compiled, original = [], ObjectCompiler._compile
    ObjectCompiler._compile = lambda *args: compiled.append(1) or original(*args)
    print(float(wg.jit(lambda x: (x @ x + 1).sum())(wg.ones((64, 64)))), len(compiled))"""


@pytest.mark.heavy
def test_a_second_run_compiles_nothing_and_damaged_files_are_recompiled(tmp_path):
    run = lambda _=None: run_python(PROGRAM, WENGERT_CACHE=str(tmp_path))
    with ThreadPoolExecutor(3) as pool:
        assert {line.split()[0] for line in pool.map(run, range(3))} == {"266240.0"}
    assert run() == "266240.0 0"
    first, second, third = sorted(tmp_path.rglob("*.code"))
    first.write_bytes(first.read_bytes()[:-1] + b"?")
    second.write_bytes(third.read_bytes())
    assert [run(), run()] == ["266240.0 2", "266240.0 0"]


def test_programs_run_if_the_cache_folder_cannot_be_created(tmp_path):
    (tmp_path / "file").touch()
    assert run_python(PROGRAM, WENGERT_CACHE=str(tmp_path / "file")) == "266240.0 3"


@pytest.mark.skipif(not hasattr(os, "getuid"), reason="needs POSIX permissions")
def test_a_cache_folder_that_is_not_private_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("WENGERT_CACHE", str(tmp_path))
    disk_cache.write("ab" * 32, b"code")
    assert (disk_cache.read("ab" * 32), disk_cache.folder().stat().st_mode & 0o077) == (b"code", 0)
    disk_cache.folder().chmod(0o777)
    assert disk_cache.read("ab" * 32) is None


def test_the_cache_keeps_to_its_capacity_and_deletes_only_its_own_files(tmp_path, monkeypatch):
    monkeypatch.setenv("WENGERT_CACHE", str(tmp_path))
    (disk_cache.folder() / "notes.txt").write_text("mine")
    for n in range(50):
        disk_cache.write(hashlib.sha256(bytes([n])).hexdigest(), bytes(968), capacity=10_000)
    assert len(list(disk_cache.folder().glob("*.code"))) == 10
    assert (disk_cache.folder() / "notes.txt").exists()
