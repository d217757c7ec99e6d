"""Small models for comparing training across devices. Each `*_model` function returns a model and an input."""

import operator

import numpy as np

import wengert as wg
from tests.support.inputs import normal_float32
from wengert import nn, optim


def convolutional_model():
    layers = [nn.Conv2D(4, 3, padding="same"), nn.BatchNorm(), nn.relu, nn.MaxPool2D(2), nn.Flatten(), nn.Dropout(0.2)]
    return nn.Sequential(*layers, nn.Dense(3)), normal_float32(6, 8, 8, 2)


def recurrent_model():
    layers = [nn.Embedding(9, 8), nn.LSTM(8), operator.itemgetter(0), nn.LayerNorm(), lambda x: x[:, -1]]
    return nn.Sequential(*layers, nn.Dense(3)), np.arange(30).reshape(6, 5) % 9


def attention_model():
    class Net(nn.Module):
        def __init__(self):
            self.attention, self.out = nn.MultiHeadAttention(2), nn.Dense(3)

        def forward(self, x):
            return self.out(self.attention(x, causal=True).mean(1))

    return Net(), normal_float32(6, 5, 8)


def make_training_step(make_model, device, wrap):
    """Return a function that takes one optimizer step on `device` and returns the loss."""
    wg.random.seed(0)
    model, x = make_model()
    model.build(x).to(device)
    optimizer = optim.AdamW(model, optim.cosine_decay(0.01, 9), clip_norm=1.0, eps=1e-3)
    step = wrap(lambda x, labels: optimizer.minimize(lambda: nn.cross_entropy(model(x), labels)))
    return lambda: step(wg.asarray(x, device=device), wg.asarray(np.arange(6) % 3, device=device)).item()
