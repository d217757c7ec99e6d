"""Rows for the ufuncs that `wg` has too, and for the options and methods of all ufuncs."""

from tests.support.numpy_rows import NUMERIC, USUAL, NumPyRow

UNARY = [[(2, 3)], [()], [(0, 3)]]
BINARY = [[(2, 3), (3,)], [(), ()]]
CUBE = [[(2, 3, 4)], [(1, 1, 1)]]
BITS = ("int64", "int8", "uint16")
WITHOUT_ROWS = ["ufunc"]


def ufunc_rows(names, cases, dtypes=USUAL, domain=(-3, 3)):
    for name in names.split():
        yield NumPyRow(name, lambda np, *args, name=name: getattr(np, name)(*args), cases, dtypes, domain)


def method_rows(name, dtypes=NUMERIC, domain=(-3, 3)):
    def updated_at(np, x, y):
        x = x.copy()
        getattr(np, name).at(x, ([0, 1, 0, 0], [2, 0, 2, -1]), y)
        return x

    def masked(np, x):
        return getattr(np, name).reduce(x, 2, keepdims=True, initial=1, where=[True, False, True, True])

    yield NumPyRow(f"{name} reduce", lambda np, x: getattr(np, name).reduce(x, 1), CUBE, dtypes, domain)
    yield NumPyRow(f"{name} masked reduce", masked, CUBE[:1], dtypes, domain)
    yield NumPyRow(f"{name} accumulate", lambda np, x: getattr(np, name).accumulate(x, -1), CUBE, dtypes, domain)
    yield NumPyRow(
        f"{name} reduceat", lambda np, x: getattr(np, name).reduceat(x, [0, 3, 1], 2), CUBE[:1], dtypes, domain
    )
    yield NumPyRow(f"{name} outer", lambda np, x, y: getattr(np, name).outer(x, y), BINARY, dtypes, domain)
    yield NumPyRow(f"{name} at", updated_at, [[(2, 3), (4,)], [(2, 3), ()]], dtypes, domain)


def with_out(np, x, y):
    out = x.copy()
    assert np.multiply(x, y, out=out, where=y > 0) is out
    return out


ROWS = [
    *ufunc_rows("abs absolute exp expm1 sin cos atan arctan sinh cosh tanh asinh arcsinh conj conjugate", UNARY),
    *ufunc_rows("square floor ceil trunc rint isnan isinf isfinite signbit logical_not", UNARY),
    *ufunc_rows("negative positive sign", UNARY, NUMERIC),
    *ufunc_rows("sqrt log log1p log2 log10 acosh arccosh", UNARY, domain=(1.2, 3)),
    *ufunc_rows("tan asin arcsin acos arccos atanh arctanh", UNARY, domain=(-0.9, 0.9)),
    *ufunc_rows("invert bitwise_not bitwise_invert", UNARY, (*BITS, "bool")),
    *ufunc_rows("add multiply divide true_divide floor_divide remainder mod maximum minimum", BINARY),
    *ufunc_rows("atan2 arctan2 hypot copysign nextafter logaddexp logical_and logical_or logical_xor", BINARY),
    *ufunc_rows("equal not_equal less less_equal greater greater_equal", BINARY),
    *ufunc_rows("subtract", BINARY, NUMERIC),
    *ufunc_rows("pow power", BINARY, domain=(0.2, 3)),
    *ufunc_rows("bitwise_and bitwise_or bitwise_xor", BINARY, (*BITS, "bool")),
    *ufunc_rows("left_shift right_shift bitwise_left_shift bitwise_right_shift", BINARY, BITS, (0, 6)),
    *method_rows("add", USUAL),
    *method_rows("multiply"),
    *method_rows("subtract"),
    *method_rows("maximum", USUAL),
    *method_rows("logaddexp", ("float64", "float32")),
    *method_rows("divide", ("float64", "float32"), (0.5, 3)),
    *method_rows("logical_xor", ("bool",)),
    *method_rows("bitwise_and", BITS),
    NumPyRow("multiply with out and where", with_out, BINARY[:1]),
    NumPyRow("add with dtype", lambda np, x, y: np.add(x, y, dtype="complex128"), BINARY),
    NumPyRow("add with a list and a number", lambda np, x: [np.add(x, [0.1, 2, 3]), np.add(x, 0.1)], UNARY[:1]),
]
