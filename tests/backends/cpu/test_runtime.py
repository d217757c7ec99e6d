"""The CPU backend: elementary functions, matmul, code loading, threads and memory."""

import ctypes
import gc
import itertools
import math
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close, assert_same
from tests.support.heavy import heavy_case
from tests.support.inputs import normal
from tests.support.processes import run_python
from tests.support.random_programs import check_random_program
from wengert.backends.cpu import calls, executable, instructions, processors, render, runtime, toolchain
from wengert.backends.cpu.allocator import Allocator
from wengert.backends.cpu.gemm_kernel import GemmEmitter

ULPS = {"exp": 1.5, "expm1": 2.5, "tanh": 3, "log": 1.5, "log1p": 2, "sin": 2, "cos": 2}


@pytest.mark.parametrize("dtype", [np.float32, heavy_case(np.float64)])
@pytest.mark.parametrize("name", ULPS)
def test_elementary_functions_are_within_their_stated_error(name, dtype):
    if np.finfo(np.longdouble).eps >= np.finfo(dtype).eps:
        pytest.skip("this machine has no wider float to compare with")
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    everywhere = rng.integers(0, 2**info.bits, 100_000, f"u{info.bits // 8}").view(dtype)
    near = [rng.uniform(-scale, scale, 100_000) for scale in (0.01, 1, 10, math.log(info.max) * 1.2, 1e5)]
    x = np.concatenate([everywhere[np.isfinite(everywhere)], *near, np.arange(60_000) * (np.pi / 2)], dtype=dtype)
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(x.astype(np.longdouble))
        rounded, actual = exact.astype(dtype), wg.jit(getattr(wg, name))(x).numpy()
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(actual[~finite], rounded[~finite])
        assert (np.abs(actual - exact)[finite] / np.spacing(np.abs(rounded[finite]))).max() <= ULPS[name]


def check_products(sizes, dtype):
    for (m, k, n), (flip_a, flip_b) in itertools.product(sizes, itertools.product([False, True], repeat=2)):
        a, b = normal(m, k, dtype=dtype), normal(k, n, seed=1, dtype=dtype)
        product = wg.jit(lambda a, b, fa=flip_a, fb=flip_b: (a.T if fa else a) @ (b.T if fb else b))
        actual = product(a.T.copy() if flip_a else a, b.T.copy() if flip_b else b)
        assert_close(actual, a.astype(float) @ b, 40 * np.finfo(dtype).eps * k**0.5)


@pytest.mark.parametrize("dtype", [np.float32, heavy_case(np.float64)])
def test_products_with_partial_tiles_and_transposed_operands(dtype):
    check_products(itertools.product([2, 6, 13, 130], [7, 576, 601], [3, 16, 65, 530]), dtype)


@pytest.mark.parametrize(
    "f",
    [
        lambda a, b: a[:, ::-1, ::2] @ b[:, ::2, ::-3],
        lambda a, b: wg.broadcast_to(a[:, :1], (5, 30, 40)) @ wg.broadcast_to(b[:, :, :1], (5, 40, 50)),
        lambda a, b: a[:, None] @ b[None, ::-1],
        lambda a, b: wg.moveaxis(a, 0, 1)[:5] @ b,
    ],
    ids=["steps", "repeats", "stacks", "moved"],
)
def test_products_of_strided_batches(f):
    args = wg.asarray(normal(5, 40, 40)), wg.asarray(normal(5, 40, 50, seed=1))
    assert_same(wg.jit(f)(*args), f(*args), 1e-12)


@pytest.mark.heavy
@pytest.mark.parametrize(("vector_bytes", "registers"), [(16, 16), (16, 32), (32, 16), (64, 32)])
def test_every_vector_width_gives_the_same_results(monkeypatch, vector_bytes, registers):
    target = toolchain.host_target()._replace(vector_bytes=vector_bytes, vector_registers=registers)
    monkeypatch.setattr(toolchain, "host_target", lambda: target)
    check_products([(13, 301, 150), (64, 16, 64)], np.float32)
    for seed in range(1000, 1012):
        check_random_program(seed)


@pytest.mark.parametrize(
    ("triple", "cpu", "vector_bytes"),
    [("aarch64-linux-gnu", "neoverse-n1", 16), ("x86_64-linux-gnu", "skylake-avx512", 64)],
)
def test_the_code_assembles_for_other_processors(triple, cpu, vector_bytes):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = toolchain.Target(triple, cpu, "", vector_bytes, 32)
    (kernel,) = executable.plan_for(wg.make_program(lambda x: wg.nn.log_softmax(wg.sin(x)))(wg.ones((99, 99)))).steps
    functions = [
        render.render_kernel(kernel, "kernel", target),
        GemmEmitter("gemm", wg.float32, 2, target).f,
    ]
    code = toolchain.ObjectCompiler(target).object_code(functions + runtime.native_functions(target))
    elf_machine = int.from_bytes(code[18:20], "little")
    assert elf_machine == {"aarch64": 183, "x86_64": 62}[triple.split("-")[0]]


