"""The base class of layers and models."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Self, TypeGuard, overload

import numpy as np

from wengert.core import tree
from wengert.core.devices import Device, DeviceLike, as_device
from wengert.core.dtypes import DType, DTypeLike, as_dtype, compute_dtype, kind
from wengert.core.tree import Tree
from wengert.core.values import Level, Value
from wengert.interpreters.recording import detached
from wengert.nn import summary
from wengert.nn.layout import Composite, Role, Slot, Walk, title
from wengert.nn.rebuilding import KIND, deep_copy
from wengert.ops.pointwise import cast
from wengert.ops.transfer import move
from wengert.tensors.cell import ViewInfo, invalidate_views, root_of
from wengert.tensors.frames import Frame, thread_state
from wengert.tensors.functionalization import Commit, entered
from wengert.tensors.restorable import (
    FirstReleaseState,
    Mismatch,
    Restorable,
    Snapshot,
    as_state,
    assignment,
    check_no_overflow,
    check_same,
    dotted,
    require_names,
)
from wengert.tensors.tensor import Tensor
from wengert.tensors.variable import Variable
from wengert.transforms.jit.bindings import Watched
from wengert.utils.source_info import warn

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

    They may also lie in containers, functions and helper objects. A module is a tree, whose leaves are its tensors.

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
        return deep_copy(self, memo)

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
        outer = thread_state.frame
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
        """A read-only snapshot of the weights and the state, by name."""
        return Snapshot(self._saved(Walk(self).built()))

    def load_state_dict(self, state: Mapping[str, object], strict: bool = True) -> Mismatch:
        """Assign the weights and the state. If any of them does not fit, nothing changes.

        A layer that is not built yet takes its part when it is. Without `strict`, names may be missing or unknown, and
        the result lists them as `missing_keys` and `unexpected_keys`. A tied weight may come under any of its names.
        """
        commits, given, wanted = self._loads(Walk(self), as_state(state, "load_state_dict"), "load_state_dict")
        if strict:
            require_names(given, wanted, "load_state_dict")
        for commit in commits:
            commit()
        return Mismatch([name for name in wanted if name not in given], [name for name in given if name not in wanted])

    def _saved(self, walk: Walk) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for name, x in walk.tensors(*_SAVED):
            if found.setdefault(name, x) is not x:
                raise ValueError(f"{title(self)}: two of its Variables have the name {name}; change a dict's key")
        return found

    def _prepare_load(self, state: Mapping[str, Tensor], where: str) -> list[Commit]:
        walk = Walk(self)
        commits, given, wanted = self._loads(walk, state, where)
        direct = self._targets(Walk(self, searches=False))
        held = [name for name in wanted if name not in direct]
        is_old = isinstance(state, FirstReleaseState) and bool(held) and given.keys().isdisjoint(held)
        require_names(given, direct if is_old else wanted, where)
        if is_old:
            warn(f"{where}: the file has none of {', '.join(held):.200}, which keep the values that they have now")
        return commits

    def _targets(self, walk: Walk) -> dict[str, Tensor | None]:
        """All that a state has a name for. None is a weight of a layer that is not built yet."""
        unbuilt = [(path, x) for path, x in walk.modules if isinstance(x, Module) and not x._is_built()]
        return self._saved(walk) | {dotted((*path, f".{key}")): None for path, x in unbuilt for key in x._awaited()}

    def _loads(
        self, walk: Walk, state: Mapping[str, Tensor], where: str
    ) -> tuple[list[Commit], dict[str, Tensor], list[str]]:
        """The commits for the names that `state` has, `state` under first names, and the names that it should have."""
        targets = self._targets(walk)
        given = _under_first_names(state, walk, targets, where)
        commits = [
            assignment(x, given[name], name, where) for name, x in targets.items() if x is not None and name in given
        ]
        for path, module in walk.modules:
            if isinstance(module, Module) and not module._is_built():
                names = {key: dotted((*path, f".{key}")) for key in module._awaited()}
                commits.append(module._postpone({key: given[name] for key, name in names.items() if name in given}))
        return commits, given, list(targets)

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
        """Move to a device, or convert all floats to a dtype. `target` is either.

        Variables stay the same objects, with their hooks. If anything cannot be converted, nothing changes.
        """
        if _is_dtype(target):
            return self.to(device=device, dtype=target)
        if dtype is not None and kind(as_dtype(dtype, "to")) != "f":
            raise TypeError(f"to: a module's dtype must be a float, not {dtype}")
        new_device = None if (where := target or device) is None else as_device(where, "to")
        new_dtype = None if dtype is None else as_dtype(dtype, "to")
        if new_device is not None and thread_state.frame.parent is not None:
            raise RuntimeError("to: a module cannot change its device inside a transform; move it outside")
        walk = Walk(self)
        for commit in _conversions(walk, new_dtype, new_device):
            commit()
        for _, module in walk.modules:
            if isinstance(module, Module) and new_device is not None:
                module._will_lie_on(new_device)
            if isinstance(module, Module) and new_dtype is not None:
                module._will_be(new_dtype)
        return self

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


def _under_first_names(
    state: Mapping[str, Tensor], walk: Walk, targets: Collection[str], where: str
) -> dict[str, Tensor]:
    """`state`, with each weight that has several names under the name that `state_dict` gives it."""
    aliases = {dotted(later): dotted(first) for later, first in walk.repeats if later != first}

    def first_name(name: str) -> str:
        steps = name.split(".")
        for count in range(1, len(steps) + 1):
            if name not in targets and (first := aliases.get(".".join(steps[:count]))) is not None:
                return first_name(".".join([first, *steps[count:]]).lstrip("."))
        return name

    found: dict[str, str] = {}
    for name, x in state.items():
        first = first_name(name) if aliases and isinstance(name, str) else name
        other = found.setdefault(first if first in targets else name, name)
        if other != name:
            check_same(state[other], x, f"{where}: {other} and {name}")
    return {first: state[name] for first, name in found.items()}


def _conversions(walk: Walk, dtype: DType | None, device: Device | None) -> list[Commit]:
    """Convert the module's tensors, which may fail. The results put the new values in place, and cannot fail."""
    frame, commits, views = thread_state.frame, list[Commit](), list[Commit]()
    wide = {id(x) for _, module in walk.modules if isinstance(module, Module) for x in module._averages()}
    own = set(map(id, walk.leaves))
    for path, x, role in zip(walk.paths, walk.leaves, walk.roles, strict=True):
        if not isinstance(x, Tensor):
            continue
        if isinstance(x._tag, ViewInfo) and id(root_of(x)) in own:  # it follows its base, as `weight.T` should
            views.append(partial(frame.resolve, x))
            continue
        new_dtype = (
            x.dtype if dtype is None or kind(x.dtype) != "f" else compute_dtype(dtype) if id(x) in wide else dtype
        )
        if new_dtype == x.dtype and device in (None, x.device):
            continue
        if frame.resolve(x) is not x or id(x) in frame.captures:
            raise RuntimeError("to: a module cannot change its dtype inside a transform; use wg.tree.map and astype")
        if role is not Role.CONSTANT:  # a mask's -1e9 may well become -inf
            check_no_overflow(x.detach(), x.detach().astype(new_dtype), dotted(path), "to")
        value = frame.recorder.unwrap(frame.read_with_history(x)) if frame.is_leaf(x) else frame.read_with_history(x)
        grad = None if x.grad is None else _converted(detached(frame.read_with_history(x.grad)), new_dtype, device)
        commits.append(partial(_replace_value, x, _converted(value, new_dtype, device), grad))
    return commits + views


def _converted(value: Value, dtype: DType, device: Device | None) -> Value:
    """Narrow before the move and widen after it, since a device may lack the wider dtype."""
    if device is None:
        return cast(value, dtype)
    return (
        move(cast(value, dtype), device) if dtype.itemsize < value.dtype.itemsize else cast(move(value, device), dtype)
    )


def _replace_value(x: Tensor, value: Value, grad: Value | None) -> None:
    frame = thread_state.frame
    if is_leaf := frame.is_leaf(x):
        x.requires_grad_(False)
    invalidate_views(x)
    x._value, x._tag = value, frame.tag
    if is_leaf:
        x.requires_grad_()
    frame.set_grad(x, None if grad is None else x._like(grad, frame.tag))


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
