"""Joining the other processes of a job."""

import os
from functools import cache

from wengert.backends.cpu import processors, threads
from wengert.core.world import Intent, World, job
from wengert.distributed import faults
from wengert.random import stream
from wengert.tensors.frames import thread_state
from wengert.tensors.tensor import wrap

# Where the launchers of MPICH and its kin, Open MPI and Slurm say how many processes they have started.
_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


def _launched() -> int:
    return next((int(text) for name in _SIZES if (text := os.environ.get(name, "")).isdecimal()), 1)


def _alone() -> World:
    job.world = World()
    return job.world


@cache
def init() -> World:
    """Join the processes that `mpiexec` or `srun` has started. Without one of those, it is a world of one.

    From then on a rank that fails ends the whole job, the ranks on one host divide its cores, and each rank draws
    random numbers of its own. Calling it again gives the same world.

    >>> wg.distributed.init()
    <rank 0 of 1>
    """
    if thread_state.frame.parent is not None:
        raise RuntimeError("distributed.init: call it at the start of the program, outside every transform")
    try:
        from wengert.distributed.mpi import MPILink
    except (ImportError, RuntimeError) as error:  # mpi4py raises the second if it finds no MPI library
        if _launched() == 1:
            return _alone()
        raise ImportError(
            f"distributed.init: {_launched()} processes were started, but MPI does not load ({error}); run "
            "`pip install 'wengert[mpi]'`, and on a machine without an MPI of its own, `pip install mpich`"
        ) from error
    link = MPILink()
    if link.size == 1:
        if _launched() > 1:
            raise RuntimeError(
                f"distributed.init: {_launched()} processes were started, but MPI sees each alone; use the mpiexec of "
                "the library that mpi4py loads, or give srun its --mpi option"
            )
        return _alone()
    faults.Watch(link)
    link.meet(Intent("distributed.init"))
    threads.share(link.on_this_host(processors.allowed()))
    stream.join(wrap(link.share({"key": stream.state().numpy()})["key"]), link.rank)
    job.world = World(link.rank, link.size, link)
    return job.world
