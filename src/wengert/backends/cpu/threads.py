"""One pool of native threads, which spin briefly for the next job and then sleep.

A job is a function and a number of tasks. The caller takes tasks from the front and the workers from the back, so it
never waits for a worker that has not started one, and each thread keeps to the same memory from job to job.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from fractions import Fraction
from typing import ClassVar

import numpy as np

from wengert.backends.cpu.builder import INT, POINTER, Function, Register, Variable
from wengert.backends.cpu.machine import Target
from wengert.backends.cpu.processors import MOST_THREADS, allowed, count, quota, setting

_SPINS = 4000  # of some tens of nanoseconds each
_BETWEEN_YIELDS = 64
_IDLE_SPINS = 50_000  # before a worker sleeps: more than the gaps between the ops of eager code

# Byte offsets in the pool's state. What different threads write lies in different cache lines.
_BUSY, _WORKERS, _UNCLAIMED, _FUNCTION, _ARGUMENTS, _FINISHED, _SEATS = 0, 8, 64, 72, 80, 128, 192
_SEAT, _ASLEEP, _ALARM, _NUMBER = 64, 0, 8, 16  # the size and the fields of one worker's part


def active_count() -> int:
    return min(count(), Pool.allowance)


def share(ranks: Sequence[frozenset[int]]) -> None:
    """Keep to a fair part of the host, given the processors of each rank on it, this one's included."""
    fair = sum(Fraction(1, sum(number in other for other in ranks)) for number in allowed())
    Pool.allowance = setting() or max(1, int(min(float(fair), quota() / len(ranks))))
    for pool in Pool.made:  # the workers beyond that are woken no more
        pool.state[_WORKERS // 8] = min(pool.state[_WORKERS // 8], active_count() - 1)


def _read(f: Function, place: Register) -> Register:
    return f.emit(INT, f"load atomic i64, {place} seq_cst, align 8")


def _change(f: Function, how: str, place: Register, value: Register | int) -> Register:
    """Atomically. Returns what was there before."""
    return f.emit(INT, f"atomicrmw {how} {place}, {f.value(value)} seq_cst")


def _pause(f: Function, target: Target) -> None:
    if target.triple.startswith("x86"):
        f.call("void", "llvm.x86.sse2.pause")
    elif target.triple.startswith(("aarch64", "arm64")):
        f.call("void", "llvm.aarch64.isb", f.constant("i32", "15"))


def _yield(f: Function, target: Target) -> None:
    f.call("i32", "SwitchToThread" if "windows" in target.triple else "sched_yield")


def _ends(unclaimed: Register) -> tuple[Register, Register]:
    return unclaimed.apply("lshr", 32), unclaimed & 0xFFFFFFFF


def _has_work(f: Function, pool: Register) -> Register:
    front, back = _ends(_read(f, pool + _UNCLAIMED))
    return front < back


def _take_tasks() -> Function:
    f = Function("take_tasks", "void", [POINTER, INT])
    pool, thread = f.parameters
    with f.forever():
        unclaimed = _read(f, pool + _UNCLAIMED)
        (front, back), is_caller = _ends(unclaimed), thread.equals(0)
        with f.unless(front < back):
            f.give()
        rest = unclaimed + f.select(is_caller, 1 << 32, -1)
        outcome = f.emit("{i64, i1}", f"cmpxchg {pool + _UNCLAIMED}, {unclaimed}, {rest} seq_cst seq_cst")
        with f.when(f.emit("i1", f"extractvalue {outcome}, 1")):
            # The job cannot end before this task does, so its function and arguments hold still.
            function, arguments = (pool + _FUNCTION).load(POINTER), (pool + _ARGUMENTS).load(POINTER)
            f.call(INT, function, arguments, f.select(is_caller, front, back - 1), thread)
            _change(f, "add", pool + _FINISHED, 1)
    return f


def _worker(target: Target) -> Function:
    f = Function("worker", "void", [POINTER])
    (seat,) = f.parameters
    number = (seat + _NUMBER).load()
    pool = seat + ((number - 1) * -_SEAT - _SEATS)
    idle = Variable(f, 0)
    with f.forever():
        with f.when(_has_work(f, pool)):
            f.call("void", "take_tasks", pool, number)
            idle.set(0)
        _pause(f, target)
        idle.set(idle.get() + 1)
        # On a busy machine it should lose its processor now, and not in a task for which the caller would wait.
        with f.when((idle.get() % _BETWEEN_YIELDS).equals(0)):
            _yield(f, target)
        with f.when(idle.get() > _IDLE_SPINS):
            _change(f, "xchg", seat + _ASLEEP, 1)
            sleeps = Variable(f, 1)
            with f.when(_has_work(f, pool)):  # whoever clears the flag first decides whether the alarm rings
                sleeps.set(f.value(1) - _change(f, "xchg", seat + _ASLEEP, 0))
            with f.when(sleeps.get().equals(1)):
                f.call("i32", "PyThread_acquire_lock", (seat + _ALARM).load(POINTER), f.constant("i32", "1"))
            idle.set(0)
    return f


def _parallel(target: Target) -> Function:
    """Runs all tasks of a function. If another thread's job has the pool, the caller runs them alone."""
    f = Function("parallel", "void", [POINTER, POINTER, POINTER, INT])
    pool, function, arguments, tasks = f.parameters
    with f.when(_change(f, "xchg", pool + _BUSY, 1).equals(1)):
        with f.loop(0, tasks) as task:
            f.call(INT, function, arguments, task, 0)
        f.give()
    (pool + _FUNCTION).store(function)
    (pool + _ARGUMENTS).store(arguments)
    _change(f, "xchg", pool + _FINISHED, 0)
    _change(f, "xchg", pool + _UNCLAIMED, tasks)
    with f.loop(0, f.least((pool + _WORKERS).load(), tasks - 1)) as n:
        seat = pool + _SEATS + n * _SEAT
        with f.when(_read(f, seat + _ASLEEP).equals(1)), f.when(_change(f, "xchg", seat + _ASLEEP, 0).equals(1)):
            f.call("void", "PyThread_release_lock", (seat + _ALARM).load(POINTER))
    f.call("void", "take_tasks", pool, 0)
    waited = Variable(f, 0)
    with f.forever() as leave:
        with f.when(_read(f, pool + _FINISHED).equals(tasks)):
            leave()
        _pause(f, target)
        waited.set(waited.get() + 1)
        with f.when(waited.get() > _SPINS):  # the worker may need this very processor
            _yield(f, target)
    _change(f, "xchg", pool + _BUSY, 0)
    f.give()
    return f


def functions(target: Target) -> list[Function]:
    return [_take_tasks(), _worker(target), _parallel(target)]


class Pool:
    """The state that the threads share. They start when first needed, and again in the child of a fork."""

    allowance = MOST_THREADS
    made: ClassVar[list[Pool]] = []

    def __init__(self) -> None:
        room = np.zeros((_SEATS + _SEAT * count()) // 8 + 8, np.int64)
        self.state = room[-room.ctypes.data % 64 // 8 :]
        self.address: int = self.state.ctypes.data
        self.entry = 0
        self.made.append(self)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._restart)

    def start(self, entry: int) -> None:
        if self.entry:
            return
        self.entry = entry
        new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
        acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
            ("PyThread_acquire_lock", ctypes.pythonapi)
        )
        launch = ctypes.PYFUNCTYPE(ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)(
            ("PyThread_start_new_thread", ctypes.pythonapi)
        )
        for number in range(1, active_count()):
            seat, alarm = _SEATS + (number - 1) * _SEAT, new_lock()
            acquire(alarm, 1)
            self.state[(seat + _ALARM) // 8], self.state[(seat + _NUMBER) // 8] = alarm, number
            if launch(entry, self.address + seat) == -1:
                raise RuntimeError(f"jit: the system refused thread {number + 1} of {count()}; lower WENGERT_THREADS")
            self.state[_WORKERS // 8] = number

    def _restart(self) -> None:
        entry, self.entry = self.entry, 0
        self.state[:] = 0
        if entry:
            self.start(entry)