@pytest.mark.skipif(sys.platform != "linux", reason="the test depends on where Linux puts a new mapping")
@pytest.mark.parametrize("change", ["", "has_jitlink=False"], ids=["usual", "as on Windows"])
@pytest.mark.heavy
def test_code_finds_its_constants_when_the_free_pages_lie_far_apart(change):
    source = f"""
        import ctypes, mmap, numpy as np, wengert as wg
        from wengert.backends.cpu import toolchain
        target = toolchain.host_target()._replace({change})
        toolchain.host_target = lambda: target
        wg.jit(wg.cos)(wg.ones(3))

        libc, word, gap = ctypes.CDLL(None), ctypes.c_long, 5 << 30
        libc.mmap.restype, libc.mmap.argtypes, libc.munmap.argtypes = word, [word] * 6, [word] * 2
        reserve = lambda size: libc.mmap(0, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        start = reserve(20 * gap)
        if start < 0:
            raise SystemExit
        while reserve(mmap.PAGESIZE) > start:  # fill the gaps that the system would use first
            pass
        for n in range(1, 20):
            libc.munmap(start + n * gap, mmap.PAGESIZE)

        x = np.linspace(1, 2, 300 * 300).reshape(300, 300)
        f = lambda xp, x: xp.sin(x) @ xp.tan(xp.log(x))
        print(np.allclose(wg.jit(lambda x: f(wg, x))(x), f(np, x)))"""
    if not (agrees := run_python(source)):
        pytest.skip("the address space is limited")
    assert agrees == "True"


@pytest.mark.heavy
def test_unloading_code_leaks_no_memory_and_leaves_other_code_working():
    source = """
        import psutil, wengert as wg
        from wengert.backends.cpu import sorting, toolchain
        f, functions = wg.jit(lambda x: wg.exp(x) + 2), [sorting.argsort_kernel()]
        f(wg.zeros(()))
        resident = []
        for count in (200, 1500):
            for _ in range(count):
                toolchain.load(functions)
            resident.append(psutil.Process().memory_info().rss)
        print(f(wg.zeros(())).item(), (resident[1] - resident[0]) // count)"""
    result, bytes_per_load = run_python(source).split()
    assert result == "3.0"
    assert int(bytes_per_load) < 2000


@pytest.mark.heavy
def test_neither_a_fork_nor_ctrl_c_interrupts_llvm():
    source = """
        import gc, signal, wengert as wg
        from llvmlite.binding import ffi
        from wengert.backends.cpu import toolchain
        safe = set()
        defers_ctrl_c = lambda: signal.getsignal(signal.SIGINT) is not signal.default_int_handler
        is_safe = lambda: toolchain.lock._is_owned() and defers_ctrl_c()
        ffi.register_lock_callback(lambda: safe.add(is_safe()), lambda: None)
        for size in range(2, 40):
            wg.jit(wg.sin)(wg.ones(size))
        gc.collect()
        print(safe)"""
    assert run_python(source) == "{True}"


THREADED = """
    import os, numpy as np, wengert as wg
    x = wg.asarray(np.random.default_rng(0).standard_normal((700, 700)).astype("float32"))
    f = wg.jit(lambda x: (wg.nn.softmax(x @ x) * x).sum() + x.sum(0).max())
"""


@pytest.mark.heavy
def test_results_are_bitwise_equal_for_any_number_of_threads():
    source = THREADED + "    print(f(x).item().hex())"
    assert len({run_python(source, WENGERT_THREADS=str(n)) for n in (1, 2, 5)}) == 1


def test_a_forked_child_has_threads_of_its_own():
    source = """    first = f(x).item()
    if child := os.fork():
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    else:
        os._exit(7 if all(f(x).item() == first for _ in range(5)) else 1)"""
    assert run_python(THREADED + source, WENGERT_THREADS="3") == "7"


@pytest.mark.parametrize("busy", ["Lazy().value", "next(iter(data))"])
@pytest.mark.heavy
def test_a_forked_child_does_not_wait_for_a_thread_of_its_parent(busy):
    source = f"""
        import os, signal, threading, wengert as wg
        from wengert.utils.locks import CachedProperty
        inside, leave = threading.Event(), threading.Event()
        def pause(x):
            if threading.current_thread() is thread and not inside.is_set():
                inside.set(), leave.wait()
            return x
        class Lazy:
            value = CachedProperty(pause)
        data = wg.data.Dataset.from_tensor_slices(wg.ones(3)).map(pause)
        (thread := threading.Thread(target=lambda: {busy})).start()
        assert inside.wait(60)
        if not (child := os.fork()):
            signal.alarm(60)
            {busy}
            os._exit(7)
        leave.set()
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))"""
    assert run_python(source) == "7"


