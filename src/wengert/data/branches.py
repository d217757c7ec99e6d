"""Chooses the seeds of an epoch so that the branches of one dataset stay aligned.

Branches are datasets that derive from a common dataset:

    shuffled = pairs.shuffle()
    images, labels = shuffled.map(get_image), shuffled.map(get_label)

Both `zip(images, labels)` and `list(images), list(labels)` must pair each image with its label, so the two branches
need the same order. Yet `for batch in shuffled.batch(32)` must get a new order in each epoch, although it builds a new
branch each time. So a shuffle begins a new order only for a branch that has already read the current order. Branches
are recognized by their structure, not by their identity.

A dataset is a chain of *stages*, such as a map or a shuffle, and a branch is represented here by its last stage. A
`FunctionStage` calls a user's function, and has a seed for that function's random draws. A stage is *frozen* if it
replays its first epoch.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from types import FunctionType

from wengert.data.stages.base import Epoch, Stage
from wengert.data.stages.cache import CacheStage, set_cached_seeds
from wengert.data.stages.functions import FunctionStage
from wengert.data.stages.repeat import RepeatStage
from wengert.data.stages.selection import ShardStage
from wengert.data.stages.shuffle import ShuffleStage
from wengert.utils.function_adapter import FunctionAdapter


def function_key(f: Callable[..., object]) -> object:
    """Return a key that differs between functions, but is equal when a loop defines a function again in each epoch."""
    bound_arguments = []
    if isinstance(f, partial):
        bound_arguments = [*f.args, *f.keywords.values()]
        f = f.func
    f = inspect.unwrap(f)
    if type(f).__module__ == "operator":  # such as `itemgetter("x")`
        return repr(f)
    if not isinstance(f, FunctionType):
        return type(f), getattr(f, "__code__", None), getattr(f, "__name__", None)
    # A captured string probably names a column, so it is in the key. A number may be the epoch, so it is not.
    variables = FunctionAdapter().attributes(f)
    captured = [value for name, value in variables.items() if name not in f.__code__.co_names]  # without the globals
    return f.__code__, *[value for value in (*bound_arguments, *captured) if isinstance(value, str)]


def begin_epochs(branches: Mapping[Stage, int]) -> dict[Stage, Epoch]:
    """Return an epoch for each of the branches that are read together. Stages that they share get the same seeds.

    Args:
        branches: The last stage of each branch, and the seed that the branch's iterator has drawn for its functions.
    """
    orders: dict[Stage, tuple[int, int]] = {}
    for shuffle in {shuffle for branch in branches for shuffle in branch.find_all(ShuffleStage)}:
        orders[shuffle] = _choose_order(shuffle, [branch for branch in branches if shuffle in branch.chain])

    cached_seeds: dict[Stage, int] = {}  # for each function upstream of a cache, its seed in the first epoch
    for branch in branches:
        for cache in branch.find_all(CacheStage):
            cached_seeds.update(zip(cache.find_all(FunctionStage), cache.function_seeds, strict=False))

    new_seeds: dict[Stage, int] = {}
    epochs = {}
    for branch, iterator_seed in branches.items():
        frozen_count = _count_frozen_stages(branch, branches)
        cached_count = max((len(cache.upstream) for cache in branch.find_all(CacheStage)), default=0)
        replaying_first_epoch = set(branch.chain[: max(frozen_count, cached_count)])
        seeds = []
        for stage in branch.find_all(FunctionStage):
            new_seed = new_seeds.setdefault(stage, iterator_seed)
            seeds.append(cached_seeds.get(stage, new_seed) if stage in replaying_first_epoch else new_seed)
        set_cached_seeds(branch, seeds)
        epochs[branch] = Epoch(seeds, {x: orders[x] for x in branch.find_all(ShuffleStage)}, frozen_count)
    return epochs


def _branch_key(branch: Stage) -> tuple[object, ...]:
    """Return a key that is equal for the branches that a loop builds in each epoch, even if their sizes differ."""
    return tuple(stage.function_key if isinstance(stage, FunctionStage) else type(stage) for stage in branch.chain)


def _choose_order(shuffle: ShuffleStage, branches: Sequence[Stage]) -> tuple[int, int]:
    """Return the shuffle's latest order if none of `branches` has read that order, and otherwise begin a new order.

    An order is identified by the shuffle's seed and the number of earlier orders.
    """
    keys = set(map(_branch_key, branches))
    # The order of a shard must be the same on all ranks, so it must not depend on what else this rank has read.
    is_sharded = any(branch.find_all(ShardStage) for branch in branches)
    # `latest_readers` holds the keys of the branches that have read the latest order.
    if is_sharded or not shuffle.latest_readers or keys & shuffle.latest_readers:
        shuffle.epochs_begun += 1
        shuffle.latest_readers = set()
    shuffle.latest_readers |= keys
    return shuffle.seed, shuffle.epochs_begun - 1


def _alignment_settings(branch: Stage) -> list[tuple[object, ...]]:
    """Return the settings, such as shuffle seeds and skips, in which two branches must agree to be aligned."""
    return [stage.alignment_settings() for stage in branch.chain if stage.alignment_settings()]


def _count_frozen_stages(branch: Stage, branches: Iterable[Stage]) -> int:
    """Return how many leading stages of `branch` must replay their first epoch to stay aligned with a cached branch.

    In `zip(images.cache(), labels)`, the images always come in the first order, so the labels have to as well.
    """
    count = 0
    for other in branches:
        caches = other.find_all(CacheStage)
        if other is branch or not caches or _alignment_settings(other) != _alignment_settings(branch):
            continue
        cached_stages = caches[-1].upstream
        shared_count = len(set(cached_stages).intersection(branch.chain))
        # The repetitions of a repeat before the cache have different orders. Freezing this branch up to its matching
        # repeat, and not only up to the fork, gives its repetitions those same orders.
        cached_repeats = sum(isinstance(stage, RepeatStage) for stage in cached_stages[shared_count:])
        own_repeats = [stage for stage in branch.chain[shared_count:] if isinstance(stage, RepeatStage)]
        count = max(count, shared_count, *[len(repeat.chain) for repeat in own_repeats[:cached_repeats]])
    return count
