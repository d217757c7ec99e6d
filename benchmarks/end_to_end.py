"""Time whole examples, compile time included, beside the same models in PyTorch. Prints a Markdown table.

Each run has a process and an empty cache of its own. Loading the libraries, the data and the weights is not timed.
"""

import os
import resource
import runpy
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

EXAMPLES = Path(__file__).parent.parent / "examples"
ROUNDS, PROMPT = 2, [464, 27255, 286, 257, 2163, 318]
TEXT = np.random.default_rng(0).integers(50_000, size=2000).tolist()


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def steps(model, optimizer, batches, loss, clip=None):
    import torch

    for batch in batches:
        optimizer.zero_grad()
        loss(*[torch.tensor(np.asarray(x)) for x in batch]).backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()


def colorbot(in_torch):
    ours = example("colorbot")
    training, testing = ours["load"](ours["DATA"], None)
    if not in_torch:
        return lambda: ours["train"](ours["Colorbot"](), training, testing, 12, os.environ["WENGERT_CACHE"])
    import torch
    from torch.nn import functional

    model = torch.nn.ModuleList([torch.nn.LSTM(256, 256), torch.nn.LSTM(256, 128), torch.nn.Linear(128, 3)])

    def loss(letters, lengths, colours):
        x = functional.one_hot(letters.T, 256).float()
        x = model[1](functional.dropout(model[0](x)[0], 0.1))[0][lengths - 1, torch.arange(len(lengths))]
        return functional.mse_loss(model[2](functional.dropout(x, 0.1)).sigmoid(), colours)

    def train():
        optimizer = torch.optim.Adam(model.parameters(), 0.005)
        for _ in range(12):
            steps(model, optimizer, ours["batches"](training.shuffle()), loss, 1.0)
            with torch.no_grad():
                [loss(*[torch.tensor(x.numpy()) for x in batch]) for batch in ours["batches"](testing)]
            torch.save([model.state_dict(), optimizer.state_dict()], Path(os.environ["WENGERT_CACHE"]) / "saved")

    return train


def cnn_in_torch():
    import torch
    from torch import nn

    return nn.Sequential(
        *[nn.Conv2d(1, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)],
        *[nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)],
        *[nn.Flatten(), nn.Linear(3136, 128), nn.ReLU(), nn.Dropout(0.25), nn.Linear(128, 10)],
    ).to(memory_format=torch.channels_last)


def cnn(in_torch):
    ours = example("fashion_cnn")
    batches = ours["load"](ours["DATA"], "train", None).shuffle().batch(100)
    if not in_torch:
        return lambda: ours["train"](ours["network"](), batches, 1)
    import torch
    from torch import nn

    model = cnn_in_torch()
    loss = lambda x, labels: nn.functional.cross_entropy(model(x.movedim(-1, 1) / 255), labels)
    return partial(steps, model, torch.optim.Adam(model.parameters(), 2e-3), batches, loss)


def gpt2_in_torch(ours):
    """The weights, and the model as a function of the tokens, their first position and the caches."""
    import torch
    from torch.nn import functional

    state = {name: torch.tensor(x.numpy()) for name, x in ours["pretrained"]().state_dict().items()}
    pair = lambda name: (state[name + ".weight"], state[name + ".bias"])
    norm = lambda x, name: functional.layer_norm(x, x.shape[-1:], *pair(name))
    linear = lambda x, name: functional.linear(x, pair(name)[0].T, pair(name)[1])

    def model(tokens, start=0, caches=None):
        drop = partial(functional.dropout, p=0.1, training=caches is None)
        x = (
            functional.embedding(tokens, state["token_embedding.weight"])
            + state["position_embedding.weight"][start : start + tokens.shape[1]]
        )
        for block in (f"blocks.{n}." for n in range(6)):
            parts = linear(norm(x, block + "first_norm"), block + "qkv").unflatten(-1, (3, 12, 64))
            q, k, v = parts.permute(2, 0, 3, 1, 4)
            if caches is not None:
                k, v = caches[block] = (
                    [torch.cat(both, 2) for both in zip(caches[block], (k, v), strict=True)] if start else (k, v)
                )
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=not start)
            x = x + drop(linear(mixed.transpose(1, 2).flatten(2), block + "attention_out"))
            wide = functional.gelu(linear(norm(x, block + "second_norm"), block + "mlp_in"), approximate="tanh")
            x = x + drop(linear(wide, block + "mlp_out"))
        return norm(x, "last_norm") @ state["token_embedding.weight"].T

    return state, model


