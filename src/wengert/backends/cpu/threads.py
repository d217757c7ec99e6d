"""The pool of native threads that run the tasks of a kernel. The pool is written in LLVM IR, and needs no GIL.

A *job* is a kernel function, its arguments and a number of tasks. The calling thread takes tasks from the front of the
range and the workers take them from the back. The caller therefore never waits for a worker that has not started a
task, and each thread tends to touch the same memory from job to job. An idle worker spins briefly, and then sleeps.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import ClassVar

import numpy as np

from wengert.backends.cpu import processors
from wengert.backends.cpu.builder import CACHE_LINE_BYTES, INT, POINTER, Function, Operand, Register, StackSlot
from wengert.backends.cpu.toolchain import Target

# A spin takes some tens of nanoseconds.
_CALLER_SPINS_BEFORE_YIELD = 4000
_WORKER_SPINS_BETWEEN_YIELDS = 64
_WORKER_SPINS_BEFORE_SLEEP = 50_000  # This outlasts the gaps between the ops of eager code.

# Byte offsets in the pool's shared state. Fields that different threads write lie in different cache lines.
_IS_BUSY = 0  # 1 while a job is using the pool.
_WORKER_COUNT = 8
_UNCLAIMED_RANGE = 64  # The range of tasks that no thread has taken: its start in the high half, its stop in the low.
_JOB_FUNCTION = 72
_JOB_ARGUMENTS = 80
_FINISHED_COUNT = 128
_WORKER_RECORDS = 192  # A record for each worker follows.

# Byte offsets in the record of a worker.
_IS_ASLEEP = 0
_WAKE_LOCK = 8  # A CPython lock. The worker sleeps by acquiring it, and the caller wakes the worker by releasing it.
_THREAD_NUMBER = 16  # Workers count from 1, because the caller is thread 0.
_RECORD_BYTES = CACHE_LINE_BYTES


def active_count() -> int:
    """Return the number of threads that run a job, including the caller."""
    return min(processors.max_threads(), ThreadPool.thread_limit)


def limit_to_fair_share(affinities: Sequence[frozenset[int]]) -> None:
    """Limit this process to its fair share of the processors, when several ranks of a distributed job share a host.

    Args:
        affinities: For each rank on the host, including this rank, the processors that it may run on.
    """
    ranks_per_processor = [sum(processor in affinity for affinity in affinities) for processor in processors.affinity()]
    processor_share = float(sum(Fraction(1, ranks) for ranks in ranks_per_processor))
    quota_share = processors.cgroup_quota() / len(affinities)
    ThreadPool.thread_limit = processors.requested_threads() or max(1, int(min(processor_share, quota_share)))
    for pool in ThreadPool.instances:  # Workers beyond the limit keep existing, but are never woken again.
        pool.state[_WORKER_COUNT // 8] = min(pool.state[_WORKER_COUNT // 8], active_count() - 1)


def _atomic_load(f: Function, address: Register) -> Register:
    return f.emit(INT, f"load atomic i64, {address} seq_cst, align 8")


def _atomic_update(f: Function, operation: str, address: Register, value: Operand) -> Register:
    """Emit an atomic read-modify-write, such as `add` or `xchg`, and return the previous value."""
    return f.emit(INT, f"atomicrmw {operation} {address}, {f.value(value)} seq_cst")


def _spin_hint(f: Function, target: Target) -> None:
    """Tell the processor that this thread is in a spin loop."""
    if target.triple.startswith("x86"):
        f.call("void", "llvm.x86.sse2.pause")
    elif target.triple.startswith(("aarch64", "arm64")):
        f.call("void", "llvm.aarch64.isb", f.constant("i32", "15"))


def _yield_processor(f: Function, target: Target) -> None:
    f.call("i32", "SwitchToThread" if "windows" in target.triple else "sched_yield")


def _unpack_range(packed: Register) -> tuple[Register, Register]:
    return packed.apply("lshr", 32), packed & 0xFFFFFFFF


def _has_unclaimed_tasks(f: Function, pool: Register) -> Register:
    start, stop = _unpack_range(_atomic_load(f, pool + _UNCLAIMED_RANGE))
    return start < stop


def _take_tasks_function() -> Function:
    """Return `take_tasks(pool, thread)`, which claims and runs tasks of the current job until none is unclaimed."""
    f = Function("take_tasks", "void", [POINTER, INT])
    pool, thread = f.parameters
    with f.forever():
        unclaimed = _atomic_load(f, pool + _UNCLAIMED_RANGE)
        start, stop = _unpack_range(unclaimed)
        is_caller = thread.equals(0)
        with f.unless(start < stop):
            f.ret()
        remaining = unclaimed + f.select(is_caller, 1 << 32, -1)  # Raise the start or lower the stop.
        outcome = f.emit("{i64, i1}", f"cmpxchg {pool + _UNCLAIMED_RANGE}, {unclaimed}, {remaining} seq_cst seq_cst")
        is_claimed = f.emit("i1", f"extractvalue {outcome}, 1")
        with f.when(is_claimed):
            # The job cannot end before this task does, so its function and arguments cannot change.
            function = (pool + _JOB_FUNCTION).load(POINTER)
            arguments = (pool + _JOB_ARGUMENTS).load(POINTER)
            task = f.select(is_caller, start, stop - 1)
            f.call(INT, function, arguments, task, thread)
            _atomic_update(f, "add", pool + _FINISHED_COUNT, 1)
    return f


def _worker_function(target: Target) -> Function:
    """Return `worker(record)`, the endless main loop of a worker thread."""
    f = Function("worker", "void", [POINTER])
    (record,) = f.parameters
    thread = (record + _THREAD_NUMBER).load()
    pool = record + ((thread - 1) * -_RECORD_BYTES - _WORKER_RECORDS)
    idle_spins = StackSlot(f, 0)
    with f.forever():
        with f.when(_has_unclaimed_tasks(f, pool)):
            f.call("void", "take_tasks", pool, thread)
            idle_spins.set(0)
        _spin_hint(f, target)
        idle_spins.set(idle_spins.get() + 1)
        # On a busy machine, yield while idle, so that the OS is less likely to preempt the worker during a task.
        with f.when((idle_spins.get() % _WORKER_SPINS_BETWEEN_YIELDS).equals(0)):
            _yield_processor(f, target)
        with f.when(idle_spins.get() > _WORKER_SPINS_BEFORE_SLEEP):
            _atomic_update(f, "xchg", record + _IS_ASLEEP, 1)
            must_acquire = StackSlot(f, 1)
            # A job may have arrived just before the flag was set. If the worker clears the flag first, it stays awake.
            # If the caller cleared the flag first, the caller releases the lock, so the worker must acquire it.
            with f.when(_has_unclaimed_tasks(f, pool)):
                must_acquire.set(f.value(1) - _atomic_update(f, "xchg", record + _IS_ASLEEP, 0))
            with f.when(must_acquire.get().equals(1)):
                f.call("i32", "PyThread_acquire_lock", (record + _WAKE_LOCK).load(POINTER), f.constant("i32", "1"))
            idle_spins.set(0)
    return f


def _parallel_function(target: Target) -> Function:
    """Return `parallel(pool, function, arguments, tasks)`, which runs a job and waits until it has finished."""
    f = Function("parallel", "void", [POINTER, POINTER, POINTER, INT])
    pool, function, arguments, tasks = f.parameters
    # If another thread's job is using the pool, the caller runs all tasks by itself.
    with f.when(_atomic_update(f, "xchg", pool + _IS_BUSY, 1).equals(1)):
        with f.loop(0, tasks) as task:
            f.call(INT, function, arguments, task, 0)
        f.ret()

    (pool + _JOB_FUNCTION).store(function)
    (pool + _JOB_ARGUMENTS).store(arguments)
    _atomic_update(f, "xchg", pool + _FINISHED_COUNT, 0)
    _atomic_update(f, "xchg", pool + _UNCLAIMED_RANGE, tasks)  # This publishes the job.
    with f.loop(0, f.minimum((pool + _WORKER_COUNT).load(), tasks - 1)) as worker:
        record = pool + _WORKER_RECORDS + worker * _RECORD_BYTES
        with (
            f.when(_atomic_load(f, record + _IS_ASLEEP).equals(1)),
            f.when(_atomic_update(f, "xchg", record + _IS_ASLEEP, 0).equals(1)),
        ):
            f.call("void", "PyThread_release_lock", (record + _WAKE_LOCK).load(POINTER))
    f.call("void", "take_tasks", pool, 0)

    spins = StackSlot(f, 0)
    with f.forever() as break_loop:
        with f.when(_atomic_load(f, pool + _FINISHED_COUNT).equals(tasks)):
            break_loop()
        _spin_hint(f, target)
        spins.set(spins.get() + 1)
        with f.when(spins.get() > _CALLER_SPINS_BEFORE_YIELD):  # A worker may be waiting for this very processor.
            _yield_processor(f, target)
    _atomic_update(f, "xchg", pool + _IS_BUSY, 0)
    f.ret()
    return f


def native_functions(target: Target) -> list[Function]:
    return [_take_tasks_function(), _worker_function(target), _parallel_function(target)]


def _python_api(name: str, result_type: type, *argument_types: type) -> Callable[..., int]:
    """Return a function of CPython's C API, without changing the prototypes that `ctypes.pythonapi` shares."""
    return ctypes.PYFUNCTYPE(result_type, *argument_types)((name, ctypes.pythonapi))


