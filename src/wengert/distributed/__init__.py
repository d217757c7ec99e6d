"""One program in many processes, on MPI."""

from wengert.core.world import World
from wengert.distributed.averaging import average_gradients
from wengert.distributed.broadcasting import broadcast
from wengert.distributed.start import init

__all__ = ["World", "average_gradients", "broadcast", "init"]
