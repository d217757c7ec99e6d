"""Python numbers keep their precision and their Python semantics under `jit`."""

import itertools
import math
import numbers
from collections.abc import Iterable

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close, assert_same
from tests.support.jit import count_calls, eager_and_jit

VALUES = [0, 3, -2, 70, 2**53 + 1, 2**63 - 1, -(2**63), 0.0, 2.675, -0.5, 1e308, 2.0**53]
EXPRESSIONS = [
    "a + b", "a - b", "a * b % 7", "a / b", "a // b", "a % b", "a ** (b % 80)", "a ** -1", "a ** 0.5", "a << b % 80",
    "a >> b", "a & b", "-a", "abs(a)", "~(a > b)", "(a > b) + (a == b)", "a == b", "a < b", "round(a)", "round(a, 2)",
    "math.floor(a)", "math.ceil(a / 2)", "math.trunc(a)", "divmod(7, a)[1]", "pow(a, 2, 5)", "max(a, b)", "len(str(a))",
]  # fmt: skip


def outcome(f, *args):
    try:
        result = f(*args)
    except (ArithmeticError, ValueError, TypeError) as error:
        return type(error)
    result = result.item() if isinstance(result, wg.Tensor) else result
    return type(result), result if type(result) in (int, bool) else pytest.approx(result, rel=1e-14, nan_ok=True)


@pytest.mark.filterwarnings("ignore:jit", "ignore:Bitwise inversion")
@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_arithmetic_gives_pythons_result_or_error(expression):
    f = eval(f"lambda a, b: {expression}", {"math": math})
    compiled, pairs = wg.jit(f), list(itertools.product(VALUES, VALUES if "b" in expression[2:] else [1]))
    for a, b in pairs[:: 1 + 4 * (len(pairs) > 20)]:
        assert outcome(compiled, a, b) == outcome(f, a, b), (a, b)


def test_ordinary_arithmetic_traces_once():
    f = count_calls(lambda x, n, rate: x * rate / (n + 1) * 10**-n * round(rate * 10) * 0.9**n)
    compiled = wg.jit(f)
    for n in range(1, 9):
        assert_close(compiled(np.ones(1), n, n / 10), [n / 10 / (n + 1) * 10**-n * n * 0.9**n], 1e-14)
    assert len(f.calls) == 1


def test_an_error_of_arithmetic_can_be_caught():
    def f(x, n):
        try:
            return x * (1 / n)
        except ZeroDivisionError:
            return -x

    compiled = wg.jit(f)
    assert [compiled(wg.ones(()), n).item() for n in (2, 0, 4, 0)] == [0.5, -1, 0.25, -1]


@pytest.mark.parametrize(
    "ask",
    [
        lambda k: isinstance(k, int),
        lambda k: isinstance(k * 2, float),
        lambda k: isinstance(k, numbers.Integral),
        lambda k: isinstance(k, wg.Tensor),
        lambda k: type(k) is int,
        lambda k: (lambda value: type(value) is int)(k + 1),
        lambda k: (lambda is_large: is_large is True)(k > 2.7),
        lambda k: hasattr(k, "shape"),
        lambda k: isinstance(k, Iterable),
        lambda k: any(isinstance(item, wg.Tensor) for item in [k]),
        lambda k: (k / 1).is_integer(),
        lambda k: str(k) == "3",
    ],
)
def test_type_checks_see_a_traced_number_as_a_python_number(ask):
    compiled = wg.jit(lambda x, k: x * ask(k))
    assert [compiled(wg.ones(()), k).item() for k in (3, 2.5, 4, 3)] == [ask(k) for k in (3, 2.5, 4, 3)]


def test_a_loop_body_may_branch_on_a_number_from_outside():
    f = lambda x, k: wg.fori_loop(0, 3, lambda i, x: x * 2 if k - 1 > 0 else x + 10**-k, x)
    compiled = wg.jit(f)
    for k in (2, 1, 0):
        assert_same(compiled(wg.ones(()), k), f(wg.ones(()), k))


def test_a_traced_number_combines_with_numpy_like_a_python_number():
    for f in (lambda k: np.arange(3) * k, lambda k: k * np.arange(3), lambda k: np.sqrt(k) * np.ones(2, np.float32)):
        assert_same(wg.jit(f)(0.1), f(0.1))


