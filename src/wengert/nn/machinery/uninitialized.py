"""Stands in for the weights of a layer that does not know the size of its input yet.

`nn.Dense(10)` cannot create its weights until its first call, which *builds* the layer. Until then, users may still
freeze the layer, move it to a device, or load a checkpoint into it. `UninitializedParameters` records all that, and
applies it when the weights are created. It is like PyTorch's `UninitializedParameter`, for all weights of one layer.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from wengert.core.devices import Device
from wengert.core.dtypes import DType, compute_dtype
from wengert.core.shapes import Shape
from wengert.core.values import ArrayType
from wengert.nn.initializers import Initializer
from wengert.random.keys import fold_in
from wengert.random.stream import next_key
from wengert.tensors.functionalization import in_frame_of
from wengert.tensors.restorable import convert_saved
from wengert.tensors.scopes import device
from wengert.tensors.tensor import Tensor, as_tensor
from wengert.tensors.variable import Variable


class VariableSpec(NamedTuple):
    """The description of one Variable of a layer."""

    shape: Shape
    initializer: Initializer | None = None  # None stands for the layer's `weight_init`
    trainable: bool = True  # False for state, such as a running mean, which is kept in at least float32


VariableSpecs = dict[str, VariableSpec | None]  # by attribute name; None leaves a Variable out, as `bias=False` does


class InitialValueError(ValueError):
    """A loaded value, or the result of an initializer, does not fit its Variable."""


class UninitializedParameters:
    """The Variables that a layer will create when it is built.

    Attributes:
        names: The attribute names of the Variables.
        weight_init: The initializer for the Variables that do not name their own.
        key: The random key for the initial values. It is drawn when the layer is constructed, so that the weights do
            not depend on when, or inside which transform, the layer is first called.
        requires_grad: False if the layer has been frozen.
        device: The device that the layer has been moved to, if any.
        loaded: Values from `load_state_dict` or a checkpoint, by name. They replace the initializers.
    """

    def __init__(self, names: Sequence[str], weight_init: Initializer) -> None:
        self.names = names
        self.weight_init = weight_init
        self.key = next_key()
        self.requires_grad = True
        self.device: Device | None = None
        self.loaded: Mapping[str, Tensor] = {}

    def names_to_create(self, layer: object) -> list[str]:
        """Return `names`, without the Variables that the user has tied by assigning them to attributes of `layer`."""
        return [name for name in self.names if name not in vars(layer)]

    def load(self, values: Mapping[str, Tensor]) -> None:
        """Keep `values` for later. Their shapes cannot be checked until the layer is built."""
        self.loaded = {**self.loaded, **values}

    def materialize(
        self, specs: VariableSpecs, dtype: DType, input_device: Device | None, caller: str
    ) -> dict[str, Variable]:
        """Create the Variables, on the device that the layer was moved to, or else on that of its first input."""
        target = self.device or input_device
        variables = {}
        # The key belongs to the frame in which the layer was constructed. Variables that are created in that frame
        # outlive any transform that the first call is running in.
        with in_frame_of(self.key), nullcontext() if target is None else device(target._primary):
            for index, (name, spec) in enumerate(specs.items()):
                if spec is None:
                    continue
                array_type = ArrayType(spec.shape, dtype if spec.trainable else compute_dtype(dtype))
                initializer = self.weight_init if spec.initializer is None else spec.initializer
                value = self._initial_value(name, array_type, initializer, fold_in(self.key, index), caller)
                variables[name] = Variable(value, spec.trainable, name, dtype=array_type.dtype)
                variables[name].requires_grad_(spec.trainable and self.requires_grad)
        return variables

    def _initial_value(
        self, name: str, array_type: ArrayType, initializer: Initializer, key: Tensor, caller: str
    ) -> Tensor:
        if name in self.loaded:
            try:
                return convert_saved(self.loaded[name], array_type, name, "the restored state does not fit")
            except ValueError as error:
                raise InitialValueError(str(error)) from None
        value = as_tensor(initializer(key, array_type.shape, array_type.dtype), caller)
        if value.shape != array_type.shape:
            raise InitialValueError(f"the initializer of {name} gave shape {value.shape}, not {array_type.shape}")
        return value
