"""Creating and reading tensors, dtype promotion, views and in-place writes."""

import math
import operator
import tracemalloc

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close, assert_same
from tests.support.derivatives import numerical_gradient
from tests.support.inputs import normal
from tests.support.jit import eager_and_jit
from tests.support.processes import run_python


@pytest.mark.parametrize("wrap", [lambda f: f, wg.jit], ids=["eager", "jit"])
def test_writes_to_complex_parts_and_diagonals_reach_the_base(wrap):
    def write(z, diagonal):
        z.real[0] = 5
        z.imag *= 2
        z.real.real[1, 0] += 1
        diagonal(z)[...] *= 3
        diagonal(z[:, 1:].imag)[0] = 7

    expected, z = np.arange(6).reshape(2, 3) * (1 + 1j), wg.asarray(np.arange(6).reshape(2, 3) * (1 + 1j))
    part = z.imag
    write(expected, lambda a: np.einsum("ii->i", a[:, :2]))
    wrap(lambda z: write(z, wg.linalg.diagonal))(z)
    assert (z.tolist(), part.tolist()) == (expected.tolist(), expected.imag.tolist())
    with pytest.raises(TypeError, match="no imaginary part"):
        wg.ones(2).imag[0] = 1


class TestCreation:
    @pytest.mark.parametrize(
        ("data", "dtype"),
        [
            (1.5, "float32"),
            (1, "int64"),
            (True, "bool"),
            ([1, 2.5], "float32"),
            ([True, 2], "int64"),
            ([], "float32"),
            (range(3), "int64"),
            (np.ones(2), "float64"),
            (np.float64(1), "float64"),
            (np.ones(2, ">i2"), "int16"),
            ([np.ones(2, "int8"), [1, 2]], "int8"),
            ([np.float64(1), 2.0], "float64"),
            (np.ones(1, "q"), "int64"),
        ],
    )
    def test_dtypes(self, data, dtype):
        assert_same(wg.tensor(data), np.array(data, dtype))

    @pytest.mark.parametrize(
        ("name", "args"),
        [
            ("zeros", ((2, 3),)),
            ("ones", (4,)),
            ("full", ([2], -0.0)),
            ("arange", (1.0, 2, 0.25)),
            ("arange", (5, 0, -2)),
            ("arange", (0,)),
            ("eye", (2, 4, 1)),
            ("linspace", (0, 1, 7)),
            ("linspace", (2, 3, 1)),
            ("zeros_like", (np.ones(2, "int8"),)),
            ("ones_like", (np.ones((), "bool"),)),
        ],
    )
    def test_matches_numpy_under_float64(self, name, args):
        with wg.default_dtype(wg.float64):
            assert_same(getattr(wg, name)(*args), getattr(np, name)(*args))

    def test_every_creation_function_can_make_a_leaf(self):
        x = wg.ones(2)
        calls = {"tensor": [x], "asarray": [x], "zeros": [2], "ones": [2], "empty": [2], "full": [2, 1.0], "eye": [2]}
        calls |= {"arange": [2.0], "linspace": [0, 1, 2], "full_like": [x, 3]}
        for name, args in (calls | dict.fromkeys(["zeros_like", "ones_like", "empty_like"], (x,))).items():
            leaf = getattr(wg, name)(*args, requires_grad=True)
            leaf.sum().backward()
            assert_same(leaf.grad, np.ones(leaf.shape, "float32"))
        assert not x.requires_grad

    def test_the_default_dtype_is_restored_after_an_error(self):
        with pytest.raises(KeyError), wg.default_dtype(wg.float64):
            {}[(wg.arange(2) / 2).dtype.name]
        assert wg.ones(1).dtype == wg.float32

    def test_numpy_data_is_copied_in_and_read_only_out(self):
        data = np.ones(2)
        x = wg.asarray(data)
        data[0], before = 5, x.numpy()
        x[1] = 7
        assert_same([before, x], [np.ones(2), np.array([1.0, 7])])
        assert not np.asarray(x).flags.writeable
        assert np.array(x).flags.writeable


