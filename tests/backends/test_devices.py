"""Placement, kernels and training on WebGPU and XLA, compared with NumPy and the CPU."""

import operator

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close, assert_same
from tests.support.devices import webgpu_device
from tests.support.inputs import normal, normal_float32
from tests.support.jit import eager_and_jit
from tests.support.models import attention_model, convolutional_model, make_training_step, recurrent_model
from tests.support.processes import run_python
from wengert import nn, optim

pytestmark = pytest.mark.heavy


@pytest.fixture(params=["webgpu", "xla"])
def device(request):
    return webgpu_device() if request.param == "webgpu" else wg.devices("xla")[0]


class TestPlacement:
    def test_new_tensors(self, device):
        with wg.device(device):
            made = [wg.ones(2), wg.arange(3), wg.eye(2), wg.tensor(1.0), wg.Variable([1.0]), wg.asarray(np.ones(2))]
            made += [wg.random.normal(wg.random.key(0), (3,)), wg.random.permutation(wg.random.next_key(), 5)]
            assert wg.ones(2, device="cpu").device != device
        assert {x.device for x in [*made, wg.zeros_like(made[0]), wg.ones(2, device=device.name)]} == {device}

    @pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "float16", "bfloat16", "int64", "complex128"])
    def test_a_round_trip_keeps_the_values(self, device, dtype):
        x = wg.asarray(50 * normal(3, 5)).astype(wg.int32).astype(dtype)
        assert_same(x.to(device).T.to("cpu").astype(wg.complex128), x.T.astype(wg.complex128), 1e-30)

    def test_gradients_end_where_their_variables_are(self, device):
        here, there = wg.Variable([1.0, 2.0]), wg.Variable([3.0, 4.0], device=device)
        (here.to(device) * there + there).sum().backward()
        assert (here.grad.device, there.grad.device) == (here.device, device)
        assert_same([here.grad, there.grad, wg.grad(wg.sum)(there)], [*np.float32([[3, 4], [2, 3], [1, 1]])])
        assert wg.grad(wg.sum)(there).device is device

    def test_a_number_on_the_host_keeps_its_gradient_through_a_scope(self, device):
        w = wg.Variable(3.0)
        with wg.device(device):
            wg.jit(lambda: (w * w * wg.ones(40)).sum())().backward()
        assert (w.grad.item(), w.grad.device) == (240, w.device)

    def test_writes_keep_the_device_and_reach_views(self, device):
        x = wg.zeros((2, 3), device=device)
        row = x[1]
        x[:, 0] = np.float32([1, 2])
        row += 1
        assert (x.tolist(), row.tolist(), x.device, row.device) == ([[1, 0, 0], [3, 1, 1]], [3, 1, 1], device, device)

    @pytest.mark.parametrize("f", [operator.add, operator.matmul, lambda *xs: wg.concat(xs), wg.jit(operator.mul)])
    def test_mixing_devices_raises(self, device, f):
        with pytest.raises(ValueError, match=rf"cpu.*{device.name}.*\.to\("):
            f(wg.ones(3), wg.ones(3, device=device))
        with pytest.raises(ValueError, match="xla:1"):
            f(wg.ones(3, device="xla:1"), wg.ones(3, device=device))

    def test_computing_on_another_device_inside_a_device_scope_raises(self, device):
        x = wg.ones(3)
        with wg.device(device), pytest.raises(ValueError, match=rf"cpu.*{device.name}.*\.to\("):
            wg.sin(x)


