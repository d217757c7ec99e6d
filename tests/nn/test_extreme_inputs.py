"""Layers and losses in float32 on extreme but valid inputs, compared with PyTorch in float64."""

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close
from tests.support.heavy import functional, torch
from tests.support.inputs import normal
from tests.support.jit import eager_and_jit
from wengert import nn

inf, nan = np.inf, np.nan


def single(x):
    return np.asarray(x, np.float32)


def ours(wrap, f, *arrays):
    """The result, and the gradients of a fixed weighted sum of it."""

    def both(*xs):
        y, pull = wg.vjp(f, *xs)
        return [y, *pull(single(normal(*y.shape, seed=9)))]

    return [x.numpy() for x in wrap(both)(*map(single, arrays))]


def theirs(f, *arrays):
    xs = [torch.tensor(single(x), dtype=torch.float64, requires_grad=True) for x in arrays]
    y = f(*xs)
    seed = torch.tensor(single(normal(*y.shape, seed=9))).double()
    return [x.detach().numpy() for x in (y, *torch.autograd.grad(y, xs, seed))]


def agree(found, expected, tol=2e-5):
    """Relative to the greatest element of each array, whatever its magnitude."""
    for a, b in zip(found, expected, strict=True):
        assert np.isfinite(b).all()
        np.testing.assert_allclose(a, b, rtol=0, atol=tol * np.abs(b).max() + 1e-43, equal_nan=False)


NORMS = {
    "layer": (lambda x, eps: nn.layer_norm(x, eps=eps), lambda x, eps: functional.layer_norm(x, (6,), eps=eps)),
    "rms": (lambda x, eps: nn.rms_norm(x, eps=eps), lambda x, eps: functional.rms_norm(x, (6,), eps=eps)),
    "group": (lambda x, eps: nn.group_norm(x, 2, eps=eps), lambda x, eps: functional.group_norm(x.mT, 2, eps=eps).mT),
    "batch": (
        lambda x, eps: nn.batch_norm(x, wg.zeros(6), wg.ones(6), training=True, eps=eps),
        lambda x, eps: functional.batch_norm(x.mT, None, None, training=True, eps=eps).mT,
    ),
}


@pytest.mark.heavy
@eager_and_jit
@pytest.mark.parametrize("kind", NORMS)
def test_normalisation_at_any_offset_and_magnitude(wrap, kind):
    f, reference = NORMS[kind]
    x = np.tanh(normal(2, 5, 6))
    for values, eps in [(x, 1e-5), (1e20 * x, 1e-5), (3e38 * x, 1e-5), (1e6 + x, 1e-5), (-1e30 + 1e25 * x, 1e-5),
                        (1e-30 * x, 1e-5), (1e-25 * x, 1e-70)]:  # fmt: skip
        agree(ours(wrap, lambda x: f(x, eps), values), theirs(lambda x: reference(x, eps), values), 1e-4)  # noqa: B023
    assert_close(wrap(f)(1e300 * x, 1e-5), reference(torch.tensor(x), 1e-70))


@pytest.mark.heavy
@eager_and_jit
@pytest.mark.parametrize("kind", ["layer", "group", "batch"])
def test_a_constant_normalises_to_zero(wrap, kind):
    f, reference = NORMS[kind]
    expected = theirs(lambda x: reference(x, 1e-5), np.zeros((3, 7, 6)))
    for value in (0.1, 54321.123, -7e22, 3e38):
        agree(ours(wrap, lambda x: f(x, 1e-5), np.full((3, 7, 6), value)), expected)


@eager_and_jit
def test_running_statistics_are_right_while_they_fit_and_never_give_zeros(wrap):
    layer, x = nn.BatchNorm(momentum=0.01), single([[-4e19, 1e25], [6e19, -1e25]])
    wrap(layer)(x)
    assert_close(layer.running_mean, [1e17, 0])
    assert_close(layer.running_var, [5e37, inf])
    assert_close(wrap(layer.eval())(x).detach(), [[-4.01e19 / 5e37**0.5, nan], [5.99e19 / 5e37**0.5, nan]])


@pytest.mark.heavy
@eager_and_jit
@pytest.mark.parametrize("name", ["leaky_relu", "elu", "selu", "gelu", "tanh gelu", "silu", "softplus", "log_sigmoid"])
def test_activations(wrap, name):
    x = [-3e38, -1e20, -200, -30, -7, -1e-30, 1e-30, 7, 30, 200, 1e20, 3e38]
    f, reference = lambda x: nn.gelu(x, True), lambda x: x * torch.sigmoid((8 / np.pi) ** 0.5 * (x + 0.044715 * x**3))
    if name == "gelu":
        f, reference = nn.gelu, lambda x: x * torch.special.erfc(-x / 2**0.5) / 2
    elif name != "tanh gelu":
        f, reference = getattr(nn, name), getattr(functional, name.replace("log_", "log"))
    found, expected = ours(wrap, f, x), theirs(reference, x)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-37)


