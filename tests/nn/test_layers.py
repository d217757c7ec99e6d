"""Layers and losses beside PyTorch's. The op table has their functional forms under every transform."""

import math

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close, to_numpy
from tests.support.heavy import functional, torch
from tests.support.inputs import normal
from tests.support.jit import eager_and_jit
from wengert import nn
from wengert.nn import initializers


@pytest.fixture(autouse=True)
def _in_float64():
    with wg.default_dtype(wg.float64):
        yield


def of(x):
    return torch.tensor(to_numpy(x))


def randomised(layer, *example):
    for n, x in enumerate(layer.build(*example).parameters()):
        x.assign(normal(*x.shape, seed=n) / 2)
    return layer


@pytest.mark.heavy
@eager_and_jit
def test_batch_norm_gathers_the_statistics_that_pytorch_does(wrap):
    ours, theirs = nn.BatchNorm(momentum=0.3), torch.nn.BatchNorm2d(3, momentum=0.3).double()
    call = wrap(lambda x: ours(x))
    for seed, mode in enumerate([True, True, False, True]):
        x = 3 * normal(4, 2, 5, 3, seed=seed) + 1
        ours.train(mode)
        assert_close(call(x), theirs.train(mode)(of(x).movedim(-1, 1)).movedim(1, -1).detach())
    assert_close(ours.running_var, theirs.running_var)
    assert ours.running_var.grad_fn is None


def test_statistics_do_not_stall_in_half_precision():
    for layer in (nn.BatchNorm(1, momentum=0.01).to(wg.bfloat16), nn.BatchNorm(momentum=0.01, dtype=wg.bfloat16)):
        step = wg.jit(layer)
        for _ in range(800):
            y = step(np.array([[9.0], [11]]))
        assert_close(layer.running_mean, [10], 1e-3)
        assert y.dtype == wg.bfloat16


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("reverse", [False, True])
def test_recurrent_layers_and_their_gradients_ignore_padding(kind, reverse):
    x, lengths = normal(3, 6, 2), [6, 1, 4]
    ours, theirs = randomised(getattr(nn, kind)(4), x), getattr(torch.nn, kind)(2, 4, bidirectional=True).double()
    weights = [
        ours.input_weight.T,
        ours.hidden_weight.T,
        ours.bias,
        0 * ours.bias if kind == "LSTM" else ours.hidden_bias,
    ]
    for target, source in zip(theirs.parameters(), weights * 2, strict=True):
        target.data = of(source)
    packed, state = theirs(torch.nn.utils.rnn.pack_padded_sequence(of(x), lengths, True, False))
    expected = torch.nn.utils.rnn.pad_packed_sequence(packed, True)[0].chunk(2, -1)[reverse]
    expected.sin().sum().backward()
    x[1, 1:] = np.nan
    outputs, last = ours(x, lengths=lengths, reverse=reverse)
    wg.sin(outputs).sum().backward()
    assert_close(outputs, expected.detach())
    assert_close(wg.tree.leaves(last)[-1], (state[1] if kind == "LSTM" else state)[int(reverse)].detach())
    assert_close(ours.input_weight.grad.T, list(theirs.parameters())[4 * reverse].grad)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_cell_makes_the_steps_of_its_layer(kind):
    x = normal(2, 5, 3)
    layer, cell = randomised(getattr(nn, kind)(4), x), getattr(nn, kind + "Cell")(4)
    cell.load_state_dict(layer.state_dict())
    output, state = cell(x[:, 0])
    assert_close(output, layer(x)[0][:, 0])
    assert_close(layer(x[:, 1:], state)[0], layer(x)[0][:, 1:])
    assert_close(layer(x[0])[0], layer(x)[0][0])
    assert layer(x[:, :0])[0].shape == (2, 0, 4)


