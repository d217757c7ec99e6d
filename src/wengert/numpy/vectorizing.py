"""`vectorize` and `frompyfunc`, which make a function of arrays out of a function of single elements.

Results that are not numbers, such as strings, do not fit a tensor, so they are returned in one of NumPy's own arrays.
"""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias, cast

import numpy as np

from wengert.arrays import shaping
from wengert.core.dtypes import DType, DTypeLike, accumulation_dtype, is_inexact
from wengert.core.shapes import Shape, as_axis, as_int, broadcast_shapes
from wengert.numpy.arguments import NO_VALUE, NoValue, as_array
from wengert.numpy.mapping import as_results, map_batched, stack_results
from wengert.numpy.purity import is_pure
from wengert.numpy.value_dependent import is_tracked, may_be_tracked
from wengert.numpy.wrapping import as_target
from wengert.tensors.methods import Out
from wengert.tensors.tensor import Tensor

__all__ = ["frompyfunc", "vectorize"]

Array: TypeAlias = Tensor | np.ndarray  # NumPy's own arrays hold whatever is not a number.
Function: TypeAlias = Callable[..., object]
CoreAxes: TypeAlias = list[tuple[str, ...]]  # The names of the core axes of each argument, or of each result.

_CORE_AXES = r"\((?:\w+(?:,\w+)*)?\)"
_SIGNATURE = re.compile(rf"{_CORE_AXES}(?:,{_CORE_AXES})*->{_CORE_AXES}(?:,{_CORE_AXES})*")


def _as_operand(x: object, caller: str) -> Array:
    """Return `x` as a tensor if it holds numbers, and otherwise as an array of NumPy."""
    try:
        return as_array(x, caller)
    except (TypeError, OverflowError):
        return np.asanyarray(x)


def _dtype_of(result: object, caller: str) -> DType:
    """Return the dtype that NumPy would give `result`, leaving the length of strings open."""
    dtype = _as_operand(result, caller).dtype
    return np.dtype(dtype.char) if dtype.kind in "US" else dtype


def _holds_numbers(dtype: DType) -> bool:
    return dtype.kind not in "OUSTMm"


def _broadcast_rows(x: Array, loop_shape: Shape, core_shape: Shape = ()) -> Array:
    """Broadcast the leading axes of `x` to `loop_shape`, and merge them into one."""
    shape = (*loop_shape, *core_shape)
    if x.shape != shape:
        x = shaping.broadcast_to(x, shape) if isinstance(x, Tensor) else np.broadcast_to(x, shape)
    return x.reshape((math.prod(loop_shape), *core_shape))


def _in_python_precision(x: Tensor) -> Tensor:
    """Return `x` with the precision of Python's numbers, which NumPy would pass to the function."""
    return x if x.dtype.kind == "b" else as_array(x, "vectorize", accumulation_dtype(x.dtype))


def _elements(vector: Array) -> list[object]:
    """Return the elements as Python's objects, or as scalar tensors if they are traced."""
    if isinstance(vector, Tensor) and is_tracked(vector):
        return list(_in_python_precision(vector))
    return cast("list[object]", vector.tolist())


def _first_element(vector: Array) -> object:
    """Return the first element in its own dtype, as NumPy does to find the dtypes of the results."""
    return vector[0].numpy()[()] if isinstance(vector, Tensor) and not is_tracked(vector) else vector[0]


def _columns(results: Sequence[object], count: int, caller: str) -> list[Sequence[object]]:
    """Return, for each of `count` outputs, its value in each of the `results` of the calls."""
    if count == 1:
        return [results]
    if any(not isinstance(result, tuple) or len(result) != count for result in results):
        raise ValueError(f"{caller}: the function must return a tuple of {count} results every time")
    rows = cast("Sequence[tuple[object, ...]]", results)
    return [[row[position] for row in rows] for position in range(count)]


