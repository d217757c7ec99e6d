"""Renders a kernel, or a tight loop of them, as an LLVM function `i64 (ptr arguments, i64 task, i64 thread)`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from wengert.backends.cpu import schedule
from wengert.backends.cpu.builder import INT, POINTER, Function, Register, Variable, vector
from wengert.backends.cpu.instructions import in_memory
from wengert.backends.cpu.loops import Bounds, Loops
from wengert.backends.cpu.machine import Target
from wengert.compiler.kernels import Access, Buffer, Kernel, WhileLoop, access_of, buffers_of
from wengert.core.ir.scalar import Expr

_TIGHT_KERNELS = 64
_FEW = 8  # elements
Pointer = tuple[Buffer, int]  # a buffer and an offset in elements


def pointers(kernel: Kernel) -> list[Pointer]:
    """The kernel's arguments. Offsets are not in the code, so kernels on different slices can share it."""
    return list(dict.fromkeys((access.buffer, access.offset) for access in (*kernel.writes(), *kernel.reads())))


def identity(kernel: Kernel) -> Hashable:
    """Equal for kernels that render to the same code."""
    places: dict[Hashable, int] = {pointer: n for n, pointer in enumerate(pointers(kernel))}
    local = {buffer: (n, size) for n, (buffer, size) in enumerate(kernel.locals.items())}

    def describe(access: Access) -> Hashable:
        place = places.get((access.buffer, access.offset), (local.get(access.buffer), access.offset))
        return place, access.strides

    key: list[Hashable] = []
    for nest in kernel.nests:
        numbers: dict[Expr | None, int] = {None: -1}
        for node in nest.nodes:
            numbers[node], access = len(numbers), access_of(node)
            key.append(
                (node.opcode, node.dtype, describe(access) if access else node.detail, *map(numbers.get, node.args))
            )
        key += [(describe(x.access), numbers[x.value], x.combine, numbers[x.shift]) for x in nest.stores]
        key.append((nest.shape, nest.reduced))
    return tuple(key)


def render(kernel: Kernel, name: str, target: Target, streams: bool = False) -> tuple[Function, int]:
    """The function, and the number of tasks that make up the kernel. If it `streams`, its results skip the cache."""
    f = Function(name, INT, [POINTER, INT, INT])
    arguments, task, _ = f.parameters
    bases = {pointer: (arguments + 8 * n).load(POINTER) for n, pointer in enumerate(pointers(kernel))}
    if _is_copy(kernel):  # as before an indexed write, which then costs little where it is made in place
        target_base, source_base = bases.values()
        with f.when(target_base.equals(source_base)):
            f.give(0)
    bounds: Bounds = {}
    if (split := schedule.split(kernel, target)) is not None:
        start = task * split.chunk
        bounds[split.axis] = start, f.least(start + split.chunk, kernel.nests[0].shape[split.axis])
    streamed = schedule.streamed(kernel, target) if streams else []
    _emit(f, kernel, target, lambda access: bases[access.buffer, access.offset], bounds, streamed)
    if streamed:
        f.fence()
    f.give(0)
    return f, 1 if split is None else split.tasks


def _is_copy(kernel: Kernel) -> bool:
    (access, value, combine, shift), *others = [store for nest in kernel.nests for store in nest.stores]
    source = access_of(value) if value.opcode == "load" and not value.args else None
    is_plain = not others and combine is None and shift is None and len(pointers(kernel)) == 2
    return is_plain and source is not None and source.strides == access.strides


def is_tight(loop: WhileLoop, target: Target) -> bool:
    """Whether the loop's body is a few small kernels, which cost less than going through the table would."""
    is_small = all(isinstance(step, Kernel) and schedule.split(step, target) is None for step in loop.body)
    return is_small and len(loop.body) <= _TIGHT_KERNELS


def loop_buffers(loop: WhileLoop) -> list[Buffer]:
    return list(dict.fromkeys(buffers_of(loop)))


def render_tight(loop: WhileLoop, name: str, target: Target) -> Function:
    """Runs the loop, but for at most as many rounds as its last argument says. Small arrays stay in registers."""
    f, used = Function(name, INT, [POINTER, INT, INT]), loop_buffers(loop)
    homes = {buffer: (f.parameters[0] + 8 * n).load(POINTER) for n, buffer in enumerate(used)}
    small = {buffer: vector(in_memory(buffer.dtype), buffer.size) for buffer in used if 0 < buffer.size <= _FEW}
    places = homes | {buffer: f.reserve(type) for buffer, type in small.items()}
    for buffer, type in small.items():
        places[buffer].store(homes[buffer].load(type))
    rounds = Variable(f, (f.parameters[0] + 8 * len(used)).load())
    with f.forever() as leave:
        for kernel in loop.body:
            assert isinstance(kernel, Kernel)
            _emit(f, kernel, target, lambda x: places[x.buffer] + x.offset * x.buffer.dtype.itemsize, {})
        rounds.set(rounds.get() - 1)
        with f.when(rounds.get().equals(0) | places[loop.carry[0]].load("i8").equals(0)):
            leave()
    for buffer in loop.carry:
        if buffer in small:
            homes[buffer].store(places[buffer].load(small[buffer]))
    f.give(0)
    return f


def _emit(
    f: Function,
    kernel: Kernel,
    target: Target,
    outside: Callable[[Access], Register],
    bounds: Bounds,
    streamed: Sequence[Access] = (),
) -> None:
    rooms = {buffer: f.reserve(f"[{size * buffer.dtype.itemsize} x i8]") for buffer, size in kernel.locals.items()}
    first = kernel.nests[0]

    def base(access: Access) -> Register:
        if access.buffer in rooms:
            return rooms[access.buffer] + access.offset * access.buffer.dtype.itemsize
        return outside(access)

    def within_row(access: Access) -> Access:
        return access.with_strides((0, *access.strides[1:])) if access.buffer in rooms else access

    if len(kernel.nests) == 1:
        Loops(f, first, schedule.lanes(first, target), base, bounds, {}, streamed).run()
        return
    with f.loop(*bounds.get(0, (0, first.shape[0]))) as row:
        busiest, wanted = schedule.ahead(kernel, streamed)
        for nest in kernel.nests:
            lanes = schedule.lanes(nest, target) if len(nest.shape) > 1 else 1
            loops = Loops(f, nest.moved(nest.shape, nest.reduced, within_row), lanes, base, {}, {0: row}, streamed)
            loops.run(wanted if nest is busiest else ())