def test_python_threads_share_compiled_functions():
    f, xs = wg.jit(lambda x: wg.tanh(x @ x).sum(0)), [normal(200, 200, seed=seed) for seed in range(6)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda x: [f(x) for _ in range(30)], xs))
    for x, repeats in zip(xs, results, strict=True):
        assert_same(repeats, [np.tanh(x @ x).sum(0)] * 30, 1e-11)


@pytest.mark.parametrize("setting", ["0", "-1", "two", "1.5", "99999"])
def test_a_bad_thread_count_gives_a_clear_error(monkeypatch, setting):
    monkeypatch.setenv("WENGERT_THREADS", setting)
    with pytest.raises(ValueError, match=f"WENGERT_THREADS.*{setting}"):
        processors.max_threads.__wrapped__()


def test_the_default_thread_count_respects_affinity_and_quota(monkeypatch):
    monkeypatch.delenv("WENGERT_THREADS", raising=False)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(6)), raising=False)
    for quota, expected in [(math.inf, 6), (2.5, 2), (0.2, 1)]:
        monkeypatch.setattr(processors, "cgroup_quota", lambda quota=quota: quota)
        assert processors.max_threads.__wrapped__() == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, math.inf),
        ({"self": "0::/a/b", "a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000"}, 1.5),
        ({"self": "3:cpu,cpuacct:/a", "cpu/a/cpu.cfs_quota_us": "400000", "cpu/a/cpu.cfs_period_us": "100000"}, 4),
        ({"self": "1:cpu:/", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
        ({"self": "0::/outside/the/container", "cpu.max": "200000 100000\n"}, 2),
    ],
)
def test_container_quotas(tmp_path, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert processors.cgroup_quota(tmp_path, tmp_path / "self") == expected


def test_a_large_result_is_not_overwritten_while_any_view_of_it_lives():
    f, x = wg.jit(lambda x, n: x + n), wg.zeros(100_000)
    kept = [f(x, 1.0), f(x, 2.0).numpy()[5:], f(x, 3.0)[::2]]
    for _ in range(5):
        f(x, 9.0)
    assert [(float(y.min()), float(y.max())) for y in kept] == [(1, 1), (2, 2), (3, 3)]


def test_the_allocator_reuses_blocks_and_keeps_to_its_capacity():
    allocator = Allocator(capacity=1000)
    address = allocator.empty((400,), wg.uint8, 400).ctypes.data
    assert allocator.empty((100,), wg.float32, 400).ctypes.data == address
    assert address % 64 == 0
    for size in (300, 500, 2000, 700):
        allocator.empty((size,), wg.uint8, size)
        assert sum(n * len(blocks) for n, blocks in allocator.blocks.items()) == allocator.cached_bytes <= 1000


def test_code_is_shared_between_functions_and_freed_with_them():
    before = set(calls._kernel_cache)
    functions = [wg.jit(lambda x: wg.atan(x) * 1.2345) for _ in range(2)]
    for f in functions:
        f(wg.ones(11))
    (key,) = set(calls._kernel_cache) - before
    code = weakref.ref(calls._kernel_cache[key])
    del functions, f
    gc.collect()
    assert code() is None


def test_an_impossible_result_is_a_memory_error():
    with pytest.raises(MemoryError):
        wg.jit(lambda x: x[:, None, None] + x[:, None] + x)(wg.ones(200_000))


def test_threads_that_all_need_a_new_kernel_get_the_same_one():
    source = """
        from concurrent.futures import ThreadPoolExecutor
        import wengert as wg
        from wengert.backends.cpu import eager, gemm, toolchain
        with ThreadPoolExecutor(4) as pool:
            target = toolchain.host_target()
            load_reduction = lambda _: eager._load_reduction_kernel("add", wg.float32, False, 16, target)
            for load in (load_reduction, lambda _: gemm.load_common_kernel(target)):
                print(len(set(map(id, list(pool.map(load, range(4)))))))"""
    assert run_python(source).split() == ["1", "1"]


def test_complex_functions_with_the_windows_calling_convention(monkeypatch):
    pair = ctypes.POINTER(ctypes.c_double)

    @ctypes.CFUNCTYPE(None, pair, pair, pair)
    def power(result, a, b):
        z = complex(a[0], a[1]) ** complex(b[0], b[1])
        result[0], result[1] = z.real, z.imag

    monkeypatch.setattr(instructions, "_ON_WINDOWS", True)
    monkeypatch.setattr(instructions.platform, "machine", lambda: "AMD64")
    symbols, load = {"cpow": ctypes.cast(power, ctypes.c_void_p).value}, toolchain.load
    f, z = wg.jit(lambda a, b: a**b), normal(19) + 1j
    monkeypatch.setattr(toolchain, "load", lambda functions, given=symbols: load(functions, given))
    assert_same(f(z, z[::-1]), z ** z[::-1])