class TestKernels:
    @pytest.mark.parametrize("sizes", [(2, 3, 2), (70, 33, 130), (17, 70_001, 5), (1, 300, 40)])
    def test_products(self, device, sizes):
        m, k, n = sizes
        a, b = normal_float32(k, m), normal_float32(k, n, seed=1)
        found = wg.jit(lambda a, b: a.T @ b + a.T @ (2 * b))(wg.asarray(a, device=device), b)
        assert_close(found / k**0.5, 3 * a.T.astype(float) @ b / k**0.5, 1e-5)

    @pytest.mark.parametrize("shape", [(1, 3_000_001, 1), (70_001, 3, 2), (3, 70_001, 5), (40, 50, 600)])
    def test_long_reductions(self, device, shape):
        x = normal_float32(*shape) + 1
        f = lambda x: [x.sum(1), x.max(1), x.sum((0, 2)), x.argmin(1)]
        assert_same(
            wg.jit(f)(wg.asarray(x, device=device)),
            [y.astype("f") if y.dtype == float else y for y in f(x.astype(float))],
            1e-5,
        )

    def test_more_steps_than_one_thread_may_take(self, device):
        rows, x = np.random.default_rng(0).integers(7, size=70_001), normal_float32(70_001)
        counts = wg.segment_sum(wg.ones(70_001, device=device), wg.asarray(rows, device=device), 7)
        assert_close(counts, np.bincount(rows))
        assert_close(wg.cumulative_sum(wg.asarray(x, device=device)), np.cumsum(x, dtype=float), 1e-3)

    def test_a_long_sort_is_stable(self, device):
        x = np.round(normal_float32(3, 5001) * 20)
        assert_same(wg.argsort(wg.asarray(x, device=device)), np.argsort(x, stable=True))

    def test_random_numbers_are_those_of_the_cpu(self, device):
        draw = lambda: [wg.random.normal(wg.random.key(1), (99,)), wg.random.randint(wg.random.key(2), (99,), 0, 1000)]
        with wg.device(device):
            found = draw()
        assert_same(found, draw(), 1e-5)

    @eager_and_jit
    def test_loops_and_branches(self, device, wrap):
        def f(x):
            halved = wg.while_loop(lambda y: abs(y).max() > 0.1, lambda y: y / 2, x)
            last, all = wg.scan(lambda c, v: (wg.tanh(c + v), c), x[0], halved)
            return wg.cond(last.sum() > 0, wg.sin, wg.cos, all).sum()

        f, x = wrap(wg.value_and_grad(f)), wg.asarray(normal_float32(5, 3))
        assert_same(f(x.to(device)), f(x), 1e-5)

    def test_python_may_branch_under_jit(self, device):
        f = wg.jit(lambda x: x if x.sum() > 0 else -x)
        assert [f(wg.full(2, n, device=device)).tolist() for n in (1.0, -2.0, 3.0)] == [[1, 1], [2, 2], [3, 3]]

    @eager_and_jit
    def test_an_index_out_of_range_raises_and_changes_no_state(self, device, wrap):
        x = wg.arange(3.0, device=device)
        with pytest.raises(IndexError, match="7"):
            wrap(lambda i: x.assign_add(x[i].sum() + 1))(wg.tensor([1, 7], device=device))
        assert x.tolist() == [0, 1, 2]


class TestTraining:
    @eager_and_jit
    @pytest.mark.parametrize("make", [convolutional_model, recurrent_model, attention_model])
    def test_training_matches_the_cpu(self, device, wrap, make):
        assert_close(
            *[[step() for _ in range(4)] for step in (make_training_step(make, x, wrap) for x in (device, "cpu"))], 1e-3
        )

    def test_a_checkpoint_moves_between_devices(self, device, tmp_path):
        there, here = nn.Dense(2).build(wg.ones((1, 3), device=device)), nn.Dense(2, input_size=3)
        first, second = optim.Adam(there), optim.Adam(here)
        first.minimize(lambda: there(wg.ones((1, 3), device=device)).sum())
        wg.Checkpoint(model=here, optimizer=second).restore(wg.Checkpoint(model=there, optimizer=first).save(tmp_path))
        here.to(device)
        for model, optimizer in ((there, first), (here, second)):
            optimizer.minimize(lambda model=model: (model(wg.eye(3, device=device)) ** 2).sum())
        assert_same(here.state_dict(), there.state_dict())


