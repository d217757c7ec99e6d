"""Tensors on a GPU, and the WebGPU backend's own arithmetic and limits, beside NumPy and the CPU."""

import operator
import pickle

import numpy as np
import pytest
from support import close, eager_and_jit, gpu, normal, python, same

import wengert as wg
from wengert import nn, optim

DEFAULT_LIMITS = {"max-storage-buffers-per-shader-stage": 8, "max-compute-workgroups-per-dimension": 65535}
# So low that small tensors take several bindings, and several rows of workgroups.
TINY_LIMITS = DEFAULT_LIMITS | {"max-storage-buffer-binding-size": 1 << 16, "max-compute-workgroups-per-dimension": 32}


@pytest.fixture
def device():
    return gpu()


def another(limits):
    device = gpu()
    return type(device)("webgpu:9", device._adapter, limits)


def single(*shape, seed=0):
    return normal(*shape, seed=seed, dtype=np.float32)


class TestPlacement:
    def test_new_tensors(self, device):
        with wg.device(device):
            made = [wg.ones(2), wg.arange(3), wg.eye(2), wg.tensor(1.0), wg.Variable([1.0]), wg.asarray(np.ones(2))]
            made += [wg.random.normal(wg.random.key(0), (3,)), wg.random.permutation(wg.random.next_key(), 5)]
            assert wg.ones(2, device="cpu").device != device
        assert {x.device for x in [*made, wg.zeros_like(made[0]), wg.ones(2, device="gpu")]} == {device}

    def test_it_shows_its_adapter_and_pickles(self, device):
        assert str(device._adapter.info["device"]) in repr(device)
        assert ("in software" in repr(device)) == (device._adapter.info["adapter_type"] == "CPU")
        assert repr(wg.ones(1, device=device)) == "Tensor([1.], dtype=float32, device='webgpu:0')"
        assert pickle.loads(pickle.dumps(device)) is device

    @pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "float16", "bfloat16", "int64", "complex128"])
    def test_there_and_back(self, device, dtype):
        x = wg.asarray(50 * normal(3, 5)).astype(wg.int32).astype(dtype)
        same(x.to(device).T.to("cpu").astype(wg.complex128), x.T.astype(wg.complex128), 1e-30)

    def test_gradients_end_where_their_variables_are(self, device):
        here, there = wg.Variable([1.0, 2.0]), wg.Variable([3.0, 4.0], device=device)
        (here.to(device) * there + there).sum().backward()
        assert (here.grad.device, there.grad.device) == (here.device, device)
        same([here.grad, there.grad, wg.grad(wg.sum)(there)], [*np.float32([[3, 4], [2, 3], [1, 1]])])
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
    def test_mixing_is_an_error(self, device, f):
        with pytest.raises(ValueError, match=r"cpu.*webgpu:0.*\.to\("):
            f(wg.ones(3), wg.ones(3, device=device))
        with pytest.raises(ValueError, match="webgpu"):
            f(wg.ones(3, device=another({})), wg.ones(3, device=device))

    def test_so_is_computing_elsewhere_in_a_scope(self, device):
        x = wg.ones(3)
        with wg.device(device), pytest.raises(ValueError, match=r"cpu.*webgpu:0.*\.to\("):
            wg.sin(x)

    def test_without_the_package_it_says_what_to_install(self):
        source = """
            import sys, wengert as wg
            sys.modules["wgpu"] = None
            print(wg.devices())
            try:
                wg.devices("gpu")
            except RuntimeError as error:
                print(error)"""
        listed, message = python(source).splitlines()
        assert listed == "[cpu]"
        assert "wengert[gpu]" in message


