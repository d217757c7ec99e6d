"""The examples with pretrained weights, compared with PyTorch. The first run downloads 400 MB."""

import os
import re
import runpy

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close
from tests.support.examples import EXAMPLES, run_example
from tests.support.heavy import functional, huggingface_hub, safetensors_torch, torch
from tests.support.inputs import normal
from tests.support.jit import eager_and_jit
from wengert import nn

pytestmark = pytest.mark.heavy

TOKENS = np.array([[464, 27255, 286, 257, 2163, 318, 262], [15496, 11, 995, 0, 198, 50256, 40]])


def load_example(name):
    """Return an example's globals, and its weights as PyTorch tensors."""
    names = runpy.run_path(str(EXAMPLES / f"{name}.py"))
    try:
        path = huggingface_hub.hf_hub_download(names["MODEL"], "model.safetensors")
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"the weights cannot be downloaded: {error}")
    return names, safetensors_torch.load_file(path)


def assert_relatively_close(actual, expected):
    scale = expected.abs().max().item()
    assert_close(actual / scale, expected / scale, 1e-3)


def gpt2_in_torch(state, tokens):
    pair = lambda name: (state[f"transformer.{name}.weight"], state[f"transformer.{name}.bias"])
    norm = lambda x, name: functional.layer_norm(x, (768,), *pair(name))
    linear = lambda x, name: x @ pair(name)[0] + pair(name)[1]
    x = state["transformer.wte.weight"][tokens] + state["transformer.wpe.weight"][: tokens.shape[1]]
    for h in (f"h.{n}." for n in range(6)):
        parts = [
            y.unflatten(-1, (12, 64)).transpose(1, 2)
            for y in linear(norm(x, h + "ln_1"), h + "attn.c_attn").chunk(3, -1)
        ]
        mixed = functional.scaled_dot_product_attention(*parts, is_causal=True)
        x = x + linear(mixed.transpose(1, 2).flatten(2), h + "attn.c_proj")
        x = x + linear(
            functional.gelu(linear(norm(x, h + "ln_2"), h + "mlp.c_fc"), approximate="tanh"), h + "mlp.c_proj"
        )
    return norm(x, "ln_f") @ state["transformer.wte.weight"].T


@eager_and_jit
def test_gpt2_has_pytorchs_logits_and_gradient(wrap):
    (names, state), tokens = load_example("gpt2"), torch.tensor(TOKENS)
    shared, model = state["transformer.wte.weight"].requires_grad_(), names["pretrained"]()
    expected = gpt2_in_torch(state, tokens)
    functional.cross_entropy(expected[:, :-1].mT, tokens[:, 1:]).backward()
    logits = wrap(model)(TOKENS)
    nn.cross_entropy(logits[:, :-1], TOKENS[:, 1:]).backward()
    assert np.abs(logits.numpy() - expected.detach().numpy()).max() < 1e-3
    assert_relatively_close(model.token_embedding.weight.grad, shared.grad)


def test_gpt2_generates_200_tokens_from_its_cache_in_one_trace():
    (names, state), traces, prompt = load_example("gpt2"), [], TOKENS[0].tolist()
    model = names["pretrained"]()
    model.last_norm = nn.Sequential(model.last_norm, lambda x: traces.append(1) or x)
    tokens, chances = zip(*names["generate"](model, prompt, 200, temperature=1.0), strict=True)
    expected = gpt2_in_torch(state, torch.tensor([prompt + list(tokens)]))[0, len(prompt) - 1 :].softmax(-1)
    assert_close(chances, expected[range(200), tokens], 1e-3)
    assert len(traces) == 2  # The prompt runs eagerly.


def test_gpt2_learns_a_text(tmp_path):
    load_example("gpt2")
    (tmp_path / "text").write_text("Nine zebras juggle the $purple^$ teapots.\n" * 9)
    printed = run_example(
        "gpt2", tmp_path, "--fine-tune", "text", "--steps", 6, "--length", 12, "--tokens", 3, "--prompt", "Nine"
    )
    losses = list(map(float, re.search("loss: (.*)", printed)[1].split()))
    assert losses[-1] < 0.8 * losses[0]
    assert "\nNine" in printed


def resnet_in_torch(state, x, training):
    def block(x, conv, norm, stride=1):
        weight = state[conv + ".weight"]
        statistics = [state[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias")]
        return functional.batch_norm(
            torch.conv2d(x, weight, None, stride, weight.shape[-1] // 2), *statistics, training
        )

    x = functional.max_pool2d(block(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for p in (f"layer{layer}.{n}." for layer in "1234" for n in "01"):
        shrinks = p + "downsample.0.weight" in state
        y = block(block(x, p + "conv1", p + "bn1", 1 + shrinks).relu(), p + "conv2", p + "bn2")
        x = (y + (block(x, p + "downsample.0", p + "downsample.1", 2) if shrinks else x)).relu()
    return functional.linear(x.mean((2, 3)), state["fc.weight"], state["fc.bias"])


@pytest.mark.parametrize(("wrap", "training"), [(lambda f: f, False), (wg.jit, True)])
def test_resnet_has_pytorchs_logits_and_gradient(wrap, training):
    (names, state), x, labels = load_example("resnet"), normal(3, 96, 80, 3, dtype=np.float32), np.array([1, 207, 999])
    first, model = state["conv1.weight"].requires_grad_(), names["pretrained"]().train(training)
    expected = resnet_in_torch(state, torch.tensor(x).movedim(-1, 1), training)
    functional.cross_entropy(expected, torch.tensor(labels)).backward()
    logits = wrap(model)(x)
    nn.cross_entropy(logits, labels).backward()
    assert np.abs(logits.numpy() - expected.detach().numpy()).max() < 1e-3
    assert_relatively_close(model.conv1.weight.grad, first.grad.permute(2, 3, 1, 0))
    assert_close(model.layer4[1].bn2.running_var, state["layer4.1.bn2.running_var"], 1e-3)


def test_resnet_sees_the_bow_tie(tmp_path):
    load_example("resnet")
    assert "bow tie" in run_example("resnet", tmp_path)
