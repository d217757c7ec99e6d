"""Generate text with a pretrained GPT-2, after fine-tuning it on a text file if one is given."""

import argparse
import json
import re
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download
from matplotlib.figure import Figure
from tokenizers import Tokenizer
from tqdm import tqdm, trange

import wengert as wg
from wengert import nn, optim
from wengert.data import Dataset

MODEL = "distilbert/distilgpt2"
RENAMED = {  # from the names in the file of pretrained weights to the attributes below
    "wte": "token_embedding",
    "wpe": "position_embedding",
    "h": "blocks",
    "ln_1": "first_norm",
    "attn.c_attn": "qkv",
    "attn.c_proj": "attention_out",
    "ln_2": "second_norm",
    "mlp.c_fc": "mlp_in",
    "mlp.c_proj": "mlp_out",
    "ln_f": "last_norm",
}


class Block(nn.Module):
    def __init__(self, width, heads):
        self.heads, self.dropout = heads, nn.Dropout(0.1)
        self.first_norm, self.qkv, self.attention_out = nn.LayerNorm(), nn.Dense(3 * width), nn.Dense(width)
        self.second_norm, self.mlp_in, self.mlp_out = nn.LayerNorm(), nn.Dense(4 * width), nn.Dense(width)

    def forward(self, x, start, cache):
        """Transform `x`, of shape `(batch, tokens, width)`, whose first token is at position `start`.

        `cache` is None, or holds the keys and values of earlier positions, with the shape
        `(positions, batch, 2, heads, head_size)`. The new keys and values are written into it.
        """
        positions = start + wg.arange(x.shape[1])
        parts = self.qkv(self.first_norm(x)).reshape(*x.shape[:2], 3, self.heads, -1)
        queries = wg.moveaxis(parts[:, :, 0], 1, 2)
        keys_and_values = wg.moveaxis(parts[:, :, 1:], 1, 0)
        if cache is not None:
            cache[positions] = keys_and_values
            # An accelerator compiles again for each size, so there the mask hides the unused positions instead.
            keys_and_values = cache[: start + x.shape[1]] if x.device.name == "cpu" else cache
        keys, values = wg.permute_dims(keys_and_values, (2, 1, 3, 0, 4))
        causal_mask = wg.arange(keys_and_values.shape[0]) <= positions[:, None]
        attended = nn.scaled_dot_product_attention(queries, keys, values, mask=causal_mask)
        x = x + self.dropout(self.attention_out(wg.moveaxis(attended, 1, 2).reshape(x.shape)))
        return x + self.dropout(self.mlp_out(nn.gelu(self.mlp_in(self.second_norm(x)), approximate=True)))


