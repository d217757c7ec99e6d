"""The mean of the ranks' gradients."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import TypeVar, cast

from wengert.core import tree
from wengert.core.dtypes import DType, bool_, compute_dtype, is_inexact
from wengert.core.values import Value
from wengert.core.world import World, job
from wengert.distributed.statistics import offer
from wengert.distributed.weights import Replica, is_weight, titles
from wengert.ops import exchange, pointwise
from wengert.ops.elementwise import divide
from wengert.ops.linear import filled
from wengert.ops.shaping import reshape
from wengert.ops.slicing import concat, slice_axis
from wengert.optim.drift import REMEDY, averagings
from wengert.optim.first_order import FirstOrder
from wengert.optim.members import as_tree, parts_of
from wengert.optim.optimizer import Optimizer
from wengert.tensors.frames import thread_state
from wengert.tensors.restorable import Snapshot
from wengert.tensors.tensor import Tensor, as_tensor, wrap
from wengert.transforms.named_axes import intent
from wengert.transforms.replicas import require_equal

T = TypeVar("T")
_CALLER = "average_gradients"
BUCKET = 32 << 20  # bytes: so large that latency does not count, and so small that the copy does not


def average_gradients(x: T, /) -> T:
    """Average gradients over the ranks, in a few large messages. It works under `jit` too.

    It raises if the ranks' weights differ, and averages the running statistics of `BatchNorm` along with the gradients.

    Args:
        x: Gradients in a tree, as from `grad` or a tape, whose means are returned. Or a model or its parameters, after
            `backward`, whose `.grad` is replaced. Or an optimizer, which from now on averages before each step.
    """
    if isinstance(x, Optimizer):
        if not isinstance(x, FirstOrder):
            raise TypeError(f"{_CALLER}: {type(x).__name__} needs the loss of all ranks; take its pmean in a pmap")
        titles.give(x)
        if x._averaged is None:  # a compiled step may call this each time, and must rebind nothing
            x._averaged = partial(_for_optimizer, x)
        return x
    leaves, structure = tree.flatten(given := as_tree(x), lambda part: isinstance(part, Snapshot))
    if any(isinstance(leaf, Snapshot | Optimizer) for leaf in leaves):
        raise TypeError(f"{_CALLER}: pass gradients, a model or one optimizer; not a state_dict(), nor several")
    names = [f"the gradient{' of ' * bool(path)}{path}" for path in structure.paths()]
    entries = zip(names, leaves, structure.constants(), strict=True)
    tensors = {name: as_tensor(leaf, _CALLER) for name, leaf, is_constant in entries if not is_constant}
    if not any(map(is_weight, tensors.values())):
        for name, g in tensors.items():
            if not is_inexact(g.dtype):
                raise TypeError(f"{_CALLER}: {name} is {g.dtype}, but must be a float; add up counts with psum")
        return cast(
            "T", tree.unflatten(structure, map(_averaged(tensors, given, are_weights=False).get, names, leaves))
        )
    if not (gradients := {name: leaf.grad for name, leaf in tensors.items() if leaf.grad is not None}):
        raise ValueError(f"{_CALLER}: no parameter has a .grad; call backward first, or pass the gradients themselves")
    for name, mean in _averaged(gradients, given, are_weights=True).items():
        tensors[name].grad = mean
    return x


def _for_optimizer(optimizer: Optimizer, gradients: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    groups = [group.params for group in optimizer.param_groups]
    return _averaged(gradients, groups if len(groups) > 1 else groups[0], optimizer, are_weights=True)


def _averaged(
    gradients: Mapping[str, Tensor], given: object, *owners: object, are_weights: bool
) -> Mapping[str, Tensor]:
    """`given` is the tree of the weights, or else of the gradients."""
    if (world := job.world).size == 1:
        return gradients
    replica = Replica(parts_of(given), are_weights)
    require_equal(_CALLER, replica.weights, REMEDY)
    require_equal(_CALLER, replica.frozen_inputs, REMEDY)
    assignments = [offer(n, *layer) for n, layer in enumerate(replica.other_statistics)]
    means = _means(world, {**gradients, **replica.statistics}, titles.of(*owners, replica.first))
    averagings.note((x for _, x in replica.weights), gradients.values())
    for name, x in replica.statistics.items():
        x.assign(means.pop(name))
    for assign in assignments:
        assign()
    return means


def _means(world: World, gradients: Mapping[str, Tensor], subject: str | None) -> dict[str, Tensor]:
    values = {name: thread_state.frame.read(g) for name, g in gradients.items()}
    plan = intent(world, _CALLER, tuple(f"{name}: {g.dtype} of shape {g.shape}" for name, g in values.items()))
    plan, means = plan._replace(subject=subject), {}
    if not values:  # other ranks may have some
        exchange.Exchange(world, plan)(filled((), 0, bool_))
    for dtype, bucket in _buckets(values):
        joint = concat([reshape(pointwise.cast(g, dtype), (g.size,)) for g in bucket.values()], 0)
        joint, start = divide(exchange.Total(world, plan).apply(joint), world.size), 0
        for name, g in bucket.items():
            means[name] = wrap(pointwise.cast(reshape(slice_axis(joint, 0, start, start + g.size), g.shape), g.dtype))
            start += g.size
    return means


def _buckets(values: Mapping[str, Value]) -> Iterator[tuple[DType, dict[str, Value]]]:
    """Runs of gradients that are summed in the same dtype."""
    for dtype in dict.fromkeys(compute_dtype(g.dtype) for g in values.values()):
        bucket, size = dict[str, Value](), 0
        for name, g in values.items():
            if compute_dtype(g.dtype) == dtype:
                if bucket and (size + g.size) * dtype.itemsize > BUCKET:
                    yield dtype, bucket
                    bucket, size = {}, 0
                bucket[name], size = g, size + g.size
        yield dtype, bucket
