"""The methods that take a tensor's values out to Python, NumPy and other array libraries."""

from __future__ import annotations

import math
from collections.abc import Callable
from types import ModuleType
from typing import Self

import numpy as np

from wengert.core import dlpack
from wengert.core.dtypes import DTypeLike
from wengert.core.tree import Tree
from wengert.core.values import NUMPY_TYPES, Value, as_size
from wengert.tensors import conversion_checks, interop, reading
from wengert.tensors.cell import Cell, ViewInfo
from wengert.tensors.frames import thread_state


class ConversionMethods(Cell):
    __slots__ = ()

    def numpy(self) -> np.ndarray:
        """Return the values as a read-only NumPy array, without history. Later writes to the tensor do not change it.

        >>> wg.tensor([1.0, 2.0], requires_grad=True).numpy()
        array([1., 2.], dtype=float32)
        """
        return reading.to_numpy(self)

    def item(self) -> float:
        """Return the only element as a Python number, without history. `jit` retraces for each new value.

        >>> wg.tensor([2.5]).item()
        2.5
        """
        return reading.only_element(self, "item")

    def tobytes(self) -> bytes:
        """Return the bytes of the elements in row-major order, without history."""
        return self.numpy().tobytes()

    def tolist(self) -> Tree:
        """Return the values as nested lists of Python numbers, without history.

        >>> wg.arange(4).reshape(2, 2).tolist()
        [[0, 1], [2, 3]]
        """
        return self.numpy().tolist()

    def block_until_ready(self) -> Self:
        """Wait until the device has computed the values, and return this tensor. Call it before you stop a timer."""
        # A view, whose `_tag` is a `ViewInfo`, may hold a NumPy placeholder even if its values are on a device.
        if type(self._value) not in NUMPY_TYPES or type(self._tag) is ViewInfo:
            reading.wait_for(self)
        return self

    def __bool__(self) -> bool:
        return reading.to_bool(self)

    def __int__(self) -> int:
        return int(reading.only_element(self, "int"))

    def __float__(self) -> float:
        conversion_checks.check_number_conversion(self, float)
        return float(reading.only_element(self, "float"))

    def __complex__(self) -> complex:
        conversion_checks.check_number_conversion(self, complex)
        return complex(reading.only_element(self, "complex"))

    def __floor__(self) -> int:
        return math.floor(reading.only_element(self, "math.floor"))

    def __ceil__(self) -> int:
        return math.ceil(reading.only_element(self, "math.ceil"))

    def __index__(self) -> int:
        self._check_is_index()
        return int(self)

    def _as_size(self) -> int:
        """Like `__index__`, for a size or the bound of a slice. Under `jit` the result may be a symbolic `Size`."""
        self._check_is_index()
        return as_size(thread_state.frame.read_with_history(self))

    def _as_slice_bound(self) -> int | Value:
        """Like `_as_size`, inside the body of a loop or a branch, where the bound of a slice may stay traced."""
        self._check_is_index()
        return thread_state.frame.read(self)

    def _check_is_index(self) -> None:
        if self.dtype.kind not in "iu" or self.shape:
            raise TypeError(f"only an integer tensor without axes is an index, not {self.dtype} of shape {self.shape}")

    def __format__(self, spec: str) -> str:
        return reading.format_cell(self, spec)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        conversion_checks.check_conversion(self, "np.asarray")
        return np.asarray(self.numpy(), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: object, **kwargs: object) -> object:
        return interop.dispatch(ufunc if method == "__call__" else getattr(ufunc, method), args, kwargs)

    def __array_function__(
        self, function: Callable[..., object], types: object, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        return interop.dispatch(function, args, kwargs)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        return interop.array_namespace(api_version)

    def __dlpack__(
        self,
        /,
        *,
        stream: None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if stream is not None:
            raise ValueError(f"DLPack: memory on the CPU has no stream, so stream must be None, not {stream!r}")
        return dlpack.to_capsule(interop.array_for_dlpack(self, copy), max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        # DLPack always exports from the CPU, whichever device the tensor is on.
        return np.empty(0).__dlpack_device__()
