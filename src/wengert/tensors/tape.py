"""Tapes. A tape is the spans of time in which it was open, and the tensors that it was asked to watch."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Self

import numpy as np

from wengert.core import tree
from wengert.core.dtypes import is_inexact
from wengert.core.tree import Tree
from wengert.core.values import Value
from wengert.core.world import job
from wengert.interpreters.batching import BatchInterpreter
from wengert.interpreters.graph import Node, ancestors, clock
from wengert.interpreters.recording import detached
from wengert.interpreters.reverse import BackwardPass
from wengert.ops.broadcasting import broadcast
from wengert.ops.shaping import moveaxis, reshape
from wengert.ops.slicing import concat, slice_axis
from wengert.tensors import history
from wengert.tensors.cell import ViewInfo, root_of, tag_of
from wengert.tensors.frames import Frame, TapeWatch, thread_state
from wengert.tensors.gradient_sources import sources as known_sources
from wengert.tensors.independence import Independence
from wengert.tensors.tensor import Tensor
from wengert.utils.source_info import api_boundary


class GradientTape:
    """Records what runs inside its `with` block, to differentiate it afterwards.

    It watches whatever requires grad, and what is passed to `watch`. Only a `persistent` tape answers twice.

    >>> w = wg.Variable(3.0)
    >>> with wg.GradientTape() as tape:
    ...     y = w * w
    >>> tape.gradient(y, w)
    Tensor(6., dtype=float32)
    """

    def __init__(self, persistent: bool = False) -> None:
        self._persistent, self._spent = persistent, False
        self._frame: Frame | None = None
        self._spans: list[list[float]] = []
        self._watches: dict[int, TapeWatch] = {}

    def __enter__(self) -> Self:
        frame = self._own_frame("GradientTape")
        if self._is_open():
            raise RuntimeError("GradientTape: the tape is open already; nest a second tape instead")
        self._refuse_if_spent("GradientTape")
        frame.unspent_tapes.add(self)
        self._open(frame)
        return self

    def __exit__(self, *exception: object) -> None:
        self._close()

    def _own_frame(self, caller: str) -> Frame:
        """The running frame, which must be the one in which the tape was first used."""
        frame = thread_state.frame
        if self._frame is not None and self._frame.tag is not frame.tag:
            raise RuntimeError(f"{caller}: a tape cannot record both inside and outside a transform; use two tapes")
        self._frame = frame
        return frame

    def _is_open(self) -> bool:
        return bool(self._spans) and self._spans[-1][1] == math.inf

    def _open(self, frame: Frame) -> None:
        self._spans.append([next(clock), math.inf])
        frame.open_tapes[self] = self._watches
        frame.tapes_changed()

    def _close(self) -> None:
        if self._frame is not None and self._is_open():
            self._spans[-1][1] = next(clock)
            del self._frame.open_tapes[self]
            self._frame.tapes_changed()

    def _refuse_if_spent(self, caller: str) -> None:
        if self._spent:
            raise RuntimeError(f"{caller}: the tape has answered once; make it with persistent=True to use it again")

    def _sees(self, node: Node) -> bool:
        for start, stop in self._spans:
            if start < node.time < stop:
                return True
        # A view is live, and so is as good as the tensor that it shows, whenever it was made.
        return node.op is not None and node.op.makes_view and bool(node.shape)

    @contextmanager
    def stop_recording(self) -> Iterator[None]:
        """Hide what runs inside this block from this tape."""
        if not self._is_open():
            raise RuntimeError("stop_recording: the tape is not recording; use it inside the tape's `with` block")
        frame = self._own_frame("stop_recording")
        self._close()
        try:
            yield
        finally:
            if not self._spent:
                self._open(frame)

    def watch(self, tensors: object) -> None:
        """Record what is computed from a tensor, or a tree of them, that does not require grad. It is not changed."""
        frame = self._own_frame("watch")
        for x in tree.flatten(tensors)[0]:
            if not isinstance(x, Tensor):
                raise ValueError(f"watch: expected a tensor, not {type(x).__name__}; convert it with wg.asarray")
            if not is_inexact(x.dtype):
                raise TypeError(f"watch: only floats have gradients, not {x.dtype}; convert with astype")
            cell = frame.resolve(x)
            self._watches[id(cell)] = frame.watch(cell, self)

    @api_boundary
    def gradient(self, target: object, sources: object, output_gradients: object = None) -> Tree:
        """The gradient of `target` for each tensor in the tree `sources`, or None where the tape saw no connection.

        A target that is not a scalar, or is a tree, is summed, after being weighted by `output_gradients`.
        """
        targets, structure = tensors_of(target, "gradient", "target")
        weights: Sequence[object] = [None] * len(targets)
        if output_gradients is not None:
            weights = tree.subtrees(structure, output_gradients, "gradient: output_gradients does not match target")
        seeds = [history.seed_for(y, weight, "gradient") for y, weight in zip(targets, weights, strict=True)]
        cells, structure = tensors_of(sources, "gradient", "sources")
        return gradient_tree(structure, cells, self._pull("gradient", targets, seeds, cells))

    @api_boundary
    def jacobian(self, target: Tensor, sources: object) -> Tree:
        """The derivative of each element of `target` by each of a source, with the shapes of the two side by side."""
        _one_tensor(target, "jacobian", "target")
        cells, structure = tensors_of(sources, "jacobian", "sources")
        rows = self._pull_each("jacobian", target, _basis(target.shape, target), cells)
        return gradient_tree(
            structure, cells, [g if g is None else reshape(g, target.shape + g.shape[1:]) for g in rows]
        )

    @api_boundary
    def batch_jacobian(self, target: Tensor, source: Tensor) -> Tensor | None:
        """The Jacobian of each `target[i]` with respect to `source[i]`. It raises if examples depend on each other."""
        _one_tensor(target, "batch_jacobian", "target")
        _one_tensor(source, "batch_jacobian", "source")
        if not target.shape or target.shape[:1] != source.shape[:1]:
            raise ValueError(
                f"batch_jacobian: target {target.shape} and source {source.shape} must have the same first axis"
            )
        basis = _basis(target.shape[1:], target)[:, None]
        count, test = len(basis), Independence(target.shape, target.dtype)
        seeds = concat([broadcast(basis, (count, *target.shape)), test.seeds()], 0)
        (found,) = self._pull_each("batch_jacobian", target, seeds, [source])
        if found is None:
            return None
        test.check(detached(slice_axis(found, 0, count, found.shape[0])))
        rows = slice_axis(found, 0, 0, count)
        return source._like(reshape(moveaxis(rows, 0, 1), target.shape + source.shape[1:]), thread_state.frame.tag)

    def _pull_each(self, caller: str, target: Tensor, seeds: Value, sources: list[Tensor]) -> list[Value | None]:
        """The gradients for a whole batch of seeds, in one pass."""
        level = BatchInterpreter(caller)
        try:
            found = self._pull(caller, [target], [level.wrap(seeds)], sources)
        finally:
            level.closed = True
        return [g if g is None else broadcast(level.unwrap(g), (seeds.shape[0], *g.shape)) for g in found]

    def _source_node(self, frame: Frame, x: Tensor) -> Node | None:
        cell = frame.resolve(x)
        if node := frame.recorder.node_of(cell._value):
            return node
        if watch := self._watches.get(id(cell)):
            return watch.node
        return cell._tag.node if isinstance(cell._tag, ViewInfo) else None  # a view of a tensor that was watched

    def _pull(
        self, caller: str, targets: list[Tensor], seeds: list[Value], sources: list[Tensor]
    ) -> list[Value | None]:
        self._refuse_if_spent(caller)
        if self._frame is None or not self._spans:
            raise RuntimeError(f"{caller}: the tape has recorded nothing; compute the target in its `with` block")
        frame = history.reachable(self._frame, caller)
        if frame.tag is thread_state.frame.tag:
            frame = thread_state.frame  # at the top level, the tape may have been recorded by another thread
        elif any(tag_of(y) is thread_state.frame.tag for y in targets):
            raise RuntimeError(f"{caller}: the target was computed inside a transform, so open the tape there too")
        ends = [(node, g) for y, g in zip(targets, seeds, strict=True) if (node := self._source_node(frame, y))]
        starts = [self._source_node(frame, x) for x in sources]
        nodes = ancestors((node for node, _ in ends), self._sees)
        if frame.outer_history:
            history.refuse_cut_history(frame, _views_of(frame, sources).intersection(nodes), caller)
        walk = BackwardPass(nodes, {node for node in starts if node}, self._sees)
        if not self._persistent:
            self._spent = True
            self._close()
            self._frame.unspent_tapes.discard(self)
        mode = thread_state.frame.mode
        found = history.run(frame, walk, ends, self._persistent, record=mode.recording and bool(frame.open_tapes))
        enclosed = mode.recording and (mode.taping or mode.differentiator is not None)
        return [(found[node] if enclosed else detached(found[node])) if node in found else None for node in starts]


def _views_of(frame: Frame, sources: list[Tensor]) -> set[Node]:
    """The nodes of views that were made outside the frame, of one of `sources`."""
    bases = {id(loan.original) for x in sources if (loan := frame.captures.get(id(frame.resolve(x))))}
    return {node for node, x in frame.outer_history.items() if isinstance(x._tag, ViewInfo) and id(root_of(x)) in bases}


def _basis(shape: tuple[int, ...], like: Tensor) -> np.ndarray:
    size = math.prod(shape)
    return np.eye(size, dtype=like._value.dtype).reshape(size, *shape)


def _one_tensor(x: object, caller: str, argument: str) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"{caller}: {argument} must consist of tensors, not {type(x).__name__}")
    return x


def tensors_of(items: object, caller: str, argument: str) -> tuple[list[Tensor], tree.Structure]:
    leaves, structure = tree.flatten(list(items) if isinstance(items, Iterator) else items)
    return [_one_tensor(x, caller, argument) for x in leaves], structure


def gradient_tree(structure: tree.Structure, sources: list[Tensor], gradients: list[Value | None]) -> object:
    home = thread_state.frame.tag
    cells = [g if g is None else x._like(g, home) for x, g in zip(sources, gradients, strict=True)]
    if job.world.size > 1:
        known_sources.note(cells, sources)
    return tree.unflatten(structure, cells)
