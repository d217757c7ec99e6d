"""The types of `wengert.numpy` stand in for NumPy's, and the questions about dtypes get NumPy's answers."""

import pickle

import numpy as np
import pytest

import wengert as wg
import wengert.numpy as wnp
from wengert.numpy.scalar_types import NumberType

NAMES = [name for name in wnp.__all__ if isinstance(getattr(wnp, name), NumberType)]


def test_each_scalar_type_is_a_dtype_a_class_and_a_conversion():
    assert len(NAMES) > 30
    for name in NAMES:
        ours, dtype = getattr(wnp, name), np.dtype(getattr(np, name))
        assert ours == dtype == ours
        assert (ours != dtype, dtype != ours, ours == wnp.bfloat16) == (False, False, False)
        assert np.zeros(1, ours).dtype == wg.zeros(1, ours).dtype == ours([1]).dtype == ours().dtype == dtype
        assert type(np.zeros(1, ours)[0]) is type(np.zeros(1, dtype.name)[0])
        assert ours is pickle.loads(pickle.dumps(ours))
        assert np.dtype(dtype.name).type in {ours}
        assert isinstance(ours(1), ours)
        assert isinstance(np.dtype(dtype.name).type(1), ours)
        assert not isinstance(ours([1]), ours)


@pytest.mark.parametrize(
    "question",
    [
        lambda np: [isinstance(x, np.ndarray) for x in (np.ones(2), np.array(1), np.ones(2)[0], 1.0, [1])],
        lambda np: [isinstance(np.float32(1), t) for t in (np.float32, np.float64, np.floating, np.integer, float)],
        lambda np: [isinstance(x, np.float64) for x in (1.0, np.ones(1)[0], np.array(1.0))],
        lambda np: [issubclass(np.float64, t) for t in (np.float64, np.floating, np.generic, np.int8, float)],
        lambda np: issubclass(np.ones(1).dtype.type, np.float64),
        lambda np: (np.float64 == float, np.float64 == np.double, np.dtype(np.int8).type == np.int8),  # noqa: E721
        lambda np: type(np.ones(2)) == np.ndarray,  # noqa: E721
        lambda np: (np.ndarray((2, 3), int).shape, np.ndarray(2).dtype, np.ndarray.tolist(np.ones(1))),
        lambda np: np.ndarray((2,), int, np.array([1, 2, 3]), offset=8).tolist(),
        lambda np: [
            x.item() for x in (np.float64("1.5"), np.int32(2.7), np.bool_(2), np.complex128(1, 2), np.int8("7"))
        ],
        lambda np: {np.int64(2): 1}[2],
        lambda np: [np.finfo(x).eps for x in (float, np.float32, np.complex64, "f2", 1.0, np.float32(1))],
        lambda np: (np.iinfo(np.int8).min, np.iinfo(int).max, np.iinfo(np.int16(1)).bits),
        lambda np: [np.can_cast(x, np.float32) for x in (np.int16, "i8", np.ones(1), np.int8(1))],
        lambda np: np.can_cast(float, np.float32, "same_kind"),
        lambda np: [np.result_type(np.ones(1, np.float32), x) for x in (1.0, 1j, int, np.float64(1), "i2", True)],
        lambda np: (np.result_type(1, 2.0), np.promote_types(np.int8, "u1"), np.promote_types("i4", "S8")),
        lambda np: [
            np.issubdtype(x, np.floating) for x in (np.float32, float, np.dtype(int), np.floating, np.number, "U")
        ],
        lambda np: [np.issubdtype(np.ones(1).dtype, x) for x in (np.float64, np.float32, float, np.inexact)],
        lambda np: [np.isdtype(np.float32, x) for x in ("real floating", np.float32, (np.int8, "integral"))],
        lambda np: [np.min_scalar_type(x) for x in (10, -260, 3.1, np.int64(3), np.arange(2), [1.0])],
        lambda np: [np.isscalar(x) for x in (1, "a", np.float64(1), np.array(1), [1], np.ones(2).sum(), None)],
        lambda np: [np.iterable(x) for x in (1, "a", np.float64(1), np.array(1), [1], np.ones(2))],
        lambda np: [(np.iscomplexobj(x), np.isrealobj(x)) for x in (1, 1j, [1, np.complex64(1)], np.ones(1), "a", [])],
        lambda np: (np.pi, np.e, np.euler_gamma, np.inf, np.newaxis, np.True_, np.exceptions.AxisError),
    ],
)
def test_a_question_gets_numpy_s_answer(question):
    assert question(wnp) == question(np)


def test_ndarray_covers_all_arrays_and_serves_in_annotations():
    assert all(isinstance(x, wnp.ndarray | None) for x in (np.ones(1), wg.ones(()), wg.Variable([1.0]), None))
    assert wnp.ndarray[tuple[int], wnp.dtype[wnp.float64]].__origin__ is wnp.ndarray
    assert wnp.typing.NDArray[wnp.float64]


def test_a_traced_argument_keeps_its_kind():
    def kinds(*args):
        return [(isinstance(x, wnp.ndarray), isinstance(x, wnp.float64), wnp.isscalar(x)) for x in args]

    args = (1.5, np.float64(1), np.ones(2), wnp.float64(1), wnp.ones(2))
    seen = []
    wg.jit(lambda *args: seen.extend(kinds(*args)))(*args)
    assert seen == kinds(*args)


def test_bfloat16_is_a_float():
    x = wnp.bfloat16([1.5])
    assert x.dtype == wnp.bfloat16 == wg.bfloat16 == wnp.result_type(x, 1.0)
    assert wnp.issubdtype(x.dtype, wnp.floating)
    assert wnp.isdtype(wnp.bfloat16, "real floating")
    assert wnp.finfo(wnp.bfloat16).eps == 2**-7
    assert wnp.promote_types(wnp.bfloat16, wnp.float16) == wnp.float32
