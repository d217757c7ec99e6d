"""Rules that render the exchanges between the devices of a mesh as collectives over groups of replicas.

A *mesh* is a grid of devices that each run one *replica* of the program. An `Exchange` is an op that communicates along
one axis of the mesh, and a device's *rank* is its index along that axis. Each `render_` function writes one op as
StableHLO. An `Hlo` is a tracer for a StableHLO value. Its `level` is the object that writes the StableHLO text, so
applying an ordinary op to an `Hlo` emits the code for that op.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from wengert.backends.xla.reductions import combiner_region
from wengert.backends.xla.writer import Hlo, dense_attribute, int_attribute
from wengert.core.dtypes import int32, int64, uint32
from wengert.core.values import ArrayType, Value, type_of
from wengert.interpreters.mesh import MeshAxis
from wengert.ops.exchange import Exchange, RankAllGather, RankAllToAll, RankPermute, RankSum
from wengert.ops.gathering import gather
from wengert.ops.linear import broadcast_scalar
from wengert.ops.pointwise import cast
from wengert.ops.shaping import reshape
from wengert.ops.slicing import concat

_RankPair = tuple[int, int]  # The rank that sends, and the rank that receives.


def _mesh_axis(op: Exchange) -> MeshAxis:
    assert isinstance(op.world, MeshAxis)
    return op.world


def _replica_groups(op: Exchange) -> str:
    return dense_attribute(np.array(_mesh_axis(op).groups, int64))


def render_all_reduce(op: RankSum, x: Hlo) -> Sequence[Value]:
    wide = cast(x, int32) if x.dtype.kind in "biu" and x.dtype.itemsize < 4 else x
    region = combiner_region(x.level, "add", wide.dtype)
    (total,) = x.level.emit("all_reduce", [wide], [type_of(wide)], [region], replica_groups=_replica_groups(op))
    return [cast(total, x.dtype)]


def render_all_to_all(op: RankAllToAll, x: Hlo) -> Sequence[Value]:
    return x.level.emit(
        "all_to_all",
        [x],
        [type_of(x)],
        replica_groups=_replica_groups(op),
        split_dimension=int_attribute(0),
        concat_dimension=int_attribute(0),
        split_count=int_attribute(op.world.size),
    )


def render_all_gather(op: RankAllGather, x: Hlo) -> Sequence[Value]:
    row = reshape(x, (1, *x.shape))
    types = op.infer([type_of(x)])
    return x.level.emit("all_gather", [row], types, all_gather_dim=int_attribute(0), replica_groups=_replica_groups(op))


def _schedule_rounds(pairs: set[_RankPair]) -> list[list[_RankPair]]:
    """Group the pairs into rounds. In one round, a rank sends at most once and receives at most once."""
    rounds: list[list[_RankPair]] = []
    for source, target in sorted(pairs):
        for scheduled in rounds:
            if all(source != other_source and target != other_target for other_source, other_target in scheduled):
                scheduled.append((source, target))
                break
        else:
            rounds.append([(source, target)])
    return rounds


def render_permute(op: RankPermute, x: Hlo) -> Sequence[Value]:
    """Render a permutation of rows with `collective_permute`, which can only send whole arrays.

    A rank sends all its rows to every rank that needs any of them. Each rank then gathers its result from a table of
    its own rows, the rows that it received in each round, and a last row of zeros.
    """
    axis = _mesh_axis(op)
    rows_per_rank = x.shape[0]
    rank_pairs = {(source // rows_per_rank, target // rows_per_rank) for source, target in op.pairs}
    rounds = _schedule_rounds({(source, target) for source, target in rank_pairs if source != target})
    received = []
    for pairs in rounds:
        replica_pairs = [(group[source], group[target]) for group in axis.groups for source, target in pairs]
        attribute = dense_attribute(np.array(replica_pairs, int64))
        received.append(x.emit("collective_permute", source_target_pairs=attribute))

    round_of = {pair: n for n, pairs in enumerate(rounds, 1) for pair in pairs}  # A rank's own rows are round 0.
    zero_row = (1 + len(rounds)) * rows_per_rank
    table_rows = np.full(axis.size * rows_per_rank, zero_row, int64)
    for source, target in op.pairs:
        source_rank, source_row = divmod(source, rows_per_rank)
        table_rows[target] = round_of.get((source_rank, target // rows_per_rank), 0) * rows_per_rank + source_row
    table_rows_by_replica = table_rows.reshape(axis.size, rows_per_rank)[axis.ranks]

    (replica,) = x.level.emit("replica_id", [], [ArrayType((), uint32)])
    own_table_rows = gather(table_rows_by_replica, [cast(replica, int64)])
    table = concat([x, *received, broadcast_scalar((1, *x.shape[1:]), 0, x.dtype)], 0)
    return [gather(table, [own_table_rows])]
