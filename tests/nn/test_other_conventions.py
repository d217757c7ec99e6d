"""A call in PyTorch's or Keras's order raises with the remedy, wherever the mistake can be told."""

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close
from tests.support.inputs import normal
from tests.support.jit import eager_and_jit
from wengert import nn

X, HOT = normal(3, 3), np.eye(3)
SHARES = np.exp(X) / np.exp(X).sum(-1, keepdims=True)
attend = lambda x, mask: nn.scaled_dot_product_attention(x, x, x, mask=mask)


@eager_and_jit
@pytest.mark.parametrize(
    ("f", "args", "error", "remedy"),
    [
        (nn.cross_entropy, (HOT, X), ValueError, "logits first"),
        (nn.cross_entropy, (HOT.astype(int), abs(X)), ValueError, "logits first"),
        (nn.cross_entropy, (np.arange(3), X), TypeError, "logits come first"),
        (nn.cross_entropy, (X, SHARES.T), ValueError, "classes last"),
        (nn.binary_cross_entropy_with_logits, (HOT, X), ValueError, "second"),
        (nn.binary_cross_entropy_with_logits, (X, 2 * HOT - 1), ValueError, "0 to 1"),
        (nn.binary_cross_entropy, (SHARES, 255 * HOT), ValueError, "0 to 1"),
        (nn.binary_cross_entropy, (HOT.astype(int), SHARES), ValueError, "second"),
        (wg.grad(lambda p: nn.binary_cross_entropy(HOT, p)), (SHARES,), ValueError, "second"),
        (nn.cross_entropy, (HOT, SHARES), ValueError, "logits first"),
        (lambda x: nn.layer_norm(x, (3, 2)), (np.ones((3, 2)),), TypeError, "normalized_shape"),
        (lambda x: nn.rms_norm(x, [3]), (X,), TypeError, "normalized_shape"),
        (attend, (X, np.tri(3)), ValueError, "mask != 0"),
        (lambda x, mask: nn.MultiHeadAttention(1)(x, mask=mask), (X, np.tri(3) == 0), ValueError, "~mask"),
        (lambda x: nn.MultiHeadAttention(12, 3)(x), (np.ones((2, 12)),), ValueError, "heads=3"),
        (lambda x: nn.Conv2D(4, 3)(x), (np.ones((1, 3, 32, 32)),), ValueError, "moveaxis"),
    ],
)
def test_the_error_explains_the_mistake(wrap, f, args, error, remedy):
    with pytest.raises(error, match=remedy):
        wrap(f)(*args)


@pytest.mark.parametrize(
    ("kind", "args", "remedy"),
    [
        ("Conv2D", (3, 16, 3), "without the input's channels"),
        ("Conv1DTranspose", (3, 16, 3), "without the input's channels"),
        ("LSTM", (10, 20), "input_size="),
        ("GRUCell", (10, 20), "input_size="),
        ("MaxPool2D", (3, 2, 1), "padding="),
    ],
)
def test_a_size_too_many_is_named(kind, args, remedy):
    with pytest.raises(TypeError, match=f"{kind}: .*{remedy}"):
        getattr(nn, kind)(*args)


@pytest.mark.parametrize("kind", ["Max", "Avg"])
@pytest.mark.parametrize("rank", [1, 2])
def test_pooling_takes_the_stride_as_its_second_argument(kind, rank):
    x = np.random.default_rng(0).normal(size=(1, *[7] * rank, 2))
    layer, function = getattr(nn, f"{kind}Pool{rank}D"), getattr(nn, f"{kind.lower()}_pool{rank}d")
    expected = layer(3, stride=2)(x)
    assert expected.shape == (1, *[3] * rank, 2)
    assert_close(layer(3, 2)(x), expected)
    assert_close(function(x, 3, 2), expected)


def test_each_remedy_for_a_call_that_was_meant_works():
    assert nn.MultiHeadAttention(12, head_size=3, input_size=12).query_weight.shape == (12, 36)
    assert nn.Conv2D(4, 3, input_size=32)(np.ones((1, 3, 32, 32))).shape == (1, 1, 30, 4)
    assert_close(nn.cross_entropy(HOT - 1, SHARES), np.log(np.e + 2) - np.diag(SHARES).mean())
    weights = np.exp(X @ X.T / 3**0.5 + np.tri(3))
    assert_close(attend(X, np.tri(3) - 1), weights / weights.sum(-1, keepdims=True) @ X)
    assert (nn.MultiHeadAttention(1)(X, mask=(np.tri(3) == 0)[None])[2] == 0).all()


def test_how_the_head_size_was_passed_does_not_matter_afterwards():
    layers = nn.MultiHeadAttention(2, 3, input_size=4), nn.MultiHeadAttention(2, head_size=3, input_size=4)
    assert wg.tree.map(wg.add, *layers).query_weight.shape == (4, 6)


def test_integer_labels_in_front_do_not_round_the_predictions():
    assert nn.mse_loss(np.array([100_000_001]), np.array([100_000_003.0])) == 4


def test_rounded_probabilities_pass():
    assert_close(nn.cross_entropy(X, wg.asarray(SHARES, wg.bfloat16)), -(SHARES * np.log(SHARES)).sum(-1).mean(), 0.01)
