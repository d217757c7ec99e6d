"""The steps to views whose dtype differs from their base's."""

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
        return move(imag(x), device_of(x))  # zeros, which start on the host

    def put(self, x: Value, part: Value) -> Value:
        if x.dtype.kind != "c":
            raise TypeError(f"imag: a {x.dtype} tensor has no imaginary part to write to; convert it with astype")
        return make_complex(real(x), part)


@dataclass(slots=True)
class CastView:
    """Shows a value in a narrower dtype: the 64 bits of a weak scalar, or the float32 total behind a `.grad`."""

    dtype: DType

    def get(self, x: Value) -> Value:
        return cast(x, self.dtype)

    def put(self, x: Value, part: Value) -> Value:
        return cast(part, x.dtype)