@pytest.mark.heavy
@eager_and_jit
def test_attention_matches_pytorch_and_gives_zeros_where_all_is_masked(wrap):
    q, k, mask = normal(2, 3, 4), normal(2, 5, 6, seed=1), normal(2, 3, 5) > -0.5
    ours = randomised(nn.MultiHeadAttention(2), q, k)
    theirs = torch.nn.MultiheadAttention(4, 2, kdim=6, vdim=6, batch_first=True).double()
    targets = [theirs.q_proj_weight, theirs.k_proj_weight, theirs.v_proj_weight, theirs.out_proj.weight]
    for target, part in zip(targets, ("query", "key", "value", "output"), strict=True):
        target.data = of(getattr(ours, part + "_weight").T)
    theirs.in_proj_bias.data = of(wg.concat([ours.query_bias, ours.key_bias, ours.value_bias]))
    theirs.out_proj.bias.data = of(ours.output_bias)
    expected = theirs(of(q), of(k), of(k), attn_mask=~of(mask).repeat_interleave(2, 0))[0].detach().numpy()
    mask[1, 2], expected[1, 2] = False, 0
    for given in (mask, np.where(mask, 0, -np.inf), np.stack([mask] * 2, 1)):
        assert_close(wrap(ours)(q, k, mask=given), expected)
        gradients = wrap(wg.grad(lambda layer, mask: layer(q, k, mask=mask).sum()))(ours, given)
        assert all(wg.isfinite(g).all() for g in wg.tree.leaves(gradients))


def test_causal_queries_are_the_last_positions():
    layer, x = nn.MultiHeadAttention(2, 3), normal(2, 5, 4)
    assert_close(layer(x[:, 3:], x, causal=True), layer(x, causal=True)[:, 3:])
    assert_close(layer(x[:, :2], causal=True), layer(x, causal=True)[:, :2])


