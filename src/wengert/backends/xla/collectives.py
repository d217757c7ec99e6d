"""Exchanges between the devices of a mesh, as collectives over groups of replicas."""

from collections.abc import Sequence

import numpy as np

from wengert.backends.xla.reductions import combining
from wengert.backends.xla.text import Hlo, dense, integer
from wengert.core.dtypes import int32, int64, uint32
from wengert.core.values import ArrayType, Value, type_of
from wengert.interpreters.mesh import MeshAxis
from wengert.ops.exchange import Exchange, RankAllGather, RankAllToAll, RankPermute, RankSum
from wengert.ops.gathering import gather
from wengert.ops.linear import broadcast_scalar
from wengert.ops.pointwise import cast
from wengert.ops.shaping import reshape
from wengert.ops.slicing import concat


def _axis(op: Exchange) -> MeshAxis:
    assert isinstance(op.world, MeshAxis)
    return op.world


def _groups(op: Exchange) -> str:
    return dense(np.array(_axis(op).groups, int64))


def total(op: RankSum, x: Hlo) -> Sequence[Value]:
    wide = cast(x, int32) if x.dtype.kind in "biu" and x.dtype.itemsize < 4 else x
    region = combining(x.level, "add", wide.dtype)
    return [cast(x.level.emit("all_reduce", [wide], [type_of(wide)], [region], replica_groups=_groups(op))[0], x.dtype)]


def swapped(op: RankAllToAll, x: Hlo) -> Sequence[Value]:
    axes = {"split_dimension": integer(0), "concat_dimension": integer(0), "split_count": integer(op.world.size)}
    return x.level.emit("all_to_all", [x], [type_of(x)], replica_groups=_groups(op), **axes)


def stacked(op: RankAllGather, x: Hlo) -> Sequence[Value]:
    row, types = reshape(x, (1, *x.shape)), op.infer([type_of(x)])
    return x.level.emit("all_gather", [row], types, all_gather_dim=integer(0), replica_groups=_groups(op))


def _rounds(links: set[tuple[int, int]]) -> list[list[tuple[int, int]]]:
    """In each, a rank sends at most once and receives at most once."""
    rounds: list[list[tuple[int, int]]] = []
    for source, target in sorted(links):
        free = (each for each in rounds if all(source != a and target != b for a, b in each))
        if (chosen := next(free, None)) is None:
            rounds.append(chosen := [])
        chosen.append((source, target))
    return rounds


def routed(op: RankPermute, x: Hlo) -> Sequence[Value]:
    """Ranks send all their rows, and each then picks from its own, from what it got, and from a row of zeros."""
    axis, lanes = _axis(op), x.shape[0]
    rounds = _rounds({(a // lanes, b // lanes) for a, b in op.pairs if a // lanes != b // lanes})
    pairs = [np.array([(group[a], group[b]) for group in axis.groups for a, b in each], int64) for each in rounds]
    received = [x.then("collective_permute", source_target_pairs=dense(each)) for each in pairs]
    turns = {link: n for n, each in enumerate(rounds, 1) for link in each}
    picks = np.full(axis.size * lanes, (1 + len(rounds)) * lanes, int64)
    for source, target in op.pairs:
        picks[target] = turns.get((source // lanes, target // lanes), 0) * lanes + source % lanes
    (replica,) = x.level.emit("replica_id", [], [ArrayType((), uint32)])
    own = gather(picks.reshape(axis.size, lanes)[axis.ranks], [cast(replica, int64)])
    return [gather(concat([x, *received, broadcast_scalar((1, *x.shape[1:]), 0, x.dtype)], 0), [own])]
