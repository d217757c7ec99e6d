"""The XLA backend: donation, checks, control flow, ops that fall back to the host, and device discovery."""

import signal

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close, assert_same
from tests.support.heavy import jax, torch
from tests.support.inputs import normal
from tests.support.processes import run_python
from wengert import nn

pytestmark = pytest.mark.heavy


@pytest.fixture
def xla():
    with wg.device("xla"):
        yield wg.devices("xla")[0]


@pytest.fixture
def pjrt():
    from wengert.backends.xla import pjrt  # imports JAX, which may be missing while pytest collects the tests

    return pjrt


@pytest.fixture
def modules(monkeypatch, pjrt):
    """A list that gets the StableHLO text and the replica count of every compiled module."""
    recorded, compile_module = [], pjrt.compile_module

    def record_and_compile(text, devices):
        recorded.append((text, len(devices)))
        return compile_module(text, devices)

    monkeypatch.setattr(pjrt, "compile_module", record_and_compile)
    return recorded


def address(x):
    return x._value.memory.array.unsafe_buffer_pointer()


class TestState:
    def test_a_step_donates_the_buffer_that_it_replaces(self, xla):
        total = wg.zeros(1000)
        step = wg.jit(lambda: total.assign_add(1) is None)
        step()
        before = address(total)
        step()
        assert (address(total), total[0].item()) == (before, 2)

    @pytest.mark.parametrize("hold", [wg.Tensor.detach, wg.Tensor.clone, lambda x: x.shards[0], wg.Tensor.numpy])
    def test_a_buffer_with_other_references_is_not_donated(self, xla, hold):
        total = wg.arange(4.0)
        step, held = wg.jit(lambda: total.assign_add(1) is None), hold(total)
        step()
        assert (held.tolist(), total.tolist()) == ([0, 1, 2, 3], [1, 2, 3, 4])

    def test_history_keeps_the_old_weights(self, xla):
        w = wg.Variable([1.0, 2.0])
        loss = (w * w).sum()
        wg.jit(lambda: w.assign(0))()
        loss.backward()
        assert w.grad.tolist() == [2, 4]

    def test_a_call_that_raises_changes_nothing(self, xla):
        table = wg.arange(5.0)
        step = wg.jit(lambda i: table.assign_add(table[i].sum()))
        with pytest.raises(IndexError, match="-6"):
            step(wg.tensor([1, -6]))
        assert step(wg.tensor([1, -1])).tolist() == [5, 6, 7, 8, 9]

    def test_a_guard_failure_changes_nothing(self, xla):
        total = wg.zeros(2)
        step = wg.jit(lambda x: total.assign_add(x if x.sum() > 0 else -10 * x))
        assert [step(wg.full(2, x))[0].item() for x in (1.0, -1.0, 2.0, -2.0)] == [1, 11, 13, 33]

    def test_a_bad_index_on_one_device_of_many_changes_nothing(self):
        w, devices = wg.Variable(wg.arange(3.0), trainable=False, device="xla"), wg.devices("xla")
        step = wg.pmap(lambda i: w.assign_add(wg.psum(w[i], "i")), "i", out_axes=None, devices=devices)
        step(np.ones(8, int))
        before = [address(part) for part in w.shards]
        with pytest.raises(IndexError, match="3"):
            step(np.arange(8) // 7 * 3)
        assert [part.tolist() for part in w.shards] == [[8, 9, 10]] * 8
        step(np.zeros(8, int))
        assert (w.tolist(), [address(part) for part in w.shards]) == ([72, 73, 74], before)

    def test_ctrl_c_never_leaves_a_step_half_applied(self, xla, monkeypatch, pjrt):
        compile_module, signals = pjrt.compile_module, []

        def compile_with_interrupt(text, devices):
            execute = compile_module(text, devices)

            def execute_then_interrupt(args):
                results = execute(args)
                if signals:
                    signal.raise_signal(signals.pop())
                return results

            return execute_then_interrupt

        monkeypatch.setattr(pjrt, "compile_module", compile_with_interrupt)
        first, second = wg.zeros(3), wg.zeros((), device="cpu")
        step = wg.jit(lambda: (first.assign_add(1), second.assign_add(1)))
        for total in (0, 2):  # the first run donates no buffer, so it can simply stop
            signals.append(signal.SIGINT)
            with pytest.raises(KeyboardInterrupt):
                step()
            assert (first.tolist(), second.item()) == ([total] * 3, total)
            step()

    def test_a_step_that_does_not_fit_keeps_the_weights(self, xla):
        w = wg.ones(1 << 20)
        with pytest.raises(MemoryError):
            wg.jit(lambda: w.assign(wg.sort(w[:, None] * w)[:, 0]))()
        assert w.sum() == 1 << 20


class TestPrograms:
    def test_loops_and_branches_are_one_executable(self, xla, modules):
        def f(x):
            last, _ = wg.scan(lambda c, v: (wg.cond(v > 0, wg.sin, wg.cos, c + v), c), x[0], x)
            return wg.while_loop(lambda y: y < 100, lambda y: 2 * y + 3, last)

        x = normal(200)
        found = wg.jit(f)(wg.asarray(x))
        ((text, _),) = modules
        assert (text.count("stablehlo.while"), text.count("stablehlo.case")) == (2, 1)
        with wg.device("cpu"):
            assert_close(found, f(wg.asarray(x)))

    @pytest.mark.parametrize("across_devices", [False, True])
    def test_a_loop_ends_at_an_index_out_of_range(self, across_devices):
        table = wg.ones(4, device="xla")
        count = lambda i: wg.while_loop(lambda n: table[n] > 0, lambda n: n + 1, i)
        count_with_psum = lambda i: wg.while_loop(lambda n: wg.psum(table[n], "i") > 0, lambda n: n + 1, i)
        f = wg.pmap(count_with_psum, "i", devices=wg.devices("xla")) if across_devices else wg.jit(wg.vmap(count))
        with pytest.raises(IndexError, match="4 is out"):
            f(np.array([0, 2]))

    def test_a_bad_index_also_ends_an_inner_loop_that_would_run_forever(self, xla):
        def step(n, i):
            return table[i] + wg.while_loop(lambda k: k != 0, lambda k: k - 2, n), None

        table = wg.tensor([2, 1])
        with pytest.raises(IndexError, match="9"):
            wg.jit(lambda xs: wg.scan(step, wg.tensor(0), xs))(wg.tensor([0, 9, 0]))

    def test_a_failure_on_one_device_leaves_no_other_waiting(self):
        def f(i):
            picked = table[i]
            shared = wg.while_loop(lambda n: n < 3, lambda n: n + 1, wg.psum(picked, "i") * 0)
            return wg.cond(shared == 3, lambda: wg.psum(picked, "i"), lambda: wg.pmax(picked, "i"))

        table = wg.arange(4, device="xla")
        with pytest.raises(IndexError, match="9"):
            wg.pmap(f, "i", devices=wg.devices("xla"))(np.array([0, 9]))

    def test_a_long_loop_stops_at_an_index_out_of_range(self, xla):
        table = wg.arange(4.0)
        with pytest.raises(IndexError, match="4"):
            wg.jit(lambda: wg.fori_loop(0, 10**11, lambda k, total: total + table[k], wg.zeros(())))()

    @pytest.mark.parametrize("dtype", ["f", "d"])
    def test_large_arrays_keep_their_nan(self, xla, dtype):
        x = np.ones((300, 300), dtype)
        x[3, 4] = np.nan
        f = lambda xp, x: [x.max(), x.min(0), xp.maximum(x, 0).sum(1), xp.minimum(2 * x, x.T), xp.exp(x).max(1)]
        assert_same(wg.jit(lambda x: f(wg, x))(wg.asarray(x)), f(np, x))

    def test_a_product_is_rounded_before_its_maximum_is_subtracted(self, xla):
        assert wg.jit(lambda x: nn.softmax(x * 1e10))(wg.tensor([1.1, 2.3])).tolist() == [0, 1]

    def test_a_division_by_one_number_is_exact(self, xla):
        x = wg.arange(2000, dtype=wg.float64)
        assert (49 * x / 49 == x).all()
        assert (wg.jit(lambda x: x / 49)(49 * x) == x).all()
        assert wg.jit(lambda x: x / x.max())(wg.tensor([3e38, 1.5e38])).tolist() == [1, 0.5]

    def test_half_precision_operands_reach_the_matmul_without_widening(self, xla, modules):
        x = wg.asarray(normal(3, 300), wg.bfloat16)
        assert_close(wg.jit(lambda x: (x @ x.T).astype(float))(x), (y := x.numpy().astype(float)) @ y.T, 1e-2)
        assert "(tensor<3x300xbf16>, tensor<300x3xbf16>) -> (tensor<3x3xf32>)" in modules[-1][0]

    def test_a_branch_that_is_not_taken_checks_nothing(self, xla):
        table = wg.arange(3.0)
        f = wg.jit(lambda i: wg.cond(i < 3, lambda: table[i + 1], lambda: -table[1]))
        assert [f(wg.tensor(i)).item() for i in (1, 9)] == [2, -1]
        with pytest.raises(IndexError, match="3"):
            f(wg.tensor(2))

    def test_callbacks_and_lapack_inside_loops(self, xla):
        def step(x, _):
            wg.cond(x.sum() > 0, lambda: wg.callback(seen.append, None, x.sum()), lambda: None)
            return -wg.linalg.solve(a, x), None

        a, seen = normal(3, 3), []
        x, _ = wg.jit(lambda x: wg.scan(step, x, length=4))(wg.ones(3, wg.float64))
        powers = [np.linalg.matrix_power(-a, -n).sum(1) for n in range(5)]
        assert_close(x, powers[-1])
        assert_close(seen, [y.sum() for y in powers[:-1] if y.sum() > 0])

    def test_a_failed_factorisation_gives_nan_for_that_matrix(self, xla):
        stack = np.array([[[4, 2], [2, 5]], [[1, 2], [2, 1]], [[1, 1], [1, 1]], [[np.inf, 0], [0, 1]]])
        assert_close(wg.linalg.cholesky(wg.asarray(stack)), [[[2, 0], [1, 2]], *np.full((3, 2, 2), np.nan)])

    @pytest.mark.parametrize("count", [5, 500])
    def test_the_last_of_repeated_writes_wins(self, xla, count):
        rows, expected, x = np.random.default_rng(0).integers(-3, 3, count), np.zeros(50), wg.zeros(50)
        x[wg.asarray(rows)] = expected[rows] = np.arange(count)
        assert_close(x, expected)

    @pytest.mark.parametrize("options", [{"stride": 2, "padding": 3}, {"dilation": 2, "groups": 2, "stride": (3, 1)}])
    def test_convolutions_and_their_gradients(self, xla, modules, options):
        x, w = normal(2, 11, 8, 4), normal(3, 2, 4 // options.get("groups", 1), 6)
        found = wg.jit(wg.grad(lambda x, w: wg.sin(nn.conv2d(x, w, **options)).sum(), (0, 1)))(wg.asarray(x), w)
        a, b = torch.tensor(x, requires_grad=True), torch.tensor(w, requires_grad=True)
        torch.conv2d(a.permute(0, 3, 1, 2), b.permute(3, 2, 0, 1), **options).sin().sum().backward()
        assert_same(found, [a.grad, b.grad], 1e-10)
        assert modules[-1][0].count('"stablehlo.convolution"') == 3

    def test_overlapping_pools(self):
        f = wg.value_and_grad(lambda x: (nn.max_pool2d(x, (3, 2), stride=(2, 1), padding="same") ** 2).sum())
        x = wg.asarray(normal(2, 7, 6, 3))
        assert_same(f(x.to("xla")), f(x))

    def test_a_nested_pmap_is_one_executable_with_groups_of_replicas(self, modules):
        f = lambda x: wg.psum(x, "i") * wg.all_gather(x, "j").max()
        y = wg.pmap(wg.pmap(f, "j"), "i", devices=wg.devices("xla"))(x := normal(2, 4))
        assert_close(y, x.sum(0) * x.max(1, keepdims=True))
        text, replicas = modules[-1]
        assert replicas == 8
        assert "[[0, 4], [1, 5], [2, 6], [3, 7]]" in text
        assert "[[0, 1, 2, 3], [4, 5, 6, 7]]" in text

    def test_too_much_memory_is_a_memory_error(self, xla):
        with pytest.raises(MemoryError):
            (wg.ones((1 << 20, 1)) * wg.ones(1 << 20)).numpy()
        assert wg.ones(2).sum() == 2


class TestDevices:
    def test_the_users_jax_keeps_its_32_bits(self, xla):
        assert (wg.asarray(np.int64(2**40)) + 1).item() == 2**40 + 1
        assert jax.numpy.asarray(np.ones(1)).dtype == np.float32

    def test_an_upload_is_a_copy(self, xla):
        array = np.zeros(1 << 16, np.float32)
        doubled = wg.jit(lambda x: x.reshape(-1))(array)
        array += 1
        assert doubled.max() == 0

    @pytest.mark.parametrize(
        ("setup", "kind", "words"),
        [
            ("sys.modules['jax'] = None", "xla", "wengert[xla]"),
            ("os.environ['JAX_PLATFORMS'] = 'cpu'", "tpu", "jax[tpu]"),
            ("os.environ['JAX_PLATFORMS'] = 'abacus'", "xla", "JAX_PLATFORMS"),
            (
                "from wengert.backends.xla import discovery; discovery.version = lambda _: '0.99.0'",
                "xla",
                "0.10.2 to 0.12, not 0.99",
            ),
        ],
    )
    def test_a_missing_requirement_gives_a_clear_error(self, setup, kind, words):
        source = f"""
            import os, sys, wengert as wg
            {setup}
            try:
                wg.devices("{kind}")
            except RuntimeError as error:
                print(error)"""
        assert words in run_python(source)

    def test_the_name_gpu_prefers_an_xla_device(self):
        source = """
            from types import SimpleNamespace
            import wengert as wg
            from wengert.backends.xla import pjrt
            devices = [SimpleNamespace(platform=name, device_kind=name.upper()) for name in ("tpu", "gpu")]
            pjrt.local_devices = lambda: devices
            print(wg.devices("gpu"), wg.devices("tpu"))"""
        assert run_python(source) == "[gpu:0 (GPU through XLA)] [tpu:0 (TPU through XLA)]"