@pytest.mark.heavy
@pytest.mark.parametrize(("size", "window", "stride"), [(7, 2, 1), (7, 3, 2), (8, 3, 2), (8, 1, 3), (2, 5, 1)])
def test_same_padding_has_its_greater_half_at_the_end(size, window, stride):
    x, num_windows = normal(2, size, 3), math.ceil(size / stride)
    total = max((num_windows - 1) * stride + window - size, 0)
    padded = lambda fill: functional.pad(of(x).mT, (total // 2, total - total // 2), value=fill)
    layer = nn.Conv1D(4, window, stride=stride, padding="same")
    y = layer(x)
    assert_close(y, functional.conv1d(padded(0), of(layer.weight).permute(2, 1, 0), stride=stride).mT)
    assert_close(
        nn.MaxPool1D(window, stride=stride, padding="same")(x),
        functional.max_pool1d(padded(-np.inf), window, stride).mT,
    )
    assert_close(nn.AvgPool1D(window, stride=stride, padding="same")(np.ones_like(x)), np.ones((2, num_windows, 3)))
    back = nn.Conv1DTranspose(3, window, stride=stride, padding="same", bias=False)
    back.load_state_dict({"weight": layer.weight})
    assert_close(back(y), wg.vjp(layer, np.zeros((2, num_windows * stride, 3)))[1](y)[0])


@pytest.mark.heavy
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("weight", [None, np.array([0.5, 2, 0, 1])])
def test_cross_entropy_with_every_option(reduction, smoothing, weight):
    logits, labels = normal(2, 3, 4), np.array([[0, -100, 3], [2, 1, 1]])
    shares = np.exp(logits[::-1]) / np.exp(logits[::-1]).sum(-1, keepdims=True)
    options = {"reduction": reduction, "label_smoothing": smoothing}
    theirs = lambda y: functional.cross_entropy(of(logits).mT, y, weight if weight is None else of(weight), **options)
    assert_close(nn.cross_entropy(logits, labels, weight=weight, ignore_index=-100, **options), theirs(of(labels)))
    assert_close(nn.cross_entropy(logits, shares, weight=weight, **options), theirs(of(shares).mT))


@eager_and_jit
def test_losses_and_activations_are_right_where_others_give_nan(wrap):
    def both(f, x):
        return wrap(wg.value_and_grad(lambda x: f(x).sum()))(wg.tensor(x))

    inf, nan = np.inf, np.nan
    for f, x, value, gradient in [
        (lambda x: nn.cross_entropy(x, [-1], ignore_index=-1), [[1.0, 2]], 0, [[0, 0]]),
        (lambda x: nn.cross_entropy(x, [0, 9], ignore_index=9), [[0, -inf], [nan, 1]], 0, [[0, 0], [0, 0]]),
        (lambda x: nn.cross_entropy(x, [[1.0, 0]]), [[0, -inf]], 0, [[0, 0]]),
        (lambda x: nn.binary_cross_entropy_with_logits(x, [1, 0]), [inf, -inf], 0, [0, 0]),
        (lambda x: nn.binary_cross_entropy(x, [0, 1], reduction="sum"), [0.0, 1], 0, [1, -1]),
        (lambda x: nn.huber_loss(x, 0.0), 1e300, 1e300, 1),
        (nn.elu, 1e4, 1e4, 1),
        (nn.softplus, 0.0, np.log(2), 0.5),
        *[(f, [-inf, -1e200, 1e200], 1e200, [0, 0, 1]) for f in (nn.silu, nn.gelu, lambda x: nn.gelu(x, True))],
    ]:
        found = both(f, x)
        assert_close(found[0], value)
        assert_close(found[1], gradient)


@pytest.mark.heavy
def test_weighted_binary_cross_entropy():
    z, y, w = normal(4, 3), np.abs(normal(4, 3, seed=1)) % 1, np.array([1.0, 2, 3])
    expected = functional.binary_cross_entropy_with_logits(of(z), of(y), of(w), pos_weight=of(w / 2))
    assert_close(nn.binary_cross_entropy_with_logits(z, y, weight=w, pos_weight=w / 2), expected)


@eager_and_jit
def test_dropout_drops_its_rate_keeps_the_mean_and_differs_each_call(wrap):
    wg.random.seed(0)
    layer, x = nn.Dropout(0.25), wg.ones(20_000)
    call = wrap(lambda: layer(x))
    y = call()
    assert_close([(y == 0).mean(), y.mean()], [0.25, 1], 0.02)
    assert (y != call()).any()
    layer.eval()
    assert_close(call(), x)


@pytest.mark.parametrize(
    ("make", "variance"),
    [
        (initializers.glorot_uniform, 2 / 1200),
        (initializers.glorot_normal, 2 / 1200),
        (initializers.he_uniform, 2 / 400),
        (initializers.he_normal, 2 / 400),
        (initializers.lecun_normal, 1 / 400),
        (initializers.orthogonal, 1 / 400),
        (lambda: initializers.normal(0.5), 0.25),
        (lambda: initializers.uniform(3), 3),
        (lambda: initializers.constant(2), 4),
    ],
)
def test_initializers_have_their_variance(make, variance):
    wg.random.seed(0)
    weight = nn.Conv2D(200, 2, input_size=100, weight_init=make()).weight
    assert_close((weight**2).mean() / variance, 1, 0.01)


@pytest.mark.parametrize("shape", [(3, 5), (5, 3)])
def test_orthogonal(shape):
    assert_close(wg.linalg.svdvals(initializers.orthogonal(2.0)(wg.random.key(0), shape)), [2, 2, 2])


LAYERS = {
    "Dense": ((4,), (2, 4)),
    "Conv2D": ((4, 3), (2, 5, 5, 4)),
    "Conv2DTranspose": ((4, 3), (2, 5, 5, 4)),
    "BatchNorm": ((), (2, 4)),
    "LayerNorm": ((), (2, 4)),
    "RMSNorm": ((), (2, 4)),
    "GroupNorm": ((2,), (2, 3, 4)),
    "LSTM": ((3,), (2, 3, 4)),
    "GRUCell": ((3,), (2, 4)),
    "MultiHeadAttention": ((2,), (2, 3, 4)),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_works_in_half_precision_and_names_a_wrong_shape(kind):
    args, shape = LAYERS[kind]
    layer, x = getattr(nn, kind)(*args, input_size=4, name="mine", dtype=wg.float16), normal(*shape)
    y = wg.tree.leaves(layer(x))[0]
    y.sum().backward()
    assert {y.dtype, *[w.grad.dtype for w in layer.parameters()]} == {wg.float16}
    assert_close(y, wg.tree.leaves(layer.to(wg.float64)(x.astype(np.float16)))[0], 0.02)
    with pytest.raises(
        ValueError, match=rf"{kind} 'mine' at layers.0: got an input of shape \(2,.* 3\), but wants .*4\)"
    ):
        nn.Sequential(layer)(x[..., :3])


@pytest.mark.parametrize("make_layer", [nn.BatchNorm, lambda: nn.GroupNorm(2)], ids=["BatchNorm", "GroupNorm"])
def test_a_shape_error_shows_the_batch_axis_first(make_layer):
    layer = make_layer()
    with pytest.raises(ValueError, match=r"shape \(4,\), but wants \(batch, \.\.\., channels\)"):
        layer(normal(4))
    for shape in [(2, 4), (2, 3, 4), (2, 3, 5, 4)]:
        assert layer(normal(*shape)).shape == shape
    with pytest.raises(ValueError, match=r"shape \(2, 4, 3\), but wants \(batch, \.\.\., 4\)"):
        layer(normal(2, 4, 3))


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda: nn.Dense(784, 10), TypeError, "activation.*input_size"),
        (lambda: nn.Dense(0), ValueError, "units"),
        (lambda: nn.Dense(2, dtype=wg.int32), TypeError, "float"),
        (lambda: nn.Dropout(1.5), ValueError, "dropped"),
        (lambda: nn.Sequential([nn.Flatten()]), TypeError, "separate arguments"),
        (lambda: nn.Conv2D(2, 3, padding="full"), ValueError, "padding"),
        (lambda: nn.Conv2D(2, 3, name="c")(wg.ones((1, 2, 2, 1))), ValueError, r"Conv2D 'c'.*\(1, 2, 2, 1\).*\(3, 3\)"),
        (lambda: nn.Conv2D(2, 1, groups=2)(wg.ones((1, 2, 2, 3))), ValueError, "3 channels.*2 groups"),
        (lambda: nn.MaxPool2D(2)(wg.ones((4, 4))), ValueError, "MaxPool2D.*height"),
        (lambda: nn.BatchNorm()(wg.ones((1, 3))), ValueError, "eval"),
        (lambda: nn.Embedding(5, 2, name="{x}")([-1]), IndexError, "Embedding '{x}': index -1"),
        (lambda: nn.Embedding(5, 2)([1.0]), TypeError, "integers"),
        (lambda: nn.one_hot([3], 3), IndexError, "3"),
        (lambda: nn.LSTM(2)(wg.ones((1, 3, 2)), lengths=[4]), ValueError, "lengths.*4"),
        (lambda: nn.LSTMCell(2)(wg.ones((1, 3)), wg.ones((1, 2))), ValueError, "pair"),
        (lambda: nn.MultiHeadAttention(3)(wg.ones((1, 2, 4))), ValueError, "head_size"),
        (lambda: nn.mse_loss(wg.ones((3, 1)), wg.ones(3)), ValueError, r"\(3, 1\).*\(3,\)"),
        (lambda: wg.jit(nn.binary_cross_entropy)(wg.tensor(2.0), 1.0), ValueError, "logits"),
    ],
)
def test_misuse_gives_a_clear_error(misuse, error, words):
    with pytest.raises(error, match=words):
        misuse()
