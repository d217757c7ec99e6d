"""The base class of layers and models."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Self, TypeGuard, overload

import numpy as np

from wengert.api.bindings import Watched
from wengert.api.state import Commit, Mismatch, Restorable, Snapshot, as_state, assignment, dotted, require_names
from wengert.core import tree
from wengert.core.devices import Device, DeviceLike, as_device
from wengert.core.dtypes import DType, DTypeLike, canonical, kind, working
from wengert.core.tree import Tree
from wengert.core.values import Level, Value
from wengert.nn import summary
from wengert.nn.layout import KIND, Composite, Role, Slot, Walk, title
from wengert.nn.statics import substituted
from wengert.ops.pointwise import cast
from wengert.ops.transfer import move
from wengert.tensors.boundary import entered
from wengert.tensors.cell import forget_views
from wengert.tensors.frames import Frame, here
from wengert.tensors.tensor import Tensor
from wengert.tensors.variable import Variable

_PARAMETERS = (Role.PARAMETER, Role.FROZEN)
_SAVED = (*_PARAMETERS, Role.STATE)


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
                f"{title(self)}: {name} is a Variable, and a plain tensor in its place would be neither trained nor "
                f"saved; use {name}.assign(...), or give it a new Variable"
            )
        super().__setattr__(name, value)

    def __deepcopy__(self, memo: dict[int, object]) -> object:
        """Functions among the attributes that hold parts of the module hold those of the copy."""
        originals = [module for _, module in Walk(self).built().modules if id(module) not in memo]
        memo.update((id(module), object.__new__(type(module))) for module in originals)
        states = [copy.deepcopy(vars(module), memo) for module in originals]
        copied = lambda x: memo.get(id(x)) if isinstance(x, Composite | Tensor) else None
        for module, state in zip(originals, states, strict=True):
            vars(memo[id(module)]).update({name: substituted(x, copied) for name, x in state.items()})
        return memo[id(self)]

    def __call__(self, /, *args: object, **kwargs: object) -> Tree:
        try:
            return self.forward(*args, **kwargs)
        except MisfitError as error:
            error.locate(self)
            raise

    def build(self, *example: object, **kwargs: object) -> Self:
        """Let every layer learn its size from a call on `example`. No statistics change, nor does the random stream."""
        if any(type(x) is tuple and x and all(n is None or type(n) is int for n in x) for x in example):
            raise TypeError("build: pass an example of the input, not its shape; wg.zeros(shape) will do")
        outer = here.frame
        with entered(
            Frame(outer, Level("build"), outer.mode._replace(inlining=True, transform="build"))
        ):  # never committed
            self(*example, **kwargs)
        return self

    def parameters(self) -> Parameters:
        """A live view of the weights, frozen ones included, with a shared one once. State is not among them."""
        return Parameters(self)

    def modules(self) -> list[Module]:
        """This module and all inside it, each once."""
        return [module for _, module in Walk(self).modules if isinstance(module, Module)]

    def named_parameters(self) -> list[tuple[str, Tensor]]:
        """The weights with their names, such as `body.0.weight`."""
        return list(Walk(self).built().tensors(*_PARAMETERS))

    def state_dict(self) -> dict[str, Tensor]:
        """A snapshot of the weights and the state, by name."""
        return Snapshot({name: x.detach() for name, x in self._saved(Walk(self).built()).items()})

    def load_state_dict(self, state: Mapping[str, object], strict: bool = True) -> Mismatch:
        """Assign the weights and the state. If any of them does not fit, nothing changes.

        A layer that is not built yet takes its part when it is. Without `strict`, names may be missing or unknown, and
        the result lists them as `missing_keys` and `unexpected_keys`.
        """
        commits, wanted = self._loads(as_state(state, "load_state_dict"), "load_state_dict")
        if strict:
            require_names(state, wanted, "load_state_dict")
        for commit in commits:
            commit()
        return Mismatch([name for name in wanted if name not in state], [name for name in state if name not in wanted])

    def _saved(self, walk: Walk) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for name, x in walk.tensors(*_SAVED):
            if found.setdefault(name, x) is not x:
                raise ValueError(f"{title(self)}: two of its Variables have the name {name}; change a dict's key")
        return found

    def _prepare_load(self, state: Mapping[str, Tensor], where: str) -> list[Commit]:
        commits, wanted = self._loads(state, where)
        require_names(state, wanted, where)
        return commits

    def _loads(self, state: Mapping[str, Tensor], where: str) -> tuple[list[Commit], list[str]]:
        """Those for the names that `state` has, and all the names that it should have."""
        walk = Walk(self)
        targets, awaited = self._saved(walk), list[str]()
        commits = [assignment(x, state[name], name, where) for name, x in targets.items() if name in state]
        for path, module in walk.modules:
            if isinstance(module, Module) and not module._is_built():
                names = {key: dotted((*path, f".{key}")) for key in module._awaited()}
                awaited += names.values()
                commits.append(module._postpone({key: state[name] for key, name in names.items() if name in state}))
        return commits, [*targets, *awaited]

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
        # A plain tensor cannot show by itself that it is frozen.
        slots = [Slot(_PARAMETERS[not requires_grad]) for _ in walk.leaves]
        for owner, place, n in walk.places:
            if walk.roles[n] in _PARAMETERS and not isinstance(walk.leaves[n], Variable):
                owner._slots = (owner._slots or {}) | {place: slots[n]}
        for _, module in walk.modules:
            if isinstance(module, Module):
                module._will_learn(requires_grad)
        return self

    def _will_learn(self, learns: bool) -> None:
        """For a module whose weights are yet to be made."""

    def zero_grad(self) -> None:
        """Set the `.grad` of every weight to None."""
        for _, x in Walk(self).tensors(*_PARAMETERS):
            x.grad = None

    def to(
        self, target: DeviceLike | DTypeLike = None, /, *, device: DeviceLike = None, dtype: DTypeLike | None = None
    ) -> Self:
        """Move to a device, or convert all floats to a dtype. `target` is either. Variables stay the same objects."""
        if _is_dtype(target):
            return self.to(device=device, dtype=target)
        if dtype is not None and kind(canonical(dtype, "to")) != "f":
            raise TypeError(f"to: a module's dtype must be a float, not {dtype}")
        if (where := target or device) is not None:
            self._move(as_device(where, "to"))
        if dtype is None:
            return self
        dtype = canonical(dtype, "to")
        frame, walk = here.frame, Walk(self)
        tensors = [x for _, x in walk.tensors(*Role) if kind(x.dtype) == "f" and x.dtype != dtype]
        if any(frame.local(x) is not x or id(x) in frame.loans for x in tensors):
            raise RuntimeError("to: a module cannot change its dtype inside a transform; use wg.tree.map and astype")
        wide = {id(x) for _, module in walk.modules if isinstance(module, Module) for x in module._averages()}
        for x in tensors:
            _convert(x, partial(cast, dtype=working(dtype) if id(x) in wide else dtype))
        for _, module in walk.modules:
            if isinstance(module, Module):
                module._will_be(dtype)
        return self

    def _move(self, device: Device) -> None:
        if here.frame.parent is not None:
            raise RuntimeError("to: a module cannot change its device inside a transform; move it outside")
        walk = Walk(self)
        for _, x in walk.tensors(*Role):
            if x.device is not device:
                _convert(x, partial(move, target=device))
        for _, module in walk.modules:
            if isinstance(module, Module):
                module._will_lie_on(device)

    def _will_lie_on(self, device: Device) -> None:
        """For a module whose weights are yet to be made."""

    def _averages(self) -> Sequence[Tensor]:
        """Running averages, which would stall in half precision."""
        return ()

    def _will_be(self, dtype: DType) -> None:
        """For a module that has a dtype apart from its tensors."""

    def _settings(self) -> str:
        """What the summary shows beside the class's name."""
        return ""

    def __repr__(self) -> str:
        return summary.table(Walk(self), lambda module: module._settings() if isinstance(module, Module) else "")


def _is_dtype(target: object) -> TypeGuard[DTypeLike]:
    return isinstance(target, np.dtype | type) or (isinstance(target, str) and ("float" in target or "int" in target))


def _convert(x: Tensor, change: Callable[[Value], Value]) -> None:
    frame = here.frame
    is_leaf, grad = frame.is_leaf(x), x.grad
    value = frame.peek(x.requires_grad_(False) if is_leaf else x)
    forget_views(x)
    x._value, x._home = change(value), frame.home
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