def _from_elements(elements: Sequence[object], shape: Shape, dtype: DType, caller: str) -> Array:
    if not _holds_numbers(dtype):
        return np.fromiter(elements, object, len(elements)).reshape(shape).astype(dtype, copy=False)
    vector = as_array(elements, caller, dtype)
    if vector.size != len(elements):
        raise ValueError(
            f"{caller}: the function must return numbers, not arrays of shape {vector.shape[1:]}; "
            'for arrays, give vectorize a signature such as "()->(n)"'
        )
    return vector.reshape(shape)


def _parse_signature(signature: str) -> tuple[CoreAxes, CoreAxes]:
    compact = re.sub(r"\s", "", signature)
    if not _SIGNATURE.fullmatch(compact):
        raise ValueError(f'vectorize: signature must have the form "(m,n),(n)->(m)", not {signature!r}')
    inputs, outputs = (
        [tuple(re.findall(r"\w+", group)) for group in re.findall(_CORE_AXES, side)] for side in compact.split("->")
    )
    return inputs, outputs


def _bind_sizes(sizes: dict[str, int], names: tuple[str, ...], core_shape: Shape) -> None:
    """Record the sizes of the core axes `names`, and check them against those that are known."""
    if len(core_shape) != len(names):
        raise ValueError(f"vectorize: shape {core_shape} does not fit the core axes ({','.join(names)}) of signature")
    for name, size in zip(names, core_shape, strict=True):
        if sizes.setdefault(name, size) != size:
            raise ValueError(f"vectorize: the core axis {name} has both size {sizes[name]} and size {size}")


