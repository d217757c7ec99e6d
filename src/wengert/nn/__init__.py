"""Activations and losses."""

from wengert.nn.activations import log_softmax, relu, sigmoid, softmax
from wengert.nn.losses import cross_entropy

__all__ = ["cross_entropy", "log_softmax", "relu", "sigmoid", "softmax"]
