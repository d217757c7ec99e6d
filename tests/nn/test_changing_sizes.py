"""Convolution, pooling and recurrent layers use the same compiled code for all batch sizes, spatial sizes and steps."""

import numpy as np
import pytest

import wengert as wg
from tests.support.heavy import heavy_case
from wengert import nn
from wengert.backends.cpu.executable import CPUProgram


def on_sequences(layer, **options):
    return lambda x: layer(x, **options)[0]


def with_lengths(layer):
    return lambda x: layer(x, lengths=wg.arange(x.shape[0]) * 3 % (x.shape[1] + 1))[0]


# For each case, the number of spatial axes and a function that makes the layer.
LAYERS = {
    "strided same": (2, lambda: nn.Conv2D(6, 3, stride=2, padding="same")),
    "overlapping max": (1, lambda: nn.MaxPool1D(3, 2, padding="same")),
    "grouped": (2, lambda: nn.Conv2D(8, (3, 2), stride=(1, 3), groups=2)),
    "gaps between windows": (1, lambda: nn.Conv1D(8, 2, stride=4, padding="same")),
    "dilated depthwise": (1, lambda: nn.Conv1D(4, 3, groups=4, dilation=2, padding=2)),
    "transposed": (2, lambda: nn.Conv2DTranspose(3, 3, stride=2, padding="same")),
    "output padding": (1, lambda: nn.Conv1DTranspose(8, 3, stride=2, padding=1, output_padding=1)),
    "tiled max": (2, lambda: nn.MaxPool2D(2)),
    "same mean": (1, lambda: nn.AvgPool1D(2, padding="same")),
    "padded mean": (2, lambda: nn.AvgPool2D(3, 1, padding=1)),
    "reversed GRU": (1, lambda: on_sequences(nn.GRU(5), reverse=True)),
    "LSTM with lengths": (1, lambda: with_lengths(nn.LSTM(5))),
}
CASES = [*list(LAYERS)[:2], *map(heavy_case, list(LAYERS)[2:])]
SHAPES = [(2, 9, 8), (3, 10, 7), (5, 3, 4), (2, 4, 3), (7, 17, 6), (3, 5, 5), (4, 16, 19)]


def inputs(spatial_dims):
    rng = np.random.default_rng(0)
    return [wg.tensor(rng.normal(size=(*shape[: 1 + spatial_dims], 4)).astype(np.float32)) for shape in SHAPES]


def value_and_gradient(layer, x):
    y, pullback = wg.vjp(layer, x)
    return y, pullback(wg.cos(y))[0]


def assert_matches_uncompiled(results, layer, xs):
    with wg.no_jit():
        expected = [value_and_gradient(layer, x) for x in xs]
    for ours, wanted in zip(wg.tree.leaves(results), wg.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours.numpy(), wanted.numpy(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_eager_layers_compile_nothing_after_the_second_shape(case, monkeypatch):
    spatial_dims, make = LAYERS[case]
    layer, xs = make(), inputs(spatial_dims)
    layer(xs[0])
    results = [value_and_gradient(layer, x) for x in xs[:2]]
    with monkeypatch.context() as patch:
        patch.setattr(CPUProgram, "__init__", lambda *args: pytest.fail("a program was compiled"))
        results += [value_and_gradient(layer, x) for x in xs[2:]]
    assert_matches_uncompiled(results, layer, xs)


@pytest.mark.parametrize("case", CASES[1:])
def test_layers_keep_their_sizes_symbolic_in_a_dynamic_trace(case):
    spatial_dims, make = LAYERS[case]
    layer, xs, traces = make(), inputs(spatial_dims), []
    layer(xs[0])
    compiled = wg.jit(lambda x: traces.append(1) or value_and_gradient(layer, x), dynamic=True)
    assert_matches_uncompiled([compiled(x) for x in xs], layer, xs)
    assert len(traces) == 1


@pytest.mark.parametrize(
    "make", [lambda: nn.Dense(2), heavy_case(lambda: nn.Conv1D(2, 1)), heavy_case(lambda: nn.GRU(2))]
)
def test_a_layer_that_is_built_in_a_dynamic_trace_gets_plain_sizes(make):
    layer = make()
    compiled = wg.jit(lambda x: layer(x), dynamic=True)
    compiled(wg.ones((2, 5, 3)))
    assert {type(size) for x in layer.parameters() for size in (layer.input_size, *x.shape)} == {int}
    with pytest.raises(ValueError, match=r"shape \(2, 5, 4\), but wants \(.*3\)"):
        compiled(wg.ones((2, 5, 4)))


@pytest.mark.heavy
def test_errors_name_the_sizes_of_the_call():
    conv, lstm = nn.Conv1D(2, 4), nn.LSTM(2)
    for steps in (5, 6, 7):
        conv(wg.ones((2, steps, 3)))
        with pytest.raises(ValueError, match=f"from 0 to the {steps} steps of the input, but one is 9"):
            lstm(wg.ones((2, steps, 3)), lengths=[1, 9])
    with pytest.raises(ValueError, match=r"spans \(4,\) does not fit sizes \(3,\)"):
        conv(wg.ones((2, 3, 3)))
