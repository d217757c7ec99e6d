"""The array functions and layers as users call them with sizes: one dynamic trace matches eager code at every size."""

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_same
from tests.support.heavy import sample_cases
from tests.support.jit import count_calls


def normal(*shape):
    return wg.asarray(np.random.default_rng(shape).standard_normal(shape))


def written(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def labels(x):
    """Return a class for each row of `x`, computed from the data."""
    return wg.argmax(x, axis=1)


def batch_norm_step(x):
    mean, variance = wg.zeros(x.shape[1], x.dtype), wg.ones(x.shape[1], x.dtype)
    y = wg.nn.batch_norm(x, mean, variance, training=True)
    return wg.concat([y, mean[None], variance[None]])


def second_derivative_of_cumulative_prod(x):
    first = wg.grad(lambda x: wg.sin(wg.cumulative_prod(x, axis=0)).sum())
    return wg.jvp(first, (x,), (x,))[1] + first(x)


def tape_jacobian(x):
    with wg.GradientTape() as tape:
        tape.watch(x)
        y = x * x.sum()
    return tape.jacobian(y, x)


attend = wg.nn.scaled_dot_product_attention

# Each function takes a matrix, both of whose sizes are symbolic.
OF_SIZES = {
    "eye": lambda x: wg.eye(*x.shape, k=1) * x + wg.eye(x.shape[0], k=2 - x.shape[1]) @ x,
    "linspace": lambda x: wg.linspace(x[0], x[1], x.shape[0]) + wg.linspace(0, 1, x.shape[1], endpoint=False),
    "arange of whole floats": lambda x: wg.arange(0.0, x.shape[1]) * x,
    "arange of fractions": lambda x: wg.arange(0.25, x.shape[0], 0.3, wg.float64) * x[0, 0],
    "arange with a computed step": lambda x: wg.arange(0, 1, 1 / x.shape[0], wg.float64) * x[0, 0],
    "arange in steps of a size": lambda x: x.flatten()[wg.arange(0, x.size, x.shape[1])] * x[:, 0],
    "roll": lambda x: wg.roll(x, (x.shape[0] // 2, -7), (0, 1)) + wg.roll(x, 1) + wg.roll(x, labels(x)[0], 0),
    "triangles": lambda x: wg.tril(x, x.shape[1] - x.shape[0]) + wg.triu(x, 1),
    "tile": lambda x: wg.tile(x[0], (x.shape[0], 1)) * x,
    "repeat by a size": lambda x: wg.repeat(x[:1], x.shape[0], axis=0) * x,
    "repeat by a traced count": lambda x: wg.repeat(x, labels(x)[0], axis=0),
    "repeat by traced counts": lambda x: wg.repeat(x, labels(x), axis=0),
    **{
        f"pad by {mode}": lambda x, mode=mode: wg.pad(x, [(x.shape[1], 9), (0, x.shape[0] % 3)], mode)
        for mode in ("constant", "edge", "reflect", "symmetric", "wrap")
    },
    "pad by a traced width": lambda x: wg.pad(x, [(0, labels(x)[0]), (1, 0)]),
    "jacobians": lambda x: wg.jacfwd(wg.nn.softmax)(x[0]) + wg.jacrev(wg.sin)(x[1]) + tape_jacobian(x[0]),
    "cumulative_prod": second_derivative_of_cumulative_prod,
    "searchsorted": lambda x: wg.searchsorted(wg.sort(x[:, 0]), x, side="right") * x,
    "isin": lambda x: wg.isin(wg.round(x), wg.round(x[:, 0] + 1)) * x,
    "top_k": lambda x: wg.top_k(x, x.shape[0] // 2, axis=0).values,
    "one_hot": lambda x: wg.nn.one_hot(labels(x), x.shape[1]) * x,
    "segment_sum": lambda x: wg.segment_sum(x, labels(x), x.shape[1]) @ x.T,
    "segment_sum without a count": lambda x: wg.segment_sum(x, labels(x)),
    "einsum": lambda x: wg.einsum("ab,cb,cd,dd->ad", x, x, x, x.T @ x),
    "split": lambda x: wg.concat(wg.split(x, [x.shape[0] // 2])[::-1]) + wg.split(wg.concat([x, x]), 2)[1],
    "arithmetic on sizes": lambda x: x.sum() / x.size + x.shape[0] ** -0.5 * x / (x.size - x.shape[1]),
    "fftfreq": lambda x: wg.fft.fftfreq(x.shape[1]) * x + wg.fft.rfftfreq(x.shape[0]).sum(),
    "fft and back": lambda x: wg.fft.irfft(wg.fft.rfft(x, n=2 * x.shape[1]) ** 2)[:, : x.shape[1]] + x,
    "linear algebra": lambda x: wg.linalg.solve(x.T @ x + wg.eye(x.shape[1]), x.T) * wg.linalg.trace(x @ x.T),
    "cross_entropy": lambda x: wg.nn.cross_entropy(x, labels(-x), ignore_index=0, label_smoothing=0.1),
    "cross_entropy of probabilities": lambda x: wg.nn.cross_entropy(x, wg.nn.softmax(-x)),
    "binary_cross_entropy": lambda x: wg.nn.binary_cross_entropy_with_logits(x[:, 0], x[:, 1] > 0),
    "batch_norm": batch_norm_step,
    "embedding": lambda x: wg.nn.embedding(labels(x), x.T),
    "Flatten": lambda x: wg.nn.Flatten()(x[:, :, None] * x[:, None]),
    "causal attention": lambda x: attend(x[1:], x, x, causal=True),
    "masked attention": lambda x: attend(x, x, x, mask=x[:, 0] > 0),
    "nonzero": lambda x: x[wg.nonzero(x > 0)],
    "unique": lambda x: x.flatten()[(unique := wg.unique_all(wg.round(x))).indices] * unique.counts,
}

# Each function takes a matrix and a mask of its rows, which selects none, one, some or all of them.
OF_SELECTIONS = {
    "sum and mean": lambda x, mask: x[mask].sum(0) + wg.nan_to_num(x[mask].mean(0)),
    "write": lambda x, mask: written(x, mask, wg.sin(x)[mask]),
    "product": lambda x, mask: wg.einsum("ab,ac->bc", x[mask], x[mask]) + x[mask].T @ x[mask],
    "softmax": lambda x, mask: wg.nn.softmax(x[mask], axis=0) + wg.nn.log_softmax(x[mask]),
    "logsumexp": lambda x, mask: wg.exp(wg.logsumexp(x[mask], axis=0)),
    "norms": lambda x, mask: wg.nn.layer_norm(x[mask]) + wg.nn.rms_norm(x[mask]) + wg.linalg.norm(x[mask], axis=0),
    "attention": lambda x, mask: attend(x, x[mask], x[mask]) + attend(x, x[mask], x[mask], causal=True),
    "gather and scatter": lambda x, mask: wg.scatter_add(x, rows := wg.nonzero(mask)[0], wg.take(x, rows, 0)),
    "sort and search": lambda x, mask: wg.searchsorted(wg.sort(x[mask][:, 0]), x) * x,
    "cumulative_sum": lambda x, mask: wg.flip(wg.cumulative_sum(x[mask], axis=0)),
    "losses": lambda x, mask: wg.nn.cross_entropy(x[mask], labels(x)[mask], reduction="sum"),
}


def value_and_gradient(f):
    def compute(x, *rest):
        y, pullback = wg.vjp(lambda x: f(x, *rest), x)
        return y, pullback(wg.cos(y))

    return compute


def assert_matches_eager(f, calls):
    counted = count_calls(f)
    compiled = wg.jit(counted, dynamic=True)
    for args in calls:
        assert_same(compiled(*args), f(*args), 1e-6)
    assert len(counted.calls) == 1


@pytest.mark.parametrize("name", sample_cases(OF_SIZES, every=13))
def test_one_trace_serves_all_shapes(name):
    shapes = (3, 4), (2, 2), (5, 5), (19, 3), (8, 33)
    assert_matches_eager(value_and_gradient(OF_SIZES[name]), [[normal(*shape)] for shape in shapes])


@pytest.mark.parametrize("name", sample_cases(OF_SELECTIONS, every=11))
def test_one_trace_serves_all_counts(name):
    calls = [(normal(7, 4), wg.arange(7) * 3 % 7 < count) for count in (1, 0, 3, 7)]
    assert_matches_eager(value_and_gradient(OF_SELECTIONS[name]), calls)


def test_a_mask_that_is_computed_twice_is_counted_once():
    counts = []

    def double_positive(a):
        counts.extend([a[a > 0].shape[0], a[a > 0].shape[0], a[a > 1].shape[0], a[a[::-1] > 0].shape[0]])
        counts[:] = [type(count - counts[0]) is int for count in counts]
        return written(a, a > 0, a[a > 0] * 2)

    a = np.array([1.5, -2.0, 3.0])
    assert_same(wg.jit(double_positive, dynamic=True)(a), np.array([3.0, -2.0, 6.0]))
    assert counts == [True, True, False, False]


@pytest.mark.heavy
def test_slices_with_traced_bounds_are_clamped_as_in_numpy():
    def f(x, i):
        return x[i : i + 3], written(x, np.s_[i : i + 1], -1.0), x[:i:2], x[i::-1]

    compiled = wg.jit(f, dynamic=True)
    x = normal(6)
    for i in (2, 0, 3, 5, 6, 9, -1, -4, -7, -20):
        array = x.numpy().copy()
        array[i : i + 1] = -1
        assert_same(compiled(x, i), (x.numpy()[i : i + 3], array, x.numpy()[:i:2], x.numpy()[i::-1]))


def test_a_cache_is_written_and_read_by_one_trace():
    def decode(cache, k, n):
        cache = written(cache, np.s_[:, :, n : n + 1], k)
        return attend(k, cache[:, :, : n + 1], cache[:, :, : n + 1], causal=True)

    assert_matches_eager(decode, [(normal(2, 3, 9, 4), normal(2, 3, 1, 4), n) for n in (0, 1, 5, 8)])


@pytest.mark.heavy
@pytest.mark.parametrize("segments", [4, 2**20])
def test_many_updates_of_one_element_add_up_after_a_trace_with_few(segments):
    total = wg.jit(lambda x: wg.segment_sum(x, wg.zeros(x.shape, wg.int64), segments)[0], dynamic=True)
    for count in (5, 20_000):
        x = np.r_[2.0**24, np.ones(count)].astype(np.float32)  # In float32, adding 1 to 2**24 changes nothing.
        assert abs(total(x).item() - (2**24 + count)) <= 5


@pytest.mark.heavy
def test_swapped_arguments_are_detected_from_the_same_size_on_as_in_eager_code():
    loss = wg.nn.binary_cross_entropy_with_logits
    compiled = wg.jit(loss, dynamic=True)
    few, many = ((wg.arange(n) % 2.0, wg.linspace(0.1, 0.9, n)) for n in (7, 8))
    assert_same(compiled(*few), loss(*few))
    with pytest.raises(ValueError, match="pass the targets second"):
        compiled(*many)


# Each function takes a matrix, and integers that may be out of range.
OF_INDICES = {
    "index": lambda x, i: x[:, i],
    "take_along_axis": lambda x, i: wg.take_along_axis(x, i[:, None], axis=1),
    "scatter_add": lambda x, i: wg.scatter_add(x, i, 1.0, axis=1),
    "segment_sum": lambda x, i: wg.segment_sum(x, i, x.shape[1]),
    "dynamic_slice": lambda x, i: wg.dynamic_slice(x, [0, i[0]], (1, x.shape[1] - 1)),
    "embedding": lambda x, i: wg.nn.embedding(i, x.T),
    "one_hot": lambda x, i: wg.nn.one_hot(i, x.shape[1]),
    "cross_entropy": wg.nn.cross_entropy,
    "repeat": lambda x, i: wg.repeat(x, 1 - i, axis=0),
}


def assert_raises_as_eagerly(compiled, f, *args):
    with pytest.raises((IndexError, ValueError, TypeError)) as expected:
        f(*args)
    with pytest.raises(expected.type) as actual:
        compiled(*args)
    assert str(actual.value) == str(expected.value)


@pytest.mark.parametrize("name", sample_cases(OF_INDICES, every=5))
def test_a_failed_check_shows_the_sizes_of_the_call(name):
    counted = count_calls(OF_INDICES[name])
    compiled = wg.jit(counted, dynamic=True)
    compiled(normal(3, 4), wg.zeros(3, wg.int64))
    assert_raises_as_eagerly(compiled, OF_INDICES[name], normal(5, 7), wg.full(5, 11))
    assert len(counted.calls) == 1


MISMATCHES = {
    "add": lambda x, y: x + y,
    "matmul": lambda x, y: x.T @ y,
    "einsum": lambda x, y: wg.einsum("ab,ac", x, y),
    "concat": lambda x, y: wg.concat([x, y], axis=1),
    "reshape": lambda x, y: x.reshape(y.shape),
    "write": lambda x, y: written(x, x[:, 0] < 99, y),
    "solve": lambda x, y: wg.linalg.solve(x @ x.T, y),
    "mse_loss": wg.nn.mse_loss,
}


@pytest.mark.parametrize("name", sample_cases(MISMATCHES, every=4))
def test_a_shape_error_reads_as_in_eager_code(name):
    compiled = wg.jit(MISMATCHES[name], dynamic=True)
    compiled(normal(3, 4), normal(3, 4))
    assert_raises_as_eagerly(compiled, MISMATCHES[name], normal(5, 4), normal(6, 4))


@pytest.mark.parametrize("mode", ["edge", "reflect", "symmetric", "wrap"])
def test_borders_that_are_wider_than_the_axis_match_numpy(mode):
    for size in range(1, 5):
        assert_same(wg.pad(wg.arange(size), (11, 13), mode), np.pad(np.arange(size), (11, 13), mode))


def test_repeat_takes_traced_counts_with_static_sizes():
    compiled = wg.jit(wg.repeat, dynamic=False)
    for counts in ([2, 0, 1], [0, 0, 3], [0, 0, 0], [1, 4, 0]):
        assert_same(compiled(np.arange(3), np.array(counts)), np.repeat(np.arange(3), counts))