class vectorize:  # noqa: N801
    """Make a function that broadcasts its arguments and calls `pyfunc` on each element. It can be a decorator too.

    As in NumPy, a loop calls `pyfunc` once for each element, so it may branch and have side effects. It gets Python's
    numbers, except that the elements of an argument that is traced or differentiated are scalar tensors. `if` works
    on these under `grad` and `jit`, but `math.sin` raises on them rather than lose the gradient, so write `np.sin`.

    Where derivatives or a transform are involved, one call under `vmap` replaces the loop if `pyfunc` is a formula of
    `wengert.numpy` without branches or side effects.

    >>> import wengert.numpy as np
    >>> huber = np.vectorize(lambda x: x**2 / 2 if abs(x) < 1 else abs(x) - 0.5)
    >>> print(wg.grad(lambda x: huber(x).sum())(np.array([0.5, -3.0])))
    [ 0.5 -1. ]

    Args:
        pyfunc: The function. A tuple counts as several results.
        otypes: The dtype of each result, as a list or a string of type codes. By default an extra call on the first
            elements decides, so if that call returns the integer 0, all results are integers and have no gradient.
        doc: The docstring, by default that of `pyfunc`.
        excluded: The positions and names of the arguments that are passed on whole.
        cache: Whether the extra call also serves as the call for the first element.
        signature: The core axes, such as "(m,n),(n)->(m)", if `pyfunc` takes or returns arrays.
    """

    def __init__(
        self,
        pyfunc: Function | NoValue = NO_VALUE,
        otypes: str | Iterable[DTypeLike] | None = None,
        doc: str | None = None,
        excluded: Iterable[int | str] | None = None,
        cache: bool = False,
        signature: str | None = None,
    ) -> None:
        if pyfunc is not NO_VALUE and not callable(pyfunc):
            raise TypeError(f"vectorize: pyfunc must be a function, not {pyfunc!r:.60}; pass the options by keyword")
        if otypes is not None and not isinstance(otypes, Iterable):
            raise ValueError(f"vectorize: otypes must have a dtype for each result; write [{otypes!r}]")
        if isinstance(otypes, str) and not set(otypes) <= set(np.typecodes["All"]):
            raise ValueError(f'vectorize: a string for otypes must consist of type codes, such as "d", not {otypes!r}')
        self._doc = doc
        self._set_function(pyfunc)
        self.otypes = None if otypes is None else [np.dtype(dtype) for dtype in otypes]
        self.excluded = set(excluded or ())
        self.cache, self.signature = cache, signature
        self._core_axes = None if signature is None else _parse_signature(signature)

    def _set_function(self, pyfunc: Function | NoValue) -> None:
        self.pyfunc = pyfunc
        if pyfunc is not NO_VALUE:
            functools.update_wrapper(self, pyfunc, updated=())
        if self._doc is not None:
            self.__doc__ = self._doc

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        """Return an array for each result of `pyfunc`. In `@vectorize(otypes=...)`, the first call sets `pyfunc`."""
        pyfunc = self.pyfunc
        if pyfunc is NO_VALUE:
            if kwargs or len(args) != 1 or not callable(args[0]):
                raise TypeError("vectorize: without pyfunc this is a decorator, so call it with one function")
            self._set_function(args[0])
            return self
        given: dict[int | str, object] = dict([*enumerate(args), *kwargs.items()])
        keys = [key for key in given if key not in self.excluded]
        if not keys:
            return pyfunc(*args, **kwargs)

        def with_all_arguments(*elements: object) -> object:
            values = given | dict(zip(keys, elements, strict=True))
            return pyfunc(*[values[n] for n in range(len(args))], **{name: values[name] for name in kwargs})

        f = with_all_arguments if kwargs or self.excluded else pyfunc
        operands = [_as_operand(given[key], "vectorize") for key in keys]
        tensors = [x for x in operands if isinstance(x, Tensor)]
        can_batch = (
            len(tensors) == len(operands)
            and may_be_tracked(tensors)
            and is_pure(pyfunc, [given[key] for key in self.excluded if key in given])
        )
        if self._core_axes is None:
            # Python's integers do not overflow, so tensors cannot stand in for them.
            can_batch = can_batch and all(is_inexact(x.dtype) or is_tracked(x) for x in tensors)
            results = self._map_elements(f, operands, can_batch)
        else:
            results = self._map_core_arrays(f, operands, can_batch, *self._core_axes)
        return results[0] if len(results) == 1 else tuple(results)

    def _required_otypes(self) -> list[DType]:
        if self.otypes is None:
            raise ValueError("vectorize: the arguments are empty, so the dtype of the result is unknown; pass otypes")
        return self.otypes

    def _map_elements(self, f: Function, operands: Sequence[Array], can_batch: bool) -> list[Array]:
        caller = "vectorize"
        shape = broadcast_shapes(caller, *[x.shape for x in operands])
        vectors = [_broadcast_rows(x, shape) for x in operands]
        results: list[object] = []
        if self.otypes is None and 0 not in shape:
            first = f(*map(_first_element, vectors))
            dtypes = [_dtype_of(result, caller) for result in as_results(first)]
            results = [first] if self.cache else []
        else:
            dtypes = self._required_otypes()
        if can_batch and 0 not in shape and all(map(_holds_numbers, dtypes)):
            batched = map_batched(f, [_in_python_precision(cast("Tensor", x)) for x in vectors], caller)
            if batched is not None and [x.ndim for x in batched] == [1] * len(dtypes):
                return [as_array(x, caller, dtype).reshape(shape) for x, dtype in zip(batched, dtypes, strict=True)]
        calls = itertools.islice(zip(*map(_elements, vectors), strict=True), len(results), None)
        results += [f(*elements) for elements in calls]
        columns = _columns(results, len(dtypes), caller)
        return [_from_elements(column, shape, dtype, caller) for column, dtype in zip(columns, dtypes, strict=True)]

    def _map_core_arrays(
        self, f: Function, operands: Sequence[Array], can_batch: bool, inputs: CoreAxes, outputs: CoreAxes
    ) -> list[Array]:
        caller = "vectorize"
        if len(operands) != len(inputs):
            raise TypeError(f"{caller}: signature {self.signature} has {len(inputs)} inputs, but got {len(operands)}")
        sizes: dict[str, int] = {}
        splits = [max(x.ndim - len(names), 0) for x, names in zip(operands, inputs, strict=True)]
        for x, names, split in zip(operands, inputs, splits, strict=True):
            _bind_sizes(sizes, names, x.shape[split:])
        shape = broadcast_shapes(caller, *[x.shape[:split] for x, split in zip(operands, splits, strict=True)])
        if 0 in shape:
            dtypes = self._required_otypes()
            if unknown := {name for names in outputs for name in names} - sizes.keys():
                raise ValueError(f"{caller}: the arguments are empty, so the size of axis {min(unknown)} is unknown")
            shapes = [(*shape, *[sizes[name] for name in names]) for names in outputs]
            return [_as_operand(np.zeros(*pair), caller) for pair in zip(shapes, dtypes, strict=True)]
        batches = [_broadcast_rows(x, shape, x.shape[split:]) for x, split in zip(operands, splits, strict=True)]
        batched = map_batched(f, cast("list[Tensor]", batches), caller) if can_batch else None
        if batched is None or len(batched) != len(outputs):
            stacks = self._loop_over_rows(f, batches, outputs, sizes)
        else:
            stacks = list(batched)
        results: list[Array] = []
        for x, names, dtype in zip(stacks, outputs, self.otypes or [x.dtype for x in stacks], strict=True):
            _bind_sizes(sizes, names, x.shape[1:])
            converted = as_array(x, caller, dtype) if _holds_numbers(dtype) else np.asarray(x, dtype)
            results.append(converted.reshape((*shape, *x.shape[1:])))
        return results

    def _loop_over_rows(
        self, f: Function, batches: Sequence[Array], outputs: CoreAxes, sizes: dict[str, int]
    ) -> list[Array]:
        """Call `f` on each row of `batches`, and return the stack of each of its results."""
        columns: list[list[Array]] = [[] for _ in outputs]
        for rows in zip(*batches, strict=True):
            results = as_results(f(*rows))
            if len(results) != len(outputs):
                raise ValueError(
                    f"vectorize: signature {self.signature} has {len(outputs)} results, not {len(results)}"
                )
            for column, names, result in zip(columns, outputs, results, strict=True):
                column.append(_as_operand(result, "vectorize").copy())  # `f` may return the same buffer every time.
                _bind_sizes(sizes, names, column[-1].shape)
        dtypes = self.otypes or [column[0].dtype for column in columns]
        return [
            stack_results(column, dtype, "vectorize") if _holds_numbers(dtype) else np.stack(column)
            for column, dtype in zip(columns, dtypes, strict=True)
        ]


