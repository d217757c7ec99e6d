"""A user's script. It trains a model in all three styles, and must pass mypy and pyright."""

import tempfile
from pathlib import Path
from typing import assert_type

import numpy as np

import wengert as wg
import wengert.numpy as wnp
from wengert import nn, optim


class Net(nn.Module):
    def __init__(self) -> None:
        self.body = nn.Sequential(nn.Dense(16, wg.tanh), nn.LayerNorm())
        self.head = nn.Dense(2, weight_init=nn.initializers.he_normal())

    def forward(self, x: wg.Tensor) -> wg.Tensor:
        logits: wg.Tensor = self.head(self.body(x))
        return logits


def loss_of(model: Net, x: wg.Tensor, labels: wg.Tensor) -> wg.Tensor:
    return nn.cross_entropy(model(x), labels)


wg.random.seed(0)
points = wg.random.normal(wg.random.key(0), (256, 2))
classes = (points[:, 0] * points[:, 1] > 0).astype(wg.int64)
model = Net().build(points)
optimizer = optim.Adam(model.parameters(), lr=optim.cosine_decay(0.03, 300))


@wg.jit
def step(x: wg.Tensor, labels: wg.Tensor) -> wg.Tensor:
    optimizer.zero_grad()
    loss = loss_of(model, x, labels)
    loss.backward()
    optimizer.step()
    return loss


for x, labels in wg.data.Dataset.from_tensor_slices((points, classes)).shuffle().batch(64).repeat(60):
    assert_type(step(x, labels), wg.Tensor)
with wg.GradientTape() as tape:
    loss = loss_of(model, points, classes)
optimizer.apply_gradients(zip(tape.gradient(loss, model.parameters()), model.parameters(), strict=True))
optimizer.step(wg.grad(loss_of)(model, points, classes))

w = wg.Variable(np.eye(2), name="w")
with wg.no_grad(), wg.default_dtype(wg.float64):
    w -= 0.1 * wg.linalg.inv(w) @ w.T
    w[0, 1] = wg.special.erf(0.5)
assert_type(wg.vmap(wg.sin)(w).mean(axis=0, keepdims=True).reshape(-1), wg.Tensor)
assert_type(wg.einsum("ij->j", w).numpy(), np.ndarray)
first, second = wg.random.split(wg.random.key(1))
total, sums = wg.scan(lambda total, x: (total + x, total), wg.zeros(()), wg.arange(3.0))
values, vectors = wg.linalg.eigh(w + w.mT)
with wg.debug.detect_nans():
    wg.debug.check_grads(wg.tanh, (wg.fft.fft(values).real,))

with tempfile.TemporaryDirectory() as folder:
    checkpoint = wg.Checkpoint(model=model, optimizer=optimizer)
    checkpoint.save(folder)
    assert checkpoint.restore(wg.latest_checkpoint(folder))
    wg.save(w.astype(wg.bfloat16), Path(folder, "w.safetensors"))

accuracy = float((wg.argmax(model(points), 1) == classes).mean())
assert accuracy > 0.9
print(f"accuracy {accuracy:.2f}")

grid = wnp.linspace(0, 1, 5)
assert wnp.allclose(wg.grad(lambda x: wnp.sum(wnp.sin(x).cumsum()[-1]))(grid), wnp.cos(grid))
try:
    getattr(wg, "cat")  # noqa: B009 - The advice comes from data files, which the wheel must hold.
except AttributeError as error:
    advice = str(error)
    assert "concat" in advice
