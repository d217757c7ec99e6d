"""Loop nests as dispatches: a thread for each element, or some threads of a workgroup for each fold."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from wengert.backends.webgpu import scalars
from wengert.backends.webgpu.shader import THREADS, Counters, Dispatch, Limits, Shader
from wengert.compiler.kernels import Access, Buffer, LoopNest, Store, access_of, dense_access, load, reduction_identity
from wengert.core.dtypes import int32
from wengert.core.ir.scalar import Expr, rewrite, walk

_TERMS = 64  # that one thread folds
_FEW_PARTS = 16
_MOST = 2**31 - 2**24  # so that no index overflows
_BUSY = 1 << 14  # threads, which keep a GPU at work
# Some drivers end a thread's loops without a sign after 65,535 rounds in all, those inside functions included.
_ROUNDS, _LOOPING, _ROUNDS_OF_ONE = 1 << 15, ("divide", "fmod", "sqrt", "pow", "log", "log1p"), 140


def dispatches(nest: LoopNest, limits: Limits) -> Iterator[Dispatch]:
    for part in _fitted(nest, limits):
        yield from (_folding if part.reduced else _ordered if part.is_ordered else _plain)(part, limits)


def _most_steps(nest: LoopNest) -> int:
    return max(_ROUNDS // (1 + _ROUNDS_OF_ONE * sum(node.opcode in _LOOPING for node in nest.nodes)), 1)


def _fitted(nest: LoopNest, limits: Limits) -> Iterator[LoopNest]:
    """Nests that do the same, each with few enough bindings to spare one."""

    def bindings(accesses: list[Access]) -> int:
        return sum(map(limits.pages, {x.buffer for x in accesses if x.buffer.size}))

    def reads(node: Expr) -> list[Access]:
        return list(filter(None, map(access_of, walk([node]))))

    while bindings(nest.accesses()) >= limits.bindings:
        written = {x.buffer for x in nest.writes()}
        if len(nest.stores) > 1 and nest.fresh:
            for store in nest.stores:
                yield from _fitted(
                    LoopNest(nest.shape, [store], nest.reduced if store.combine else frozenset()), limits
                )
            return
        gains = {}
        for node in nest.nodes:
            count, own = bindings(accesses := reads(node)), limits.pages(Buffer(node.dtype, nest.size))
            if own < count < limits.bindings - own and written.isdisjoint(x.buffer for x in accesses):
                gains[node] = count - own, node.depth
        if not gains:
            break
        best = max(gains, key=gains.__getitem__)
        saved = dense_access(Buffer(best.dtype, nest.size), nest.shape)
        yield LoopNest(nest.shape, [Store(saved, best)])
        roots = _replaced(nest.roots(), best, load(saved))
        nest = replace(nest, stores=nest.with_roots(roots))
    yield nest


def _step(shader: Shader, nest: LoopNest, counters: Counters) -> dict[Expr, str]:
    values = shader.evaluate(nest.roots(), counters)
    for access, value, combine, shift in nest.stores:
        if combine is None:
            shader.store(
                access.buffer,
                shader.position(access, counters, None if shift is None else values[shift]),
                values[value],
            )
    return values


def _plain(nest: LoopNest, limits: Limits) -> Iterator[Dispatch]:
    shader = Shader(limits)
    element = shader.let(f"group * {THREADS} + thread")
    with shader.block(f"if {element} < {nest.size}"):
        _step(shader, nest, shader.unravel(element, dict(enumerate(nest.shape))))
    yield shader.dispatch(math.ceil(nest.size / THREADS))


def _ordered(nest: LoopNest, limits: Limits) -> Iterator[Dispatch]:
    """A thread takes all the steps that might write the same element, in their order."""
    apart, serial = (
        {n: size for n, size in enumerate(nest.shape) if nest.is_parallel_axis(n) == on} for on in (True, False)
    )
    count, steps, most = math.prod(apart.values()), math.prod(serial.values()), _most_steps(nest)
    for start in range(0, steps, most):
        shader = Shader(limits)
        element, first = shader.let(f"group * {THREADS} + thread"), "0"
        if steps > most:  # not in the text, so that all stretches have one shader
            first = shader.load(Buffer(int32, 1, np.array([start], int32)), "0i")
        with shader.block(f"if {element} < {count}"):
            counters = shader.unravel(element, apart)
            with shader.block(f"for (var step = {first}; step < min({first} + {most}, {steps}); step++)"):
                _step(shader, nest, counters | shader.unravel("step", serial))
        yield shader.dispatch(math.ceil(count / THREADS))


def _folding(nest: LoopNest, limits: Limits) -> Iterator[Dispatch]:
    """A team of threads folds each part of the terms of a result. If there are several, another nest folds those."""
    free, reduced = ({n: x for n, x in enumerate(nest.shape) if (n in nest.reduced) == on} for on in (False, True))
    results, terms, each = math.prod(free.values()), math.prod(reduced.values()), min(_TERMS, _most_steps(nest))
    if max(results, terms) > _MOST:
        raise ValueError(f"WebGPU folds at most {_MOST:,} terms into as many results, not {terms:,} into {results:,}")
    if results >= _BUSY:  # more parts would only take memory
        each = min(max(each, math.ceil(terms / _FEW_PARTS)), _most_steps(nest))
    lies_along = len(nest.shape) - 1 in nest.reduced  # so neighbouring threads should take neighbouring terms
    wanted = terms // 4 if lies_along or results < _BUSY else 1
    team = min(
        1 << max(wanted.bit_length() - 1, 0), THREADS if lies_along else max(THREADS // (1 << results.bit_length()), 8)
    )
    teams, parts = THREADS // team, math.ceil(terms / (team * each))
    folds, shader = [store for store in nest.stores if store.combine], Shader(limits)
    member, seat = (
        (f"thread % {team}", f"thread / {team}") if lies_along else (f"thread / {teams}", f"thread % {teams}")
    )
    member, job = shader.let(member), shader.let(f"group * {teams} + {seat}")
    is_real, part = shader.let(f"{job} < {results * parts}"), shader.let(f"{job} / {results}")
    counters = shader.unravel(f"{job} % {results}", free)
    totals = [shader.let(scalars.constant(reduction_identity(str(x.combine), x.value.dtype)), "var") for x in folds]

    def take(store: Store, total: str, term: str) -> None:
        shader.do(f"{total} = {scalars.operate(str(store.combine), store.value.dtype, [total, term])};")

    stop = shader.let(f"select(0, min({terms}, ({part} + 1) * {team * each}), {is_real})")
    with shader.block(f"for (var term = {part} * {team * each} + {member}; term < {stop}; term += {team})"):
        values = _step(shader, nest, counters | shader.unravel("term", reduced))
        for store, total in zip(folds, totals, strict=True):
            take(store, total, values[store.value])
    if team > 1:
        room = shader.shared("vec2u", THREADS)
        for store, total in zip(folds, totals, strict=True):
            dtype, half = store.value.dtype, team // 2
            word = "" if scalars.words(dtype) == 2 else ".x"
            while half:
                shader.do(f"{room}[thread]{word} = {scalars.stored(total, dtype)};", "workgroupBarrier();")
                with shader.block(f"if {member} < {half}"):
                    partner = f"{room}[thread + {half * (1 if lies_along else teams)}]{word}"
                    take(store, total, shader.let(scalars.loaded(partner, dtype)))
                shader.do("workgroupBarrier();")
                half //= 2
    partial = [Buffer(store.value.dtype, parts * results) for store in folds]
    with shader.block(f"if {is_real} && {member} == 0"):
        for store, total, buffer in zip(folds, totals, partial, strict=True):
            place = (buffer, job) if parts > 1 else (store.access.buffer, shader.position(store.access, counters))
            shader.store(*place, total)
    yield shader.dispatch(math.ceil(results * parts / teams))
    for store, buffer in zip(folds, partial, strict=True) if parts > 1 else ():
        shape, target = (
            (parts, *free.values()),
            store.access.with_strides([0, *[store.access.strides[n] for n in free]]),
        )
        last = Store(target, load(dense_access(buffer, shape)), store.combine)
        yield from _folding(LoopNest(shape, [last], frozenset([0])), limits)


def _replaced(roots: list[Expr], old: Expr, new: Expr) -> list[Expr]:
    return rewrite(roots, lambda node: new if node is old else node)