class PythonUfunc:
    """The result of `frompyfunc`: a function that broadcasts, with the methods `outer`, `reduce` and `accumulate`."""

    def __init__(self, func: Function, nin: int, nout: int, identity: object) -> None:
        self._func, self._identity = func, identity
        self.nin, self.nout, self.nargs = nin, nout, nin + nout
        self.identity = None if identity is NO_VALUE else identity
        self.__name__ = f"{getattr(func, '__name__', '?')} (vectorized)"

    def __repr__(self) -> str:
        return f"<wengert.numpy.ufunc {self.__name__!r}>"

    def _collect(self, elements: Sequence[object], shape: Shape, out: object = None) -> object:
        """Return the results as a tensor if one can hold them, and otherwise as an array of objects."""
        result = _as_operand(elements, self.__name__) if all(map(_is_number, elements)) else None
        if not isinstance(result, Tensor):
            result = _from_elements(elements, (len(elements),), np.dtype(object), self.__name__)
        if out is None:
            return result.reshape(shape) if shape else elements[0]
        as_target(out, self.__name__, "out")[...] = result.reshape(shape)
        return out

    def __call__(self, *args: object, out: Out | tuple[Out, ...] = None) -> object:
        """Call the function on each element of the broadcast inputs. Further arguments are the arrays for `out`."""
        caller = self.__name__
        if not self.nin <= len(args) <= self.nargs:
            raise TypeError(f"{caller}: expected {self.nin} inputs, but got {len(args)}")
        outs = [*(args[self.nin :] or as_results(out)), *[None] * self.nout]
        operands = [_as_operand(x, caller) for x in args[: self.nin]]
        shape = broadcast_shapes(caller, *[x.shape for x in operands])
        calls = zip(*[_elements(_broadcast_rows(x, shape)) for x in operands], strict=True)
        columns = _columns([self._func(*elements) for elements in calls], self.nout, caller)
        results = [self._collect(column, shape, target) for column, target in zip(columns, outs, strict=False)]
        return results[0] if self.nout == 1 else tuple(results)

    def outer(self, a: object, b: object, /) -> object:
        """Call the function on every pair of an element of `a` and one of `b`."""
        if self.nin != 2:
            raise ValueError(f"{self.__name__}.outer: this needs a function with two inputs")
        x, y = _as_operand(a, self.__name__), _as_operand(b, self.__name__)
        return self(x.reshape((*x.shape, *[1] * y.ndim)), y)

    def _vectors(self, array: object, axis: int | None, dtype: object, method: str) -> tuple[list[list[object]], Shape]:
        """Return the elements of each vector along `axis`, and the shape of `array` with that axis moved to the end."""
        caller = f"{self.__name__}.{method}"
        if (self.nin, self.nout) != (2, 1):
            raise ValueError(f"{caller}: this needs a function with two inputs and one result")
        if dtype is not None and np.dtype(cast("DTypeLike", dtype)) != object:
            raise TypeError(f"{caller}: dtype can only be object, not {dtype}; convert the result with astype")
        x = _as_operand(array, caller)
        if axis is None:
            x, axis = x.reshape(-1), 0
        moved = _move_axis(x, as_axis(axis, x.ndim, caller), x.ndim - 1)
        rows = moved.reshape((math.prod(moved.shape[:-1]), moved.shape[-1]))
        return [_elements(row) for row in rows], moved.shape

    def reduce(
        self,
        array: object,
        axis: int | None = 0,
        dtype: DTypeLike | None = None,
        *,
        keepdims: bool = False,
        initial: object = NO_VALUE,
    ) -> object:
        """Combine the elements along `axis` from the first to the last, starting from `initial` if it is given."""
        x = _as_operand(array, self.__name__)
        vectors, shape = self._vectors(x, axis, dtype, "reduce")
        start = self._identity if initial is NO_VALUE and not shape[-1] else initial
        if start is NO_VALUE and not shape[-1]:
            raise ValueError(f"{self.__name__}.reduce: an empty reduction needs `initial` or an identity")
        totals = [functools.reduce(self._func, vector if start is NO_VALUE else [start, *vector]) for vector in vectors]
        kept_shape = tuple(1 if axis is None or n == axis % x.ndim else size for n, size in enumerate(x.shape))
        return self._collect(totals, kept_shape if keepdims else shape[:-1])

    def accumulate(self, array: object, axis: int = 0, dtype: DTypeLike | None = None) -> Array:
        """Return the running reduction along `axis`."""
        vectors, shape = self._vectors(array, axis, dtype, "accumulate")
        totals = [total for vector in vectors for total in itertools.accumulate(vector, self._func)]
        return _move_axis(cast("Array", self._collect(totals, shape)), -1, axis)


def _is_number(x: object) -> bool:
    return not x.ndim if isinstance(x, Tensor) else isinstance(x, int | float | complex | np.number | np.bool_)


def _move_axis(x: Array, source: int, destination: int) -> Array:
    return shaping.moveaxis(x, source, destination) if isinstance(x, Tensor) else np.moveaxis(x, source, destination)


def frompyfunc(func: Function, /, nin: int, nout: int, *, identity: object = NO_VALUE) -> PythonUfunc:
    """Return a function that broadcasts its `nin` arguments, and calls `func` on each element to get `nout` results.

    It always loops, and passes the elements as `vectorize` does. NumPy returns arrays of objects. Here numbers give a
    tensor of their common dtype, through which gradients flow. `identity` is the result of an empty `reduce`.
    """
    if not callable(func):
        raise TypeError(f"frompyfunc: func must be a function, not {func!r:.60}")
    return PythonUfunc(func, as_int(nin, "frompyfunc", "nin"), as_int(nout, "frompyfunc", "nout"), identity)
