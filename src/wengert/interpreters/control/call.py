"""The op behind `jit`: a call of a compiled program.

Differentiating or batching a call gives a call of a transformed program, so that `grad(jit(f))` and `vmap(jit(f))` run
compiled code too. Each transformed program is traced on first use, and cached on the original call.

The program may have symbolic sizes. The calls for all values of those sizes then share one compilation, and the
transformed programs.
"""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import TypeVar, cast

import numpy as np

from wengert.core import debug_hooks
from wengert.core.cotangent_types import Cotangent, Pullback
from wengert.core.debug_hooks import active_hooks
from wengert.core.devices import CPU, Device, DeviceArray, mixed_devices_error
from wengert.core.executable import Executable, ExecutableFactory
from wengert.core.ir.program import Equation, Program, Var, apply_op, split_at
from wengert.core.op import MultiOp, Op
from wengert.core.sizes.polynomials import Symbol, SymbolValues
from wengert.core.sizes.substitution import evaluate_sizes, symbols_of
from wengert.core.values import ArrayType, Value
from wengert.interpreters.control import program_transforms
from wengert.interpreters.control.flat_transforms import flatten_cotangents, unflatten_cotangents
from wengert.interpreters.control.program_transforms import Flags, Residuals
from wengert.interpreters.control.variants import Variant, trace_variant
from wengert.interpreters.guards import Guard
from wengert.utils.lists import expand_list, not_none

T = TypeVar("T")

_MAX_VARIANTS = 256  # For one transform of one program.


