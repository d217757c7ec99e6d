"""The base class of layers and models."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Self, overload

import numpy as np

from wengert.api.bindings import Watched
from wengert.api.state import Commit, Restorable, as_state, assignment, require_names
from wengert.core import tree
from wengert.core.devices import Device, DeviceLike, check_device
from wengert.core.dtypes import DType, DTypeLike, canonical, kind
from wengert.core.tree import Tree
from wengert.core.values import Level
from wengert.nn import summary
from wengert.nn.layout import KIND, Composite, Role, Walk, dotted, title
from wengert.ops.pointwise import cast
from wengert.tensors.boundary import entered
from wengert.tensors.cell import forget_views
from wengert.tensors.frames import Frame, here
from wengert.tensors.tensor import Tensor

_PARAMETERS = (Role.PARAMETER, Role.FROZEN)
_SAVED = (*_PARAMETERS, Role.STATE)

# Those that users made, by id. An optimizer looks here for the model that a module of gradients belongs to.
living: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()


class MisfitError(ValueError):
    """A layer cannot take what it was given. Each module around it rewrites the message to say where the layer is."""

    def __init__(self, layer: Module, complaint: str) -> None:
        super().__init__(f"{title(layer)}: {complaint}")
        self.layer, self.complaint = layer, complaint

    def locate(self, outer: Module) -> None:
        for path, module in Walk(outer).modules:
            if module is self.layer:
                self.args = (f"{title(module, path)}: {self.complaint}",)

    def __reduce__(self) -> tuple[object, ...]:
        return ValueError, self.args


class Module(Composite, Restorable):
    """A layer or a model. A subclass keeps Variables and other modules as attributes, and defines `forward`.

    They may also lie in lists, tuples and dicts. A module is a tree, whose leaves are its tensors.

    >>> class Line(wg.nn.Module):
    ...     def __init__(self):
    ...         self.slope = wg.Variable(2.0)
    ...     def forward(self, x):
    ...         return self.slope * x
    >>> wg.grad(lambda line: line(3.0))(Line()).slope
    Tensor(3., dtype=float32)
    """

    _tree_kind = KIND
    _overridable = ("forward",)
    forward: Callable[..., Tree]

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        module = super().__new__(cls)
        living[id(module)] = module
        return module

    def __init__(self, *, name: str | None = None) -> None:
        if not isinstance(name, str | None):
            raise TypeError(f"{type(self).__name__}: name must be a string, not {name!r}")
        self.name = name

    def __call__(self, /, *args: object, **kwargs: object) -> Tree:
        try:
            return self.forward(*args, **kwargs)
        except MisfitError as error:
            error.locate(self)
            raise

    def build(self, *example: object, **kwargs: object) -> Self:
        """Let every layer learn its size from a call on `example`. No statistics change, nor does the random stream."""
        outer = here.frame
        with entered(
            Frame(outer, Level("build"), outer.mode._replace(inlining=True, transform="build"))
        ):  # never committed
            self(*example, **kwargs)
        return self

    def parameters(self) -> Parameters:
        """A live view of the weights, frozen ones included, with a shared one once. State is not among them."""
        return Parameters(self)

    def named_parameters(self) -> list[tuple[str, Tensor]]:
        """The weights with their names, such as `body.0.weight`."""
        return list(Walk(self).built().tensors(*_PARAMETERS))

    def state_dict(self) -> dict[str, Tensor]:
        """A snapshot of the weights and the state, by name."""
        return {name: x.detach() for name, x in self._saved(Walk(self).built()).items()}

    def load_state_dict(self, state: Mapping[str, object], strict: bool = True) -> None:
        """Assign the weights and the state. If any of them does not fit, nothing changes.

        A layer that is not built yet takes its part when it is. Without `strict`, names may be missing or unknown.
        """
        for commit in self._prepare_load(as_state(state, "load_state_dict"), "load_state_dict", strict):
            commit()

    def _saved(self, walk: Walk) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for name, x in walk.tensors(*_SAVED):
            if found.setdefault(name, x) is not x:
                raise ValueError(f"{title(self)}: two of its Variables have the name {name}; change a dict's key")
        return found

    def _prepare_load(self, state: Mapping[str, Tensor], where: str, strict: bool = True) -> list[Commit]:
        walk = Walk(self)
        targets, awaited = self._saved(walk), list[str]()
        commits = [assignment(x, state[name], name, where) for name, x in targets.items() if name in state]
        for path, module in walk.modules:
            if isinstance(module, Module) and not module._is_built():
                names = {key: dotted((*path, f".{key}")) for key in module._awaited()}
                awaited += names.values()
                commits.append(module._postpone({key: state[name] for key, name in names.items() if name in state}))
        if strict:
            require_names(state, [*targets, *awaited], where)
        return commits

    def _awaited(self) -> Sequence[str]:
        """The names of the Variables that it will have once it is built."""
        return ()

    def _postpone(self, state: Mapping[str, Tensor]) -> Commit:
        raise NotImplementedError

    def train(self, mode: bool = True) -> Self:
        """Switch dropout and the gathering of statistics on, in this module and all inside it."""
        if not isinstance(mode, bool):
            raise TypeError(f"train: mode must be a bool, not {type(mode).__name__}; it sets a mode, and fits nothing")
        for _, module in Walk(self).modules:
            module.training = mode
        return self

    def eval(self) -> Self:
        """`train(False)`."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze the weights, or let them learn again. State stays state."""
        walk = Walk(self)
        for _, x in walk.tensors(*_PARAMETERS):
            (x if x.grad_fn is None else x.assign(x)).requires_grad_(requires_grad)
        for _, module in walk.modules:
            for slot in (module._slots or {}).values():
                slot.role = _PARAMETERS[not requires_grad] if slot.role in _PARAMETERS else slot.role
            if isinstance(module, Module):
                module._will_learn(requires_grad)
        return self

    def _will_learn(self, learns: bool) -> None:
        """For a module whose weights are yet to be made."""

    def to(self, target: DeviceLike | DTypeLike) -> Self:
        """Move to a device, or convert all floats to a dtype. The Variables stay the same objects."""
        dtype = _dtype_among(target)
        if dtype is None:
            check_device(target, "to")
            return self
        frame, walk = here.frame, Walk(self)
        tensors = [x for _, x in walk.tensors(*Role) if kind(x.dtype) == "f" and x.dtype != dtype]
        if any(frame.local(x) is not x or id(x) in frame.loans for x in tensors):
            raise RuntimeError("to: a module cannot change its dtype inside a transform; use wg.tree.map and astype")
        for x in tensors:
            _convert(x, dtype)
        for _, module in walk.modules:
            if isinstance(module, Module):
                module._will_be(dtype)
        return self

    def _will_be(self, dtype: DType) -> None:
        """For a module that has a dtype apart from its tensors."""

    def _settings(self) -> str:
        """What the summary shows beside the class's name."""
        return ""

    def __repr__(self) -> str:
        return summary.table(Walk(self), lambda module: module._settings() if isinstance(module, Module) else "")


def _dtype_among(target: object) -> DType | None:
    if not isinstance(target, np.dtype | type | str) or isinstance(target, Device):
        return None
    if isinstance(target, str) and "float" not in target and "int" not in target:
        return None
    if kind(dtype := canonical(target, "to")) != "f":
        raise TypeError(f"to: a module's dtype must be a float, not {dtype}")
    return dtype


def _convert(x: Tensor, dtype: DType) -> None:
    frame = here.frame
    is_leaf, grad = frame.is_leaf(x), x.grad
    value = frame.peek(x.requires_grad_(False) if is_leaf else x)
    forget_views(x)
    x._value, x._home = cast(value, dtype), frame.home
    if is_leaf:
        x.requires_grad_().grad = grad


class Parameters(Sequence[Tensor], Watched):
    """The weights that a module has whenever one looks. As a tree it is a list."""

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
        return any(x is own for own in self)

    def __repr__(self) -> str:
        return f"<the parameters of {title(self.module)}>"
