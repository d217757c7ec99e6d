"""Data-parallel training in many processes, on MPI. Every process, or rank, runs the same program."""

from wengert.core.world import World
from wengert.distributed.averaging import average_gradients
from wengert.distributed.broadcasting import broadcast
from wengert.distributed.initialization import init
from wengert.utils.habit_hooks import explain_missing_names as _explain_missing_names

__all__ = ["World", "average_gradients", "broadcast", "init"]

_explain_missing_names(__name__)
