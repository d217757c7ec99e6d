"""Rows for the functions that reshape, join, split and pad arrays, and for diagonals and triangles."""

from tests.support.numpy_rows import NumPyRow

DTYPES = ("float64", "int8", "bool")
SCALAR, VECTOR, MATRIX, CUBE = [[()]], [[(4,)], [(0,)]], [[(3, 4)], [(0, 2)]], [[(2, 3, 4)]]
ANY = MATRIX + VECTOR + SCALAR + CUBE
PADDED = [[(3, 4)], [(1, 2)]]
PAD_MODES = ["constant", "edge", "wrap", "reflect", "symmetric", "linear_ramp", "maximum", "minimum", "mean", "median"]
PAIRS = [[(2, 3), (2, 3)], [(3,), (3,)], [(), ()], [(0, 2), (0, 2)]]
WITHOUT_ROWS = ["shape", "ndim", "size", "broadcast_shapes", "shares_memory", "may_share_memory"]


def row(name, cases, *args, dtypes=DTYPES, **kwargs):
    """Return a row that passes these arguments after the array."""
    label = " ".join([name, *[getattr(x, "__name__", str(x)) for x in args], *kwargs])
    return NumPyRow(label, lambda np, x: getattr(np, name)(x, *args, **kwargs), cases, dtypes)


def joining_row(name, cases=PAIRS, **kwargs):
    return NumPyRow(f"{name} {kwargs}", lambda np, *xs: getattr(np, name)(xs, **kwargs), cases, DTYPES)


def filled_diagonal(np, x, values):
    x = x.copy()
    np.fill_diagonal(x, values, wrap=True)
    return x


def mirror_ends(vector, widths, axis, options):
    vector[: widths[0]] = vector[-widths[1] - 1] * options["scale"]


def windows(np, x):
    return np.lib.stride_tricks.sliding_window_view(x, (2, 2, 1), (1, -1, 0))


def position(np, x):
    """Return an index that depends on the values, and so is traced under `jit` and batched under `vmap`."""
    return x[0].argmax() - 2


ROWS = [
    *[row(name, ANY) for name in ["ravel", "squeeze", "transpose", "flip", "diagflat"]],
    *[row(f"atleast_{count}d", ANY) for count in (1, 2, 3)],
    *[row(name, MATRIX + CUBE) for name in ["matrix_transpose", "fliplr", "flipud", "diagonal", "trace"]],
    *[row("rot90", CUBE, turns, (2, 0)) for turns in range(-1, 3)],
    row("reshape", CUBE, (4, -1)),
    row("reshape", CUBE, (4, -1), order="F"),
    row("ravel", CUBE, "F"),
    row("squeeze", [[(1, 3, 1)], [()]], -1),
    row("expand_dims", ANY, (0, -1)),
    row("permute_dims", CUBE, (1, -1, 0)),
    row("swapaxes", CUBE, 0, -1),
    row("moveaxis", CUBE, (0, 1), (-1, 0)),
    row("rollaxis", CUBE, 0, 3),
    row("rollaxis", CUBE, -1, -2),
    row("broadcast_to", [[(3, 1)], [()]], (2, 3, 4)),
    NumPyRow("broadcast_arrays", lambda np, x, y: np.broadcast_arrays(x, y, 2.0), [[(3, 1), (3, 2)]], DTYPES),
    row("flip", CUBE, (0, -1)),
    row("roll", ANY, 5),
    row("roll", MATRIX, (1, -2, 7), (0, 1, 0)),
    NumPyRow("roll by a traced shift", lambda np, x: np.roll(x, position(np, x), (0, 1)), MATRIX[:1], DTYPES),
    row("resize", ANY, (3, 5)),
    row("tile", ANY, (2, 1, 2)),
    row("repeat", ANY, 2),
    row("repeat", MATRIX[:1], [2, 0, 1], 0),
    NumPyRow("trim_zeros", lambda np, x: np.trim_zeros(x * (x > 0)), [[(9,)], [(0,)]], DTYPES, has_fixed_size=False),
    NumPyRow("lib.stride_tricks.sliding_window_view", windows, MATRIX[:1], DTYPES),
    *[joining_row(name) for name in ["stack", "vstack", "hstack", "dstack", "column_stack"]],
    joining_row("concatenate", PAIRS[:2], axis=-1),
    joining_row("concat", axis=None, dtype="complex128"),
    joining_row("stack", axis=-1),
    NumPyRow("block", lambda np, x, y: np.block([[x, x], [y, 1, y, 2]]), [[(2, 3), (2,)]], DTYPES),
    NumPyRow("append", lambda np, x, y: np.append(x, y), [*PAIRS, [(2, 3), ()]], DTYPES),
    NumPyRow("insert", lambda np, x, y: np.insert(x, -1, y, 1), [[(3, 4), (3,)], [(3, 4), (2, 3)]], DTYPES),
    NumPyRow("insert many", lambda np, x, y: np.insert(x, [4, 1, -3], y, 1), [[(2, 4), (3,)], [(2, 4), ()]], DTYPES),
    NumPyRow("insert at a traced index", lambda np, x: np.insert(x, position(np, x), 1, 0), MATRIX[:1], DTYPES),
    *[row("delete", MATRIX[:1], index, 1) for index in (-1, [0, 2, 0], slice(1, None, 2), [True, False, True, False])],
    NumPyRow("delete at a traced index", lambda np, x: np.delete(x, position(np, x), 0), MATRIX[:1], DTYPES),
    *[row(name, [[(2, 4, 2)]], 2) for name in ["split", "hsplit", "vsplit", "dsplit"]],
    row("split", VECTOR, [3, 1, -1, 9]),
    row("array_split", MATRIX, 3, -1),
    row("unstack", MATRIX + VECTOR[:1], axis=-1),
    *[row("pad", PADDED, [(1, 0), (2, 9)], mode) for mode in PAD_MODES],
    *[row("pad", PADDED, (7, 2), mode, reflect_type="odd") for mode in ("reflect", "symmetric")],
    *[row("pad", PADDED, 1, mode, stat_length=[(1, 2), (9, 3)]) for mode in ("maximum", "mean", "median")],
    row("pad", PADDED, (1, 2), mirror_ends, scale=2, dtypes=DTYPES[:2]),
    NumPyRow("pad with values", lambda np, x, y: np.pad(x, 1, constant_values=y), [[(2, 3), (2, 2)]], DTYPES),
    NumPyRow("pad with ends", lambda np, x, y: np.pad(x, 2, "linear_ramp", end_values=y), [[(2, 3), (2,)]], DTYPES),
    *[row("diag", VECTOR + MATRIX, k) for k in (0, -1, 5)],
    row("diagonal", CUBE, 1, 2, 0),
    row("trace", CUBE, -1, -1, 1, "complex128"),
    NumPyRow("tri", lambda np: [np.tri(3), np.tri(2, 4, 1, int), np.tri(0, dtype=bool)], [[]], DTYPES[:1]),
    row("tril", CUBE + MATRIX + VECTOR, -1),
    row("triu", CUBE + MATRIX + VECTOR, 1),
    row("vander", VECTOR, dtypes=(*DTYPES, "float32", "complex128")),
    *[row("vander", VECTOR, columns, True) for columns in (0, 1, 3)],
    NumPyRow("fill_diagonal", filled_diagonal, [[(7, 2), (3,)], [(2, 4), (5,)], [(2, 2, 2), ()], [(0, 0), ()]], DTYPES),
]
