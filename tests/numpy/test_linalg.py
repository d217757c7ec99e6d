"""Errors, value-dependent results and edge cases of `wengert.numpy.linalg` and `wengert.numpy.fft`."""

import numpy as np
import pytest

import wengert as wg
import wengert.numpy as wnp
from tests.support.assertions import assert_same
from tests.support.numpy_oracle import assert_like_numpy, assert_raises_like_numpy

SINGULAR = np.array([[1.0, 2.0], [2.0, 4.0]])
REGULAR = np.array([[2.0, 1.0], [1.0, 3.0]])
ROTATION = np.array([[0.0, -1.0], [1.0, 0.0]])


@pytest.mark.parametrize(
    "expression",
    [
        "np.linalg.inv([[1, np.nan], [np.nan, 1]])",
        "np.linalg.solve([[1, 0], [0, 2]], [np.nan, 1])[0]",
        "np.linalg.solve(np.float32([[1, 0], [0, 2]]), np.int8([1, 1]))",
        "np.linalg.det([[1, 2], [2, 4]])",
        "np.linalg.slogdet([[1, 2], [2, 4]])",
        "[np.linalg.cond([[1, 0], [0, 0]], p) for p in (None, -2, 1)]",
        "np.linalg.cond([[0, 0], [0, 0]])",
        "np.linalg.cond([[1, np.nan], [0, 1]], 1)",
        "np.linalg.lstsq([[1, 2], [2, 4], [3, 6]], [1, 2, 4])",
        "np.linalg.lstsq([[1, 0], [0, 1e-3], [0, 0]], [1, 2, 4], rcond=1e-2)",
        "np.linalg.lstsq([[1, 0], [0, 1], [0, 0]], [1, 2, 4], rcond=-1)",
        "np.linalg.pinv([[1, 0], [0, 1e-14]])",
        "np.linalg.pinv(np.float32([[1, 0], [0, 1e-7]]), rtol=None)",
        "np.linalg.pinv([[[1, 0], [0, 0.1]]] * 2, [0.5, 0.01])",
        "np.linalg.matrix_rank([[1, 0], [0, 3e-16]])",
        "[int(np.linalg.matrix_rank(x)) for x in (0, [0, 2])]",
        "np.linalg.matrix_power([[True, True], [False, True]], 2)",
        "np.linalg.norm([3, 4])",
        "np.linalg.norm([3, 4], 3)",
        "np.linalg.norm([[3, 4]], 1, (1, 0))",
        "np.linalg.norm([True, True], np.inf)",
        "np.linalg.multi_dot([[1, 2], [[1, 2], [3, 4]], [1, 2]])",
        "np.linalg.trace([[1, 2], [3, 4]])",
        "np.linalg.eigh([[2, 1], [1, 2]]).eigenvalues",
        "np.fft.fft([True, False], 3)",
        "np.fft.fft(np.float16([1, 2]))",
        "np.fft.fft([], 2)",
        "np.fft.irfft([1, 2j, 3], 5, out=np.zeros(5))",
        "np.fft.fftshift([[1, 2, 3], [4, 5, 6]], 1)",
    ],
)
def test_edge_cases_match_numpy(expression):
    assert_like_numpy(expression)


@pytest.mark.parametrize(
    "expression",
    [
        "np.linalg.inv([1, 2])",
        "np.linalg.inv([[[1, 0], [0, 1]], [[1, 2], [2, 4]]])",
        "np.linalg.solve([[1, 0], [0, 1]], [1, 2, 3])",
        "np.linalg.solve([[1, 0, 0], [0, 1, 0]], [1, 2])",
        "np.linalg.matrix_power([[0]], -1)",
        "np.linalg.matrix_power([[1]], 0.5)",
        "np.linalg.tensorinv([[1]], 0)",
        "np.linalg.tensorsolve([[1, 2]], [1])",
        "np.linalg.cholesky([[1, 2], [2, 1]])",
        "np.linalg.eig([[np.inf]])",
        "np.linalg.eigh([[1]], 'X')",
        "np.linalg.svd([[1, np.nan], [1, 1]])",
        "np.linalg.pinv([[1]], 0.1, rtol=0.1)",
        "np.linalg.lstsq([[1], [2]], [1])",
        "np.linalg.qr([[1]], 'thin')",
        "np.linalg.norm([1], 'fro')",
        "np.linalg.norm([[1]], 3)",
        "np.linalg.norm([[[1]]], 2)",
        "np.linalg.cond([[]])",
        "np.linalg.matrix_rank([[1]], 1, rtol=1)",
        "np.linalg.multi_dot([[1]])",
        "np.linalg.multi_dot([[1], [1], [1]])",
        "np.linalg.cross([1, 2], [1, 2])",
        "np.fft.fft([1], -1)",
        "np.fft.fft([])",
        "np.fft.fft([1], norm='none')",
        "np.fft.rfft([1j])",
        "np.fft.fft2([1, 2])",
        "np.fft.fftn([1], (1, 1), (0,))",
        "np.fft.fftfreq(2.5)",
    ],
)
def test_errors_match_numpy(expression):
    assert_raises_like_numpy(expression)


@pytest.mark.parametrize("f", [wnp.linalg.inv, wnp.linalg.cholesky, lambda a: wnp.linalg.solve(a, [1, 2])])
def test_a_failed_factorization_raises_under_every_transform(f):
    compiled = wg.jit(f)
    assert_same(compiled(REGULAR), f(REGULAR))
    for call in (compiled, wg.grad(lambda a: f(a).sum()), lambda a: wg.vmap(f)(np.stack([REGULAR, a]))):
        with pytest.raises(np.linalg.LinAlgError, match=r"Singular matrix|not positive definite"):
            call(SINGULAR)


def test_compiled_eigvals_has_the_dtype_of_each_call():
    compiled = wg.jit(wnp.linalg.eigvals)
    for a in (REGULAR, ROTATION, SINGULAR):
        assert_same(compiled(a), np.linalg.eigvals(a))


@pytest.mark.parametrize("transform", [wg.vmap, lambda f: wg.jit(wg.vmap(f))])
def test_mapped_eigvals_is_real_only_if_every_example_is(transform):
    mapped = transform(wnp.linalg.eigvals)
    for stack in (np.stack([REGULAR, SINGULAR]), np.stack([REGULAR, ROTATION])):
        assert_same(mapped(stack), np.linalg.eigvals(stack))


def test_eigvals_is_complex_where_the_values_cannot_be_read():
    stack = np.stack([REGULAR, SINGULAR])
    compiled = wg.jit(wnp.linalg.eigvals)
    _, scanned = wg.scan(lambda carry, a: (carry, compiled(a)), 0, stack)
    for values in (scanned, wg.vmap(compiled)(stack)):
        assert_same(values, np.linalg.eigvals(stack).astype(complex))
    assert_same(compiled(REGULAR), np.linalg.eigvals(REGULAR))


def test_results_do_not_alias_their_arguments():
    a = wnp.array(REGULAR)
    for result in (wnp.linalg.matrix_power(a, 0), wnp.fft.fftshift(a, ()), wnp.linalg.eig(a).eigenvectors):
        result[0, 0] = 9
        assert result[1, 1] != 9
    assert_same(a, REGULAR)


def test_the_raw_mode_of_qr_raises_by_name():
    with pytest.raises(ValueError, match="raw"):
        wnp.linalg.qr(REGULAR, "raw")