class ThreadPool:
    """The state that the threads share. The workers start when first needed, and again in the child of a fork."""

    thread_limit = processors.MAX_THREADS  # A limit on the number of threads, which a distributed job lowers.
    instances: ClassVar[list[ThreadPool]] = []  # Lets `limit_to_fair_share` reach the pools that exist.

    def __init__(self) -> None:
        nbytes = _WORKER_RECORDS + _RECORD_BYTES * processors.max_threads()
        memory = np.zeros((nbytes + CACHE_LINE_BYTES) // 8, np.int64)
        padding = -memory.ctypes.data % CACHE_LINE_BYTES
        self.state = memory[padding // 8 :]
        self.address: int = self.state.ctypes.data
        self._worker_function = 0  # The address of the workers' main loop, once they have started.
        self.instances.append(self)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._restart_after_fork)

    def start(self, worker_function: int) -> None:
        """Start the workers, unless they are running."""
        if self._worker_function:
            return
        self._worker_function = worker_function
        allocate_lock = _python_api("PyThread_allocate_lock", ctypes.c_void_p)
        acquire_lock = _python_api("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
        start_thread = _python_api("PyThread_start_new_thread", ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)
        for thread in range(1, active_count()):
            record = _WORKER_RECORDS + (thread - 1) * _RECORD_BYTES
            wake_lock = allocate_lock()
            acquire_lock(wake_lock, 1)
            self.state[(record + _WAKE_LOCK) // 8] = wake_lock
            self.state[(record + _THREAD_NUMBER) // 8] = thread
            if start_thread(worker_function, self.address + record) == -1:
                raise RuntimeError(
                    f"the CPU backend could not start thread {thread + 1} of {active_count()}; "
                    "set WENGERT_THREADS to a lower number"
                )
            self.state[_WORKER_COUNT // 8] = thread

    def _restart_after_fork(self) -> None:
        worker_function, self._worker_function = self._worker_function, 0
        self.state[:] = 0
        if worker_function:
            self.start(worker_function)
