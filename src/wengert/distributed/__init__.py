"""Data-parallel training in many processes, on MPI. Every process, or rank, runs the same program."""

from wengert.core.world import World
from wengert.distributed.averaging import average_gradients
from wengert.distributed.broadcasting import broadcast
from wengert.distributed.initialization import init

__all__ = ["World", "average_gradients", "broadcast", "init"]
