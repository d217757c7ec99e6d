"""The kernels of eager ops serve every shape: they match NumPy, compile once, and stay inside their arrays."""

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close
from tests.support.heavy import heavy_case
from tests.support.inputs import normal
from tests.support.processes import linux_only, run_job, run_python
from wengert.backends.cpu import eager, toolchain


def random_indices(size, *shape, seed=0):
    return np.random.default_rng(seed).integers(-size, size, shape)


@pytest.mark.parametrize("dtype", [np.float32, np.bool_, heavy_case(np.float64), heavy_case(np.int8)])
@pytest.mark.parametrize("row_shape", [(16,), (17,), (5, 9)])
def test_gathered_rows(dtype, row_shape):
    x = (normal(30, 7, *row_shape) * 2).astype(int).astype(dtype)
    i, j = random_indices(30, 50, 60).T, random_indices(7, 50).astype(np.int32)
    for indices in [(i,), (i[::-2],), (i, j), (j[:1], i % 7)]:
        np.testing.assert_array_equal(eager.gather(x, indices), x[indices], strict=True)
        np.testing.assert_array_equal(wg.asarray(x)[indices].numpy(), x[indices], strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.int64, heavy_case(np.float64), heavy_case(np.bool_)])
@pytest.mark.parametrize("columns", [2, 33, 70])
def test_scattered_rows_are_added_in_order(dtype, columns):
    x = (normal(7, 30, columns) * 2).astype(dtype).transpose(1, 0, 2)
    i, j, original = random_indices(30, 50, 60).T, random_indices(7, 50), x.copy()
    for indices in [(i,), (i, j)]:
        updates = (normal(*x[indices].shape, seed=1) * 2).astype(dtype)[::-1]
        expected = x.copy()
        np.add.at(expected, indices, updates)
        np.testing.assert_array_equal(eager.scatter_add(x, updates, indices), expected, strict=True)
    np.testing.assert_array_equal(x, original)


def test_an_index_out_of_range_raises_before_a_kernel_runs():
    x, indices = wg.ones((3000, 64)), np.arange(3000)
    with pytest.raises(IndexError):
        x[indices + 1]
    with pytest.raises(IndexError):
        wg.segment_sum(x, indices, 2999)


def test_message_passing_on_a_new_graph_compiles_nothing(monkeypatch):
    def check(nodes, edges, features):
        h, weights = normal(nodes, features), normal(nodes, features, seed=1)
        source, target = random_indices(nodes, 2, edges) % nodes
        adjacency = np.zeros((nodes, nodes))
        np.add.at(adjacency, (target, source), 1)
        loss = lambda h: (wg.segment_sum(h[source], target, nodes) * weights).sum(0).sum()
        value, gradient = wg.value_and_grad(loss)(h)
        assert_close(value, (adjacency @ h * weights).sum(), 1e-9)
        assert_close(gradient, adjacency.T @ weights, 1e-9)

    check(600, 1500, 64)
    monkeypatch.setattr(toolchain, "load", None)
    check(701, 2222, 83)


@pytest.mark.parametrize("shape", [(4096, 1024), heavy_case((200_003, 24)), heavy_case((1, 4_000_037))])
def test_one_kernel_serves_results_inside_and_beyond_the_cache(monkeypatch, shape):
    f = lambda x, row: x * row
    compiled = wg.jit(f, dynamic=True)
    small = np.ones((min(shape[0], 300), 40_000 // min(shape[0], 300)), np.float32)
    for function in (f, compiled):
        function(wg.asarray(small), wg.asarray(small[0]))
    monkeypatch.setattr(toolchain, "load", None)
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    for function in (f, compiled):
        assert np.array_equal(function(wg.asarray(x), wg.asarray(x[0])).numpy(), x * x[0])


def test_strides_that_are_not_whole_elements():
    records = np.zeros(1000, [("tag", np.uint8), ("row", np.float32, 64)])
    records["row"] = normal(1000, 64)
    assert np.array_equal((wg.asarray(records["row"], copy=False) * 2).numpy(), records["row"] * 2)


@pytest.mark.heavy
def test_results_do_not_depend_on_the_number_of_threads():
    source = """
        import os
        os.environ["WENGERT_THREADS"] = "{}"
        import hashlib, numpy as np, wengert as wg
        rng = np.random.default_rng(0)
        x = wg.asarray(rng.standard_normal((3, 7001, 70), np.float32))
        results = [x.sum(axes) for axes in (None, 0, 1, 2, (0, 1), (1, 2))]
        results += [wg.tanh(x * x[0, 0]), wg.segment_sum(x[0], rng.integers(50, size=7001), 50)]
        print([hashlib.sha256(y.numpy().tobytes()).hexdigest() for y in results])"""
    assert run_python(source.format(1)) == run_python(source.format(3))


@linux_only
@pytest.mark.heavy
@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
def test_no_eager_kernel_touches_the_pages_around_its_arrays(vector_bytes):
    assert run_job("guarded_eager", vector_bytes) > 1000
