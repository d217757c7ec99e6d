"""Released names stay. Lines may be added to public_names.txt, and a signature may only gain optional parameters."""

import inspect
import re
import typing
from pathlib import Path

import wengert as wg
import wengert.numpy
from tests.support.public_api import public_members, public_objects

SNAPSHOT = Path(__file__).with_name("public_names.txt")
NOT_CALLED = {"Tensor", "data.Dataset", "distributed.World", "optim.Optimizer"}


def snapshot_line(name, x):
    is_called_by_python = name.endswith("__") and not name.endswith(("__init__", "__call__"))
    if not callable(x) or name in NOT_CALLED or is_called_by_python:
        return name
    signature = inspect.signature(x)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return f"{name}{signature.replace(parameters=bare, return_annotation=signature.empty)}"


def returned_objects():
    """Return objects that public functions return, but whose classes have no public name."""
    with wg.debug.profile() as profile:
        w = wg.Variable(1.0)
    return {
        "jit()": wg.jit(abs),
        "custom_vjp()": wg.custom_vjp(abs),
        "custom_jvp()": wg.custom_jvp(abs),
        "debug.profile()": profile,
        "Tensor.register_hook()": w.register_hook(abs),
        "nn.Module.parameters()": wg.nn.Module().parameters(),
        "iter(data.Dataset())": iter(wg.data.Dataset.from_tensor_slices([1])),
    }


def instance_attributes():
    """Return instances, each with the names of its attributes that the class does not have."""
    matrix, layers = (
        wg.eye(2),
        [wg.nn.Dense(1), wg.nn.BatchNorm(), wg.nn.LayerNorm(), wg.nn.LSTM(1), wg.nn.Conv1D(1, 1)],
    )
    found = {f"nn.{type(x).__name__}": (x, x.build(matrix[None]).state_dict()) for x in layers}
    for name in ("linalg.svd", "linalg.qr", "linalg.eigh", "linalg.eig", "linalg.slogdet", "unique_all"):
        found[f"{name}()"] = (result := dict(public_objects())[name](matrix)), result._fields
    for name, result in {"top_k()": wg.top_k(matrix, 1), "linalg.lstsq()": wg.linalg.lstsq(matrix, matrix)}.items():
        found[name] = result, result._fields
    return found | {
        "optim.Optimizer": (wg.optim.SGD(wg.Variable(1.0)), ["param_groups"]),
        "distributed.World": (wg.distributed.World(), ["rank", "size"]),
        "devices()[0]": (wg.devices("cpu")[0], ["name"]),
    }


def listing():
    classes = {name: x for name, x in public_objects() if inspect.isclass(x)} | {
        name: type(x) for name, x in returned_objects().items()
    }
    classes["debug.draw()"] = typing.get_type_hints(wg.debug.draw)["return"]  # calling it would need Graphviz
    lines = [snapshot_line(name, x) for name, x in public_objects()]
    for name, cls in classes.items():
        inherited = {
            member for base in cls.__mro__[1:] if base in classes.values() for member, _ in public_members(base)
        }
        lines += [snapshot_line(f"{name}.{member}", x) for member, x in public_members(cls) if member not in inherited]
    lines += [f"{name}.{key}" for name, (x, keys) in instance_attributes().items() for key in keys if hasattr(x, key)]
    # The signatures in `wengert.numpy` are NumPy's, which tests/numpy checks.
    lines += [name for name, _ in public_objects(wengert.numpy, "numpy.")]
    return sorted(set(lines) - {"nn.Conv1D.output_padding", "nn.Conv2D.output_padding"})


def test_the_public_names_and_signatures_are_those_of_the_snapshot():
    assert listing() == SNAPSHOT.read_text().splitlines()


def test_help_shows_types_by_their_short_names():
    functions = [(name, x) for name, x in public_objects() if callable(x) and name not in NOT_CALLED]
    assert len(functions) > 300
    assert [name for name, x in functions if re.search(r"wengert\.|collections\.", str(inspect.signature(x)))] == []
