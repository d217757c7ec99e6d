"""Saving tensors in safetensors files, and checkpoints of a whole training run."""

import sys
from types import ModuleType
from typing import NoReturn


class _CheckpointPackage(ModuleType):
    """The class of this package. It points a user who calls `wg.checkpoint(f)`, as in JAX, to `wg.remat`."""

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("wg.checkpoint is not a function; to recompute `f` in the backward pass, write `wg.remat(f)`")


sys.modules[__name__].__class__ = _CheckpointPackage
