"""Neural networks: `Module`, layers and their functional forms, activations, losses and initializers.

Channels and features are on the last axis. A layer learns the size of that axis from its first input.
"""

from wengert.arrays.nn_primitives import relu, sigmoid
from wengert.nn import initializers
from wengert.nn.activations import (
    elu,
    gelu,
    leaky_relu,
    log_sigmoid,
    log_softmax,
    selu,
    silu,
    softmax,
    softplus,
)
from wengert.nn.attention import MultiHeadAttention, scaled_dot_product_attention
from wengert.nn.basic import Dense, Dropout, Embedding, Flatten, Sequential, dense, dropout, embedding, one_hot
from wengert.nn.convolution import (
    Conv1D,
    Conv1DTranspose,
    Conv2D,
    Conv2DTranspose,
    conv1d,
    conv2d,
    conv_transpose1d,
    conv_transpose2d,
)
from wengert.nn.losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    cross_entropy,
    huber_loss,
    mse_loss,
)
from wengert.nn.module import Module
from wengert.nn.normalization import (
    BatchNorm,
    GroupNorm,
    LayerNorm,
    RMSNorm,
    batch_norm,
    group_norm,
    layer_norm,
    rms_norm,
)
from wengert.nn.pooling import (
    AvgPool1D,
    AvgPool2D,
    MaxPool1D,
    MaxPool2D,
    avg_pool1d,
    avg_pool2d,
    max_pool1d,
    max_pool2d,
)
from wengert.nn.recurrent import GRU, LSTM, GRUCell, LSTMCell, gru_cell, lstm_cell
from wengert.utils.habit_hooks import explain_missing_names as _explain_missing_names
from wengert.utils.old_paths import keep_old_path as _keep_old_path

_keep_old_path("wengert.nn.standardising", {f.__name__: f for f in (group_norm, layer_norm, rms_norm)})

__all__ = [
    "GRU",
    "LSTM",
    "AvgPool1D",
    "AvgPool2D",
    "BatchNorm",
    "Conv1D",
    "Conv1DTranspose",
    "Conv2D",
    "Conv2DTranspose",
    "Dense",
    "Dropout",
    "Embedding",
    "Flatten",
    "GRUCell",
    "GroupNorm",
    "LSTMCell",
    "LayerNorm",
    "MaxPool1D",
    "MaxPool2D",
    "Module",
    "MultiHeadAttention",
    "RMSNorm",
    "Sequential",
    "avg_pool1d",
    "avg_pool2d",
    "batch_norm",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "conv1d",
    "conv2d",
    "conv_transpose1d",
    "conv_transpose2d",
    "cross_entropy",
    "dense",
    "dropout",
    "elu",
    "embedding",
    "gelu",
    "group_norm",
    "gru_cell",
    "huber_loss",
    "initializers",
    "layer_norm",
    "leaky_relu",
    "log_sigmoid",
    "log_softmax",
    "lstm_cell",
    "max_pool1d",
    "max_pool2d",
    "mse_loss",
    "one_hot",
    "relu",
    "rms_norm",
    "scaled_dot_product_attention",
    "selu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
]

_explain_missing_names(__name__)