class TestArithmetic:
    @pytest.mark.parametrize("name", ["add", "subtract", "multiply", "divide", "sqrt", "floor", "round", "less"])
    def test_float64_is_exact(self, device, name):
        rng = np.random.default_rng(0)
        anything = rng.integers(0, 2**64, (2, 20_000), np.uint64).view(float)
        near = rng.normal(size=(2, 20_000)) * 10.0 ** rng.integers(-3, 17, (2, 20_000))
        edges = np.meshgrid(*[[0.0, -0.0, 5e-324, 2e-308, 0.5, 1, -1, 2.5, 1e308, np.inf, -np.inf, np.nan]] * 2)
        args = np.concatenate([anything, near, np.reshape(edges, (2, -1))], 1)[: 1 if name in "sqrt floor round" else 2]
        with np.errstate(all="ignore"):
            expected = getattr(np, name)(*args)
        found = getattr(wg, name)(*[wg.asarray(x, device=device) for x in args]).numpy()
        np.testing.assert_array_equal(found, expected, strict=True)
        np.testing.assert_array_equal(np.signbit(found[found == 0]), np.signbit(expected[found == 0]))

    def test_conversions_round_as_numpys_do(self, device):
        rng = np.random.default_rng(0)
        whole = rng.integers(-(2**63), 2**63, 9000) >> rng.integers(0, 63, 9000)
        wide = rng.normal(size=9000) * 10.0 ** rng.integers(-48, 41, 9000)
        with np.errstate(over="ignore"):
            for x, dtype in [(whole, "f"), (whole, "d"), (wide, "f"), (wide.astype("f"), "d"), (whole / 3, "i8")]:
                np.testing.assert_array_equal(wg.asarray(x, device=device).astype(np.dtype(dtype)), x.astype(dtype))

    @pytest.mark.parametrize("f", [operator.mul, operator.floordiv, operator.mod, operator.sub, operator.lt])
    @pytest.mark.parametrize("dtype", [np.int64, np.uint64])
    def test_64_bit_integers(self, device, f, dtype):
        rng = np.random.default_rng(0)
        x, y = (rng.integers(-(2**63), 2**63, (2, 5000)) >> rng.integers(0, 62, (2, 5000)) | 1).astype(dtype)
        same(f(wg.asarray(x, device=device), wg.asarray(y, device=device)), f(x, y))

    def test_sines_of_any_size(self, device):
        x = (single(20_000) * 10.0 ** np.random.default_rng(0).integers(-5, 37, 20_000)).astype("f")
        np.testing.assert_allclose(wg.sin(wg.asarray(x, device=device)), np.sin(x.astype(float)), rtol=1e-6)

    def test_logarithms_in_float64(self, device):
        x = np.concatenate([np.exp(normal(3000) * 200), 1 + normal(3000) / 9, normal(3000) * 1e-9, [0, -1, np.inf]])
        with np.errstate(all="ignore"):
            for name in ("log", "log1p"):
                found = getattr(wg, name)(wg.asarray(x, device=device))
                np.testing.assert_allclose(found, getattr(np, name)(x), rtol=1e-15)

    def test_what_float64_lacks_is_refused(self, device):
        with pytest.raises(TypeError, match="exp in float64"):
            wg.exp(wg.ones(2, wg.float64, device=device))


class TestKernels:
    @pytest.mark.parametrize("sizes", [(2, 3, 2), (70, 33, 130), (17, 70_001, 5), (1, 300, 40)])
    def test_products(self, device, sizes):
        m, k, n = sizes
        a, b = single(k, m), single(k, n, seed=1)
        found = wg.jit(lambda a, b: a.T @ b + a.T @ (2 * b))(wg.asarray(a, device=device), b)
        close(found / k**0.5, 3 * a.T.astype(float) @ b / k**0.5, 1e-5)

    @pytest.mark.parametrize("shape", [(1, 3_000_001, 1), (70_001, 3, 2), (3, 70_001, 5), (40, 50, 600)])
    def test_long_reductions(self, device, shape):
        x = single(*shape) + 1
        f = lambda x: [x.sum(1), x.max(1), x.sum((0, 2)), x.argmin(1)]
        same(
            wg.jit(f)(wg.asarray(x, device=device)),
            [y.astype("f") if y.dtype == float else y for y in f(x.astype(float))],
            1e-5,
        )

    def test_more_steps_than_one_thread_may_take(self, device):
        rows, x = np.random.default_rng(0).integers(7, size=70_001), single(70_001)
        counts = wg.segment_sum(wg.ones(70_001, device=device), wg.asarray(rows, device=device), 7)
        close(counts, np.bincount(rows))
        close(wg.cumulative_sum(wg.asarray(x, device=device)), np.cumsum(x, dtype=float), 1e-3)

    def test_a_long_sort_is_stable(self, device):
        x = np.round(single(3, 5001) * 20)
        same(wg.argsort(wg.asarray(x, device=device)), np.argsort(x, stable=True))

    def test_random_numbers_are_those_of_the_cpu(self, device):
        draw = lambda: [wg.random.normal(wg.random.key(1), (99,)), wg.random.randint(wg.random.key(2), (99,), 0, 1000)]
        with wg.device(device):
            found = draw()
        same(found, draw(), 1e-5)

    @pytest.mark.parametrize("limits", [DEFAULT_LIMITS, TINY_LIMITS], ids=["default", "tiny"])
    def test_within_low_limits(self, limits):
        device, xs = another(limits), [single(150, 150, seed=n) for n in range(12)]
        f = wg.jit(lambda xs: [sum(x * n for n, x in enumerate(xs)).sum(0), xs[0] @ xs[1], [x + xs[0] for x in xs]])
        same(f([wg.asarray(x, device=device) for x in xs]), f(xs), 1e-4)

    def test_too_much_memory_is_an_exception(self):
        with pytest.raises(MemoryError):
            wg.ones(1 << 20, device=another(TINY_LIMITS))
        with pytest.raises(MemoryError):
            wg.ones(1 << 31, device=gpu())

    @eager_and_jit
    def test_loops_and_branches(self, device, wrap):
        def f(x):
            halved = wg.while_loop(lambda y: abs(y).max() > 0.1, lambda y: y / 2, x)
            last, all = wg.scan(lambda c, v: (wg.tanh(c + v), c), x[0], halved)
            return wg.cond(last.sum() > 0, wg.sin, wg.cos, all).sum()

        f, x = wrap(wg.value_and_grad(f)), wg.asarray(single(5, 3))
        same(f(x.to(device)), f(x), 1e-5)

    def test_python_may_branch_under_jit(self, device):
        f = wg.jit(lambda x: x if x.sum() > 0 else -x)
        assert [f(wg.full(2, n, device=device)).tolist() for n in (1.0, -2.0, 3.0)] == [[1, 1], [2, 2], [3, 3]]

    @eager_and_jit
    def test_an_index_out_of_range_raises_by_the_next_read(self, device, wrap):
        x = wg.arange(3.0, device=device)
        with pytest.raises(IndexError, match="7"):
            wrap(lambda x, i: x[i])(x, wg.tensor([1, 7], device=device)).numpy()
        assert x.tolist() == [0, 1, 2]