class TestPromotion:
    @pytest.mark.parametrize(
        ("a", "b", "dtype"),
        [
            ("float32", 2, "float32"),
            ("float32", 0.1, "float32"),
            ("int8", 2, "int8"),
            ("int8", 0.5, "float32"),
            ("bool", 2, "int64"),
            ("bool", True, "bool"),
            ("float32", np.ones(2, "int64"), "float32"),
            ("float32", np.ones(2), "float64"),
            ("float32", np.float64(2), "float64"),
            ("int8", np.ones(2, "uint8"), "int16"),
            ("float64", [0.1, 0.2], "float64"),
        ],
    )
    @eager_and_jit
    def test_the_result_dtype_does_not_depend_on_the_order_of_operands(self, wrap, a, b, dtype):
        x = wg.ones(2, a)
        for result in (x * b, b * x, wrap(wg.multiply)(x, b)):
            assert isinstance(result, wg.Tensor)
            np.testing.assert_array_equal(result.numpy(), np.ones(2, dtype) * np.array(b, dtype), strict=True)

    @pytest.mark.parametrize(
        "name",
        [
            "add",
            "sub",
            "mul",
            "truediv",
            "floordiv",
            "mod",
            "pow",
            "matmul",
            "lt",
            "le",
            "gt",
            "ge",
            "eq",
            "ne",
            "and_",
            "or_",
            "xor",
            "lshift",
            "rshift",
        ],
    )
    def test_operators_with_numpy_on_either_side(self, name):
        a, b, op = np.array([[7, 2], [3, 5]]), np.array([[1, 2], [4, 3]]), getattr(operator, name)
        for result in (op(wg.asarray(a), b), op(a, wg.asarray(b))):
            assert isinstance(result, wg.Tensor)
            assert_close(result.numpy().astype(float), op(a, b).astype(float))

    def test_integers_become_the_default_float_in_float_functions(self):
        x = wg.arange(1, 3)
        assert {y.dtype for y in (x / 2, wg.exp(x), x.mean(), x.std(), wg.sqrt(4), wg.nn.softmax(x))} == {wg.float32}

    @eager_and_jit
    def test_a_number_is_compared_with_integers_exactly(self, wrap):
        assert wrap(operator.eq)(wg.tensor([44], wg.uint8), 300).tolist() == [False]
        assert wrap(operator.gt)(wg.tensor([0], wg.uint8), -1).tolist() == [True]
        assert wrap(operator.gt)(wg.tensor([2**24 + 1]), 2.0**24).tolist() == [True]

    def test_nan_and_inf_arise_without_warnings(self):
        x = wg.tensor([0.0, -1.0, 1e38])
        assert_close(
            [wg.log(x)[0], wg.sqrt(x)[1], (x * 1e300)[2], x[:0].mean()], [-math.inf, math.nan, math.inf, math.nan]
        )

    def test_an_unknown_operand_gets_its_reflected_operator_called(self):
        class Other:
            def __radd__(self, x):
                return "other"

        assert wg.ones(1) + Other() == "other"
        assert wg.ones(1) != None  # noqa: E711


def test_inspection():
    x, info = wg.ones(2, wg.complex64), wg.__array_namespace_info__()
    assert x.__array_namespace__() is wg
    assert x.to_device("cpu").device is info.default_device() is info.devices()[0]
    assert (wg.finfo(x).dtype, wg.finfo(wg.bfloat16).eps, wg.iinfo(wg.int8).min) == (wg.float32, 2**-7, -128)
    assert [wg.isdtype(wg.bfloat16, kind) for kind in ("real floating", ["integral", wg.bfloat16], "bool")] == [1, 1, 0]
    assert [wg.result_type(*args).name for args in [(x, wg.float64), (wg.float16, wg.bfloat16), (wg.float64, 1j)]] == [
        "complex128",
        "float32",
        "complex128",
    ]
    assert (wg.can_cast(wg.int8, wg.int16), wg.can_cast(x, wg.float64)) == (True, False)
    assert wg.broadcast_shapes((2, 1), [3]) == (2, 3)
    assert list(info.dtypes(kind="complex floating")) == ["complex64", "complex128"]
    with wg.default_dtype(wg.float64):
        assert info.default_dtypes()["complex floating"] == wg.tensor(1j).dtype == wg.complex128


class TestReading:
    def test_repr(self):
        x = wg.tensor([1.0, 2.0], requires_grad=True)
        assert repr(x) == "Tensor([1., 2.], dtype=float32, requires_grad=True)"
        assert repr(x.sum()) == "Tensor(3., dtype=float32, grad_fn=<sum>)"
        assert repr(wg.zeros((0, 2))) == "Tensor([], shape=(0, 2), dtype=float32)"
        shown = []
        wg.jit(lambda x: shown.append(repr(x)))(wg.ones(3))
        assert shown == ["Tensor(<f32[3] inside jit>, dtype=float32)"]

    def test_python_numbers(self):
        x = wg.tensor([[2.5]], requires_grad=True)
        assert (x.item(), float(x), int(x), bool(x), x.tolist(), f"{x:.2f}") == (2.5, 2.5, 2, True, [[2.5]], "2.50")
        assert "abc"[wg.tensor(1)] == "b"
        assert 2.5 in x
        assert x.block_until_ready() is x


