"""Optimizers, learning rate schedules and gradient clipping."""

from wengert.optim.algorithms import SGD, Adagrad, Adam, AdamW, RMSprop
from wengert.optim.clipping import clip_by_global_norm, clip_grad_norm_
from wengert.optim.lbfgs import LBFGS
from wengert.optim.optimizer import Optimizer
from wengert.optim.schedules import cosine_decay, exponential_decay, linear_schedule, piecewise_constant
from wengert.utils.habit_hooks import explain_missing_names as _explain_missing_names
from wengert.utils.old_paths import keep_old_path as _keep_old_path

_keep_old_path("wengert.optim.first_order", {cls.__name__: cls for cls in (SGD, Adam, AdamW, RMSprop, Adagrad)})

__all__ = [
    "LBFGS",
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Optimizer",
    "RMSprop",
    "clip_by_global_norm",
    "clip_grad_norm_",
    "cosine_decay",
    "exponential_decay",
    "linear_schedule",
    "piecewise_constant",
]

_explain_missing_names(__name__)
