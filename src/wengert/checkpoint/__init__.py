"""Saving tensors in safetensors files, and checkpoints of a whole training run."""

import sys
from types import ModuleType
from typing import NoReturn


class _CheckpointPackage(ModuleType):
    """Once this package is imported, it is what a user of `jax.checkpoint` finds as `wg.checkpoint`."""

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("wg.checkpoint is not a function; to recompute `f` in the backward pass, write `wg.remat(f)`")


sys.modules[__name__].__class__ = _CheckpointPackage