class TestWrites:
    @pytest.mark.parametrize(
        "view",
        [
            lambda xp, x: x[1],
            lambda xp, x: x.T,
            lambda xp, x: x.reshape(-1)[3:],
            lambda xp, x: x[::-1, None].mT[1],
            lambda xp, x: xp.moveaxis(xp.expand_dims(x, 0), 0, 2).squeeze(),
            lambda xp, x: xp.flip(x)[:, 1:],
        ],
    )
    @pytest.mark.parametrize("wrap", [lambda f: f, wg.jit, lambda f: lambda x: wg.jvp(f, (x,), (x,))[0]])
    def test_views_are_live_as_in_numpy(self, view, wrap):
        def f(x, xp=wg):
            part = view(xp, x)
            part *= 2
            part[0] = -1
            x[:, -1] += 10
            return part * 1

        expected, x = np.arange(6.0).reshape(2, 3), wg.arange(6.0, dtype=wg.float64).reshape(2, 3).clone()
        assert_same([wrap(f)(x), x], [f(expected, np), expected])

    def test_a_view_stays_live_where_numpy_would_copy(self):
        x = wg.zeros((2, 3))
        x.T.reshape(-1)[1] = 5
        assert_close(x, [[0, 0, 0], [5, 0, 0]])

    def test_elements_clones_and_gathers_are_snapshots(self):
        x = wg.arange(3.0)
        kept = [x[0], x.clone(), x.detach(), x[[0]], +x, x.flatten(), wg.tensor(x), x.astype(wg.float32)]
        x[0], x[1] = x[1], x[0]
        assert_close(x, [1, 0, 2])
        assert [float(y.reshape(-1)[0]) for y in kept] == [0] * len(kept)

    def test_overlapping_assignment(self):
        x = wg.arange(5)
        x[1:] = x[:-1]
        assert x.tolist() == [0, 0, 1, 2, 3]

    def test_a_long_chain_of_views(self):
        x = part = wg.zeros(3001)
        for _ in range(3000):
            part = part[1:]
        x[-1] = 4
        assert_close(part, [4])

    def test_a_write_to_an_unshared_tensor_copies_nothing(self):
        x = wg.zeros((1000, 1000))
        tracemalloc.start()
        for i in range(1, 20):
            before = x[i - 1]
            x[i] = before + 1
            x[i] += 1
            x[[i, 0], 0] = x[i, 0]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 400_000
        assert float(x[19, 1]) == 38

    @eager_and_jit
    def test_writes_are_differentiable(self, wrap):
        def f(x):
            y = wg.exp(x)
            y[1:] *= y[:-1]
            y.reshape(2, 2).T[0] = x[:2] ** 2
            return (y * y).sum()

        assert_close(wrap(wg.grad(f))(normal(4)), numerical_gradient(lambda x: f(wg.asarray(x)), normal(4)))

    def test_an_unrecorded_write_keeps_the_history_of_the_other_elements(self):
        x = wg.ones(2, requires_grad=True)
        y = x * 3
        with wg.no_grad():
            y[0] = x[1]
            x[0] = 4
        (y.sum() + x.sum()).backward()
        assert_close(x.grad, [1, 4])

    def test_an_in_place_op_on_a_view_of_a_leaf_raises(self):
        w = wg.Variable([1.0, 2.0])
        with pytest.raises(RuntimeError, match="assign"):
            w[:1] += 1
        w[:1].assign_add(1)
        assert_close(w, [2, 2])
        assert w.trainable

    def test_a_view_can_become_a_leaf(self):
        x = wg.arange(4.0).reshape(2, 2).requires_grad_()
        (x * x).sum().backward()
        assert_close(x.grad, [[0, 2], [4, 6]])

    def test_state_is_not_trainable(self):
        assert [x.requires_grad for x in (wg.Variable(1.0), wg.Variable(1.0, False), wg.Variable(1))] == [1, 0, 0]


@pytest.mark.heavy
def test_every_public_name_can_be_the_first_that_is_used():
    source = """
        import sys, numpy, wengert
        for name in {home: name for name, home in wengert._HOMES.items()}.values():
            for loaded in [m for m in sys.modules if m.startswith("wengert")]:
                del sys.modules[loaded]
            getattr(__import__("wengert"), name)
        from wengert import *
        print(float(sin(zeros(()))), bool)"""
    assert run_python(source) == "0.0 bool"


def test_eager_code_leaves_the_compiler_unloaded():
    source = """
        import sys, wengert as wg
        wg.grad(wg.sin)(1.0)
        print(sys.modules.keys() & {"llvmlite", "ml_dtypes", "opt_einsum", "wengert.compiler"})"""
    assert run_python(source) == "set()"


def test_the_index_cache_distinguishes_equal_indices_of_different_types():
    x = wg.arange(6).reshape(2, 3)
    assert x[1].tolist() == [3, 4, 5]
    assert x[True].shape == (1, 2, 3)
    assert x[0:1].tolist() == [[0, 1, 2]]
    with pytest.raises(TypeError):
        x[0:1.0]


def test_a_scalar_tensor_is_formatted_as_a_number():
    assert f"{wg.Variable(3)} {wg.tensor(0.1)} {wg.ones(1)}" == "3 0.1 Tensor([1.], dtype=float32)"
