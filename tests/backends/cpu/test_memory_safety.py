"""Generated code stays inside its buffers, and neither Ctrl-C nor a lack of memory crashes the process."""

import os

import pytest

import wengert as wg
from tests.support.heavy import heavy_case
from tests.support.jit import eager_and_jit
from tests.support.processes import linux_only, run_job, run_python


@linux_only
@pytest.mark.parametrize(
    ("vector_bytes", "registers"), [heavy_case(16, 16), heavy_case(16, 32), (32, 16), heavy_case(64, 32)]
)
@pytest.mark.heavy
def test_no_kernel_touches_the_pages_around_its_buffers(vector_bytes, registers):
    first_seed = 100 * (vector_bytes + registers)
    assert run_job("guarded", "static", vector_bytes, registers, first_seed, 12)["buffers"] > 100
    counts = run_job("guarded", "dynamic", vector_bytes, registers, first_seed + vector_bytes, 4)
    assert counts["buffers"] > 100
    assert counts["reused"] > counts["calls"] / 2
    assert run_job("guarded", "loops", vector_bytes, registers, first_seed, 6)["staged"] >= 3


@pytest.mark.heavy
@linux_only
def test_threads_survive_errors_and_ctrl_c():
    counts = run_job("soak", 4, 8, 1200)
    assert not counts["wrong"]
    assert min(counts["KeyboardInterrupt"], counts["PlannedError"], counts["IndexError"]) > 0


@pytest.mark.skipif(not os.environ.get("WENGERT_HUGE"), reason="it takes 12 GB; set WENGERT_HUGE=1")
@eager_and_jit
def test_arrays_with_more_elements_than_fit_in_int32(wrap):
    rows, columns = 2**16 + 3, 2**15 + 1
    x = wg.ones((rows, columns), wg.uint8)
    x[-1, -2] = 7
    size, last = x.size, wg.tensor([x.size - 2, 0])
    assert wrap(lambda x: (x + 1).sum())(x).item() == 2 * size + 6
    assert wrap(lambda x: x.argmax())(x).item() == size - 2
    assert wrap(lambda x: (3 * x).reshape(-1)[::-1])(x)[:3].tolist() == [3, 21, 3]
    assert wrap(lambda x, i: x.reshape(-1)[i])(x, last).tolist() == [7, 1]
    assert wrap(lambda x: x.max(0))(x)[-3:].tolist() == wrap(lambda x: x.T.max(1))(x)[-3:].tolist() == [1, 7, 1]
    assert wrap(lambda x, i: wg.scatter_add(x.reshape(-1), i, 2))(x, last)[-3:].tolist() == [1, 9, 1]
    del x
    assert wrap(lambda x: x @ wg.ones((columns, 2)))(wg.ones((rows, columns)))[-1].tolist() == [columns] * 2


@pytest.mark.parametrize("size", [2**22, 2**31, 2**40, 10**30])
@eager_and_jit
def test_an_impossible_allocation_is_a_memory_error(size, wrap):
    for f in (lambda x: x + wg.zeros((size, size, 8)), lambda x: (y := wg.broadcast_to(x, (size, 8, 1))) * y.T):
        with pytest.raises(MemoryError):
            wrap(f)(wg.ones(1))


@linux_only
def test_running_out_of_memory_leaves_variables_unchanged():
    source = """
        import resource, wengert as wg
        w = wg.Variable(wg.ones(40_000))
        step = wg.jit(lambda: w.assign_add(wg.sort(w[:, None] * w)[0]))
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        try:
            step()
        except MemoryError:
            print(wg.jit(wg.sum)(w).item())"""
    assert run_python(source) == "40000.0"
