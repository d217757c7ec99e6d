"""Rows for the functions that select, overwrite, sort, search and compare elements."""

from tests.support.numpy_rows import USUAL, NumPyRow

ALL = (*USUAL, "complex128")
MATRIX = [[(3, 4)], [(0, 3)]]
ANY_SHAPE = [*MATRIX, [()]]
PAIR = [[(3, 4), (4,)]]
SETS = [[(2, 3), (4,)], [(0,), (2,)], [(), (0,)]]


def ints(x):
    """Return integers from -3 to 3 that depend on `x`, so that they are traced with it."""
    return x.real.astype("int64")


def written(name, arguments, **options):
    def call(np, x, y):
        target = x.copy()
        assert getattr(np, name)(target, *arguments(x, y), **options) is None
        return target

    return call


def sized_by_values(name, call, cases):
    return NumPyRow(name, call, cases, ALL, has_fixed_size=False)


def kth_and_smallest(np, x):
    taken = np.take_along_axis(x, np.argpartition(x, 2), 1)
    return taken[:, 2], np.sort(taken[:, :2])


ROWS = [
    NumPyRow("where", lambda np, x, y: [np.where(x.real > 0, x, y), np.where(x, 0.1, y)], [*PAIR, [(), ()]], ALL),
    NumPyRow("select", lambda np, x, y: np.select([x > 1, y > 0, x < -1], [x, y, 2], 0.5), [*PAIR, [(), ()]]),
    NumPyRow("choose", lambda np, x, y: np.choose(abs(ints(x)), [x, y, 1]), [*PAIR, [(), ()]], ALL),
    NumPyRow("choose wrap", lambda np, x, y: np.choose(ints(y), x, mode="wrap"), PAIR),
    NumPyRow("take", lambda np, x, y: [np.take(x, ints(y)), np.take(x, ints(y), 1), np.take(x, 1, -2)], PAIR, ALL),
    NumPyRow("take modes", lambda np, x, y: [np.take(x, 3 * ints(y), 0, mode=m) for m in ("wrap", "clip")], PAIR),
    NumPyRow("take_along_axis", lambda np, x, y: np.take_along_axis(x, ints(y)[None], 1), PAIR, ALL),
    NumPyRow("put", written("put", lambda x, y: (5 * ints(x[0]), y[:3])), PAIR, ALL),
    NumPyRow("put clip", written("put", lambda x, y: (9 * ints(y), y), mode="clip"), PAIR),
    NumPyRow("put_along_axis", written("put_along_axis", lambda x, y: (ints(x[:, :2]), y[:2], 1)), PAIR, ALL),
    NumPyRow("putmask", written("putmask", lambda x, y: (x.real > 0, y)), [[(3, 4), (5,)], [(), (2,)]], ALL),
    NumPyRow("place", written("place", lambda x, y: (x.real > 0, y)), [[(3, 4), (2,)], [(0,), (2,)]], ALL),
    NumPyRow("copyto", written("copyto", lambda x, y: (y, "no", x.real > 0)), [*PAIR, [(), (1,)]], ALL),
    sized_by_values("where with one argument", lambda np, x: np.where(ints(x)), MATRIX),
    sized_by_values("compress", lambda np, x, y: np.compress(ints(y), x, 1), PAIR),
    sized_by_values("extract", lambda np, x: np.extract(ints(x), x), ANY_SHAPE),
    sized_by_values("nonzero", lambda np, x: np.nonzero(x), MATRIX),
    sized_by_values("flatnonzero", lambda np, x: np.flatnonzero(x), ANY_SHAPE),
    sized_by_values("argwhere", lambda np, x: np.argwhere(x), ANY_SHAPE),
    NumPyRow("count_nonzero", lambda np, x: np.count_nonzero(ints(x), -1, keepdims=True), MATRIX),
    NumPyRow(
        "ravel_multi_index",
        lambda np, x, y: np.ravel_multi_index((ints(x), ints(y)), (2, 5), ("clip", "wrap"), "F"),
        [*PAIR, [(), ()]],
    ),
    NumPyRow("unravel_index", lambda np, x: [np.unravel_index(5 * ints(x) + 12, (2, 3, 4), o) for o in "CF"], MATRIX),
    NumPyRow("sort", lambda np, x: [np.sort(x), np.sort(x, 0), np.sort(x, None)], MATRIX, ALL),
    NumPyRow("argsort", lambda np, x: [np.argsort(x, axis, stable=True) for axis in (0, None)], ANY_SHAPE, ALL),
    NumPyRow("lexsort", lambda np, x: [np.lexsort((x, ints(x) // 2), 0), np.lexsort(ints(x))], MATRIX[:1], ALL),
    NumPyRow("sort_complex", lambda np, x: np.sort_complex(x), MATRIX, ALL),
    NumPyRow("partition", lambda np, x: np.partition(x, (0, -1), 0), MATRIX[:1], ALL),
    NumPyRow("argpartition", kth_and_smallest, MATRIX[:1], ALL),
    NumPyRow(
        "searchsorted",
        lambda np, x, y: [np.searchsorted(np.sort(y), x), np.searchsorted(y, x, "right", np.argsort(y))],
        SETS[:2],
        ALL,
    ),
    NumPyRow("digitize", lambda np, x, y: [np.digitize(x, np.sort(y)), np.digitize(x, np.sort(y)[::-1], True)], PAIR),
    NumPyRow("isin", lambda np, x, y: [np.isin(ints(x), ints(y)), np.isin(x, y, invert=True)], SETS, ALL),
    sized_by_values("unique", lambda np, x: [np.unique(x), np.unique(x, True, True, True)], ANY_SHAPE),
    sized_by_values("unique axis", lambda np, x: np.unique(x, True, True, True, axis=1), [[(2, 6)], [(2, 0, 2)]]),
    sized_by_values("unique_all", lambda np, x: list(np.unique_all(x)), ANY_SHAPE),
    sized_by_values("unique_counts", lambda np, x: list(np.unique_counts(x)), ANY_SHAPE),
    sized_by_values("unique_inverse", lambda np, x: list(np.unique_inverse(x)), ANY_SHAPE),
    sized_by_values("unique_values", lambda np, x: np.sort(np.unique_values(x)), ANY_SHAPE),
    sized_by_values("intersect1d", lambda np, x: [np.intersect1d(x, x[1:], False, i) for i in (0, 1)], MATRIX),
    sized_by_values("union1d", lambda np, x, y: np.union1d(x, y), SETS),
    sized_by_values("setdiff1d", lambda np, x: np.setdiff1d(x, x[1:]), MATRIX),
    sized_by_values("setxor1d", lambda np, x, y: np.setxor1d(x, y), SETS),
]
