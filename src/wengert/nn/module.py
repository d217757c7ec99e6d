"""The base class of layers and models.

Most methods start with a `Walk`, which lists the module's submodules and tensors. It gives each tensor a `Role`:
trainable parameter, frozen parameter, state such as a running mean, or constant. A layer is *unbuilt* until its first
call has created its weights.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Self, TypeGuard, overload

import numpy as np

from wengert.core import tree
from wengert.core.devices import DeviceLike, as_device
from wengert.core.dtypes import DType, DTypeLike, as_dtype, kind
from wengert.core.tree import Tree
from wengert.nn.machinery.conversion import convert_tensors
from wengert.nn.machinery.dry_run import dry_run
from wengert.nn.machinery.flattening import MODULE_TREE_KIND, deep_copy
from wengert.nn.machinery.layout import LeafMarker, ModuleBase, Role, Walk, describe_module
from wengert.nn.machinery.loading import load_targets, plan_load, saved_tensors
from wengert.nn.machinery.old_pickles import with_current_names
from wengert.nn.machinery.summary import format_summary
from wengert.tensors.functionalization import Commit
from wengert.tensors.restorable import FirstReleaseState, Mismatch, Restorable, Snapshot, as_state, require_names
from wengert.tensors.tensor import Tensor
from wengert.tensors.variable import Variable
from wengert.transforms.jit import autograph_state
from wengert.transforms.jit.bindings import Guarded
from wengert.utils.habit_hooks import add_call_advice, explains_foreign_attributes
from wengert.utils.source_info import warn

_WEIGHT_ROLES = (Role.PARAMETER, Role.FROZEN)


class LayerError(ValueError):
    """A layer cannot accept its input or its weights.

    As the error propagates, each enclosing module rewrites the message with its own path to the layer. The user
    therefore reads "Dense at encoder.layers.2: ...".
    """

    def __init__(self, layer: Module, reason: str) -> None:
        super().__init__(f"{describe_module(layer)}: {reason}")
        self.layer = layer
        self.reason = reason

    def set_path_from(self, outer: Module) -> None:
        for path, module in Walk(outer).modules:
            if module is self.layer:
                self.args = (f"{describe_module(module, path)}: {self.reason}",)

    def __reduce__(self) -> tuple[object, ...]:
        return ValueError, self.args  # the layer may not be picklable


@explains_foreign_attributes
class Module(ModuleBase, Restorable):
    """The base class of layers and models.

    A subclass keeps its Variables and submodules in attributes, and defines `forward`. They are also found inside
    lists, dicts, functions and helper objects. Calling `super().__init__()` is optional.

    A module is a tree whose leaves are its tensors. So it can be passed to any transform, and its gradient is a module
    of the same class.

    Args:
        name: A name for error messages and for `print(model)`. It does not affect the names of the weights.

    >>> class Line(wg.nn.Module):
    ...     def __init__(self):
    ...         self.slope = wg.Variable(2.0)
    ...     def forward(self, x):
    ...         return self.slope * x
    >>> wg.grad(lambda line: line(3.0))(Line()).slope
    Tensor(3., dtype=float32)
    """

    _tree_kind = MODULE_TREE_KIND  # tells `wg.tree` how to flatten a module, and how to rebuild it
    # Tells `jit` to guard the variables that `forward` reads, although user code calls only `__call__` by name.
    _overridable = ("forward",)
    forward: Callable[..., Tree]

    def __init__(self, *, name: str | None = None) -> None:
        if not isinstance(name, str | None):
            raise TypeError(f"{type(self).__name__}: name must be a string, not {name!r}")
        self.name = name

    def __setattr__(self, name: str, value: object) -> None:
        if name == "trainable":
            raise AttributeError(
                f"{type(self).__name__}: `trainable` would freeze nothing; call requires_grad_(False), or give this "
                "attribute another name"
            )
        if name in ("name", "training") and not isinstance(value, str | int | np.bool_ | None):
            raise TypeError(
                f"{type(self).__name__}: every module has its own `{name}`, and weights in it would be neither trained "
                "nor saved; call this attribute something else"
            )
        if (
            isinstance(vars(self).get(name), Variable)
            and isinstance(value, Tensor | np.ndarray | np.generic | int | float)
            and not isinstance(value, Variable)
        ):
            raise TypeError(
                f"{describe_module(self)}: {name} is a Variable, and a plain tensor in its place would be neither "
                f"trained nor saved; use {name}.assign(...), or give it a new Variable"
            )
        super().__setattr__(name, value)

    def __deepcopy__(self, memo: dict[int, object]) -> object:
        return deep_copy(self, memo)

    def __setstate__(self, state: dict[str, object] | tuple[dict[str, object] | None, dict[str, object]]) -> None:
        """Do what `pickle` does by default, and also accept the attribute names of earlier releases."""
        if (mixin_setstate := getattr(super(), "__setstate__", None)) is not None:
            mixin_setstate(state)
            return
        # The state is a pair if a subclass has `__slots__`.
        attributes, slot_values = state if isinstance(state, tuple) else (state, {})
        vars(self).update(with_current_names(attributes or {}))
        for name, value in slot_values.items():
            setattr(self, name, value)

    def __call__(self, /, *args: object, **kwargs: object) -> Tree:
        try:
            convert = autograph_state.current.converter  # Under `autograph`, this converts Python's control flow.
            return (self.forward if convert is None else convert(self.forward))(*args, **kwargs)
        except LayerError as error:
            error.set_path_from(self)
            raise
        except TypeError as error:
            add_call_advice(error, self.forward, args, kwargs)  # if the arguments do not fit, adds a hint to the error
            raise
        except AttributeError:
            if hasattr(self, "forward"):
                raise
            remedy = "rename its method `call` to `forward`" if hasattr(self, "call") else "define `forward(self, x)`"
            raise AttributeError(f"{type(self).__name__} has no method `forward`; {remedy}") from None

    def build(self, *example: object, **kwargs: object) -> Self:
        """Create the weights of every layer by calling the module on an example input, and return the module.

        Unlike an ordinary first call, this changes neither running statistics nor the random stream.

        Args:
            *example: The arguments for `forward`. Pass tensors, not shapes.
            **kwargs: The keyword arguments for `forward`.

        >>> wg.nn.Dense(4).build(wg.zeros((1, 3))).weight.shape
        (3, 4)
        """
        if any(map(_looks_like_shape, example)):
            raise TypeError("build: pass an example of the input, not its shape; wg.zeros(shape) will do")
        with dry_run():
            self(*example, **kwargs)
        return self

    def parameters(self) -> Parameters:
        """Return a live sequence of the weights, which may be given to an optimizer before the module is built.

        Frozen weights are included, and a shared weight appears once. State, such as running statistics, is left out.

        >>> [w.shape for w in wg.nn.Dense(4, input_size=3).parameters()]
        [(3, 4), (4,)]
        """
        return Parameters(self)

    def modules(self) -> list[Module]:
        """Return this module followed by all its submodules, at any depth. A shared submodule appears once."""
        return _modules_in(Walk(self))

    def named_parameters(self) -> list[tuple[str, Tensor]]:
        """Return the weights as `(name, tensor)` pairs. A name is the path to the weight.

        >>> model = wg.nn.Sequential(wg.nn.Dense(4, input_size=3))
        >>> [name for name, _ in model.named_parameters()]
        ['layers.0.weight', 'layers.0.bias']
        """
        return list(Walk(self).require_built().tensors(*_WEIGHT_ROLES))

    def state_dict(self) -> dict[str, Tensor]:
        """Return a read-only snapshot of the weights and the state, by name. Later training does not change it.

        >>> list(wg.nn.BatchNorm(3).state_dict())
        ['weight', 'bias', 'running_mean', 'running_var']
        """
        return Snapshot(saved_tensors(Walk(self).require_built()))

    def load_state_dict(self, state: Mapping[str, object], strict: bool = True) -> Mismatch:
        """Assign the weights and the state. If any value does not fit, this raises and nothing changes.

        A layer that is not built yet keeps its values, and checks and uses them when it is built.

        Args:
            state: Arrays by name, as `state_dict` returns them. A tied weight may come under any of its names.
            strict: Whether to raise if a name is missing from `state` or unknown to the module.

        Returns:
            A named tuple of two lists of names, `missing_keys` and `unexpected_keys`.

        >>> layer = wg.nn.Dense(1, input_size=2)
        >>> layer.load_state_dict({"weight": wg.ones((2, 1))}, strict=False).missing_keys
        ['bias']
        """
        caller = "load_state_dict"
        commits, given_names, expected_names = plan_load(Walk(self), as_state(state, caller), caller)
        if strict:
            require_names(given_names, expected_names, caller)
        for commit in commits:
            commit()
        missing = [name for name in expected_names if name not in given_names]
        unexpected = [name for name in given_names if name not in expected_names]
        return Mismatch(missing, unexpected)

    def _prepare_load(self, state: Mapping[str, Tensor], where: str) -> list[Commit]:
        """Check `state`, and return functions that load it. `where` is the start of each error message."""
        commits, given_names, expected_names = plan_load(Walk(self), state, where)
        # Checkpoints from wengert's first release lack the layers that only a function or a helper object holds.
        direct_names = load_targets(Walk(self, search_holders=False))
        indirect_names = [name for name in expected_names if name not in direct_names]
        lacks_all_indirect = bool(indirect_names) and not any(name in given_names for name in indirect_names)
        if isinstance(state, FirstReleaseState) and lacks_all_indirect:
            require_names(given_names, direct_names, where)
            names = ", ".join(indirect_names)
            warn(f"{where}: the file has none of {names:.200}, which keep the values that they have now")
        else:
            require_names(given_names, expected_names, where)
        return commits

    def train(self, mode: bool = True) -> Self:
        """Set `training` to `mode` in this module and all its submodules, and return the module.

        In training mode, which is the default, `Dropout` drops elements and `BatchNorm` updates its running statistics.
        """
        if not isinstance(mode, bool):
            raise TypeError(f"train: mode must be a bool, not {type(mode).__name__}; it only sets `training`")
        for _, module in Walk(self).modules:
            module.training = mode
        return self

    def eval(self) -> Self:
        """Switch to evaluation mode, and return the module. This is the same as `train(False)`."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or unfreeze all weights, including those of unbuilt layers, and return the module.

        State, such as running statistics, never becomes trainable.

        >>> wg.nn.Dense(4, input_size=3).requires_grad_(False).weight.requires_grad
        False
        """
        walk = Walk(self)
        for _, x in walk.tensors(*_WEIGHT_ROLES):
            if x.grad_fn is not None:
                x.assign(x)  # drops the history, since only a leaf can be frozen
            x.requires_grad_(requires_grad)
        # Unlike a Variable, a frozen plain tensor looks like a constant. So the module that holds it gets a
        # `LeafMarker`, which records that the tensor at that path is a weight.
        markers = [LeafMarker(Role.PARAMETER if requires_grad else Role.FROZEN) for _ in walk.leaves]
        for owner, path, index in walk.leaf_locations:
            if walk.roles[index] in _WEIGHT_ROLES and not isinstance(walk.leaves[index], Variable):
                owner._leaf_markers = (owner._leaf_markers or {}) | {path: markers[index]}
        for _, _, uninitialized in walk.unbuilt_layers():
            uninitialized.requires_grad = requires_grad
        return self

    def zero_grad(self) -> None:
        """Set the `.grad` of every weight to None."""
        for _, x in Walk(self).tensors(*_WEIGHT_ROLES):
            x.grad = None

    def to(
        self, target: DeviceLike | DTypeLike = None, /, *, device: DeviceLike = None, dtype: DTypeLike | None = None
    ) -> Self:
        """Move the module to a device, or convert its floats to a dtype, in place. Return the module.

        Variables stay the same objects, and keep their hooks. If any tensor cannot be converted, nothing changes.
        A layer that is not built yet will create its weights on that device and in that dtype.

        Args:
            target: Either a device or a dtype.
            device: The device to move all tensors to.
            dtype: The float dtype to convert all floats to. Running statistics stay in at least float32.

        >>> wg.nn.Dense(4, input_size=3).to(wg.float64).weight.dtype
        dtype('float64')
        """
        if _is_dtype(target):
            return self.to(device=device, dtype=target)
        new_dtype = None if dtype is None else as_dtype(dtype, "to")
        if new_dtype is not None and kind(new_dtype) != "f":
            raise TypeError(f"to: a module's dtype must be a float, not {dtype}")
        requested_device = target or device
        new_device = None if requested_device is None else as_device(requested_device, "to")
        walk = Walk(self)
        modules = _modules_in(walk)
        convert_tensors(walk, new_dtype, new_device, [x for module in modules for x in module._running_statistics()])
        if new_device is not None:
            for _, _, uninitialized in walk.unbuilt_layers():
                uninitialized.device = new_device
        if new_dtype is not None:
            for module in modules:
                module._set_layer_dtype(new_dtype)
        return self

    def _running_statistics(self) -> Sequence[Tensor]:
        """Return the running averages that this module itself updates in training mode."""
        return ()

    def _set_layer_dtype(self, dtype: DType) -> None:
        """Update the dtype that a built-in layer converts its input to. Other modules have none."""

    def _extra_repr(self) -> str:
        """Return the arguments that `print(model)` shows after the name of this module's class."""
        return ""

    def __repr__(self) -> str:
        return format_summary(Walk(self), lambda module: module._extra_repr() if isinstance(module, Module) else "")


