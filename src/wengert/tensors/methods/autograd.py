"""The methods of PyTorch's interface to reverse mode: `requires_grad`, `backward`, `.grad` and hooks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, Self, cast

import numpy as np

from wengert.core.devices import device_of
from wengert.core.dtypes import is_inexact
from wengert.interpreters.graph import Node
from wengert.interpreters.recording import detached
from wengert.ops.elementwise import positive, snapshot
from wengert.ops.transfer import move
from wengert.tensors import history
from wengert.tensors.cell import Cell
from wengert.tensors.frames import thread_state
from wengert.tensors.history import HookHandle
from wengert.tensors.methods import TensorT
from wengert.tensors.operands import ArrayLike
from wengert.utils.source_info import api_boundary


class AutogradMethods(Cell, Generic[TensorT]):
    __slots__ = ()

    @property
    def requires_grad(self) -> bool:
        """Whether ops on this tensor are recorded for a backward pass."""
        frame = thread_state.frame
        return frame.recorder.node_of(frame.resolve(self)._value) is not None

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.requires_grad_(requires_grad)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Make this tensor a leaf that requires grad, or with False make it stop requiring grad. Return the tensor.

        A view that becomes a leaf stops sharing its values with the tensor that it was taken from.

        >>> wg.ones(2).requires_grad_()
        Tensor([1., 1.], dtype=float32, requires_grad=True)
        """
        if requires_grad and not is_inexact(self.dtype):
            raise TypeError(f"requires_grad: only floats have gradients, not {self.dtype}; pass dtype=wg.float32")
        thread_state.frame.set_requires_grad(self, bool(requires_grad))
        return self

    @property
    def grad_fn(self) -> Node | None:
        """The graph node of the op that computed this tensor, or None for a leaf or a tensor without history."""
        node = thread_state.frame.node_of(self)
        return node if node and node.parents else None

    @property
    def grad(self) -> TensorT | None:
        """The sum of the gradients that `backward` has computed for this tensor since `.grad` was set to None."""
        return cast("TensorT | None", thread_state.frame.grad_of(self))

    @grad.setter
    def grad(self, grad: ArrayLike | None) -> None:
        frame = thread_state.frame
        value = None if grad is None else move(history.as_cotangent(self, grad, "grad"), device_of(self._value))
        frame.set_grad(self, None if value is None else self._new_like(value, frame.tag))

    @api_boundary
    def backward(
        self, gradient: ArrayLike | None = None, retain_graph: bool = False, create_graph: bool = False
    ) -> None:
        """Add the gradient of this tensor with respect to each leaf that it was computed from to that leaf's `.grad`.

        This works in eager code and inside `jit`. Inside other transforms, use `wg.grad` or a `GradientTape`.

        Args:
            gradient: The cotangent, which has this tensor's shape. A tensor with one element needs none.
            retain_graph: Keep the saved values, so that another backward pass can go through the same graph.
            create_graph: Record the backward pass, so that the gradients can be differentiated. This implies
                `retain_graph`.

        >>> x = wg.tensor([1.0, 2.0], requires_grad=True)
        >>> (x * x).backward(wg.tensor([1.0, 10.0]))
        >>> x.grad
        Tensor([ 2., 40.], dtype=float32)
        """
        history.backward(self, gradient, retain_graph, create_graph)

    def retain_grad(self) -> None:
        """Make `backward` fill the `.grad` of this intermediate result, as it does for leaves.

        >>> y = 3 * wg.tensor(1.0, requires_grad=True)
        >>> y.retain_grad()
        >>> (y * y).backward()
        >>> y.grad
        Tensor(6., dtype=float32)
        """
        history.retain_grad(self)

    def register_hook(self, hook: Callable[[TensorT], ArrayLike | None]) -> HookHandle:
        """Call `hook` on this tensor's gradient in each backward pass. A result other than None replaces the gradient.

        Returns:
            A handle whose `remove()` unregisters the hook.

        >>> x = wg.tensor([1.0, 2.0], requires_grad=True)
        >>> handle = x.register_hook(lambda g: g / 2)
        >>> x.sum().backward()
        >>> x.grad
        Tensor([0.5, 0.5], dtype=float32)
        """
        return history.register_hook(self, cast("Callable[[Cell], object]", hook))

    def detach(self) -> TensorT:
        """Return a copy that is a constant with respect to every derivative. Writes to it do not reach this tensor.

        >>> x = wg.tensor(3.0, requires_grad=True)
        >>> (x * x.detach()).backward()
        >>> x.grad
        Tensor(3., dtype=float32)
        """
        frame = thread_state.frame
        value = detached(frame.read_with_history(self))
        if type(value) is np.ndarray and value.base is not None:
            value = snapshot(value)
        return cast("TensorT", self._new_like(value, frame.tag))

    def clone(self) -> TensorT:
        """Return a copy through which gradients flow back to this tensor. Writes to it do not reach this tensor.

        >>> x = wg.tensor([1.0, 2.0], requires_grad=True)
        >>> y = x.clone()
        >>> y[0] = 0
        >>> y.sum().backward()
        >>> x.grad
        Tensor([0., 1.], dtype=float32)
        """
        frame = thread_state.frame
        # `positive` is an identity op, which gives the copy its own node in the autograd graph.
        return cast("TensorT", self._new_like(positive(frame.read(self)), frame.tag))
