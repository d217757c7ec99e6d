"""Rows for the ufuncs that `wg` lacks."""

from tests.support.numpy_rows import NUMERIC, NumPyRow
from tests.support.numpy_rows.elementwise import BINARY, BITS, UNARY, method_rows, ufunc_rows

ROWS = [
    *ufunc_rows("cbrt exp2 fabs deg2rad radians rad2deg degrees modf frexp", UNARY, domain=(1, 9)),
    *ufunc_rows("fmod divmod heaviside logaddexp2 fmax fmin", BINARY),
    *ufunc_rows("reciprocal", UNARY, NUMERIC, (1, 3)),
    *ufunc_rows("float_power", BINARY, domain=(0.2, 3)),
    *ufunc_rows("gcd lcm", BINARY, BITS, (-99, 99)),
    *ufunc_rows("bitwise_count", UNARY, (*BITS, "bool"), (-99, 99)),
    NumPyRow("spacing", lambda np, x: np.spacing(x), UNARY, is_smooth=False),
    NumPyRow("ldexp", lambda np, x: np.ldexp(x, [-2, 0, 1]), [[(2, 3)], [()]], NUMERIC),
    *method_rows("fmax"),
]
