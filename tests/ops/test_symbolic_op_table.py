"""Every row of the op table under `jit(dynamic=True)`: one trace serves other sizes, and matches eager code."""

import contextlib
import re

import pytest

import wengert as wg
from tests.support.assertions import assert_same
from tests.support.heavy import sample_cases
from tests.support.jit import count_calls
from tests.support.op_cases import is_differentiable, random_arguments
from tests.support.op_table import ROWS, UNARY
from wengert.core.sizes.polynomials import SymbolValues

# These rows return one tensor for each position along an axis, so Python needs the length of that axis.
MUST_PIN = {"unstack", "split"}
# These rows have two traces, because they ask which of two sizes is larger: to find the shorter vector or the shorter
# side of a matrix, or to choose between cropping and padding.
COMPARE_SIZES = {"convolve valid", "matrix_rank", "irfft 12 forward", "hfft 12 forward"}
COMPARE_SIZES |= {"fftn", "ifftn", "rfftn", "irfftn"}
# The convolutions, the pooling layers and the recurrent cells compile themselves, and have tests of their own.
SYMBOLIC_ROWS = [row for row in ROWS if not re.match(r"conv(\dd|_transpose)|\w+_pool|\w+_cell", row.name)]


def representative_rows():
    """Return the first row of each function. The elementwise functions share their code, so one stands for all."""
    rows = {}
    for row in SYMBOLIC_ROWS:
        function = row.name.split()[0]
        is_activation = row.needs_torch and row.cases is UNARY
        is_elementwise = row.pointwise or is_activation or function in wg.special.__all__
        if function not in MUST_PIN:
            rows.setdefault("elementwise" if is_elementwise else function, row)
    return list(rows.values())


def with_derivatives(row):
    """Return a function that computes the row's value, its vjp and its jvp."""
    is_differentiated = is_differentiable(row)

    def compute(*args):
        if not is_differentiated:
            return row.ours(*args)
        y, pullback = wg.vjp(row.ours, *args)
        return y, pullback(y), wg.jvp(row.ours, args, args)[1]

    return compute


def arguments(row, shapes):
    return list(map(wg.asarray, random_arguments(row, shapes, "float64" if "float64" in row.dtypes else row.dtypes[0])))


def larger_shapes(row):
    """Return the variations of the row's first case that eager code accepts. Each keeps the order of the sizes."""
    shapes = row.cases[0]
    variations = []
    for least in sorted({size for shape in shapes for size in shape if size > 1}):
        for growth in (5, 6):  # Some rows need an even size.
            larger = [tuple(size + growth * (size >= least) for size in shape) for shape in shapes]
            with contextlib.suppress(ValueError, IndexError):
                row.ours(*arguments(row, larger))
                variations.append(larger)
                break
    return variations


class TracedError(BaseException):
    """Ends a call of `jit` before it compiles anything."""


def failed_guards(row, f, args, other_shapes):
    """Trace `f` on `args`, and describe the guards that do not hold for each of `other_shapes`."""
    sizes = []

    def trace(*xs):
        sizes.extend(size for x in xs for size in x.shape)
        f(*xs)
        raise TracedError

    counted = count_calls(trace)
    with pytest.raises(TracedError):
        wg.jit(counted, dynamic=True)(*args)
    assert len(counted.calls) == 1, "the trace raised, and was repeated with static sizes"
    failures = []
    for shapes in other_shapes:
        pairs = zip(sizes, [size for shape in shapes for size in shape], strict=True)
        values = SymbolValues({next(iter(size.symbols)): value for size, value in pairs if type(size) is not int})
        guards = next(iter(values)).scope.guards.values()
        failures += [guard for guard in guards if not guard.holds(values)]
    return [guard.describe() for guard in failures if guard.kind != "is nonnegative" or row.name not in COMPARE_SIZES]


@pytest.mark.parametrize("row", sample_cases(SYMBOLIC_ROWS, every=4), ids=lambda row: row.name)
def test_one_trace_serves_larger_sizes(row):
    failures = failed_guards(row, with_derivatives(row), arguments(row, row.cases[0]), larger_shapes(row))
    assert bool(failures) == (row.name in MUST_PIN), failures


@pytest.mark.heavy
@pytest.mark.parametrize("row", representative_rows(), ids=lambda row: row.name)
def test_one_trace_serves_larger_batches(row):
    batches = [wg.stack([x, x]) for x in arguments(row, row.cases[0])]
    other_shapes = [[(7, *shape) for shape in shapes] for shapes in [row.cases[0], *larger_shapes(row)]]
    assert not failed_guards(row, wg.vmap(with_derivatives(row)), batches, other_shapes)


@pytest.mark.heavy
@pytest.mark.parametrize("row", representative_rows(), ids=lambda row: row.name)
def test_dynamic_code_matches_eager(row):
    f = with_derivatives(row)
    compiled = wg.jit(f, dynamic=True)
    for shapes in [row.cases[0], *larger_shapes(row)]:
        args = arguments(row, shapes)
        assert_same(compiled(*args), f(*args), 1e-8)
