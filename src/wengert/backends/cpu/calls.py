"""Turns steps into calls of native functions: kernels, matrix products, sorts, and Python functions.

The `runtime` makes these calls for the steps at the top level of a plan, and a function from `control_flow` makes them
for the steps inside a loop or a conditional.

Some arguments, such as the tiling of a matrix product, can be computed only once the program's sizes are known. Each
such *size-dependent argument* is a symbol, to which `CallPlanner.size_dependent_arguments` gives a value. A *bounded
symbol* is a size that the running program computes, such as the length of `x[:i]` in a loop. Only its upper bound is
known beforehand.
"""

from __future__ import annotations

import ctypes
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

from wengert.backends.cpu import gemm, render, schedule, threads, toolchain
from wengert.backends.cpu.host_calls import run_host_call
from wengert.backends.cpu.render import Pointer
from wengert.backends.cpu.runtime import runtime
from wengert.backends.cpu.sorting import argsort_kernel
from wengert.backends.cpu.toolchain import Library, Target
from wengert.compiler.kernels import (
    Access,
    BindSize,
    BoundsCheckStep,
    Buffer,
    HostCall,
    Kernel,
    MatmulStep,
    SortStep,
    Step,
    buffers_of,
)
from wengert.compiler.listing import listing
from wengert.core import debug_hooks
from wengert.core.dtypes import uint8
from wengert.core.sizes.numbers import derive, from_symbol
from wengert.core.sizes.polynomials import Symbol, SymbolValues
from wengert.core.sizes.substitution import evaluate_sizes, size_evaluator, symbols_of
from wengert.ops.gathering import BoundsCheck

GEMM_SCRATCH = Buffer(uint8, gemm.scratch_bytes())  # Stands for the scratch memory that all matrix products share.

_MIN_SORT_TASK_ELEMENTS = 2048
_CACHED_PRODUCT_PLANS = 4096

Arguments = Sequence[Pointer | int]
# A Python function that compiled code calls, with the values of the symbols and the address of its other arguments.
Handler = Callable[[SymbolValues, int], None]


class NativeCall(NamedTuple):
    """A call of the kernel at the address `function` for each of its `tasks`. Any of the integers may be symbolic."""

    function: int
    tasks: int
    arguments: Arguments


@dataclass
class _LoadedKernel:
    library: Library  # Keeps the code at `address` loaded.
    address: int


# Equal kernels are compiled once, and their code stays loaded as long as a program uses it.
_kernel_cache: weakref.WeakValueDictionary[Hashable, _LoadedKernel] = weakref.WeakValueDictionary()


def _load_kernels(kernels: Sequence[Kernel], unaligned: set[Buffer], target: Target) -> dict[Kernel, _LoadedKernel]:
    """Return the code of each kernel. The kernels that are not in the cache are compiled together, as one library."""
    streams = {
        kernel: bool(schedule.streamed_writes(kernel, target)) and unaligned.isdisjoint(buffers_of(kernel))
        for kernel in kernels
    }
    keys = {kernel: (target, streams[kernel], render.cache_key(kernel)) for kernel in kernels}
    loaded = {key: code for key in keys.values() if (code := _kernel_cache.get(key))}
    missing = {key: kernel for kernel, key in keys.items() if key not in loaded}
    rendered = [
        render.render_kernel(kernel, f"kernel{n}", target, streams[kernel]) for n, kernel in enumerate(missing.values())
    ]
    if rendered:
        library = toolchain.load(rendered)
        for key, function in zip(missing, rendered, strict=True):
            loaded[key] = _kernel_cache[key] = _LoadedKernel(library, library[function.name])
    return {kernel: loaded[key] for kernel, key in keys.items()}


@toolchain.locked_cache
def _load_argsort_kernel() -> Library:
    return toolchain.load([argsort_kernel()])


