"""The class that marks a tensor as a random key."""

from __future__ import annotations

from typing import cast

from wengert.core.values import Value
from wengert.ops.views import ViewOp
from wengert.tensors.cell import FrameTag
from wengert.tensors.frames import thread_state
from wengert.tensors.operands import to_value
from wengert.tensors.tensor import Tensor


class KeyTensor(Tensor):
    """A random key, or an array of keys, from `wg.random`.

    It behaves as any uint32 tensor does, except that it may stay on the CPU when it is used with another device.
    Splitting keys then never waits for that device. Views, items and copies of a key tensor are key tensors too.
    """

    __slots__ = ()
    _is_key = True

    @staticmethod
    def of(x: object, caller: str) -> KeyTensor:
        """Return `x` as a key tensor. `caller` names the public function, for error messages."""
        return x if isinstance(x, KeyTensor) else KeyTensor._new(to_value(x, caller), thread_state.frame.tag)

    def _new_like(self, value: Value, tag: FrameTag) -> Tensor:
        return KeyTensor._new(value, tag)

    def _view(self, op: ViewOp) -> Tensor:
        return cast("Tensor", thread_state.frame.view(self, op, KeyTensor))

    def __getitem__(self, index: object) -> Tensor:
        item = super().__getitem__(index)
        return KeyTensor.of(item, "index") if item.shape else item
