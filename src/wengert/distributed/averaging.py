"""`average_gradients`, the all-reduce of data-parallel training.

A *rank* is one process of the job. Before each all-reduce, the ranks run a *consistency check*: they compare a
description of the call (its *signature*) and summaries of their weights. A *bucket* is a group of gradients that are
concatenated and sent as one message.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import TypeVar, cast

from wengert.core import tree
from wengert.core.dtypes import DType, bool_, compute_dtype, is_inexact
from wengert.core.values import Value
from wengert.core.world import SizedText, World, job
from wengert.distributed.labels import model_labels
from wengert.distributed.running_statistics import request_average
from wengert.distributed.weights import ModelReplica
from wengert.ops import pointwise
from wengert.ops.elementwise import divide
from wengert.ops.exchange import Exchange, RankSum
from wengert.ops.linear import broadcast_scalar
from wengert.ops.shaping import reshape
from wengert.ops.slicing import concat, slice_axis
from wengert.optim.first_order import FirstOrderOptimizer
from wengert.optim.optimizer import Optimizer
from wengert.optim.parameters import as_tree, named_leaves
from wengert.optim.replica_check import UNEQUAL_WEIGHTS_REMEDY, averaging_log
from wengert.tensors.frames import thread_state
from wengert.tensors.restorable import Snapshot
from wengert.tensors.tensor import Tensor, as_tensor, wrap
from wengert.tensors.variable import Variable
from wengert.transforms.named_axes import describe_collective
from wengert.transforms.replicas import require_equal

T = TypeVar("T")
_CALLER = "average_gradients"
# The most bytes of gradients that are concatenated for one all-reduce. This is large enough to hide a message's
# latency, and small enough that the concatenated copy needs little memory.
_MAX_BUCKET_BYTES = 32 << 20


def average_gradients(x: T, /) -> T:
    """Average gradients over all ranks, in a few large messages. It works inside `jit` too.

    It also averages the running statistics of `BatchNorm`, and raises an error if the weights differ between the ranks.
    Every rank must call it with gradients for the same parameters. In a single process, it changes nothing.

    Args:
        x: One of three things.

            - A tree of gradients, as `wg.grad` or a tape returns it.
            - A model or its parameters, after `backward`. Each `.grad` is replaced with its average.
            - An optimizer. From then on, it averages the gradients at the start of each step.

    Returns:
        For a tree of gradients, a tree of their averages. Otherwise, `x` itself.

    >>> world = wg.distributed.init()
    >>> w = wg.Variable(3.0)
    >>> gradient = wg.grad(lambda w: w * w * (1 + world.rank))(w)
    >>> wg.distributed.average_gradients(gradient).item()
    6.0
    """
    if isinstance(x, Optimizer):
        _average_in_each_step(x)
        return x
    data = as_tree(x)
    leaves, structure = tree.flatten(data, lambda node: isinstance(node, Snapshot))
    # A `Snapshot` is the result of `state_dict()`.
    if any(isinstance(leaf, Snapshot | Optimizer) for leaf in leaves):
        raise TypeError(f"{_CALLER}: pass gradients, a model or one optimizer; not a state_dict(), nor several")
    names = [f"the gradient of {path}" if path else "the gradient" for path in structure.paths()]
    entries = zip(names, leaves, structure.constants(), strict=True)
    tensors = {name: as_tensor(leaf, _CALLER) for name, leaf, is_constant in entries if not is_constant}
    if any(map(_is_weight, tensors.values())):
        _average_grad_attributes(tensors, data)
        return x
    for name, g in tensors.items():
        if not is_inexact(g.dtype):
            raise TypeError(f"{_CALLER}: {name} is {g.dtype}, but must be a float; add up counts with psum")
    means = _check_and_average(tensors, data, are_weights=False)
    new_leaves = [means.get(name, leaf) for name, leaf in zip(names, leaves, strict=True)]
    return cast("T", tree.unflatten(structure, new_leaves))


def _is_weight(x: Tensor) -> bool:
    return isinstance(x, Variable) or thread_state.frame.is_leaf(x)


def _average_grad_attributes(weights: Mapping[str, Tensor], weights_tree: object) -> None:
    gradients = {name: x.grad for name, x in weights.items() if x.grad is not None}
    if not gradients:
        raise ValueError(f"{_CALLER}: no parameter has a .grad; call backward first, or pass the gradients themselves")
    for name, mean in _check_and_average(gradients, weights_tree, are_weights=True).items():
        weights[name].grad = mean


def _average_in_each_step(optimizer: Optimizer) -> None:
    if not isinstance(optimizer, FirstOrderOptimizer):
        raise TypeError(f"{_CALLER}: {type(optimizer).__name__} needs the loss of all ranks; take its pmean in a pmap")
    model_labels.register(optimizer)
    # A jitted step may make this call each time. If it assigned the attribute each time, it could not be cached.
    if optimizer._average_over_ranks is None:
        optimizer._average_over_ranks = partial(_average_for_optimizer, optimizer)


def _average_for_optimizer(optimizer: Optimizer, gradients: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    return _check_and_average(gradients, optimizer._params_tree(), are_weights=True, optimizer=optimizer)


def _check_and_average(
    gradients: Mapping[str, Tensor], data: object, *, are_weights: bool, optimizer: Optimizer | None = None
) -> Mapping[str, Tensor]:
    """Compare the weights between the ranks, average the running statistics, and return the averaged gradients.

    `data` is the user's tree, which holds the weights if `are_weights`, and otherwise the gradients.
    """
    world = job.world
    if world.size == 1:
        return gradients
    # This finds the weights and the running statistics that belong to `data`. Its `outside_statistics` are those of
    # layers outside the model, which may have run on only some ranks.
    replica = ModelReplica(named_leaves(data), are_weights)
    # The comparisons and the requests are only registered here. The consistency check of the all-reduce runs them.
    require_equal(_CALLER, replica.weights, UNEQUAL_WEIGHTS_REMEDY)
    require_equal(_CALLER, replica.frozen_upstream_weights, UNEQUAL_WEIGHTS_REMEDY)
    assign_functions = [
        request_average(n, statistics, weights) for n, (statistics, weights) in enumerate(replica.outside_statistics)
    ]
    label = model_labels.describe(optimizer, replica.first_leaf)
    means = _all_reduce_mean(world, {**gradients, **replica.statistics}, label)
    # The next optimizer step is checked against this record.
    averaging_log.record((x for _, x in replica.weights), gradients.values())
    for name, x in replica.statistics.items():
        x.assign(means.pop(name))
    for assign_means in assign_functions:
        assign_means()
    return means


def _all_reduce_mean(world: World, tensors: Mapping[str, Tensor], model_label: str | None) -> dict[str, Tensor]:
    """Return the mean of each tensor over the ranks, using one all-reduce for each bucket."""
    values = {name: thread_state.frame.read(x) for name, x in tensors.items()}
    details = tuple(SizedText(f"{name}: {x.dtype} of shape ", x.shape) for name, x in values.items())
    signature = describe_collective(world, _CALLER, details)._replace(model_label=model_label)
    if not values:  # the consistency check must still run, because other ranks may have gradients
        Exchange(world, signature)(broadcast_scalar((), 0, bool_))
    means = {}
    for dtype, bucket in _buckets(values):
        flat = concat([reshape(pointwise.cast(x, dtype), (x.size,)) for x in bucket.values()], 0)
        flat_mean = divide(RankSum(world, signature).apply(flat), world.size)
        start = 0
        for name, x in bucket.items():
            mean = reshape(slice_axis(flat_mean, 0, start, start + x.size), x.shape)
            means[name] = wrap(pointwise.cast(mean, x.dtype))
            start += x.size
    return means


def _buckets(values: Mapping[str, Value]) -> Iterator[tuple[DType, dict[str, Value]]]:
    """Yield groups of values with the dtype in which they are summed. An oversized value is a group by itself."""
    for dtype in dict.fromkeys(compute_dtype(x.dtype) for x in values.values()):
        bucket: dict[str, Value] = {}
        element_count = 0
        for name, x in values.items():
            if compute_dtype(x.dtype) != dtype:
                continue
            if bucket and (element_count + x.size) * dtype.itemsize > _MAX_BUCKET_BYTES:
                yield dtype, bucket
                bucket, element_count = {}, 0
            bucket[name] = x
            element_count += x.size
        yield dtype, bucket
