"""The methods of NumPy's `ndarray` that are short for a function of `wengert.numpy`, such as `x.cumsum()`.

That package lies in a higher layer, so the methods look up its functions by name, and import it on first use.
`_follows_numpy` is true for the tensors that the package returns, which promote dtypes as NumPy does.
"""

from __future__ import annotations

from typing import Generic, Literal, cast

from wengert.core.dtypes import DTypeLike
from wengert.core.shapes import Ints
from wengert.tensors import interop
from wengert.tensors.cell import Cell
from wengert.tensors.methods import Out, TensorT
from wengert.tensors.methods.writes import WriteMethods
from wengert.tensors.operands import ArrayLike, to_value
from wengert.utils.habit_hooks import explains_arguments

IndexMode = Literal["raise", "wrap", "clip"]


class NDArrayMethods(Cell, Generic[TensorT]):
    __slots__ = ()

    def _call_numpy(self, name: str, *args: object, **kwargs: object) -> TensorT:
        """Call the function `name` of `wengert.numpy` with this tensor as its first argument."""
        return cast("TensorT", interop.call_numpy(name, (self, *args), kwargs))

    def _overwrite(self, value: object) -> None:
        cast("WriteMethods[TensorT]", self)[...] = cast("ArrayLike", value)

    @property
    def itemsize(self) -> int:
        """The number of bytes in one element."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The number of bytes in all elements."""
        return self.size * self.dtype.itemsize

    def fill(self, value: ArrayLike) -> None:
        """Set every element to the number `value`, as `x[...] = value` does."""
        if to_value(value, "fill").size != 1:
            raise ValueError("fill: the value must be one number; to copy an array in, write x[...] = array")
        self._overwrite(value)

    def clip(self, min: ArrayLike | None = None, max: ArrayLike | None = None, out: Out = None) -> TensorT:
        """Limit the elements to the range from `min` to `max`. See `wg.clip`.

        >>> wg.tensor([-1.0, 0.5, 2.0]).clip(0, 1)
        Tensor([0. , 0.5, 1. ], dtype=float32)
        """
        if self._follows_numpy or out is not None:
            return self._call_numpy("clip", min, max, out)
        # The namespace is the module `wengert`, whose functions keep wengert's rules for dtypes.
        return cast("TensorT", interop.array_namespace(api_version=None).clip(self, min, max))

    def dot(self, b: ArrayLike, out: Out = None) -> TensorT:
        """Return the dot product with `b`. See `wg.dot`."""
        if self._follows_numpy or out is not None:
            return self._call_numpy("dot", b, out)
        return cast("TensorT", interop.array_namespace(api_version=None).dot(self, b))

    def round(self, decimals: int = 0, out: Out = None) -> TensorT:
        """Round to a number of decimals, with ties going to the even digit."""
        return self._call_numpy("round", decimals, out)

    @explains_arguments
    def cumsum(self, axis: int | None = None, dtype: DTypeLike | None = None, out: Out = None) -> TensorT:
        """Return the running sum along `axis`, by default of the flattened tensor.

        >>> wg.tensor([1, 2, 3]).cumsum()
        Tensor([1, 3, 6], dtype=int64)
        """
        return self._call_numpy("cumsum", axis, dtype, out)

    @explains_arguments
    def cumprod(self, axis: int | None = None, dtype: DTypeLike | None = None, out: Out = None) -> TensorT:
        """Return the running product along `axis`, by default of the flattened tensor."""
        return self._call_numpy("cumprod", axis, dtype, out)

    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> TensorT:
        """Return a view of the diagonal in the plane of two axes. A positive `offset` lies above the main diagonal."""
        return self._call_numpy("diagonal", offset, axis1, axis2)

    def trace(
        self, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike | None = None, out: Out = None
    ) -> TensorT:
        """Return the sum of `diagonal(offset, axis1, axis2)`."""
        return self._call_numpy("trace", offset, axis1, axis2, dtype, out)

    @explains_arguments
    def repeat(self, repeats: ArrayLike, axis: int | None = None) -> TensorT:
        """Repeat each element, as NumPy does. PyTorch's method of this name is `wg.tile`.

        >>> wg.tensor([1, 2]).repeat(2)
        Tensor([1, 1, 2, 2], dtype=int64)
        """
        return self._call_numpy("repeat", repeats, axis)

    def take(self, indices: ArrayLike, axis: int | None = None, out: Out = None, mode: IndexMode = "raise") -> TensorT:
        """Gather the slices at `indices` along `axis`, by default from the flattened tensor."""
        return self._call_numpy("take", indices, axis, out, mode)

    def put(self, indices: ArrayLike, values: ArrayLike, mode: IndexMode = "raise") -> None:
        """Write `values`, repeated if they are too few, at `indices` of the flattened tensor."""
        self._call_numpy("put", indices, values, mode)

    def choose(self, choices: ArrayLike, out: Out = None, mode: IndexMode = "raise") -> TensorT:
        """Use each element as the index of the array in `choices` from which to take the result."""
        return self._call_numpy("choose", choices, out, mode)

    def compress(self, condition: ArrayLike, axis: int | None = None, out: Out = None) -> TensorT:
        """Return the slices along `axis` for which `condition` is true."""
        return cast("TensorT", interop.call_numpy("compress", (condition, self, axis, out), {}))

    @explains_arguments
    def nonzero(self) -> tuple[TensorT, ...]:
        """Return the indices of the nonzero elements, as one vector for each axis. PyTorch stacks these vectors."""
        return cast("tuple[TensorT, ...]", self._call_numpy("nonzero"))

    def searchsorted(
        self, v: ArrayLike, side: Literal["left", "right"] = "left", sorter: ArrayLike | None = None
    ) -> TensorT:
        """Return the indices at which the elements of `v` belong in this sorted vector."""
        return self._call_numpy("searchsorted", v, side, sorter)

    @explains_arguments
    def sort(self, axis: int = -1, kind: str | None = None, *, stable: bool | None = None) -> None:
        """Sort in place along `axis`, as NumPy does. `wg.sort` returns a sorted copy instead."""
        self._overwrite(self._call_numpy("sort", axis, kind, stable=stable))

    @explains_arguments
    def argsort(self, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> TensorT:
        """Return the indices that sort along `axis`."""
        return self._call_numpy("argsort", axis, kind, stable=stable)

    def partition(self, kth: Ints, axis: int = -1) -> None:
        """Rearrange in place along `axis`, so that the elements at the positions `kth` are where a sort puts them."""
        self._overwrite(self._call_numpy("partition", kth, axis))

    def argpartition(self, kth: Ints, axis: int | None = -1) -> TensorT:
        """Return the indices that would partition the tensor as `partition` does."""
        return self._call_numpy("argpartition", kth, axis)