class GPT2(nn.Module):
    def __init__(self, config):
        width = config["n_embd"]
        zeros = nn.initializers.zeros  # The pretrained weights replace these, so drawing random ones would waste time.
        self.token_embedding = nn.Embedding(config["vocab_size"], width, weight_init=zeros)
        self.position_embedding = nn.Embedding(config["n_positions"], width, weight_init=zeros)
        self.blocks = [Block(width, config["n_head"]) for _ in range(config["n_layer"])]
        self.last_norm = nn.LayerNorm()

    def forward(self, tokens, start=0, caches=None):
        """Return the logits of the next token after each of `tokens`, whose first token is at position `start`."""
        positions = start + wg.arange(tokens.shape[1])
        x = self.token_embedding(tokens) + self.position_embedding(positions)
        for n, block in enumerate(self.blocks):
            x = block(x, start, caches and caches[n])
        return self.last_norm(x) @ self.token_embedding.weight.T

    def empty_caches(self, length):
        return [wg.zeros((length, 1, 2, x.heads, self.token_embedding.size // x.heads)) for x in self.blocks]


def pretrained(name=MODEL):
    model = GPT2(json.loads(Path(hf_hub_download(name, "config.json")).read_text()))
    pattern = "|".join(rf"\b{re.escape(old)}\b" for old in RENAMED)
    state = {}
    for key, value in wg.load(hf_hub_download(name, "model.safetensors")).items():
        if not key.endswith(".attn.bias"):  # a causal mask, not a weight
            state[re.sub(pattern, lambda match: RENAMED[match[0]], key.removeprefix("transformer."))] = value
    model.load_state_dict(state)
    return model.build(wg.zeros((1, 1), dtype=wg.int64)).eval()


def generate(model, prompt, count, temperature):
    """Yield `count` tokens with their probabilities, by top-40 sampling.

    The prompt is read only once, so it runs eagerly. One compiled program then serves all later positions.
    """
    caches = model.empty_caches(len(prompt) + count)
    tokens, start = prompt, 0
    predict = lambda tokens, start: model(tokens, start, caches)[0, -1]
    compiled = wg.jit(predict, dynamic=True)
    for _ in range(count):
        with wg.no_grad():
            logits = (compiled if start else predict)(wg.tensor([tokens]), start)
        top_logits, top_tokens = wg.top_k(logits, 40)
        index = wg.random.categorical(wg.random.next_key(), top_logits / temperature) if temperature else 0
        token = top_tokens[index].item()
        yield token, nn.softmax(logits)[token].item()
        tokens, start = [token], start + len(tokens)


def fine_tune(model, tokens, steps, length):
    """Train on passages of `length` tokens, and return the loss of each step."""
    if len(tokens) <= length:
        sys.exit(f"the text has {len(tokens)} tokens, but needs more than --length, {length}")
    passages = [tokens[n : n + length + 1] for n in range(0, len(tokens) - length, length)]
    batches = Dataset.from_tensor_slices(passages).shuffle().repeat().batch(2).take(steps)
    optimizer = optim.AdamW(model.parameters(), lr=5e-5, clip_norm=1.0)
    step = wg.jit(lambda batch: optimizer.minimize(lambda: nn.cross_entropy(model(batch[:, :-1]), batch[:, 1:])))
    model.train()
    losses = [step(batch).item() for batch in tqdm(batches, desc="fine-tuning", unit="step")]
    model.eval()
    return losses


def draw(path, losses, words, probabilities):
    figure = Figure(figsize=(12, 6 if losses else 3.5), layout="constrained")
    *upper, lower = figure.subplots(2 if losses else 1, squeeze=False)[:, 0]
    for axes in upper:
        axes.plot(losses)
        axes.set(xlabel="step", ylabel="cross-entropy", title="Fine-tuning")
    lower.bar(range(len(words)), probabilities)
    lower.set_xticks(range(len(words)), [ascii(word)[1:-1] for word in words], rotation=90, parse_math=False)
    lower.set(ylabel="probability", title="The first tokens that were generated")
    figure.savefig(path)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", default="The derivative of a function is")
    parser.add_argument("--tokens", type=int, default=60, help="how many to generate")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 always takes the likeliest token")
    parser.add_argument("--fine-tune", type=Path, metavar="FILE", help="a text file to learn from first")
    parser.add_argument("--encoding", default="utf-8", help="the encoding of the --fine-tune file")
    parser.add_argument("--steps", type=int, default=30, help="the number of fine-tuning steps")
    parser.add_argument("--length", type=int, default=64, help="the tokens in one passage of fine-tuning")
    parser.add_argument("--picture", type=Path, default=Path("gpt2.png"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu", help='"cpu", "gpu", "tpu" or "xla"')
    return parser.parse_args()


def main(options):
    wg.random.seed(options.seed)
    model = pretrained()
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    prompt = tokenizer.encode(options.prompt or "<|endoftext|>").ids
    context_length = len(model.position_embedding.weight)
    if not 0 < options.tokens <= context_length - len(prompt):
        sys.exit(f"after this prompt, --tokens must lie from 1 to {context_length - len(prompt)}")
    losses = []
    if options.fine_tune:
        text = "\n".join(Dataset.from_text_lines(options.fine_tune, encoding=options.encoding))
        losses = fine_tune(model, tokenizer.encode(text).ids, options.steps, options.length)
        print("loss:", *[f"{loss:.2f}" for loss in losses])
    drawn = generate(model, prompt, options.tokens, options.temperature)
    tokens, probabilities = zip(*[next(drawn) for _ in trange(options.tokens, desc="generating")], strict=True)
    draw(options.picture, losses, [tokenizer.decode([token]) for token in tokens[:60]], probabilities[:60])
    print(f"saved {options.picture}")
    print(tokenizer.decode([*prompt, *tokens]))


if __name__ == "__main__":
    options = parse_options()
    with wg.device(options.device):
        main(options)
