"""Recurrent layers that are large enough to skip finished sequences, against PyTorch's packed sequences."""

import numpy as np
import pytest

import wengert as wg
from tests.support.devices import webgpu_device
from tests.support.heavy import torch
from wengert import nn

pytestmark = pytest.mark.heavy
BATCH, STEPS, WIDTH = 33, 13, 128


def make_layer(kind, units=WIDTH, dtype=wg.float64):
    wg.random.seed(0)
    return getattr(nn, kind)(units, input_size=WIDTH, dtype=dtype)


def make_batch(seed, longest=STEPS):
    """Return sequences with NaN as their padding, and their lengths, one of which is 0."""
    rng = np.random.default_rng(seed)
    lengths = np.array([0, *rng.integers(1, longest + 1, BATCH - 1)])
    is_padding = (np.arange(STEPS) >= lengths[:, None])[..., None]
    return np.where(is_padding, np.nan, rng.normal(size=(BATCH, STEPS, WIDTH))), lengths


def loss(layer, x, lengths, reverse=False):
    outputs, state = layer(x, lengths=lengths, reverse=reverse)
    return wg.sin(outputs).sum() + wg.sin(wg.tree.leaves(state)[-1]).sum()


def loss_and_gradients(layer, x, lengths, reverse=False):
    value, (layer_grad, x_grad) = wg.value_and_grad(loss, (0, 1))(layer, x, lengths, reverse)
    return value, x_grad, layer_grad.input_weight, layer_grad.hidden_weight, layer_grad.bias


def in_torch(layer, x, lengths, reverse=False):
    """Return what `loss_and_gradients` does, as a function of PyTorch's weights that can be differentiated again."""
    theirs = getattr(torch.nn, type(layer).__name__)(WIDTH, layer.units, bidirectional=True).double()
    hidden_bias = 0 * layer.bias if layer.hidden_bias is None else layer.hidden_bias
    weights = [layer.input_weight.T, layer.hidden_weight.T, layer.bias, hidden_bias]
    for target, source in zip(theirs.parameters(), weights * 2, strict=True):
        target.data = torch.tensor(source.numpy()).double()
    x = torch.tensor(x, requires_grad=True)
    # PyTorch refuses the sequence of length 0, which adds nothing to the loss.
    packed, state = theirs(torch.nn.utils.rnn.pack_padded_sequence(x[1:], lengths[1:], True, False))
    last = (state[1] if isinstance(state, tuple) else state)[int(reverse)]
    value = packed.data.chunk(2, -1)[reverse].sin().sum() + last.sin().sum()
    parameters = list(theirs.parameters())[4 * reverse :][:3]
    x_grad, input_grad, hidden_grad, bias_grad = torch.autograd.grad(value, [x, *parameters], create_graph=True)
    return [value, x_grad, input_grad.T, hidden_grad.T, bias_grad], x


def assert_all_close(ours, theirs, tolerance=1e-9):
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a.numpy(), b.detach().numpy(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("kind", "reverse", "dynamic"), [("LSTM", False, False), ("GRU", True, True), ("LSTM", True, None)]
)
def test_one_trace_serves_all_lengths(kind, reverse, dynamic):
    """With `dynamic=None` the test runs eagerly, where the steps beyond the longest sequence are cut off."""
    layer, traces = make_layer(kind), []

    def run(x, lengths):
        traces.append(1)
        return loss_and_gradients(layer, x, lengths, reverse)

    run = run if dynamic is None else wg.jit(run, dynamic=dynamic)
    for seed, longest in enumerate([STEPS, 5, 1]):
        x, lengths = make_batch(seed, longest)
        with wg.no_grad():
            assert_all_close(run(wg.tensor(x), wg.tensor(lengths)), in_torch(layer, x, lengths, reverse)[0])
    assert dynamic is None or len(traces) == 1


def test_vmap_over_batches_with_their_own_lengths():
    layer, batches = make_layer("GRU"), [make_batch(0), make_batch(1, 6)]
    with wg.no_grad():
        results = wg.vmap(lambda *batch: loss_and_gradients(layer, *batch))(*map(np.stack, zip(*batches, strict=True)))
    for n, batch in enumerate(batches):
        assert_all_close([y[n] for y in results], in_torch(layer, *batch)[0])


def test_second_derivatives_and_forward_mode():
    layer, (x, lengths) = make_layer("GRU"), make_batch(0)
    (_, x_grad, *weight_grads), their_x = in_torch(layer, x, lengths)
    expected = torch.autograd.grad(sum(g.square().sum() for g in [x_grad, *weight_grads]), their_x)
    penalty = lambda x: sum((g**2).sum() for g in loss_and_gradients(layer, x, lengths)[1:])
    with wg.no_grad():
        assert_all_close([wg.grad(penalty)(wg.tensor(x))], expected, 1e-7)
        _, tangent = wg.jvp(lambda x: loss(layer, x, lengths), (wg.tensor(x),), (wg.tensor(np.ones_like(x)),))
    assert_all_close([tangent], [x_grad.sum()])


@pytest.mark.parametrize("backend", ["xla", "webgpu"])
def test_accelerators(backend):
    x, lengths = make_batch(0, 9)
    with wg.device(webgpu_device() if backend == "webgpu" else backend), wg.no_grad():
        layer = make_layer("GRU", 4, wg.float32)
        results = loss_and_gradients(layer, wg.tensor(x, dtype=wg.float32), wg.tensor(lengths))
    assert_all_close(results, in_torch(layer, x, lengths)[0], 1e-3)


def test_sequences_that_are_all_empty_keep_their_state():
    layer, state = make_layer("GRU"), np.random.default_rng(0).normal(size=(BATCH, WIDTH))
    outputs, last = layer(np.full((BATCH, STEPS, WIDTH), np.nan), state, lengths=[0] * BATCH)
    np.testing.assert_array_equal(outputs.numpy(), np.zeros((BATCH, STEPS, WIDTH)))
    np.testing.assert_array_equal(last.numpy(), state)
