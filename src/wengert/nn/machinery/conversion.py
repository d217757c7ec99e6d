"""Changes the dtype or the device of a module's tensors in place, for `Module.to`.

Each tensor stays the same object, so that optimizers and hooks that refer to it go on working.
"""

from collections.abc import Iterable
from functools import partial

from wengert.core.devices import Device
from wengert.core.dtypes import DType, compute_dtype, kind
from wengert.core.values import Value
from wengert.interpreters.recording import detached
from wengert.nn.machinery.layout import Role, Walk
from wengert.ops.pointwise import cast
from wengert.ops.transfer import move
from wengert.tensors.cell import ViewInfo, invalidate_views, root_of
from wengert.tensors.frames import thread_state
from wengert.tensors.functionalization import Commit
from wengert.tensors.restorable import check_no_overflow, state_key
from wengert.tensors.tensor import Tensor


def convert_tensors(walk: Walk, dtype: DType | None, device: Device | None, statistics: Iterable[Tensor]) -> None:
    """Convert the floats to `dtype`, and move all tensors to `device`. If any conversion fails, nothing changes.

    `walk` lists the module's tensors (`leaves`), with the path to each and its role, such as parameter or constant.
    The running `statistics` stay in at least float32, because small updates would be lost in half precision.
    """
    frame = thread_state.frame
    if device is not None and frame.parent is not None:
        raise RuntimeError("to: a module cannot change its device inside a transform; move it outside")
    statistic_ids = set(map(id, statistics))
    leaf_ids = set(map(id, walk.leaves))
    commits: list[Commit] = []  # functions that apply the changes, called only after every conversion has succeeded
    views: list[Tensor] = []
    for path, x, role in zip(walk.paths, walk.leaves, walk.roles, strict=True):
        if not isinstance(x, Tensor):
            continue
        is_view_of_own_tensor = isinstance(x._tag, ViewInfo) and id(root_of(x)) in leaf_ids
        if is_view_of_own_tensor:
            views.append(x)  # a view such as `weight.T` follows its base
            continue
        new_dtype = x.dtype
        if dtype is not None and kind(x.dtype) == "f":
            new_dtype = compute_dtype(dtype) if id(x) in statistic_ids else dtype
        if new_dtype == x.dtype and device in (None, x.device):
            continue
        # The running transform has captured `x` from outside, and could not write a value of another dtype back.
        if frame.resolve(x) is not x or id(x) in frame.captures:
            raise RuntimeError("to: a module cannot change its dtype inside a transform; use wg.tree.map and astype")
        if role is not Role.CONSTANT:  # it does no harm if the -1e9 in an attention mask becomes -inf
            check_no_overflow(x.detach(), x.detach().astype(new_dtype), state_key(path), "to")
        value = frame.read_with_history(x)
        if frame.is_leaf(x):  # an autograd leaf stays a leaf, so its conversion must not be recorded
            value = frame.recorder.unwrap(value)
        grad = None if x.grad is None else _cast_and_move(detached(frame.read_with_history(x.grad)), new_dtype, device)
        commits.append(partial(_replace_value, x, _cast_and_move(value, new_dtype, device), grad))
    for commit in commits:
        commit()
    for view in views:
        frame.resolve(view)  # recomputes the view from its converted base


def _cast_and_move(value: Value, dtype: DType, device: Device | None) -> Value:
    """Cast and move `value`. It moves in the narrower of the two dtypes, because a device may lack the wider dtype."""
    if device is None:
        return cast(value, dtype)
    if dtype.itemsize < value.dtype.itemsize:
        return move(cast(value, dtype), device)
    return cast(move(value, device), dtype)


def _replace_value(x: Tensor, value: Value, grad: Value | None) -> None:
    """Give `x` a value and a `.grad` of another dtype or device, which `assign` does not allow. A leaf stays a leaf."""
    frame = thread_state.frame
    was_leaf = frame.is_leaf(x)
    if was_leaf:
        x.requires_grad_(False)
    invalidate_views(x)
    x._value = value
    x._tag = frame.tag  # the tag names the frame in which the value is valid
    if was_leaf:
        x.requires_grad_()
    frame.set_grad(x, None if grad is None else x._new_like(grad, frame.tag))
