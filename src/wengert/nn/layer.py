"""The base classes of the built-in layers, which check their input and create their weights on the first call."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence

from wengert.arrays.nn_primitives import as_strong_tensor
from wengert.core.devices import Device
from wengert.core.dtypes import DType, DTypeLike, as_dtype, kind
from wengert.core.shapes import Shape, as_positive_int
from wengert.core.world import job
from wengert.nn.initializers import Initializer, glorot_uniform
from wengert.nn.machinery.call_log import layer_calls
from wengert.nn.machinery.dry_run import is_dry_run
from wengert.nn.machinery.layout import Walk
from wengert.nn.machinery.uninitialized import InitialValueError, UninitializedParameters, VariableSpecs
from wengert.nn.module import LayerError, Module
from wengert.tensors.operands import default_float, to_value
from wengert.tensors.placement import place
from wengert.tensors.tensor import Tensor, wrap
from wengert.tensors.variable import Variable
from wengert.utils.foreign_attributes import FOREIGN_ATTRIBUTES
from wengert.utils.habit_hooks import explains_arguments, missing_attribute_error

Activation = Callable[[Tensor], Tensor] | None
# Attributes of other libraries' layers, such as `kernel`. Reading such a name raises an error with wengert's spelling.
_FOREIGN_NAMES = frozenset(FOREIGN_ATTRIBUTES["Module"].split())


def as_activation(activation: Activation, caller: str) -> Activation:
    """Return `activation`, and raise unless it is a function or None."""
    if activation is not None and not callable(activation):
        hint = ""
        if isinstance(activation, int) and caller == "Dense":  # as in PyTorch's `Linear(3, 5)`
            hint = f"; a layer learns its input size, so write Dense({activation}), or pass input_size= by keyword"
        elif isinstance(activation, str):  # as in Keras
            hint = "; pass the function instead of its name"
        raise TypeError(f"{caller}: activation must be a function such as wg.nn.relu, not {activation!r}{hint}")
    return activation


def _as_initializer(weight_init: Initializer | None, caller: str) -> Initializer:
    if weight_init is None:
        return glorot_uniform()
    try:
        inspect.signature(weight_init).bind("key", "shape", "dtype")
    except TypeError:
        raise TypeError(
            f"{caller}: weight_init must be a function of a key, a shape and a dtype, such as "
            f"nn.initializers.he_normal() returns, not {weight_init!r:.60}"
        ) from None
    return weight_init


def _matches_axes(shape: Shape, axes: Sequence[str | int]) -> bool:
    """Return whether `shape` fits a pattern such as `("...", "steps", 3)` or `("batch", "...", 3)`."""
    has_valid_rank = len(shape) >= len(axes) - 1 if "..." in axes else len(shape) == len(axes)
    if not has_valid_rank:
        return False
    # Required sizes come after the "...", so they line up with the shape from the end.
    pairs = zip(reversed(shape), reversed(axes), strict=False)
    return not any(isinstance(expected, int) and size != expected for size, expected in pairs)


class Layer(Module):
    """A built-in layer. If it has a dtype, it converts its input to that dtype."""

    @explains_arguments
    def __init__(self, *, name: str | None = None, dtype: DTypeLike | None = None) -> None:
        super().__init__(name=name)
        self._dtype = None if dtype is None else as_dtype(dtype, self._class_name)
        if self._dtype is not None and kind(self._dtype) != "f":
            raise TypeError(f"{self._class_name}: dtype must be a float, not {self._dtype}")

    @property
    def _class_name(self) -> str:
        return type(self).__name__

    @property
    def dtype(self) -> DType | None:
        """The dtype that the layer converts its input to, or None if it keeps the dtype of its input."""
        return self._dtype

    def _set_layer_dtype(self, dtype: DType) -> None:
        self._dtype = None if self._dtype is None else dtype

    def _as_input(self, x: object, *axes: str | int) -> Tensor:
        """Return `x` as a tensor of the layer's dtype, and raise unless its shape fits `axes`.

        Each entry of `axes` is a required size, or the name of an axis of any size. One entry may be "...", which
        stands for any number of axes. Only names may come before it.
        """
        if isinstance(x, tuple) and any(isinstance(item, Tensor) for item in x):
            raise LayerError(
                self, "got a tuple, but wants one tensor; after a recurrent layer, pick its outputs with [0]"
            )
        tensor = as_strong_tensor(x, self._class_name)
        if not _matches_axes(tensor.shape, axes):
            raise LayerError(self, f"got an input of shape {tensor.shape}, but wants ({', '.join(map(str, axes))})")
        dtype = self.dtype
        if dtype is None or tensor.dtype == dtype:
            return tensor
        return as_strong_tensor(x, self._class_name, dtype)  # from `x`, so that Python floats are rounded only once


class LazyLayer(Layer):
    """A layer that creates its Variables once it knows the size of its input's last axis.

    Until then the layer is *unbuilt*, and `_uninitialized` stands in for the Variables.

    A subclass describes its Variables in `_variable_specs`, and starts `forward` with `_prepare_input`. Its constructor
    must call this constructor last, because `_variable_specs` is called here.
    """

    def __init__(
        self, input_size: int | None, name: str | None, dtype: DTypeLike | None, weight_init: Initializer | None = None
    ) -> None:
        initializer = _as_initializer(weight_init, self._class_name)
        super().__init__(name=name, dtype=default_float() if dtype is None else dtype)
        self.input_size: int | None = None
        self._weight_names: Sequence[str] = ()  # attribute names; empty until the layer is built
        # The names of the Variables do not depend on the input size, so any size will do here.
        variable_names = [attribute for attribute, spec in self._variable_specs(1).items() if spec is not None]
        self._uninitialized = UninitializedParameters(variable_names, initializer)
        if input_size is not None:
            self._create_variables(as_positive_int(input_size, self._class_name, "input_size"))

    def _variable_specs(self, input_size: int) -> VariableSpecs:
        """Return the shape and the initializer of each Variable, for this size of the input's last axis."""
        raise NotImplementedError

    def _check_input_size(self, input_size: int) -> None:
        """Raise a `LayerError` if the layer cannot be built for this size of the input's last axis."""

    @property
    def dtype(self) -> DType | None:
        """The dtype of the layer's weights. The layer converts its input to this dtype."""
        first_weight = getattr(self, self._weight_names[0]) if self._weight_names else None
        return first_weight.dtype if isinstance(first_weight, Tensor) else self._dtype

    def _prepare_input(self, x: object, *axes: str) -> Tensor:
        """Check and convert `x` as `_as_input` does, and on the first call build the layer for its last axis."""
        tensor = self._as_input(x, *axes[:-1], self.input_size or axes[-1])
        if self._uninitialized is not None:
            self._create_variables(int(tensor.shape[-1]), tensor.device)  # `int` pins a symbolic size
        if job.world.size > 1:  # the program runs on several ranks
            self._record_call(tensor)
        if not isinstance(x, Tensor) and self._weight_names:  # NumPy data and lists go to the device of the weights
            first_weight = getattr(self, self._weight_names[0])
            if isinstance(first_weight, Tensor):
                return wrap(place(to_value(tensor, self._class_name, None), first_weight.device))
        return tensor

    def _record_call(self, batch: Tensor | None = None) -> None:
        """Log this call and its input `batch`, so that data-parallel training can find the layer's running statistics.

        An optimizer may know only a list of weights. The log links each weight to its own layer, and to the layers that
        ran just before that layer.
        """
        attributes = {name: getattr(self, name) for name in self._weight_names}
        weights = {name: x for name, x in attributes.items() if isinstance(x, Tensor)}
        is_training = self.training and not is_dry_run()  # `Module.build` calls the layer without lasting effects
        layer_calls.record_call(self._class_name, weights, self._running_statistics(), batch if is_training else None)

    def _create_variables(self, input_size: int, input_device: Device | None = None) -> None:
        """Build the layer. If that fails, the layer stays unbuilt."""
        uninitialized = self._uninitialized
        assert uninitialized is not None
        assert self._dtype is not None
        if not input_size:
            raise LayerError(self, "its input has no elements on the last axis")
        self._check_input_size(input_size)
        specs = self._variable_specs(input_size)
        variables = self._tied_variables(specs)
        untied_specs = {name: None if name in variables else spec for name, spec in specs.items()}
        try:
            variables |= uninitialized.materialize(untied_specs, self._dtype, input_device, self._class_name)
        except InitialValueError as error:
            raise LayerError(self, str(error)) from None
        vars(self).update({name: variables.get(name) for name in specs})
        self.input_size = input_size
        self._weight_names = tuple(name for name, spec in specs.items() if spec is not None and spec.trainable)
        self._uninitialized = None

    def _tied_variables(self, specs: VariableSpecs) -> dict[str, Variable]:
        """Return the Variables that were assigned before the layer was built, as in `decoder.weight = other.weight`."""
        tied = {}
        for name, spec in specs.items():
            if spec is None or name not in vars(self):
                continue
            value = vars(self)[name]
            if not isinstance(value, Variable) or value.shape != spec.shape:
                raise LayerError(self, f"{name} must be a Variable of shape {spec.shape}, but was set to {value!r:.80}")
            tied[name] = value
        return tied

    def __getstate__(self) -> dict[str, object]:
        """Raise if the layer is not built, because the user would expect its pickle to contain weights."""
        Walk(self).require_built()
        return vars(self)

    def __getattr__(self, name: str) -> object:
        if name in _FOREIGN_NAMES:
            raise missing_attribute_error(self, "Module", name)
        hint = "" if self._uninitialized is None else "; its weights are made by its first call, or by build"
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}{hint}")
