"""WebGPU and XLA trace a dynamic function once, and compile it for each size. Eager code on the CPU is the oracle."""

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_same
from tests.support.devices import webgpu_device
from tests.support.dynamic_programs import check_dynamic_program
from tests.support.inputs import normal_float32
from tests.support.jit import count_calls

pytestmark = pytest.mark.heavy


@pytest.fixture(params=["webgpu", "xla"])
def device(request):
    return webgpu_device() if request.param == "webgpu" else wg.devices("xla")[0]


def assert_traced_once(f, device, calls, around=lambda f: f):
    counted = count_calls(f)
    compiled = around(wg.jit(counted, dynamic=True))
    for x, *others in calls:
        found = compiled(wg.asarray(x, device=device), *others)
        assert {y.device for y in wg.tree.leaves(found)} == {device}
        assert_same(found, around(f)(wg.asarray(x), *others), 1e-4)
    assert len(counted.calls) == 1


def test_sizes_as_values_and_in_shapes(device):
    def f(x):
        n = x.shape[0]
        return x.var(0), wg.pad(x[::-2], ((1, n), (0, 0))), wg.arange(n) * n, wg.zeros((n // 3, 2)), wg.tensor(n / 2)

    assert_traced_once(f, device, [[normal_float32(n, 3)] for n in (7, 2)])


def test_a_mask_that_selects_many_elements_one_or_none(device):
    f = lambda x: (x[x > 0] * 2, x[x > 0].sum(), wg.grad(lambda x: wg.sin(x[x > 0]).sum())(x))
    assert_traced_once(f, device, [[np.float32(x)] for x in ([1, -2, 3, 4], [-1, 2, -3, -4], [-1, -2, -3])])


def test_a_traced_slice_bound(device):
    assert_traced_once(lambda x, n: wg.nn.softmax(x[:n], 0), device, [[normal_float32(9, 2), n] for n in (5, 2)])


def test_a_gradient_from_outside_through_a_scan(device):
    f = lambda xs: wg.scan(lambda carry, x: (wg.tanh(carry + x), carry), xs[0], xs[1:])[1].mean()
    assert_traced_once(f, device, [[normal_float32(n, 3)] for n in (6, 3)], around=wg.grad)


def test_an_index_error_shows_the_size_of_its_own_call(device):
    f = wg.jit(lambda x, i: x[i], dynamic=True)
    assert f(wg.arange(9.0, device=device), 7).item() == 7
    with pytest.raises(IndexError, match=r"shape \(5,\)"):
        f(wg.arange(5.0, device=device), 7).item()


def test_a_training_step_that_updates_its_weights_in_place(device):
    def train(device, wrap):
        w = wg.Variable(normal_float32(3, 2), device=device)
        optimizer = wg.optim.Adam([w], lr=0.1)

        @count_calls
        def step(x):
            optimizer.zero_grad()
            wg.tanh(x[x[:, 0] > -0.5] @ w).mean().backward()
            optimizer.step()

        compiled = wrap(step)
        for n in (9, 9, 20, 9):
            compiled(wg.asarray(normal_float32(n, 3), device=device))
            traces = len(step.calls)
            yield w.numpy().copy(), traces

    weights, traces = zip(*train(device, wg.jit(dynamic=True)), strict=True)
    assert_same(weights, [w for w, _ in train("cpu", lambda f: f)], 1e-4)
    assert traces[1] == traces[-1]  # The first step creates the optimizer's slots.


def test_collectives_over_a_dynamic_number_of_shards(device):
    shard = lambda x: (x * wg.axis_index("i") - wg.pmean(x, "i"), wg.all_gather(x, "i"), wg.pmax(x, "i"))
    f = lambda x: wg.pmap(shard, "i")(x)
    assert_traced_once(f, device, [[normal_float32(*shape)] for shape in [(4, 3), (3, 5)]])


def test_a_random_program(device):
    assert check_dynamic_program(1, device, runs=2)[0]["traces"] == 1