def convolutional():
    layers = [nn.Conv2D(4, 3, padding="same"), nn.BatchNorm(), nn.relu, nn.MaxPool2D(2), nn.Flatten(), nn.Dropout(0.2)]
    return nn.Sequential(*layers, nn.Dense(3)), single(6, 8, 8, 2)


def sequential():
    layers = [nn.Embedding(9, 8), nn.LSTM(8), operator.itemgetter(0), nn.LayerNorm(), lambda x: x[:, -1]]
    return nn.Sequential(*layers, nn.Dense(3)), np.arange(30).reshape(6, 5) % 9


def attentive():
    class Net(nn.Module):
        def __init__(self):
            self.attention, self.out = nn.MultiHeadAttention(2), nn.Dense(3)

        def forward(self, x):
            return self.out(self.attention(x, causal=True).mean(1))

    return Net(), single(6, 5, 8)


class TestTraining:
    def step(self, make, where, wrap):
        wg.random.seed(0)
        model, x = make()
        model.build(x).to(where)
        optimizer = optim.AdamW(model, optim.cosine_decay(0.01, 9), clip_norm=1.0, eps=1e-3)
        step = wrap(lambda x, labels: optimizer.minimize(lambda: nn.cross_entropy(model(x), labels)))
        return lambda: step(wg.asarray(x, device=where), wg.asarray(np.arange(6) % 3, device=where)).item()

    @eager_and_jit
    @pytest.mark.parametrize("make", [convolutional, sequential, attentive])
    def test_it_matches_the_cpu(self, device, wrap, make):
        close(*[[step() for _ in range(4)] for step in (self.step(make, x, wrap) for x in (device, "cpu"))], 1e-3)

    @pytest.mark.parametrize("make", [convolutional, sequential])
    def test_a_step_moves_only_its_batch_its_loss_and_a_few_numbers(self, device, make):
        step, counts = self.step(make, device, wg.jit), device._queue.counts
        for _ in range(3):
            step()
        before, buffers = counts.copy(), device._queue.counts["buffers"]
        step()
        spent = counts - before
        assert (spent["downloads"], spent["submissions"], counts["buffers"]) == (1, 1, buffers)
        assert spent["bytes uploaded"] < make()[1].nbytes + 6 * 8 + 256

    def test_a_checkpoint_moves_between_devices(self, device, tmp_path):
        there, here = nn.Dense(2).build(wg.ones((1, 3), device=device)), nn.Dense(2, input_size=3)
        first, second = optim.Adam(there), optim.Adam(here)
        first.minimize(lambda: there(wg.ones((1, 3), device=device)).sum())
        wg.Checkpoint(model=here, optimizer=second).restore(wg.Checkpoint(model=there, optimizer=first).save(tmp_path))
        here.to(device)
        for model, optimizer in ((there, first), (here, second)):
            optimizer.minimize(lambda model=model: (model(wg.eye(3, device=device)) ** 2).sum())
        same(here.state_dict(), there.state_dict())


@pytest.mark.parametrize(
    "f",
    [lambda x: x / 0, lambda x: x * 0, lambda x: x - x, lambda x: x / x, lambda x: x + -x, lambda x: x + 1e8 - 1e8],
)
def test_the_shader_compiler_folds_nothing(device, f):
    x = np.float32([1, 0, -2, np.nan, np.inf])
    with np.errstate(all="ignore"):
        same(wg.jit(f)(wg.asarray(x, device=device)), f(x))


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
    "out of range": lambda x: (x * 1e10).astype(wg.int32),
}


@pytest.mark.parametrize("f", WITHOUT_A_SCOPE.values(), ids=WITHOUT_A_SCOPE)
def test_a_result_is_where_its_argument_is(device, f):
    x = wg.tensor([1.0, 2.0, 3.0])
    found = f(x.to(device))
    assert found.device is device
    same(found, f(x))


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
        (w.sum() * wg.ones(3, device="gpu")).sum().backward()
        print(w.grad.device, w.grad.tolist())"""
    assert python(source) == "cpu [3.0, 3.0]"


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


def test_a_lost_device_is_an_exception(device):
    source = """
        import wengert as wg
        x = wg.ones(3, device="gpu") + 1
        x.device._queue.device.destroy()
        for use in (lambda: (x + 1).numpy(), x.numpy, lambda: wg.sin(x).numpy()):
            try:
                use()
            except RuntimeError as error:
                print("lost" in str(error))"""
    assert python(source).split() == ["True"] * 3
