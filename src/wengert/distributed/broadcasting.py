"""`broadcast`, which gives every rank (process) the state of rank 0.

A layer is *unbuilt* until its first call tells it the size of its input. Until then it holds only the random key from
which it will draw its weights, and any values that have been loaded for them. A *commit* is a function that applies a
change which has already been checked.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TypeVar

from wengert.checkpoint.training import Checkpoint
from wengert.core import tree
from wengert.core.world import CollectiveSignature, job
from wengert.distributed.labels import model_labels
from wengert.nn.machinery.holder_search import AccessPath
from wengert.nn.machinery.layout import Role, Walk
from wengert.nn.module import Module, Parameters
from wengert.optim.parameters import as_tree
from wengert.random import stream
from wengert.tensors.frames import thread_state
from wengert.tensors.functionalization import Commit
from wengert.tensors.restorable import Restorable, Snapshot, prepare_assignment, require_names, state_key
from wengert.tensors.tensor import Tensor, wrap

T = TypeVar("T")
_Stateful = Tensor | Restorable
# The name in a state for the random key of an unbuilt layer. It has spaces, so it is never the name of an attribute.
_KEY = "key of the weights"
_BARE_TENSOR = "the tensor"  # the only name in the state of a tensor


def broadcast(x: T, /) -> T:
    """Overwrite `x` in place on every rank with its state on rank 0, and return `x`.

    Call it on all ranks, outside every transform, after creating or loading a model. A layer that is not built yet will
    get the same weights on all ranks when it is built. In a single process, nothing changes.

    Args:
        x: A tensor, a module, an optimizer, a dataset, a `Checkpoint`, or a list or dict of these. A `Checkpoint`
            stands for all its parts and the random stream.

    >>> world = wg.distributed.init()
    >>> wg.distributed.broadcast(wg.tensor(world.rank)).item()
    0
    """
    if thread_state.frame.parent is not None:
        raise RuntimeError("broadcast: call it outside every transform")
    parts = _stateful_parts(as_tree(x), "x")
    communicator = job.world._communicator
    if communicator is None:
        return x
    # Drop the pending comparisons of weights between the ranks, because the weights may differ until this call.
    job.fingerprints.clear()
    communicator.check_consistency(CollectiveSignature("broadcast", tuple(f"with {name}" for name in parts)))
    commits: list[Commit] = []
    for name, part in parts.items():
        model_labels.register(part)  # This numbers the part, so that later checks can identify it across the ranks.
        arrays = {key: value.numpy() for key, value in _state_of(part).items()} if job.world.rank == 0 else {}
        state = {key: wrap(value) for key, value in communicator.broadcast(arrays).items()}
        if job.world.rank != 0:
            commits += _prepare_load(part, state, f"broadcast of {name} from rank 0 to rank {job.world.rank}")
    for commit in commits:
        commit()
    return x


def _stateful_parts(x: object, name: str) -> dict[str, _Stateful]:
    """Return the tensors and the objects with a `state_dict` in the tree `x`, by their paths after `name`."""
    leaves, structure = tree.flatten(x, lambda part: isinstance(part, Restorable | Parameters | Snapshot))
    parts: dict[str, _Stateful] = {}
    for path, leaf in zip(structure.paths(), leaves, strict=True):
        if isinstance(leaf, Checkpoint):
            parts |= _stateful_parts(leaf._parts, name + path) | {"the random stream": stream.key_tensor()}
        elif isinstance(leaf, Tensor | Restorable | Parameters):
            parts[name + path] = leaf.module if isinstance(leaf, Parameters) else leaf
        else:
            raise TypeError(
                f"broadcast: {name}{path} is of type {type(leaf).__name__}, which cannot be overwritten; pass numbers "
                "and arrays as tensors, and the owner of a state_dict()"
            )
    return parts


def _name_prefix(path: AccessPath) -> str:
    """Return the start of the names of a layer's weights, such as "body.0."."""
    return state_key((*path, "."))


def _state_of(part: _Stateful) -> Mapping[str, Tensor]:
    """Return the tensors that rank 0 sends. For a module, they include some that its `state_dict` omits."""
    if not isinstance(part, Module):
        return {_BARE_TENSOR: part} if isinstance(part, Tensor) else part.state_dict()
    walk = Walk(part)  # lists the module's tensors and sublayers
    state = dict(walk.tensors(*Role))  # tensors of every role, even constants, since those may be random
    for path, _, uninitialized in walk.unbuilt_layers():
        prefix = _name_prefix(path)
        state[prefix + _KEY] = uninitialized.key
        state |= {prefix + name: x for name, x in uninitialized.loaded.items()}
    return state


def _prepare_load(part: _Stateful, state: dict[str, Tensor], where: str) -> list[Commit]:
    """Return the commits that load a result of `_state_of` into `part`, or raise if it does not fit."""
    if not isinstance(part, Module | Tensor):
        return part._prepare_load(state, where)
    commits: list[Commit] = []
    if isinstance(part, Tensor):
        targets = {_BARE_TENSOR: part}
    else:
        walk = Walk(part)
        targets = dict(walk.tensors(*Role))
        # An unbuilt layer takes over the key and the loaded values of rank 0, and so will create the same weights.
        for path, layer, uninitialized in walk.unbuilt_layers():
            prefix = _name_prefix(path)
            sent_names = [name for name in uninitialized.names_to_create(layer) if prefix + name in state]
            loaded = {name: state.pop(prefix + name) for name in sent_names}
            key = state.pop(prefix + _KEY, uninitialized.key)
            commits.append(partial(vars(uninitialized).update, key=key, loaded=loaded))
    require_names(state, targets, where)
    return commits + [prepare_assignment(x, state[name], name, where) for name, x in targets.items()]
