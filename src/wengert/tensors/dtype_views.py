"""The view ops whose result differs in dtype from their base, the tensor that they view.

A *view op* has two methods. `get(x)` computes the view from the base's value `x`. `put(x, part)` returns the base's new
value after `part` is written to the view.
"""

from __future__ import annotations

from dataclasses import dataclass

from wengert.core.devices import device_of
from wengert.core.dtypes import DType
from wengert.core.values import Value
from wengert.ops.pointwise import cast, imag, make_complex, real
from wengert.ops.transfer import move


class RealPart:
    def get(self, x: Value) -> Value:
        return real(x)

    def put(self, x: Value, part: Value) -> Value:
        return make_complex(part, imag(x))


class ImaginaryPart:
    def get(self, x: Value) -> Value:
        if x.dtype.kind == "c":
            return imag(x)
        return move(imag(x), device_of(x))  # A real tensor's imaginary part is zeros, which start on the CPU.

    def put(self, x: Value, part: Value) -> Value:
        if x.dtype.kind != "c":
            raise TypeError(f"imag: a {x.dtype} tensor has no imaginary part to write to; convert it with astype")
        return make_complex(real(x), part)


@dataclass(slots=True)
class CastView:
    """A view in a narrower dtype.

    Its base is a weak scalar, which is stored in 64 bits, or the float32 sum in which a half-precision `.grad`
    accumulates.
    """

    dtype: DType

    def get(self, x: Value) -> Value:
        return cast(x, self.dtype)

    def put(self, x: Value, part: Value) -> Value:
        return cast(part, x.dtype)