@pytest.mark.heavy
@eager_and_jit
def test_a_mean_squared_error_that_fits(wrap):
    x = np.r_[5e19, np.ones(99)]
    agree(ours(wrap, nn.mse_loss, x, 0 * x), theirs(functional.mse_loss, x, 0 * x))


@eager_and_jit
def test_binary_cross_entropy_has_a_finite_gradient_of_the_right_sign_at_0_and_1(wrap):
    gradient = wrap(wg.grad(lambda p, y: nn.binary_cross_entropy(p, y, reduction="sum")))
    found = gradient(single([0, 1, 0, 1, 1e-42, 1e-30]), single([1, 0, 0.3, 0.3, 1, 1])).numpy()
    assert np.isfinite(found).all()
    assert_close(np.sign(found), [-1, 1, -1, 1, -1, -1])
    assert_close(found[-1], -1e30)


@eager_and_jit
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_binary_cross_entropy_of_a_saturated_sigmoid_has_a_bounded_gradient(wrap, dtype):
    z = wg.asarray(np.r_[-800, np.arange(-110.0, 111), 800], dtype)
    for target, sign in ((1, -1), (0, 1)):
        loss = lambda z, y: nn.binary_cross_entropy(nn.sigmoid(z), y, weight=50.0, reduction="sum")
        found = sign * wrap(wg.grad(loss))(z, target).astype(wg.float64).numpy() / 50
        assert ((found >= 0) & (found <= 2)).all()  # 2, as a probability may have been rounded by half


@pytest.mark.heavy
@eager_and_jit
def test_elements_with_zero_weight_may_be_nan(wrap):
    weight, logits = single([1, 0]), [[1, 2], [nan, inf]]
    for f, reference, x in [
        (
            lambda z: nn.cross_entropy(z, [0, 1], weight=weight),
            lambda z: functional.cross_entropy(z[0], torch.tensor(0)),
            logits,
        ),
        (
            lambda z: nn.cross_entropy(z, [0, -1], ignore_index=-1, label_smoothing=0.2),
            lambda z: functional.cross_entropy(z[0], torch.tensor(0), label_smoothing=0.2),
            logits,
        ),
        (
            lambda z: nn.cross_entropy(z, [[1.0, 0], [0, 0]]),
            lambda z: functional.cross_entropy(z[0], torch.tensor(0)) / 2,
            logits,
        ),
        (
            lambda z: nn.binary_cross_entropy_with_logits(z, [1, -1], weight=weight),
            lambda z: functional.softplus(-z[0]) / 2,
            [2, nan],
        ),
        (lambda p: nn.binary_cross_entropy(p, [1, nan], weight=weight), lambda p: -p[0].log() / 2, [0.2, nan]),
    ]:
        agree(ours(wrap, f, x), theirs(reference, x))


@eager_and_jit
def test_the_padding_of_a_max_pool_gets_no_share_of_the_gradient(wrap):
    x = single([-inf, -inf, 1, 1, -inf]).reshape(1, 5, 1)
    found = wrap(wg.grad(lambda x: nn.max_pool1d(x, 3, stride=1, padding=1).sum()))(x)
    assert_close(found.flatten(), [0.5, 0.5, 2, 2, 0])
    corner = lambda x: nn.max_pool2d(x, 2, padding="same").sum()
    assert_close(
        wrap(wg.jacfwd(corner))(np.full((1, 3, 3, 1), -inf))[0, ..., 0], np.outer([0.5, 0.5, 1], [0.5, 0.5, 1])
    )


@eager_and_jit
@pytest.mark.parametrize("padding", ["valid", "same"])
def test_an_average_that_fits(wrap, padding):
    found = wrap(lambda x: nn.avg_pool1d(x, 3, stride=1, padding=padding))(np.full((1, 3, 1), 3e38, np.float32))
    assert_close(found, np.full(found.shape, 3e38))


PAST = np.tri(4, dtype=bool)
HIDING = {
    "causal": {"causal": True},
    "bools": {"mask": PAST},
    "floats": {"mask": single(np.where(PAST, 0, -inf))},
    "both": {"mask": np.ones(4, bool), "causal": True},
}


@pytest.mark.heavy
@eager_and_jit
@pytest.mark.parametrize("hiding", HIDING)
def test_masked_positions_affect_neither_attention_nor_its_gradients(wrap, hiding):
    attend = lambda *xs: nn.scaled_dot_product_attention(*xs, **HIDING[hiding])[:, :3]
    clean = [normal(2, 4, 3, seed=n) for n in range(3)]
    expected = theirs(lambda *xs: functional.scaled_dot_product_attention(*xs, is_causal=True)[:, :3], *clean)
    for parts, value in [((0,), nan), ((1,), nan), ((2,), nan), ((1, 2), inf), ((0, 1, 2), -inf), ((2,), 3e38)]:
        spoiled = [x.copy() for x in clean]
        for n in parts:
            spoiled[n][:, 3] = value
        agree(ours(wrap, attend, *spoiled), expected)