class CallPlanner:
    """Makes the calls for the steps of one program, and owns the code and the Python functions that they refer to.

    Args:
        steps: All steps of the program, at any depth.
        kernels: The kernels that are called, as opposed to inlined.
        unaligned: The buffers whose memory may not be aligned for streaming stores.

    Attributes:
        bounded_symbols: The symbols that get their values while the program runs.
        may_use_threads: Whether a call may have several tasks, apart from the calls of matrix products.
    """

    def __init__(
        self, steps: Iterable[Step], kernels: Sequence[Kernel], unaligned: set[Buffer], target: Target
    ) -> None:
        self.target = target
        self.bounded_symbols = {step.symbol for step in steps if isinstance(step, BindSize)}
        self.may_use_threads = False
        self._kernels = _load_kernels(kernels, unaligned, target)
        self._dispatcher = Symbol("dispatcher")
        self._handlers: list[tuple[Handler, list[Symbol]]] = []
        self._products: dict[gemm.Product, tuple[Callable[[SymbolValues], gemm.Product], list[Symbol]]] = {}

    def size_dependent_arguments(self, sizes: SymbolValues) -> tuple[SymbolValues, list[object]]:
        """Return `sizes` plus the size-dependent arguments, and the objects to keep alive. Start workers if needed."""
        dispatcher = partial(_dispatch, self._handlers, sizes)
        values = SymbolValues(sizes)
        values[self._dispatcher] = id(dispatcher)
        keep_alive: list[object] = [dispatcher]
        uses_threads = self.may_use_threads
        for product_for, symbols in self._products.values():
            call = gemm.plan_call(product_for(sizes), self.target, threads.active_count())
            values.update(zip(symbols, (call.function, call.tasks, *call.planned_arguments), strict=True))
            keep_alive.append(call)
            uses_threads |= call.tasks > 1
        if uses_threads:
            with toolchain.lock:
                runtime().start_workers()
        return values, keep_alive

    def calls_for(self, step: Step) -> list[NativeCall]:
        """Return the calls that run `step`. A product with bounded symbols needs `product_planner` instead."""
        if isinstance(step, MatmulStep):
            product = gemm.Product.of(step)
            if product not in self._products:
                gemm.load_kernels(product, self.target)
                symbols = [Symbol("gemm", -math.inf) for _ in range(gemm.PLANNED_WORD_COUNT)]
                self._products[product] = size_evaluator(product), symbols
            return self.product_calls(step, list(map(from_symbol, self._products[product][1])))
        if isinstance(step, HostCall):
            views = [*step.args, *step.results]
            sizes = step.op, [(type.shape, access.strides) for access, type in views]
            return [self.python_call(partial(run_host_call, step), sizes, _pointers(view.access for view in views))]
        if isinstance(step, BoundsCheckStep):
            arguments = [*self.failure_call(step.check).arguments, *_pointers(step.reads())]
            return [NativeCall(runtime().library["check_bounds"], 1, [*arguments, step.check.low, step.check.high])]
        call = self._kernel_call(step) if isinstance(step, Kernel) else self._sort_call(step)
        self.may_use_threads |= call.tasks != 1
        return [call]

    def _kernel_call(self, kernel: Kernel) -> NativeCall:
        split = schedule.split_into_tasks(kernel, self.target)
        arguments: Arguments = [*render.pointer_arguments(kernel), *render.integer_arguments(kernel, split)]
        return NativeCall(self._kernels[kernel].address, 1 if split is None else split.tasks, arguments)

    def _sort_call(self, step: Step) -> NativeCall:
        assert isinstance(step, SortStep)
        rows, length = step.rows, step.length
        if self.bounded_symbols_of((rows, length)):
            rows_per_task, tasks = rows, 1
        else:
            rows_per_task = derive(_rows_per_sort_task, rows, length, low=1)
            tasks = derive(max, (rows + rows_per_task - 1) // rows_per_task, 1)
        arguments: Arguments = [*_pointers([step.keys, step.scratch, step.out]), rows, length, rows_per_task]
        return NativeCall(_load_argsort_kernel()["argsort"], tasks, arguments)

    def product_calls(self, step: MatmulStep, planned_words: Sequence[int]) -> list[NativeCall]:
        """Return the call that multiplies and, if the contracted axis may be split, the call that sums the parts.

        `planned_words` holds the `function`, the `tasks` and the `planned_arguments` of a `gemm.GemmCall`.
        """
        function, tasks, *integers = planned_words
        arguments: Arguments = [*_pointers([step.a, step.b, step.out]), (GEMM_SCRATCH, 0), *integers]
        sum_function = gemm.sum_function_for(gemm.Product.of(step), self.target)
        return [
            NativeCall(function, tasks, arguments),
            *([] if sum_function is None else [NativeCall(sum_function, 1, arguments)]),
        ]

    def product_planner(self, product: gemm.Product) -> NativeCall:
        """Return a call that plans a product at run time, and stores the `planned_words` after its own arguments."""
        gemm.load_kernels(product, self.target)
        self.may_use_threads = True
        product_for, target = size_evaluator(product), self.target
        plan_call = lru_cache(_CACHED_PRODUCT_PLANS)(gemm.plan_call)
        running = threading.local()  # Keeps the tables of each thread's latest plan alive, if the cache drops them.

        def plan(sizes: SymbolValues, address: int) -> None:
            running.call = call = plan_call(product_for(sizes), target, threads.active_count())
            words_at(address, gemm.PLANNED_WORD_COUNT)[:] = [call.function, call.tasks, *call.planned_arguments]

        return self.python_call(plan, product)

    def bounded_symbols_of(self, sizes: object) -> list[Symbol]:
        """Return the bounded symbols that occur in `sizes`, which is anything that `symbols_of` can search."""
        return (
            [symbol for symbol in symbols_of(sizes) if symbol in self.bounded_symbols] if self.bounded_symbols else []
        )

    def python_call(self, handler: Handler, sizes: object = (), arguments: Arguments = ()) -> NativeCall:
        """Return a call of `handler`, which gets the values of the symbols in `sizes`. An exception ends the run."""
        symbols = self.bounded_symbols_of(sizes)
        self._handlers.append((handler, symbols))
        header = [from_symbol(self._dispatcher), len(self._handlers) - 1, *map(from_symbol, symbols)]
        return NativeCall(runtime().library["call_python"], 1, [*header, *arguments])

    def failure_call(self, check: BoundsCheck) -> NativeCall:
        """Return a call that raises the error of `check`. Append the least and greatest value to its arguments."""
        return self.python_call(partial(_raise_failure, check), check)

    def profiler_event(self, next_step: Step | None) -> NativeCall:
        """Return a call that tells the profiler which kernel starts next, if any."""
        is_kernel = next_step is not None and not isinstance(next_step, BoundsCheckStep)
        kernel_info = _kernel_info(next_step) if next_step and is_kernel else None
        return self.python_call(
            lambda sizes, _: debug_hooks.on_kernel_start(evaluate_sizes(kernel_info, sizes)), kernel_info
        )


def words_at(address: int, count: int) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * count).from_address(address)


