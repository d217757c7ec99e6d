"""`GradientTape`, TensorFlow's interface to reverse mode.

A tape stores no ops of its own, because the frame records history in any case. A global counter, `clock`, gives each
node of that history its `time`. The tape only notes the intervals of time during which it was open, and its backward
pass follows only the nodes that were created in them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Self

from wengert.core import tree
from wengert.core.dtypes import DType, is_inexact
from wengert.core.tree import Tree
from wengert.core.values import Value
from wengert.core.world import job
from wengert.interpreters.batching import BatchInterpreter
from wengert.interpreters.graph import Node, ancestors, clock
from wengert.interpreters.recording import detached
from wengert.interpreters.reverse import BackwardPass
from wengert.ops.broadcasting import broadcast
from wengert.ops.matrices import eye
from wengert.ops.shaping import moveaxis, pad_batch, reshape
from wengert.ops.slicing import concat, slice_axis
from wengert.tensors import history
from wengert.tensors.cell import ViewInfo, root_of, tag_of
from wengert.tensors.frames import Frame, TapeWatch, thread_state
from wengert.tensors.gradient_sources import sources as known_sources
from wengert.tensors.independence import IndependenceCheck
from wengert.tensors.tensor import Tensor
from wengert.utils.habit_hooks import explains_arguments
from wengert.utils.source_info import api_boundary


class GradientTape:
    """Records the ops that run inside its `with` block, so that they can be differentiated afterwards.

    The tape watches every tensor that requires grad, such as a trainable `Variable`, and every tensor that is passed to
    `watch`. Tapes can be nested for higher derivatives, and work inside `jit`, `vmap` and the other transforms.

    Args:
        persistent: Allow more than one call of `gradient`, `jacobian` or `batch_jacobian`. Otherwise the first call
            frees the saved values.

    >>> w = wg.Variable(3.0)
    >>> with wg.GradientTape() as tape:
    ...     y = w * w
    >>> tape.gradient(y, w)
    Tensor(6., dtype=float32)

    An outer tape records the gradient computation of an inner tape:

    >>> with wg.GradientTape() as outer:
    ...     with wg.GradientTape() as inner:
    ...         y = w**3
    ...     first_derivative = inner.gradient(y, w)
    >>> outer.gradient(first_derivative, w)
    Tensor(18., dtype=float32)
    """

    @explains_arguments
    def __init__(self, persistent: bool = False) -> None:
        self._persistent = persistent
        self._is_used_up = False
        self._frame: Frame | None = None
        self._intervals: list[list[float]] = []  # Each is a start and a stop. The stop is infinite while recording.
        self._watches: dict[int, TapeWatch] = {}  # The watched cells with their graph nodes, by the id of the cell.

    def __enter__(self) -> Self:
        frame = self._bind_to_running_frame("GradientTape")
        if self._is_open():
            raise RuntimeError("GradientTape: the tape is open already; nest a second tape instead")
        self._check_not_used_up("GradientTape")
        frame.usable_tapes.add(self)  # Other backward passes then keep the saved values that this tape needs.
        self._open(frame)
        return self

    def __exit__(self, *exception: object) -> None:
        self._close()

    def _bind_to_running_frame(self, caller: str) -> Frame:
        """Return the running frame. The first call ties the tape to that frame, and later calls must come from it."""
        frame = thread_state.frame
        if self._frame is not None and self._frame.tag is not frame.tag:
            raise RuntimeError(f"{caller}: a tape cannot record both inside and outside a transform; use two tapes")
        self._frame = frame
        return frame

    def _is_open(self) -> bool:
        return bool(self._intervals) and self._intervals[-1][1] == math.inf

    def _open(self, frame: Frame) -> None:
        self._intervals.append([next(clock), math.inf])
        frame.open_tapes[self] = self._watches
        frame.update_tapes()

    def _close(self) -> None:
        if self._frame is not None and self._is_open():
            self._intervals[-1][1] = next(clock)
            del self._frame.open_tapes[self]
            self._frame.update_tapes()

    def _check_not_used_up(self, caller: str) -> None:
        if self._is_used_up:
            raise RuntimeError(f"{caller}: the tape was already used; create it with persistent=True to use it again")

    def _has_recorded(self, node: Node) -> bool:
        """Return whether the op of `node` counts as recorded on this tape."""
        for start, stop in self._intervals:
            if start < node.time < stop:
                return True
        # A view always reflects the tensor that it views, so it counts as recorded no matter when it was taken.
        # A result without axes does not, because indexing a single element gives a snapshot and not a view.
        return node.op is not None and node.op.makes_view and bool(node.shape)

    @contextmanager
    def stop_recording(self) -> Iterator[None]:
        """Pause this tape inside a `with` block. Other tapes go on recording.

        >>> w = wg.Variable(3.0)
        >>> with wg.GradientTape() as tape:
        ...     with tape.stop_recording():
        ...         constant = w * w
        ...     y = constant * w
        >>> tape.gradient(y, w)
        Tensor(9., dtype=float32)
        """
        if not self._is_open():
            raise RuntimeError("stop_recording: the tape is not recording; use it inside the tape's `with` block")
        frame = self._bind_to_running_frame("stop_recording")
        self._close()
        try:
            yield
        finally:
            if not self._is_used_up:
                self._open(frame)

    def watch(self, tensors: object) -> None:
        """Let this tape differentiate with respect to tensors that do not require grad.

        Args:
            tensors: A float tensor, or a tree of them. Their `requires_grad` stays as it is.

        >>> x = wg.tensor([1.0, 2.0])
        >>> with wg.GradientTape() as tape:
        ...     tape.watch(x)
        ...     y = (x * x).sum()
        >>> tape.gradient(y, x)
        Tensor([2., 4.], dtype=float32)
        """
        frame = self._bind_to_running_frame("watch")
        for x in tree.flatten(tensors)[0]:
            if not isinstance(x, Tensor):
                raise ValueError(f"watch: expected a tensor, not {type(x).__name__}; convert it with wg.asarray")
            if not is_inexact(x.dtype):
                raise TypeError(f"watch: only floats have gradients, not {x.dtype}; convert with astype")
            cell = frame.resolve(x)
            self._watches[id(cell)] = frame.watch(cell, self)

    @api_boundary
    @explains_arguments
    def gradient(self, target: object, sources: object, output_gradients: object = None) -> Tree:
        """Return the gradient of `target` with respect to each tensor in `sources`.

        Args:
            target: A tensor or a tree of tensors. All its elements are summed.
            sources: A tensor or a tree of tensors, such as a list, a dict or a module.
            output_gradients: The cotangent of `target`, with its structure and shapes. It weights the sum, and is all
                ones by default.

        Returns:
            A tree like `sources`. It has None for each source that the tape did not see `target` depend on.

        >>> w, unused = wg.Variable([1.0, 2.0]), wg.Variable(0.0)
        >>> with wg.GradientTape() as tape:
        ...     y = w * w
        >>> tape.gradient(y, [w, unused])
        [Tensor([2., 4.], dtype=float32), None]
        """
        targets, target_structure = flatten_tensors(target, "gradient", "target")
        cotangents: Sequence[object] = [None] * len(targets)
        if output_gradients is not None:
            mismatch = "gradient: output_gradients does not match target"
            cotangents = tree.flatten_up_to(target_structure, output_gradients, mismatch)
        seeds = [history.as_cotangent(y, v, "gradient") for y, v in zip(targets, cotangents, strict=True)]
        flat_sources, structure = flatten_tensors(sources, "gradient", "sources")
        return unflatten_gradients(structure, flat_sources, self._vjp("gradient", targets, seeds, flat_sources))

    @api_boundary
    def jacobian(self, target: Tensor, sources: object) -> Tree:
        """Return the Jacobian of `target` with respect to each tensor in `sources`.

        Args:
            target: One tensor.
            sources: A tensor or a tree of tensors.

        Returns:
            A tree like `sources`. Each Jacobian has the shape `target.shape + source.shape`, or is None if the tape did
            not see `target` depend on that source.

        >>> w = wg.Variable([1.0, 2.0])
        >>> with wg.GradientTape() as tape:
        ...     y = w * w
        >>> tape.jacobian(y, w).tolist()
        [[2.0, 0.0], [0.0, 4.0]]
        """
        _require_tensor(target, "jacobian", "target")
        flat_sources, structure = flatten_tensors(sources, "jacobian", "sources")
        basis = _standard_basis(target.shape, target._value.dtype)
        rows_by_source = self._batched_vjp("jacobian", target, basis, flat_sources)
        jacobians = [None if rows is None else reshape(rows, target.shape + rows.shape[1:]) for rows in rows_by_source]
        return unflatten_gradients(structure, flat_sources, jacobians)

    @api_boundary
    def batch_jacobian(self, target: Tensor, source: Tensor) -> Tensor | None:
        """Return the Jacobian of each example `target[i]` with respect to `source[i]`.

        Args:
            target: A tensor of shape `(batch, *target_shape)`.
            source: A tensor of shape `(batch, *source_shape)`.

        Returns:
            A tensor of shape `(batch, *target_shape, *source_shape)`, or None if the tape did not see `target` depend
            on `source`.

        Raises:
            ValueError: If the examples depend on each other, as they do in a `BatchNorm` that is training.

        >>> x = wg.Variable([[1.0, 2.0], [3.0, 4.0]])
        >>> with wg.GradientTape() as tape:
        ...     y = x * x
        >>> tape.batch_jacobian(y, x).tolist()
        [[[2.0, 0.0], [0.0, 4.0]], [[6.0, 0.0], [0.0, 8.0]]]
        """
        _require_tensor(target, "batch_jacobian", "target")
        _require_tensor(source, "batch_jacobian", "source")
        if not target.shape or target.shape[:1] != source.shape[:1]:
            raise ValueError(
                f"batch_jacobian: target {target.shape} and source {source.shape} must have the same first axis"
            )
        # Each basis vector is applied to all examples at once. The same pass also carries a few extra
        # cotangents, whose gradients show whether the examples are independent.
        basis = _standard_basis(target.shape[1:], target._value.dtype)
        row_count = basis.shape[0]
        basis = pad_batch(basis, target.ndim)
        independence = IndependenceCheck(target.shape, target.dtype)
        seeds = concat([broadcast(basis, (row_count, *target.shape)), independence.cotangents()], 0)
        (gradients,) = self._batched_vjp("batch_jacobian", target, seeds, [source])
        if gradients is None:
            return None
        independence.check(detached(slice_axis(gradients, 0, row_count, gradients.shape[0])))
        rows = moveaxis(slice_axis(gradients, 0, 0, row_count), 0, 1)
        return source._new_like(reshape(rows, target.shape + source.shape[1:]), thread_state.frame.tag)

    def _batched_vjp(self, caller: str, target: Tensor, seeds: Value, sources: list[Tensor]) -> list[Value | None]:
        """Like `_vjp`, for a batch of cotangents along the first axis of `seeds`, in one backward pass."""
        level = BatchInterpreter(caller)
        try:
            gradients = self._vjp(caller, [target], [level.wrap(seeds)], sources)
        finally:
            level.closed = True
        return [None if g is None else broadcast(level.unwrap(g), (seeds.shape[0], *g.shape)) for g in gradients]

    def _node_of(self, frame: Frame, x: Tensor) -> Node | None:
        """Return the node that `x` has in the history, or that it had while this tape was open."""
        cell = frame.resolve(x)
        if node := frame.recorder.node_of(cell._value):
            return node
        if watch := self._watches.get(id(cell)):
            return watch.node
        return cell._tag.node if isinstance(cell._tag, ViewInfo) else None  # It may be a view of a watched tensor.

    def _vjp(self, caller: str, targets: list[Tensor], seeds: list[Value], sources: list[Tensor]) -> list[Value | None]:
        """Return the gradient for each source, given the cotangents `seeds` of the targets."""
        self._check_not_used_up(caller)
        if self._frame is None or not self._intervals:
            raise RuntimeError(f"{caller}: the tape has recorded nothing; compute the target in its `with` block")
        frame = self._frame
        history.check_history_reachable(frame, caller)
        if frame.tag is thread_state.frame.tag:
            # The top-level frames of all threads share one tag. Use this thread's, even if another thread recorded.
            frame = thread_state.frame
        elif any(tag_of(y) is thread_state.frame.tag for y in targets):
            raise RuntimeError(f"{caller}: the target was computed inside a transform, so open the tape there too")
        node_seeds = [(node, g) for y, g in zip(targets, seeds, strict=True) if (node := self._node_of(frame, y))]
        source_nodes = [self._node_of(frame, x) for x in sources]
        nodes = ancestors((node for node, _ in node_seeds), self._has_recorded)
        if frame.outer_history:  # The transform has used tensors whose history lies outside it.
            history.check_no_outer_history(frame, _captured_views_of(frame, sources).intersection(nodes), caller)
        backward_pass = BackwardPass(nodes, {node for node in source_nodes if node}, self._has_recorded)
        if not self._persistent:
            self._is_used_up = True
            self._close()
            self._frame.usable_tapes.discard(self)
        mode = thread_state.frame.mode
        create_graph = mode.recording and bool(frame.open_tapes)
        by_node = history.run_backward_pass(frame, backward_pass, node_seeds, self._persistent, create_graph)
        gradients = [by_node.get(node) if node else None for node in source_nodes]
        # Only an enclosing tape or transform may differentiate a tape's gradient. To `.backward()` it is a constant.
        if mode.recording and (mode.taping or mode.differentiator is not None):
            return gradients
        return [None if g is None else detached(g) for g in gradients]


def _captured_views_of(frame: Frame, sources: list[Tensor]) -> set[Node]:
    """Return the nodes of the views of `sources` that were taken outside the frame and then used inside it."""
    root_ids = {id(capture.original) for x in sources if (capture := frame.captures.get(id(frame.resolve(x))))}
    return {
        node
        for node, original in frame.outer_history.items()
        if isinstance(original._tag, ViewInfo) and id(root_of(original)) in root_ids
    }


def _standard_basis(shape: tuple[int, ...], dtype: DType) -> Value:
    size = math.prod(shape)
    return reshape(eye(size, size, dtype), (size, *shape))


def _require_tensor(x: object, caller: str, argument: str) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"{caller}: {argument} must consist of tensors, not {type(x).__name__}")
    return x


def flatten_tensors(items: object, caller: str, argument: str) -> tuple[list[Tensor], tree.Structure]:
    """Flatten a tree or an iterator, and check that all its leaves are tensors."""
    leaves, structure = tree.flatten(list(items) if isinstance(items, Iterator) else items)
    return [_require_tensor(x, caller, argument) for x in leaves], structure


def unflatten_gradients(structure: tree.Structure, sources: list[Tensor], gradients: list[Value | None]) -> object:
    """Return the gradients as a tree of tensors, and remember their sources if the job has several ranks."""
    tag = thread_state.frame.tag
    cells = [g if g is None else x._new_like(g, tag) for x, g in zip(sources, gradients, strict=True)]
    # `average_gradients` looks the sources up, to check that all ranks hold equal weights.
    if job.world.size > 1:
        known_sources.record(cells, sources)
    return tree.unflatten(structure, cells)
