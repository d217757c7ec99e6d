"""Finds the remedy for a name that does not exist, or for arguments that do not fit a function.

A `Habit` is one spelling from another library, such as `torch.cat`, with `advice` on what to write in wengert. Its
`remedy` is that advice as a clause of an error message. Its `owner` is the module or class of wengert's in which a user
would look for the name. Its `kind` is "name" if wengert lacks the name, "call" if wengert's function of that name takes
other arguments, and "keyword" for a keyword argument.
"""

import difflib
import inspect
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import reduce

import numpy as np

import wengert
from wengert.habits.table import Habit, habits
from wengert.utils.interrupts import import_uninterrupted

# If several of these modules export a name, the first such module is suggested.
_PUBLIC_MODULES = "wg wg.nn wg.linalg wg.special wg.random wg.optim wg.data wg.fft wg.debug wg.tree wg.nn.initializers"
_NUMPY_MODULES = {"wg": np, "wg.linalg": np.linalg, "wg.fft": np.fft}


def _message_suffix(remedies: Sequence[str]) -> str:
    """Return the text that follows Python's own message. Several remedies get a line each."""
    return f"; {remedies[0]}" if len(remedies) == 1 else "".join(f"\n  {remedy}" for remedy in remedies)


def _remedies(found: Iterable[Habit]) -> list[str]:
    """Return the remedies of these habits. Libraries that agree are mentioned once."""
    by_advice: dict[str, str] = {}
    for habit in found:
        by_advice.setdefault(habit.advice, habit.remedy)
    return list(by_advice.values())


# Names


def for_name(owner: str, name: str) -> str:
    """Return the end of the message for a missing attribute. `owner` is a module such as "wg.nn", or a class's name."""
    same_name_habits = [habit for habit in habits() if habit.kind == "name" and habit.name == name]
    remedies = _remedies(habit for habit in same_name_habits if habit.owner == owner)
    if owner.partition(".")[0] != "wg":
        return _message_suffix(remedies)
    in_numpy = _is_in_numpy(owner, name)
    # A name from a submodule of NumPy is not looked for elsewhere: `linalg.cond` has nothing to do with `wg.cond`.
    if not remedies and not (in_numpy and owner != "wg"):
        # Users mix up the modules of a library that is new to them, and most of PyTorch's methods are functions too.
        remedies = _same_name_elsewhere(owner, name) or _remedies(x for x in same_name_habits if x.owner == "Tensor")
    if in_numpy and not any("wengert.numpy" in remedy for remedy in remedies):
        submodule = owner.removeprefix("wg")
        if name in _public_names(f"wg.numpy{submodule}"):
            remedies.append(f"`wengert.numpy` has it: `import wengert.numpy as np`, then `np{submodule}.{name}`")
        elif not remedies:
            remedies.append(f"use NumPy's own `numpy{submodule}.{name}`, with `x.numpy()` for a tensor")
    return _message_suffix(remedies or _remedies(same_name_habits) or _close_name(owner, name))


def _public_names(module: str) -> list[str]:
    return list(getattr(import_uninterrupted("wengert" + module.removeprefix("wg")), "__all__", ()))


def _same_name_elsewhere(owner: str, name: str) -> list[str]:
    modules = (module for module in _PUBLIC_MODULES.split() if module != owner and name in _public_names(module))
    first_module = next(modules, None)
    return [f"write `{first_module}.{name}`"] if first_module else []


def _is_in_numpy(owner: str, name: str) -> bool:
    return owner in _NUMPY_MODULES and name in _NUMPY_MODULES[owner].__all__


def _close_name(owner: str, name: str) -> list[str]:
    names = _public_names(owner)
    same_letters = [ours for ours in names if ours.lower() == name.lower()]
    matches = difflib.get_close_matches(name, same_letters or names, n=1, cutoff=0 if same_letters else 0.8)
    return [f"did you mean `{owner}.{match}`?" for match in matches]


# Calls


def for_call(f: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> str:
    """Return the end of the message for a call that raised a TypeError. It is "" if the arguments fit the signature."""
    try:
        signature = inspect.signature(f)
    except (TypeError, ValueError):
        return ""
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        pass
    else:
        return ""
    parameters = list(signature.parameters.values())
    name = getattr(f, "__name__", type(f).__name__)
    is_method = bool(args and parameters) and parameters[0].name == "self"
    names = [name]
    if is_method:
        if name == "__init__":
            names = [cls.__name__ for cls in type(args[0]).__mro__]
        parameters, args = parameters[1:], args[1:]
    takes_any_keyword = any(x.kind is x.VAR_KEYWORD for x in parameters)
    remedies = [] if takes_any_keyword else _keyword_remedies(kwargs, [x.name for x in parameters])
    # A call with only keywords may have a second fault: it may lack the random key, or an optimizer's parameters.
    if not remedies or not args:
        same_name_habits = [habit for habit in habits() if habit.kind == "call" and habit.name in names]
        remedies += _remedies(habit for habit in same_name_habits if _is_about(habit, f))
    suggests_keyword = any(remedy.endswith("=`") for remedy in remedies)
    if not suggests_keyword:
        bare = inspect.Signature([x.replace(annotation=x.empty) for x in parameters])
        remedies.append(f"the signature is `{names[0]}{bare}`")
    return _message_suffix(remedies)


def for_keywords(keywords: Iterable[str], accepted: Collection[str]) -> str:
    """Return the end of the message for `keywords` that were given to a function that takes only `accepted`."""
    return _message_suffix(_keyword_remedies(keywords, accepted))


def _keyword_remedies(keywords: Iterable[str], accepted: Collection[str]) -> list[str]:
    unknown = [keyword for keyword in keywords if keyword not in accepted]
    found = [habit for keyword in unknown for habit in habits() if habit.kind == "keyword" and habit.name == keyword]
    return _remedies(narrowed for habit in found if (narrowed := _narrow_to_accepted(habit, accepted)))


def _narrow_to_accepted(habit: Habit, accepted: Collection[str]) -> Habit | None:
    """Narrow advice such as "`axis=` or `axes=`" to a keyword in `accepted`. Return None if there is none."""
    offered = re.findall(r"`(\w+)=`", habit.advice) if re.match(r"`\w+=`", habit.advice) else []
    usable = [keyword for keyword in offered if keyword in accepted]
    if offered and not usable:
        return None
    return habit._replace(advice=f"`{usable[0]}=`") if len(offered) > 1 else habit


def _is_about(habit: Habit, f: Callable[..., object]) -> bool:
    """Return whether a habit that has the name of `f` means `f`, and not a function of that name elsewhere."""
    if habit.owner.startswith("wg"):
        ours: object = reduce(getattr, [*habit.owner.split(".")[1:], habit.name], wengert)
    else:
        ours = getattr(wengert.Tensor, habit.name) if habit.owner == "Tensor" else None
    ours = inspect.getattr_static(ours, "__init__") if isinstance(ours, type) else ours
    return callable(ours) and inspect.unwrap(ours) is inspect.unwrap(f)
