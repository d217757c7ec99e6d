"""What all optimizers share: the three ways to make a step, and their state."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from wengert.arrays.creation import full, zeros
from wengert.core import tree
from wengert.core.devices import CPU, Device, in_use
from wengert.core.dtypes import DType, float64, int64
from wengert.core.values import ArrayType
from wengert.optim.groups import Group, Rate
from wengert.optim.members import Member, Pair, as_tree, identity, members_of, paired, parts_of
from wengert.optim.slots import Slots as Slots, SlotTable
from wengert.tensors.frames import thread_state
from wengert.tensors.functionalization import Commit, in_frame_of
from wengert.tensors.operands import to_value
from wengert.tensors.restorable import ReadOnly, Restorable, Snapshot, assignment, fitted, require_names
from wengert.tensors.tape import GradientTape
from wengert.tensors.tensor import Tensor, wrap
from wengert.transforms.jit.bindings import Watched
from wengert.utils.arguments import as_list, require_callable

MASTER = "master"  # the slot of a half-precision weight in float32, which a restore can do without
Blanks = dict[str, tuple[ArrayType, float]]  # the type and the first value of each slot
Entry = tuple[Group, Member]
Update = tuple[Group, Member, Tensor]  # with the gradient


class Optimizer(Watched, Restorable):
    """What the optimizers have in common. It is public as a type, not to be subclassed.

    `params` is a module, `module.parameters()`, a tensor, or a tree of those; or a list of groups, each a dict of
    `params` and of options that differ for them. `lr` is a number, or a function of the number of steps made so far.
    Frozen weights and state are never changed.

    Attributes:
        param_groups: The groups, whose options can be read and set.
    """

    def __init__(self, params: object, **defaults: object) -> None:
        self._caller, params = type(self).__name__, as_tree(params)
        self._steps = zeros((), dtype=int64, device=CPU)
        is_group = lambda x: isinstance(x, Mapping) and "params" in x
        groups = params if isinstance(params, list | tuple) and any(map(is_group, params)) else [{"params": params}]
        if not all(map(is_group, groups)):
            raise TypeError(f'{self._caller}: each group must be a dict with the key "params"')
        self.param_groups = tuple(Group(self._caller, self._steps, group, defaults) for group in groups)
        self._slots = SlotTable({})
        self._loaded: dict[str, Tensor] = {}  # slots that wait for their layers to be built
        if all(part is None for group in self.param_groups for part in group.current_parts().values()):
            raise ValueError(f"{self._caller}: there are no parameters to optimise")
        for _, member in self._entries(so_far=True):
            if member.tensor.grad_fn is not None:
                raise ValueError(
                    f"{self._caller}: {member.name} was computed from other tensors, so it gets no gradient of its "
                    "own; pass those, or make it a leaf with detach() or its module's requires_grad_()"
                )

    def __setattr__(self, name: str, value: object) -> None:
        groups = vars(self).get("param_groups", ())
        if name == "learning_rate" or any(name in group.options for group in groups):
            raise AttributeError(f"{self._caller}: set optimizer.lr, or another option in optimizer.param_groups[n]")
        super().__setattr__(name, value)

    @property
    def lr(self) -> float:
        """The learning rate of the groups that were given none of their own. Setting it compiles nothing anew."""
        rate: float = (self._usual_groups() or self.param_groups)[0]["lr"]
        return rate

    @lr.setter
    def lr(self, rate: Rate) -> None:
        if not self._usual_groups():
            raise ValueError(f'{self._caller}: each group has its own rate; set optimizer.param_groups[n]["lr"]')
        for group in self._usual_groups():
            group["lr"] = rate

    def _usual_groups(self) -> Sequence[Group]:
        return [group for group in self.param_groups if not group.has_own_rate or len(self.param_groups) == 1]

    @property
    def steps(self) -> Tensor:
        """The number of steps made so far, as a read-only snapshot."""
        return ReadOnly.of(self._steps)

    def _entries(self, so_far: bool = False) -> list[Entry]:
        groups, caller = self.param_groups, self._caller
        entries = [(group, x) for group in groups for x in members_of(group.current_parts(), caller, so_far)]
        if len(self.param_groups) > 1:
            direct = {id(member.tensor) for _, member in entries if not member.is_held}
            entries = [(group, x) for group, x in entries if not (x.is_held and id(x.tensor) in direct)]
            first: dict[int, Group] = {}
            for group, member in entries:
                if first.setdefault(id(member.tensor), group) is not group:
                    raise ValueError(f"{self._caller}: {member.name} is in two groups")
        if not (entries or so_far):
            raise ValueError(f"{self._caller}: there are no parameters to optimise")
        return entries

    # Steps

    def zero_grad(self) -> None:
        """Set the `.grad` of every parameter to None."""
        for _, member in self._entries(so_far=True):
            member.tensor.grad = None

    def step(self, gradients: object = None) -> None:
        """Update the parameters by their `.grad`, or by `gradients`. One whose gradient is None is left alone.

        `gradients` is laid out like the parameters, or is what `wg.grad` gives for a model that holds them.
        """
        entries = self._entries()
        if gradients is None:
            self._advance([(group, x, g) for group, x in entries if x.learns and (g := x.tensor.grad) is not None])
            return
        if callable(gradients) and tree.kind_of(gradients) is None:
            raise TypeError(f"{self._caller}: step takes gradients; give a function to minimize")
        given = [group.params for group in self.param_groups]
        pairs = paired(gradients, given if len(given) > 1 else given[0], [member for _, member in entries])
        self._advance(self._updates(pairs, entries, "step"))

    def apply_gradients(self, pairs: Iterable[Pair]) -> None:
        """Update by pairs of a gradient and its variable, which must be one of this optimizer's."""
        self._advance(self._updates(as_list(pairs, "apply_gradients", "pairs"), self._entries(), "apply_gradients"))

    def minimize(self, f: Callable[[], Tensor], var_list: object = None) -> Tensor:
        """Make a step down the gradient of `f()`, for all parameters or those in `var_list`. No `.grad` is touched.

        Returns the loss from before the step.
        """
        loss, updates = self._differentiated(require_callable(f, "minimize"), as_tree(var_list))
        self._advance(updates)
        return loss

    def _differentiated(self, f: Callable[[], object], var_list: object) -> tuple[Tensor, list[Update]]:
        with GradientTape() as tape:
            tape.watch([x.tensor for _, x in self._entries(so_far=True) if x.learns and not x.tensor.requires_grad])
            loss = f()
        if not isinstance(loss, Tensor) or loss.size != 1:
            found = f"shape {loss.shape}" if isinstance(loss, Tensor) else type(loss).__name__
            raise TypeError(f"minimize: the function must return a tensor of one element, not {found}")
        entries = self._entries()
        chosen = [x for _, x in entries] if var_list is None else members_of(parts_of(var_list), "minimize")
        variables = [x.tensor for x in chosen if x.learns]
        updates = self._updates(list(zip(tape.gradient(loss, variables), variables, strict=True)), entries, "minimize")
        if not updates:
            reason = (
                "no parameter that can learn affects it"
                if thread_state.frame.mode.recording
                else "it ran under no_grad"
            )
            raise ValueError(f"minimize: the loss has no gradient, because {reason}")
        return loss.detach(), updates

    def _updates(self, pairs: Sequence[Pair], entries: Sequence[Entry], caller: str) -> list[Update]:
        own = {identity(member.tensor): (group, member) for group, member in entries}
        updates: dict[int, Update] = {}
        for pair in pairs:
            if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(x := pair[1], Tensor):
                raise TypeError(f"{caller}: expected pairs of a gradient and a variable, not {pair!r:.80}")
            if (key := identity(x)) not in own:
                raise ValueError(
                    f"{caller}: a tensor of shape {x.shape} is not among this optimizer's parameters; "
                    "each pair is (gradient, variable)"
                )
            group, member = own[key]
            if pair[0] is None or not member.learns:
                continue
            if key in updates:
                raise ValueError(f"{caller}: {member.name} has two gradients; list a shared weight once")
            g = (
                pair[0]
                if isinstance(pair[0], Tensor) and not pair[0]._weak_dtype
                else wrap(to_value(pair[0], caller, x.dtype))
            )
            if g.shape != x.shape:
                raise ValueError(f"{caller}: {member.name} has shape {x.shape}, but its gradient has {g.shape}")
            updates[key] = group, member, g
        return list(updates.values())

    def _advance(self, updates: list[Update]) -> None:
        raise NotImplementedError

    # Slots

    def _blanks(self, group: Group, x: Tensor) -> Blanks:
        raise NotImplementedError

    def _slots_of(self, group: Group, member: Member) -> Slots:
        """They are made on first use, and again if an option or the parameter's dtype has changed."""
        if self._loaded:
            self._slots, self._loaded = self._restored(self._loaded, f"{self._caller}: the restored state"), {}
        blanks, slots = self._blanks(group, member.tensor), self._slots.get(member.tensor) or {}
        if not (blanks or slots):
            return slots
        if any(name not in slots or slots[name].dtype != type.dtype for name, (type, _) in blanks.items()) or (
            in_use and _are_elsewhere(slots, member.tensor)
        ):
            with in_frame_of(member.tensor):
                new = {
                    name: full(shape, first, dtype=dtype, device=_home_of(dtype, member.tensor))
                    for name, ((shape, dtype), first) in blanks.items()
                }
                self._slots[member.tensor] = slots = {name: x.assign(slots.get(name, x)) for name, x in new.items()}
        return slots

    def _place(self, group: Group, member: Member) -> str:
        return f"{next(n for n, x in enumerate(self.param_groups) if x is group)}.{member.name}"

    def _prefix(self, group: Group, member: Member) -> str:
        return f"slots.{self._place(group, member)}."

    def _restored(self, state: Mapping[str, Tensor], where: str) -> SlotTable:
        found: dict[Tensor, Slots] = {}
        wanted: list[str] = []
        for group, member in self._entries():
            prefix, blanks = self._prefix(group, member), self._blanks(group, member.tensor)
            if any(prefix + name in state for name in blanks):  # a parameter that never had a gradient has none
                wanted += [prefix + name for name in blanks if name != MASTER]
                with in_frame_of(member.tensor):
                    found[member.tensor] = {
                        name: fitted(state[prefix + name], type, prefix + name, where)
                        for name, (type, _) in blanks.items()
                        if prefix + name in state
                    }
        require_names([name for name in state if not name.endswith(f".{MASTER}")], wanted, where)
        return SlotTable(found)

    def state_dict(self) -> dict[str, Tensor]:
        """A read-only snapshot of the count of steps, the learning rates and the slots. Other options are not state."""
        state: dict[str, Tensor] = {"steps": self.steps, **self._loaded}
        state |= {f"lr.{n}": wrap(to_value(x.rate(), "lr", float64)) for n, x in enumerate(self.param_groups)}
        for group, member in self._entries(so_far=True):
            if self._slots.get(member.tensor) is not None:
                slots, names = self._slots_of(group, member), self._blanks(group, member.tensor)
                state |= {self._prefix(group, member) + name: slots[name] for name in names}
        return Snapshot(state)

    def _prepare_load(self, state: Mapping[str, Tensor], where: str) -> list[Commit]:
        rates = {f"lr.{n}": group for n, group in enumerate(self.param_groups)}
        saved = {name: x for name, x in state.items() if name.startswith("slots.")}
        require_names([name for name in state if name not in saved], ["steps", *rates], where)
        commits = [assignment(self._steps, state["steps"], "steps", where)]
        for name, group in rates.items():
            rate = fitted(state[name], ArrayType((), float64), name, where)
            commits.append(partial(group.cell.assign, rate))  # a schedule, if there is one, still decides
        try:
            slots, saved = self._restored(saved, where), {}
        except tree.UnbuiltError:
            slots, kinds = SlotTable({}), {name.rpartition(".")[2] for name in saved} - {MASTER}
            known = {name for group in self.param_groups for name in self._blanks(group, zeros(()))}
            require_names(sorted(kinds), sorted(kinds & known), f"{where}, among the slots")
        return [*commits, lambda: vars(self).update(_slots=slots, _loaded=saved)]

    def __repr__(self) -> str:
        return f"{self._caller}({', '.join(map(repr, self.param_groups))})"


def _home_of(dtype: DType, parameter: Tensor) -> Device:
    """Counts stay on the host, which works out what depends on them in float64."""
    return CPU if dtype == int64 else parameter.device


def _are_elsewhere(slots: Slots, parameter: Tensor) -> bool:
    with in_frame_of(parameter):
        return any(x.device is not _home_of(x.dtype, parameter) for x in slots.values())