def generating(in_torch):
    ours = example("gpt2")
    if not in_torch:
        return partial(list, ours["generate"](ours["pretrained"](), PROMPT, 200, 0.8))
    import torch

    _, model = gpt2_in_torch(ours)

    def generate():
        tokens, start, caches = PROMPT, 0, {}
        for _ in range(200):
            logits = model(torch.tensor([tokens]), start, caches)[0, -1]
            best, choices = logits.topk(40)
            tokens, start = [choices[torch.multinomial((best / 0.8).softmax(0), 1)].item()], start + len(tokens)
            logits.softmax(0)[tokens[0]].item()

    return generate


def fine_tuning(in_torch):
    ours = example("gpt2")
    if not in_torch:
        return partial(ours["fine_tune"], ours["pretrained"](), TEXT, 30, 64)
    import torch

    state, model = gpt2_in_torch(ours)
    weights = torch.nn.ParameterList(state.values())
    state.update(zip(state, weights, strict=True))
    loss = lambda batch: torch.nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
    batches = [[np.reshape(TEXT[n * 60 : n * 60 + 130], (2, 65))] for n in range(30)]
    return partial(steps, weights, torch.optim.AdamW(weights, 5e-5), batches, loss, 1.0)


def demo(in_torch):
    """Trains and draws the picture, as `make demo` does."""
    ours, rng = example("digits"), np.random.default_rng(0)
    training, (images, labels) = ours["load"](rng)
    if in_torch:
        import torch
        from torch import nn

        model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
        batches = ([x[rows] for x in training] for _ in range(15) for rows in rng.permutation(4000).reshape(-1, 50))
        loss = lambda x, labels: nn.functional.cross_entropy(model(x), labels)
        steps(model, torch.optim.SGD(model.parameters(), 0.3), batches, loss)
    else:
        ours["train"](ours["initial_layers"](rng), *training, 15, rng)
    ours["draw"](Path(os.environ["WENGERT_CACHE"]) / "digits.png", [1] * 15, images, labels.tolist(), labels.tolist())
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def seconds(prepare, in_torch):
    run, start = prepare(in_torch), time.perf_counter()
    run()
    return time.perf_counter() - start


RUNS = {
    "colorbot, 12 epochs, s": partial(seconds, colorbot),
    "the CNN, one epoch, s": partial(seconds, cnn),
    "distilgpt2 generating 200 tokens, s": partial(seconds, generating),
    "distilgpt2 fine-tuning for 30 steps, s": partial(seconds, fine_tuning),
    "the demo's peak memory, MB": demo,
}


def in_own_process(title, library):
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"WENGERT_CACHE": cache, "TQDM_DISABLE": "1"}
        return float(subprocess.check_output([sys.executable, __file__, "--child", title, library], env=environment))


def main():
    if sys.argv[1:2] == ["--child"]:
        print(RUNS[sys.argv[2]](sys.argv[3] == "torch"))
        return
    print("| Run | wengert | PyTorch | PyTorch / wengert |\n|---|--:|--:|--:|")
    for title in [title for title in RUNS if any(word in title for word in sys.argv[1:] or [""])]:
        rounds = [[in_own_process(title, library) for library in ("wengert", "torch")] for _ in range(ROUNDS)]
        ours, theirs = np.min(rounds, 0)
        print(f"| {title} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.2f} |")


if __name__ == "__main__":
    main()
