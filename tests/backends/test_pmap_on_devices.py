"""`pmap` over several XLA devices, or logical devices of one WebGPU adapter, compared with the CPU."""

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close, assert_same
from tests.support.collectives import each_collective
from tests.support.devices import webgpu_device
from tests.support.inputs import normal

pytestmark = pytest.mark.heavy


X = normal(4, 4, 8, dtype=np.float32)


@pytest.fixture(scope="module", params=["webgpu", "xla"])
def four(request):
    if request.param == "xla":
        return wg.devices("xla")[:4]
    return [first := webgpu_device(), *[type(first)(f"webgpu:{n}", first._adapter) for n in (1, 2, 3)]]


@pytest.fixture
def pair(four):
    return four[:2]


@each_collective
def test_values_and_gradients(pair, f):
    def run(devices):
        w, x = wg.Variable(X[0]), wg.Variable(X)
        mapped = wg.pmap(lambda x: wg.sin(f(wg, x * w, "i")), "i", devices=devices)
        y = mapped(x)
        (y * y).sum().backward()
        return y, x.grad, w.grad, wg.jvp(mapped, (X,), (X,))[1]

    assert_same(run(pair), run(None), 1e-4)


def test_shards_stay_on_their_devices(pair, monkeypatch):
    double = wg.pmap(lambda x: 2 * x, devices=pair)
    y = double(double(X))
    with monkeypatch.context() as patch:
        for way in ("_upload", "_download", "_receive"):
            patch.setattr(type(pair[0]), way, None)
        y = double(y).block_until_ready()
    assert [(shard.device, shard.shape) for shard in y.shards] == [(device, (2, 4, 8)) for device in pair]
    assert_close(y, 8 * X)
    assert_close((y + 1).sum(0), (8 * X + 1).sum(0), 1e-5)


def test_other_axes_shared_results_and_maps_around(pair):
    f = lambda x, y: (x @ y, wg.psum(x.sum() * y, "i"))
    ours, theirs = (wg.pmap(f, "i", in_axes=(1, None), out_axes=(-1, None), devices=x) for x in (pair, None))
    assert_same(ours(X, X[0].T), theirs(X, X[0].T), 1e-4)
    loss = lambda g: wg.vmap(wg.grad(lambda x, y: (g(x, y)[1] ** 2).mean(), (0, 1)), (0, None))
    assert_same(loss(ours)(np.stack([X, -X]), X[0].T), loss(theirs)(np.stack([X, -X]), X[0].T), 1e-3)


def test_training_with_dropout_and_a_write_to_an_argument(pair):
    def train(devices):
        wg.random.seed(0)
        model, seen = wg.nn.Sequential(wg.nn.Dropout(0.3), wg.nn.Dense(2, input_size=8)), wg.zeros(4)
        optimizer = wg.optim.Adam(model.to(devices[0]), 0.1)

        def step(x, seen):
            optimizer.step(wg.pmean(wg.grad(lambda model: (model(x) ** 2).mean())(model), "i"))
            seen += len(x)

        step = wg.pmap(step, "i", devices=devices)
        for _ in range(3):
            step(X, seen)
        return model.state_dict(), seen

    assert_same(train(pair), train(["cpu"]), 1e-4)


def test_errors_leave_the_devices_usable(pair):
    with pytest.raises(ValueError, match="size 3, which 2 devices"):
        wg.pmap(wg.sin, devices=pair)(X[:3])
    with pytest.raises(ValueError, match="all differ"):
        wg.pmap(wg.sin, devices=pair[:1] * 2)
    with pytest.raises(ValueError, match="outside"):
        wg.jit(wg.pmap(wg.sin, devices=pair))(X)
    pick = wg.pmap(lambda x, n: wg.psum(x[n], "i"), "i", out_axes=None, devices=pair)
    with pytest.raises(IndexError, match="9"):
        pick(X, np.array([0, 0, 0, 9])).numpy()
    assert_close(pick(X, np.zeros(4, int)), X[:, 0].sum(0))


def test_weights_that_the_first_call_makes_get_the_whole_gradient(pair):
    def gradients(devices):
        wg.random.seed(0)
        model = wg.nn.Dense(2)
        wg.pmap(model, devices=devices)(X).sum().backward()
        return [weight.grad for weight in model.parameters()]

    assert_same(gradients(pair), gradients(None), 1e-5)


def test_arguments_keep_their_class_and_their_aliasing(pair):
    def f(x, y):
        assert isinstance(x, wg.Variable)
        x *= 2
        y += 1
        return y

    x, mapped = wg.Variable(X, trainable=False), wg.pmap(f, devices=pair)
    assert_same([mapped(x, x), x], [2 * X + 1] * 2)
    with pytest.raises(RuntimeError, match="also reaches"):
        mapped(x, x[::-1])
    with pytest.raises(RuntimeError, match="also reaches"):
        wg.pmap(lambda y: y.assign(x[0]), devices=pair)(x)
    assert_same(x, 2 * X + 1)


def test_python_may_branch_on_a_collective(pair):
    f = wg.pmap(lambda x: x if wg.psum(x * wg.psum(2, "i"), "i") > 0 else -x, "i", devices=pair)
    assert [f(wg.tensor(x)).tolist() for x in ([3, -1], [1, -3], [-1, 2])] == [[3, -1], [-1, 3], [-1, 2]]


def test_few_shards_get_a_device_each(four):
    y = wg.pmap(lambda x: wg.psum(x, "i") - x, "i", devices=four)(wg.arange(3))
    assert (y.tolist(), [shard.device for shard in y.shards]) == ([3, 2, 1], four[:3])


@pytest.mark.parametrize("shape", [(2, 2), (2, 6), (8, 3), (1, 4)])
def test_nested_maps_share_the_devices(four, shape):
    def shard(x, row, column):
        ring = [(n, (n + 1) % shape[1]) for n in range(shape[1])]
        mixed = wg.psum(x * row, "i") * wg.ppermute(x + column, "j", ring) + wg.axis_index(("i", "j"))
        return wg.sin(mixed), wg.pmean(x * w, "j"), wg.random.uniform(wg.random.next_key())

    def run(devices):
        wg.random.seed(0)
        w.grad, args = None, [wg.Variable(y) for y in (x, x[:, :, 0], x[0])]
        inner = wg.pmap(shard, "j", in_axes=(1, None, 1), out_axes=(-1, None, 0))
        ys = wg.pmap(inner, "i", in_axes=(0, 0, None), devices=devices)(*args)
        assert len({part.device for part in ys[0].shards}) == len(devices)
        sum((y * y).sum() for y in ys).backward()
        return ys, w.grad, [arg.grad for arg in args]

    x, w = normal(shape[0], 5, shape[1], dtype=np.float32), wg.Variable(2.0)
    assert_same(run(four), run(["cpu"]), 1e-3)


def test_nested_maps_that_do_not_fit(four):
    with pytest.raises(ValueError, match=r"sizes \(2, 3\), which 4"):
        wg.pmap(wg.pmap(wg.sin), devices=four)(wg.ones((2, 3)))
    with pytest.raises(ValueError, match="one list"):
        wg.pmap(wg.pmap(wg.sin, devices=four[:2]), devices=four)


def test_work_on_the_host_between_collectives(pair):
    f = lambda x: wg.psum(wg.linalg.inv(wg.pmean(x @ x.T, "i") + x[:, :4]), "i")
    assert_same(wg.pmap(f, "i", devices=pair)(X), wg.pmap(f, "i")(X), 1e-4)