class Call(MultiOp):
    """A call of a compiled program. On every device, `executable` compiles the program and `launch` runs it.

    Args:
        program: The program.
        num_visible: How many of the leading results reach the user, by default all. The others are residuals.
        updates: Maps the position of an output to the position of the input that it will replace.
        label: The name under which graphs, profiles and messages show the call.
        symbols: The program's symbolic sizes. If there are any, set them with `with_sizes` before applying the call.

    Attributes:
        generic_program: The program with its symbols.
        sizes: The values of `symbols` in this call.
    """

    def __init__(
        self,
        program: Program,
        num_visible: int | None = None,
        updates: Mapping[int, int] | None = None,
        label: str = "jit",
        symbols: Sequence[Symbol] = (),
    ) -> None:
        self.generic_program = program
        self.num_visible = len(program.outputs) if num_visible is None else num_visible
        self.updates = updates or {}
        self.label = label
        self.symbols = symbols
        self.sizes: tuple[int, ...] = ()
        self.has_effects = program.has_effects
        self._shared: dict[Hashable, object] = {}  # What has been derived for all sizes. `with_sizes` shares this dict.
        self._cache: dict[Hashable, object] = {}  # What has been derived for `sizes`.

    @property
    def name(self) -> str:
        return self.label

    def sizes_in(self, values: SymbolValues) -> tuple[int, ...]:
        """Return the values of this call's symbols."""
        return cast("tuple[int, ...]", tuple(map(values.__getitem__, self.symbols)))

    def with_sizes(self, sizes: tuple[int, ...]) -> Call:
        """Return the call in which the symbols have these values."""
        if not self.symbols:
            return self
        call = copy.copy(self)
        call.sizes, call._cache = sizes, {}
        return call

    def _values(self) -> SymbolValues:
        return SymbolValues(zip(self.symbols, self.sizes, strict=True))

    @property
    def program(self) -> Program:
        """The program with this call's sizes in place of its symbols."""
        if not self.symbols:
            return self.generic_program
        return _cached(self._cache, "program", lambda: evaluate_sizes(self.generic_program, self._values()))

    def _with_program(self, program: Program, num_visible: int) -> Call:
        """Return a call, under the same label, of a program with the same symbols."""
        return Call(program, num_visible, label=self.label, symbols=self.symbols)

    def launch(
        self,
        device: Device,
        args: Sequence[Value],
        outputs: list[Value] | None = None,
        donated: Collection[int] = (),
        reported_as: tuple[Op | MultiOp, Sequence[Value]] | None = None,
    ) -> list[Value]:
        """Run the program on `device`, and return its results. Only the fast path of `jit` bypasses this method.

        Args:
            device: The device to run on.
            args: NumPy arrays, or arrays on `device`. None of them is a tracer of a transform.
            outputs: An empty list that receives the results, even if Ctrl-C arrives while the program runs.
            donated: The positions of the arguments that may be overwritten. This requires `outputs`.
            reported_as: The op and the arguments that debug hooks see, by default this call and `args`.
        """
        executable = self.executable(device, args)
        results = [] if outputs is None else outputs
        if active_hooks and device is not CPU:  # A CPU executable reports each of its kernels to the hooks itself.
            op, op_args = reported_as or (self, args)
            results += debug_hooks.on_evaluate(op, op_args, partial(executable, args))
        elif outputs is None:
            return executable(args)
        else:
            executable.call_into(outputs, args, donated)
        return results

    def executable(self, device: Device, args: Sequence[Value] = ()) -> Executable:
        """Return the program compiled for `device`. An accelerator's code depends on which `args` are on the host."""
        on_host = () if device is CPU else self._find_host_arguments(device, args)
        key = device, on_host, bool(active_hooks) and debug_hooks.times_kernels()
        if key not in self._cache:
            with debug_hooks.phase("compiling"):
                self._cache.setdefault(key, self._compile(key, device, on_host))
        return cast("Executable", self._cache[key])

    def _compile(self, key: Hashable, device: Device, on_host: Flags) -> Executable:
        factory = self.compile_for_all_sizes(device, key) if self.symbols else None
        return device._compile_call(self.program, on_host, self.updates) if factory is None else factory(self._values())

    def compile_for_all_sizes(self, device: Device, key: Hashable = None) -> ExecutableFactory | None:
        """Return the code that serves all values of the symbols, or None if `device` compiles for each value."""
        compile = partial(device._compile_for_all_sizes, self.generic_program, self.updates)
        return _cached(self._shared, key or (device, (), False), compile)

    def _find_host_arguments(self, device: Device, args: Sequence[Value]) -> Flags:
        """Flag the arguments that are on the host, and raise if any other is not on `device`."""
        for x in args:
            if isinstance(x, DeviceArray) and x.device is not device:
                raise mixed_devices_error(self.name, x.device, device)
        return tuple([not isinstance(x, DeviceArray) for x in args])

    def evaluate(self, args: Sequence[np.ndarray]) -> Sequence[Value]:
        return self.launch(CPU, args)

    def evaluate_op_by_op(self, args: Sequence[np.ndarray]) -> Sequence[Value]:
        """Replay the program without its guards, which could fail only because NumPy rounds differently."""
        return self.program.replay(args, lambda op, values: values if isinstance(op, Guard) else apply_op(op, values))

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        return [atom.type for atom in self.program.outputs]

    def expand(self, args: Sequence[Value]) -> list[Value]:
        return self.program.replay(args)

    def for_recompute(self) -> MultiOp:
        if not self.has_effects:
            return self
        return self._edited("without effects", Program.for_recompute)

    def without_guards(self) -> Call:
        """Return a call that does not check the outcomes of Python's branches."""

        def drop_guards(program: Program) -> Program:
            equations = tuple(equation for equation in program.equations if not isinstance(equation.op, Guard))
            return Program(program.inputs, equations, program.outputs)

        return self._edited("without guards", drop_guards)

    def _edited(self, key: str, edit: Callable[[Program], Program]) -> Call:
        """Return a call of the program after `edit`, which does not look at sizes."""
        generic = _cached(self._shared, key, lambda: self._with_program(edit(self.generic_program), self.num_visible))
        return _cached(self._cache, key, partial(generic.with_sizes, self.sizes))

    def in_stages(self) -> Callable[[Sequence[Value]], list[Value]] | None:
        return _cached(self._cache, "stages", self._bind_stages)

    def _bind_stages(self) -> Callable[[Sequence[Value]], list[Value]] | None:
        """Return the program as several calls in a row, or None if no visible result is computed from another."""
        program = self.generic_program

        def split() -> list[tuple[Call, tuple[Var, ...]]]:
            stages = split_at(program, program.outputs[: self.num_visible])
            return [(self._with_program(stage, 0), results) for stage, results in stages] if len(stages) > 1 else []

        stages = _cached(self._shared, "stages", split)
        equations = [
            Equation(call.with_sizes(self.sizes), call.generic_program.inputs, results) for call, results in stages
        ]
        return Program(program.inputs, tuple(equations), program.outputs).replay if stages else None

    def _transformed(
        self, key: Hashable, transform: Callable[[Program], tuple[Program | None, T]], num_visible: int
    ) -> tuple[Call | None, T]:
        """Apply `transform` to the program. Return a call of the new program, and the second result of `transform`."""
        if key not in self._cache:
            self._cache[key] = self._find_variant(key, transform, num_visible)
        return cast("tuple[Call | None, T]", self._cache[key])

    def _find_variant(
        self, key: Hashable, transform: Callable[[Program], tuple[Program | None, T]], num_visible: int
    ) -> tuple[Call | None, T]:
        variants: deque[Variant[tuple[Call | None, T]]] = _cached(
            self._shared, key, lambda: deque(maxlen=_MAX_VARIANTS)
        )
        while True:
            for variant in list(variants):
                if (values := variant.values_for(self.sizes)) is not None:
                    call, details = variant.result
                    return call and call.with_sizes(call.sizes_in(values)), details
            (program, details), symbols, guards = trace_variant(
                transform, self.generic_program, self.symbols, self.sizes
            )
            new_symbols = symbols_of(program) if symbols else ()
            call = None if program is None else Call(program, num_visible, label=self.label, symbols=new_symbols)
            variants.appendleft(Variant((call, details), symbols, guards))

    def jvp(self, args: Sequence[Value], tangents: Sequence[Value | None]) -> tuple[list[Value], list[Value | None]]:
        in_nonzero = tuple(not_none(tangents))
        transform = partial(program_transforms.jvp_program, self.label, in_nonzero)
        call, out_nonzero = self._transformed(("jvp", in_nonzero), transform, self.num_visible)
        assert call is not None
        outputs = call(*args, *compress(cast("Sequence[Value]", tangents), in_nonzero))
        num_results = len(out_nonzero)
        return outputs[:num_results], expand_list(outputs[num_results:], out_nonzero)

    def batch(
        self, args: Sequence[Value], batched: Sequence[bool], axis_name: Hashable
    ) -> tuple[list[Value], Sequence[bool]]:
        options = tuple(batched), (axis_name, args[batched.index(True)].shape[0])
        transform = partial(program_transforms.batched_program, *options)
        call, out_batched = self._transformed(("batch", options), transform, self.num_visible)
        assert call is not None
        return call(*args), out_batched

    def linearize(self, args: Sequence[Value], wanted: Sequence[bool]) -> tuple[list[Value], Sequence[bool], Pullback]:
        flags = tuple(wanted)
        forward, residuals = self._transformed(("forward", flags), partial(self._forward, flags), self.num_visible)
        outputs = (forward or self)(*args)
        num_results = len(residuals.out_nonzero)
        saved = [*args, *outputs[num_results:]]
        return outputs[:num_results], residuals.out_nonzero, partial(self._pullback, residuals, saved)

    def _forward(self, wanted: Flags, program: Program) -> tuple[Program | None, Residuals]:
        """Return the program extended to return residuals (None if it needs none), and the `Residuals` record."""
        forward, candidates = program_transforms.trace_forward(self.label, wanted, program)
        # This trace only picks residuals, so its guards are ignored: the backward pass recomputes any missing value.
        residuals = trace_variant(candidates.used_by_backward, self.generic_program, self.symbols, self.sizes).result
        return residuals.append_to_outputs(forward) if residuals.indices else None, residuals

    def _pullback(
        self,
        residuals: Residuals,
        saved: Sequence[Value],
        cotangents: Sequence[Cotangent | None],
        with_masks: Sequence[bool],
    ) -> list[Cotangent | None]:
        """Return the cotangents of the arguments. `saved` holds the arguments followed by the residuals."""
        arrays, layout = flatten_cotangents(cotangents, [True] * len(cotangents))
        options = layout, tuple(with_masks)
        call, arg_layout = self._transformed((residuals, options), partial(residuals.trace_backward, *options), 0)
        assert call is not None
        return unflatten_cotangents(arg_layout, call(*saved, *arrays))


def _cached(cache: dict[Hashable, object], key: Hashable, compute: Callable[[], T]) -> T:
    if key not in cache:
        cache.setdefault(key, compute())
    return cast("T", cache[key])