def test_an_integer_in_a_loop_does_not_wrap():
    power = lambda n: wg.fori_loop(0, n, lambda i, x: x * 10, 1)
    assert power(18).item() == 10**18
    with pytest.raises(OverflowError, match="64 bits"):
        power(19)
    with pytest.raises(OverflowError, match="64 bits"):
        wg.fori_loop(0, 100, lambda i, pair: (pair[1], pair[0] + pair[1]), (0, 1))
    with pytest.raises(OverflowError, match="64 bits"):
        wg.fori_loop(2**40, 2**40 + 1, lambda i, x: i * i, 0)
    counting = wg.make_program(lambda x: wg.fori_loop(0, 99, lambda i, n: n + (2 * i + 1) ** 2 % 7, x))(0)
    assert not counting.can_fail
    with pytest.raises(ZeroDivisionError):
        wg.fori_loop(0, 2, lambda i, x: x + 6 // i, 0)


@eager_and_jit
@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda: wg.sqrt(2.0), math.sqrt(2)),
        (lambda: wg.log(10), math.log(10)),
        (lambda: 1 / wg.sqrt(2 * wg.pi), 1 / math.sqrt(2 * math.pi)),
        (lambda: wg.exp(-wg.maximum(0.1, 0.2)), math.exp(-0.2)),
        (lambda: wg.divide(1, 3), 1 / 3),
        (lambda: wg.special.gammaln(0.1), math.lgamma(0.1)),
        (lambda: wg.nn.softplus(0.1), math.log1p(math.exp(0.1))),
        (lambda: wg.nn.gelu(wg.sqrt(2.0)), math.erfc(-1) / math.sqrt(2)),
        (lambda: wg.exp(0.1j).real, math.cos(0.1)),
        (lambda: round(wg.sqrt(2.0), 3), 1.414),
        (lambda: wg.clip(0.1, 0, 1), 0.1),
        (lambda: wg.where(wg.ones(()) > 0, 0.1, 0.2), 0.1),
    ],
)
def test_a_function_of_python_numbers_does_not_spoil_float64(wrap, f, expected):
    assert_close(wrap(lambda x: x * f())(np.ones(1)), [expected], 1e-14)
    assert (f().dtype, (wg.ones(1) * f()).dtype) == (wg.float32, wg.float32)


def test_a_function_of_python_numbers_can_be_trained():
    w = wg.log(0.5).requires_grad_()
    optimizer = wg.optim.SGD(w, lr=0.25, momentum=0.5)
    optimizer.minimize(lambda: w * 2)
    with wg.no_grad():
        w -= 1
    optimizer.minimize(lambda: w * 2)
    assert_close(w, math.log(0.5) - 0.5 - 1 - 0.75)


@eager_and_jit
@pytest.mark.parametrize("jacobian", [wg.jacfwd, wg.jacrev])
def test_a_jacobian_with_respect_to_a_python_number_keeps_64_bits(wrap, jacobian):
    x = np.array([0.3, 0.7])
    assert_close(wrap(jacobian(lambda a: wg.sin(a * x)))(0.1), x * np.cos(0.1 * x), 1e-14)
    assert wrap(jacobian(jacobian(wg.sin)))(0.1).item() == pytest.approx(-math.sin(0.1), rel=1e-14)
    assert wrap(jacobian(lambda a: a * wg.ones(2)))(0.1).dtype == wg.float32


@eager_and_jit
def test_large_numbers_keep_their_differences(wrap):
    stamps = np.array([[0, 2], [-(2**62), 2**62]]) + np.array([[2**62], [0]])
    assert_close(wrap(lambda x: wg.std(x, 1))(stamps), [1, 2.0**62])
    assert_close(wrap(lambda end: wg.linspace(-end, end, 5) / end)(np.float64(1.7e308)), [-1, -0.5, 0, 0.5, 1])


def test_soft_labels_in_a_list_take_the_dtype_of_the_logits():
    assert_close(
        wg.nn.cross_entropy(np.log([[0.25, 0.75]]), [[0.1, 0.9]]), -0.1 * np.log(0.25) - 0.9 * np.log(0.75), 1e-14
    )


def test_a_write_through_a_view_of_a_weak_scalar_reaches_it():
    a = wg.sqrt(2.0)
    view = a.reshape(1)
    view[0] = 7
    a.real += 1
    assert (a.item(), view.tolist(), view.dtype) == (8, [8], wg.float32)


def test_the_type_of_a_number_inside_a_container():
    f = wg.jit(lambda x, options, *rest: x * (type(options["n"]) is int) + [type(v) for v in rest].count(float))
    assert [f(wg.ones(()), {"n": n}, n, 0.5).item() for n in (3, 2.5, 4)] == [2, 2, 2]


def test_an_isinstance_check_before_a_conversion_traces_once():
    f = count_calls(lambda step: 0.5 ** (step if isinstance(step, wg.Tensor) else wg.tensor(step)))
    compiled = wg.jit(f)
    assert ([compiled(n).item() for n in range(3)], len(f.calls)) == ([1, 0.5, 0.25], 1)


def test_isinstance_sees_a_numpy_argument_as_numpy():
    def f(x):
        if isinstance(x, np.ndarray):
            x[0] = 5
        return wg.sum(x) * isinstance(x, float | np.ndarray) + isinstance(x, np.integer)

    for make in (lambda: np.ones(2), lambda: np.float64(2), lambda: np.int64(3), lambda: wg.ones(2)):
        ours, theirs = make(), make()
        assert_close([wg.jit(f)(ours), wg.sum(ours)], [f(theirs), wg.sum(theirs)])
