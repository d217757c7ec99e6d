"""What a release has offered stays. Lines may be added to public_names.txt, and a signature may only gain options."""

import inspect
from pathlib import Path

from public import members, names

import wengert as wg

SNAPSHOT = Path(__file__).with_name("public_names.txt")


def line(name, x):
    if not callable(x):
        return name
    signature = inspect.signature(x)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return f"{name}{signature.replace(parameters=bare, return_annotation=signature.empty)}"


def returned():
    """The objects that functions return, whose classes have no public name."""
    with wg.debug.profile() as profile:
        w = wg.Variable(1.0)
    return {
        "jit()": wg.jit(abs),
        "custom_vjp()": wg.custom_vjp(abs),
        "debug.profile()": profile,
        "debug.draw()": wg.debug.draw(w),
        "Tensor.register_hook()": w.register_hook(abs),
        "nn.Module.parameters()": wg.nn.Module().parameters(),
        "iter(data.Dataset())": iter(wg.data.Dataset.from_tensor_slices([1])),
    }


def listing():
    classes = {name: x for name, x in names() if inspect.isclass(x)} | {name: type(x) for name, x in returned().items()}
    lines = [line(name, x) for name, x in names()]
    for name, cls in classes.items():
        inherited = {member for base in cls.__mro__[1:] if base in classes.values() for member, _ in members(base)}
        lines += [line(f"{name}.{member}", x) for member, x in members(cls) if member not in inherited]
    return sorted(lines)


def test_the_public_names_and_signatures_are_those_of_the_snapshot():
    assert listing() == SNAPSHOT.read_text().splitlines()