def _modules_in(walk: Walk) -> list[Module]:
    return [module for _, module in walk.modules if isinstance(module, Module)]


def _looks_like_shape(x: object) -> bool:
    """Return whether `x` is a shape such as `(None, 28, 28)`, which Keras's `build` takes."""
    return type(x) is tuple and len(x) > 0 and all(n is None or type(n) is int for n in x)


def _is_dtype(target: object) -> TypeGuard[DTypeLike]:
    return isinstance(target, np.dtype | type) or (isinstance(target, str) and ("float" in target or "int" in target))


class Parameters(Sequence[Tensor], Guarded):
    """A live sequence of a module's weights: every access looks them up again. As a tree, it is a list."""

    _tree_kind = tree.kind_of([])

    def __init__(self, module: Module) -> None:
        self.module = module

    def __iter__(self) -> Iterator[Tensor]:
        return iter([x for _, x in self.module.named_parameters()])

    def __len__(self) -> int:
        return len(self.module.named_parameters())

    @overload
    def __getitem__(self, index: int) -> Tensor: ...
    @overload
    def __getitem__(self, index: slice) -> list[Tensor]: ...
    def __getitem__(self, index: int | slice) -> Tensor | list[Tensor]:
        return list(iter(self))[index]

    def __contains__(self, x: object) -> bool:
        return any(x is weight for weight in self)

    def __repr__(self) -> str:
        return f"<the parameters of {describe_module(self.module)}>"
