"""Each function that has a namesake in NumPy agrees with it on scalars, empty arrays, many axes and booleans.

Either both give the same values or both raise. The exceptions are listed here one by one.
"""

import inspect
import itertools
import warnings

import numpy as np
import pytest

import wengert as wg
from tests.support.public_api import public_objects


def ramp(*shape):
    """Return a float32 array whose elements all differ, so that a wrong order of elements shows."""
    return np.linspace(0.9, 0.2, np.prod(shape, dtype=int), dtype=np.float32).reshape(shape)


ARRAYS = {
    "no axes": ramp(),
    "one axis": ramp(3),
    "five axes": ramp(1, 2, 1, 2, 1),
    "empty": ramp(0),
    "no rows": ramp(0, 3),
    "no columns": ramp(3, 0),
    "bools": np.eye(3, dtype=bool),
    "integers": np.array([[4, 1, 0], [1, 3, 1], [0, 1, 2]], np.int32),
}

# How to call the functions that need more than arrays. The others get one array for each required parameter.
CALLS = {
    "arange": lambda f, x: f(x.size),
    "astype": lambda f, x: f(x, np.float64),
    "broadcast_arrays": lambda f, x, y: f(x, y),
    "broadcast_shapes": lambda f, x, y: f(x.shape, y.shape),
    "broadcast_to": lambda f, x, y: f(x, y.shape),
    "concat": lambda f, x, y: f([x, y]),
    "einsum": lambda f, x, y: f("...i,...i->...", x, y),
    "empty": lambda f, x: f(x.shape).shape,
    "empty_like": lambda f, x: f(x).shape,
    "expand_dims": lambda f, x: f(x, axis=-1),
    "eye": lambda f, x: f(x.size),
    "fft.fftfreq": lambda f, x: f(x.size),
    "fft.rfftfreq": lambda f, x: f(x.size),
    "full": lambda f, x, y: f(x.shape, y),
    "full_like": lambda f, x: f(x, 1),
    "interp": lambda f, x: f(x, [0.0, 1.0], [2.0, 5.0]),
    "linalg.matrix_power": lambda f, x: f(x, 2),
    "linspace": lambda f, x: f(0, 1, x.size),
    "meshgrid": lambda f, x, y: f(x, y),
    "moveaxis": lambda f, x: f(x, 0, -1),
    "ones": lambda f, x: f(x.shape),
    "pad": lambda f, x: f(x, 1),
    "permute_dims": lambda f, x: f(x, tuple(reversed(range(x.ndim)))),
    "quantile": lambda f, x: f(x, 0.3),
    "repeat": lambda f, x: f(x, 2),
    "reshape": lambda f, x: f(x, (1, -1)),
    "roll": lambda f, x: f(x, 1),
    "split": lambda f, x: f(x, 3),
    "stack": lambda f, x, y: f([x, y]),
    "take": lambda f, x: f(x, np.array([0, 0]), axis=0),
    "take_along_axis": lambda f, x: f(x, np.zeros(x.shape, int), axis=-1),
    "tile": lambda f, x: f(x, (2, 1)),
    "unique_values": lambda f, x: np.sort(f(x)),  # NumPy promises no order
    "where": lambda f, x, y: f(x > 0.5, x, y),
    "zeros": lambda f, x: f(x.shape),
}
TAKE_NO_ARRAY = {"__array_namespace_info__", "can_cast", "finfo", "iinfo", "isdtype", "load"}
DIFFER_ON_PURPOSE = {"linalg.lstsq", "reciprocal", "result_type", "save"}

# The arguments for which NumPy has an answer and wengert raises, as the Array API standard allows.
TWO_BOOLS = [("bools", "bools")]
ONLY_WENGERT_RAISES = {
    "argsort": [("no axes",)],
    "bitwise_left_shift": TWO_BOOLS,
    "bitwise_right_shift": TWO_BOOLS,
    "floor_divide": TWO_BOOLS,
    "linalg.matrix_rank": [("no axes",), ("one axis",), ("empty",)],
    "pow": TWO_BOOLS,
    "remainder": TWO_BOOLS,
    "square": [("bools",)],
    "take": [("no axes",)],
    "tril": [("one axis",), ("empty",)],
    "triu": [("one axis",), ("empty",)],
}
# The arguments for which wengert has an answer and NumPy raises.
ONLY_NUMPY_RAISES = {
    "clip": [("bools",)],
    "fft.fftshift": [("no axes",)],
    "fft.ifftshift": [("no axes",)],
    "positive": [("bools",)],
    "quantile": [("empty",), ("no rows",), ("no columns",), ("bools",)],
}


def numpy_namesake(name):
    module, _, last = name.rpartition(".")
    return getattr({"": np, "linalg": np.linalg, "fft": np.fft}.get(module), last, None)


FUNCTIONS = {
    name: f
    for name, f in public_objects()
    if callable(f) and numpy_namesake(name) and name not in TAKE_NO_ARRAY | DIFFER_ON_PURPOSE
}


def count_arrays(name):
    if name in CALLS:
        return len(inspect.signature(CALLS[name]).parameters) - 1
    return sum(x.default is x.empty for x in inspect.signature(FUNCTIONS[name]).parameters.values())


def call_or_error(name, f, arrays):
    try:
        return CALLS[name](f, *arrays) if name in CALLS else f(*arrays)
    except (TypeError, ValueError, IndexError, ZeroDivisionError) as error:
        return error


@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_and_errors_match_numpy(name):
    only_wengert_raises, only_numpy_raises, compared = {}, {}, 0
    for labels in itertools.product(ARRAYS, repeat=count_arrays(name)):
        actual = call_or_error(name, FUNCTIONS[name], [wg.tensor(ARRAYS[label]) for label in labels])
        with warnings.catch_warnings(action="ignore"):
            expected = call_or_error(name, numpy_namesake(name), [ARRAYS[label] for label in labels])
        match isinstance(actual, Exception), isinstance(expected, Exception):
            case True, False:
                only_wengert_raises[labels] = actual
            case False, True:
                only_numpy_raises[labels] = expected
            case False, False:
                compared += 1
                for a, b in zip(wg.tree.leaves(actual), wg.tree.leaves(expected), strict=True):
                    assert np.shape(a) == np.shape(b), labels
                    # NumPy computes functions of booleans in float16, hence the tolerance.
                    np.testing.assert_allclose(np.asarray(a) + 0, b + 0, rtol=2e-3, atol=1e-5, err_msg=str(labels))
    assert list(only_wengert_raises) == ONLY_WENGERT_RAISES.get(name, []), only_wengert_raises
    assert list(only_numpy_raises) == ONLY_NUMPY_RAISES.get(name, []), only_numpy_raises
    assert compared > 0
