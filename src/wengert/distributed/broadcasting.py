"""Giving every rank the state of rank 0."""

from collections.abc import Mapping
from functools import partial
from typing import TypeVar

from wengert.checkpoint.training import Checkpoint
from wengert.core import tree
from wengert.core.world import Intent, job
from wengert.distributed.weights import titles
from wengert.nn.layer import Plans, Weighted
from wengert.nn.layout import Role, Walk
from wengert.nn.module import Module, Parameters
from wengert.optim.members import as_tree
from wengert.random import stream
from wengert.tensors.frames import thread_state
from wengert.tensors.functionalization import Commit
from wengert.tensors.restorable import Restorable, Snapshot, assignment, dotted, require_names
from wengert.tensors.tensor import Tensor, wrap

T = TypeVar("T")
Part = Tensor | Restorable
_KEY = "key of the weights"  # no attribute has a space


def broadcast(x: T, /) -> T:
    """Overwrite `x` on every rank with what it holds on rank 0, and return it.

    `x` is a tensor, a module, an optimizer, a data set, a `Checkpoint` with all its parts, or a list or dict of those.
    Layers need not be built yet.
    """
    if thread_state.frame.parent is not None:
        raise RuntimeError("broadcast: call it outside every transform")
    parts, link = _parts(as_tree(x), "x"), job.world._link
    if link is None:
        return x
    job.fingerprints.clear()  # this call may be what makes those tensors equal
    link.meet(Intent("broadcast", tuple(f"with {name}" for name in parts)))
    commits: list[Commit] = []
    for name, part in parts.items():
        titles.give(part)
        own = {} if job.world.rank else {key: value.numpy() for key, value in _state(part).items()}
        state = {key: wrap(value) for key, value in link.share(own).items()}
        if job.world.rank:
            commits += _prepare(part, state, f"broadcast of {name} from rank 0 to rank {job.world.rank}")
    for commit in commits:
        commit()
    return x


def _parts(x: object, name: str) -> dict[str, Part]:
    leaves, structure = tree.flatten(x, lambda part: isinstance(part, Restorable | Parameters | Snapshot))
    parts: dict[str, Part] = {}
    for path, leaf in zip(structure.paths(), leaves, strict=True):
        if isinstance(leaf, Checkpoint):
            parts |= _parts(leaf._parts, name + path) | {"the random stream": stream.cell()}
        elif isinstance(leaf, Tensor | Restorable | Parameters):
            parts[name + path] = leaf.module if isinstance(leaf, Parameters) else leaf
        else:
            raise TypeError(
                f"broadcast: {name}{path} is of type {type(leaf).__name__}, which cannot be overwritten; pass numbers "
                "and arrays as tensors, and the owner of a state_dict()"
            )
    return parts


def _unbuilt(walk: Walk) -> list[tuple[str, Weighted, Plans]]:
    """The layers that have no weights yet, each with the start of their names."""
    layers = [(dotted((*path, ".")), x) for path, x in walk.modules if isinstance(x, Weighted)]
    return [(prefix, x, x._plans) for prefix, x in layers if x._plans is not None]


def _state(part: Part) -> Mapping[str, Tensor]:
    if not isinstance(part, Module):
        return {"it": part} if isinstance(part, Tensor) else part.state_dict()
    state = dict((walk := Walk(part)).tensors(*Role))  # constants too, which may have been drawn
    for prefix, _, plans in _unbuilt(walk):
        state |= {prefix + name: x for name, x in {_KEY: plans.key, **plans.loaded}.items()}
    return state


def _prepare(part: Part, state: dict[str, Tensor], where: str) -> list[Commit]:
    if not isinstance(part, Module | Tensor):
        return part._prepare_load(state, where)
    commits: list[Commit] = []
    for prefix, layer, plans in _unbuilt(Walk(part)) if isinstance(part, Module) else ():
        loaded = {name: state.pop(prefix + name) for name in layer._awaited() if prefix + name in state}
        commits.append(partial(vars(plans).update, key=state.pop(prefix + _KEY, plans.key), loaded=loaded))
    targets = {"it": part} if isinstance(part, Tensor) else dict(Walk(part).tensors(*Role))
    require_names(state, targets, where)
    return commits + [assignment(x, state[name], name, where) for name, x in targets.items()]
