"""`init`, which connects this process to the other processes (ranks) of its job."""

from __future__ import annotations

import os
from functools import cache

from wengert.backends.cpu import processors, threads
from wengert.core.world import CollectiveSignature, World, job
from wengert.distributed.faults import FailureHandler
from wengert.random import stream
from wengert.tensors.frames import thread_state
from wengert.tensors.tensor import wrap

# The environment variables in which the launchers of MPICH, Open MPI and Slurm give the number of processes.
_WORLD_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


def _launched_process_count() -> int:
    """Return the number of processes that the launcher says it has started, or 1 if there is no launcher."""
    values = (os.environ.get(name, "") for name in _WORLD_SIZE_VARIABLES)
    return next((int(value) for value in values if value.isdecimal()), 1)


def _init_single_process() -> World:
    job.world = World()
    return job.world


@cache
def init() -> World:
    """Connect the processes that `mpiexec` or `srun` has started, and return their `World`.

    Call it at the start of the program. After the call, a rank that fails ends the whole job, the ranks on one host
    divide its cores among themselves, and each rank draws different random numbers. Without a launcher, the world has
    one rank and MPI is not needed. Later calls return the same world.

    >>> wg.distributed.init()
    <rank 0 of 1>
    """
    if thread_state.frame.parent is not None:
        raise RuntimeError("distributed.init: call it at the start of the program, outside every transform")
    process_count = _launched_process_count()
    try:
        from wengert.distributed.mpi import MPICommunicator
    except (ImportError, RuntimeError) as error:  # mpi4py raises RuntimeError if it finds no MPI library
        if process_count == 1:
            return _init_single_process()
        raise ImportError(
            f"distributed.init: {process_count} processes were started, but MPI does not load ({error}); run "
            "`pip install 'wengert[mpi]'`, and on a machine without an MPI of its own, `pip install mpich`"
        ) from error
    communicator = MPICommunicator()
    if communicator.size == 1:
        if process_count > 1:
            raise RuntimeError(
                f"distributed.init: {process_count} processes were started, but MPI sees each alone; use the mpiexec "
                "of the library that mpi4py loads, or give srun its --mpi option"
            )
        return _init_single_process()
    FailureHandler(communicator).install()
    communicator.check_consistency(CollectiveSignature("distributed.init"))
    threads.limit_to_fair_share(communicator.all_gather_on_host(processors.affinity()))
    # All ranks continue the random stream of rank 0, and fold their rank into each key that they draw.
    key = communicator.broadcast({"key": stream.state().numpy()})["key"]
    stream.set_up_rank(wrap(key), communicator.rank)
    job.world = World(communicator.rank, communicator.size, communicator)
    return job.world