@pytest.mark.parametrize("wrap", [lambda f: f, wg.jit, wg.vmap], ids=["eager", "jit", "vmap"])
def test_unmasked_positions_still_affect_attention(wrap):
    attend = lambda k, v: nn.scaled_dot_product_attention(wg.zeros((3, 2)), k, v, causal=True)
    k, v = np.ones((1, 3, 2), np.float32), single([[[1, 1, 1, 1], [nan, inf, -inf, 3], [1, -inf, 1, 5]]])
    assert_close(wrap(attend)(k, v)[0], [[1, 1, 1, 1], [nan, inf, -inf, 2], [nan, nan, -inf, 3]])
    assert not wg.isfinite(wrap(wg.grad(lambda k, v: attend(k, v).sum()))(k, v)).all()
    k[0, 2, 0] = nan
    assert_close(wrap(attend)(k, np.ones_like(v))[0, :, 0], [1, 1, nan])


@pytest.mark.heavy
@pytest.mark.parametrize("mode", [wg.jacfwd, wg.jacrev])
@pytest.mark.parametrize(
    "inside",
    [lambda f: f, wg.remat, lambda f: lambda x: wg.scan(lambda _, y: (None, f(y)), None, x)[1]],
    ids=["plain", "remat", "scan"],
)
def test_masked_attention_keeps_its_derivative_inside_a_body(mode, inside):
    attend = lambda x: nn.scaled_dot_product_attention(x, x, x, mask=np.array([True, True, False]))[..., :2, :]
    x = normal(2, 3, 2)
    reference = lambda x: functional.scaled_dot_product_attention(*[x[:, :2]] * 3)
    expected = torch.autograd.functional.jacobian(reference, torch.tensor(x))
    x[:, 2] = nan
    assert_close(mode(inside(attend))(x), expected)


@eager_and_jit
def test_scores_that_overflow_are_not_taken_for_masked(wrap):
    q = single([[1e30], [1e30]])
    for causal in (False, True):
        assert wg.isnan(wrap(lambda q: nn.scaled_dot_product_attention(q, -q, q, causal=causal))(q)).all()  # noqa: B023


@eager_and_jit
def test_nan_padding_stays_out_of_the_gradients_of_an_attention_layer(wrap):
    wg.random.seed(0)
    layer, x = nn.MultiHeadAttention(2, input_size=4), single(normal(2, 5, 4))
    expected = wg.grad(lambda layer: layer(x[:, :3]).sum())(layer)
    x[:, 3:] = nan
    found = wrap(wg.grad(lambda layer: layer(x, mask=np.arange(5) < 3)[:, :3].sum()))(layer)
    for a, b in zip(wg.tree.leaves(found), wg.tree.leaves(expected), strict=True):
        assert_close(a.detach(), b.detach(), 1e-5)


BINARY = pytest.mark.parametrize("name", ["binary_cross_entropy", "binary_cross_entropy_with_logits"])


@pytest.mark.heavy
@eager_and_jit
@BINARY
def test_a_binary_target_may_be_off_by_rounding(wrap, name):
    loss, reference = getattr(nn, name), getattr(functional, name)
    found = ours(wrap, lambda x: loss(x, single([1.0000001, -1e-8])), [0.3, 0.6])
    agree(found, theirs(lambda x: reference(x, torch.tensor([1.0, 0]).double()), [0.3, 0.6]))


@pytest.mark.heavy
@eager_and_jit
@BINARY
def test_an_unreduced_binary_loss_can_be_masked(wrap, name):
    loss, reference = getattr(nn, name), getattr(functional, name)
    x, y = [0.3, 0.6, 0.2], wg.tensor([1.0, -1, 0])
    each = lambda x: loss(x, y, reduction="none")
    expected = theirs(lambda x: reference(x[::2], torch.tensor([1.0, 0]).double(), reduction="sum"), x)
    agree(ours(wrap, lambda x: wg.where(y >= 0, each(x), 0).sum(), x), expected)
    agree(ours(wrap, lambda x: each(x)[y >= 0].sum(), x), expected)
    assert np.isnan(ours(wrap, each, x)).tolist() == [[False, True, False]] * 2


@pytest.mark.heavy
@eager_and_jit
@BINARY
def test_swapped_binary_arguments_are_told_from_hard_predictions(wrap, name):
    loss, reference = getattr(nn, name), getattr(functional, name)
    hard, soft = single(np.arange(20) % 2), single(np.linspace(0.1, 0.8, 20))
    with pytest.raises(ValueError, match="second"):
        wrap(loss)(hard, soft)
    for x, y in [(hard, 1 - hard), (hard, 0.05 + 0.9 * hard), (0 * hard, soft), (hard[:3], soft[:3])]:
        assert_close(wrap(loss)(x, y), reference(torch.tensor(x), torch.tensor(y)), 1e-5)