def _dispatch(handlers: Sequence[tuple[Handler, list[Symbol]]], sizes: SymbolValues, address: int) -> None:
    """Call a handler. At `address` are its number, the values of its bounded symbols, and then its arguments."""
    handler, symbols = handlers[ctypes.c_int64.from_address(address).value]
    if symbols:
        sizes = SymbolValues(sizes)
        sizes.update(zip(symbols, words_at(address + 8, len(symbols)), strict=True))
    handler(sizes, address + 8 * (1 + len(symbols)))


def _raise_failure(check: BoundsCheck, sizes: SymbolValues, address: int) -> None:
    evaluate_sizes(check, sizes).verify(*words_at(address, 2))


def _pointers(accesses: Iterable[Access]) -> list[Pointer]:
    return [(access.buffer, access.offset) for access in accesses]


def _rows_per_sort_task(rows: int, length: int) -> int:
    return max(_MIN_SORT_TASK_ELEMENTS // max(length, 1), math.ceil(rows / schedule.MAX_TASKS), 1)


def _kernel_info(step: Step) -> debug_hooks.KernelInfo:
    written = list(dict.fromkeys(access.buffer for access in step.writes()))
    source_location = next((buffer.location for buffer in reversed(written) if buffer.location), None)
    text = " ".join(line.strip() for line in listing([step]))
    return debug_hooks.KernelInfo(text, source_location, sum(buffer.nbytes for buffer in written))