def hooked(x):
    y = (x := x.detach().requires_grad_()) * 2
    y.register_hook(lambda g: g * x.detach())
    y.sum().backward()
    return x.grad


WITHOUT_A_SCOPE = {
    "unused argument": lambda x: wg.grad(lambda a, b: b.sum())(x, x),
    "flat tangent": lambda x: wg.jvp(wg.floor, (x,), (x,))[1],
    "constant jacobian": wg.jacfwd(lambda x: 2 * x),
    "constant hessian": wg.hessian(wg.sum),
    "hook": hooked,
    "number as carry": lambda x: wg.scan(lambda total, v: (total + v, None), 0.0, x)[0],
    "pad": lambda x: wg.pad(x, 1),
    "convolve": lambda x: wg.convolve(x, [1.0, 2.0]),
    "diff": lambda x: wg.diff(x, prepend=0.0),
    "median": wg.median,
    "array as target": lambda x: nn.mse_loss(x, np.float32([1, 2, 4])),
    "array as labels": lambda x: nn.cross_entropy(x[None], np.array([1])),
    "array as input": lambda x: nn.Dense(2, input_size=3, weight_init=nn.initializers.ones).to(x.device)(np.ones(3)),
    "bernoulli": lambda x: wg.random.bernoulli(wg.random.key(0), x / 4),
    "categorical": lambda x: wg.random.categorical(wg.random.key(0), x),
    "weighted choice": lambda x: wg.random.choice(wg.random.key(0), x, (4,), p=x),
}


@pytest.mark.parametrize("f", WITHOUT_A_SCOPE.values(), ids=WITHOUT_A_SCOPE)
def test_a_result_is_where_its_argument_is(device, f):
    x = wg.tensor([1.0, 2.0, 3.0])
    found = f(x.to(device))
    assert found.device is device
    assert_same(found, f(x))


def test_a_named_device_is_obeyed_or_refused(device):
    x = wg.ones(3, device=device)
    with wg.device(device):
        assert x.to("cpu").device.name == "cpu"
    with pytest.raises(ValueError, match="one device"):
        wg.jit(lambda: wg.ones(3, device=device))()


def test_a_variable_from_before_the_first_upload_gets_its_gradient_on_the_host(device):
    source = """
        import wengert as wg
        w = wg.Variable([1.0, 2.0])
        (w.sum() * wg.ones(3, device="DEVICE")).sum().backward()
        print(w.grad.device, w.grad.tolist())"""
    assert run_python(source.replace("DEVICE", device.name)) == "cpu [3.0, 3.0]"


def test_a_compiled_function_of_numbers_on_the_host_keeps_its_state(device):
    def f(s, given):
        kept.assign(given)
        return wg.ones(3) * s.requires_grad_()

    s, kept, given = wg.tensor(2.0), wg.tensor(0.0), np.array(5, np.float32)
    with wg.device(device):
        wg.jit(f)(s, given).sum().backward()
    given[...] = 9
    assert (s.grad.item(), kept.item()) == (3, 5)


def test_a_layer_remembers_its_device_until_it_is_built(device):
    assert nn.Dense(2).to(device)(np.ones(3)).device is device


def test_a_module_is_not_moved_if_its_dtype_is_refused(device):
    layer = nn.Dense(2, input_size=3)
    with pytest.raises(TypeError, match="float"):
        layer.to(device=device, dtype="int32")
    assert {x.device.name for x in layer.parameters()} == {"cpu"}


def test_calls_that_alternate_between_devices_and_shapes(device):
    f = wg.jit(lambda x: x.sum(0) + wg.ones(1))
    for where, shape in [*[(device, (2, 3))] * 3, (device, (3, 2)), *[("cpu", (3, 2))] * 3, *[(device, (3, 2))] * 3]:
        y = f(x := wg.ones(shape, device=where))
        assert (y.device, y.tolist()) == (x.device, [shape[0] + 1] * shape[1])
