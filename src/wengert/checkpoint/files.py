"""Saving and loading trees of tensors."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from wengert.api.state import Restorable
from wengert.checkpoint import format
from wengert.core.dtypes import canonical
from wengert.core.tree import Tree
from wengert.tensors.tensor import Tensor, as_tensor, wrap

PathLike = str | os.PathLike[str]


def _plan(data: object, path: tuple[object, ...], arrays: dict[str, np.ndarray]) -> object:
    """`data` as JSON, with its arrays moved to `arrays`."""
    name = ".".join(map(str, path)) if path else "tensor"
    if isinstance(data, Tensor | np.ndarray | np.generic) and not isinstance(data, str):
        while name in arrays or name == "__metadata__":
            name += "'"
        arrays[name] = as_tensor(data, f"save: {name}").numpy()
        return {"tensor": name}
    if isinstance(data, float):
        return {"float": repr(data)}  # JSON has no infinity and no NaN
    if data is None or isinstance(data, bool | int | str):
        return {"value": data}
    if isinstance(data, list | tuple):
        items = [_plan(x, (*path, n), arrays) for n, x in enumerate(data)]
        return {"list" if isinstance(data, list) else "tuple": items}
    if isinstance(data, Mapping) and all(isinstance(key, str | int) for key in data):
        return {"dict": [[key, _plan(x, (*path, key), arrays)] for key, x in data.items()]}
    remedy = (
        "save its state_dict()"
        if isinstance(data, Restorable)
        else "use tensors, numbers, strings, lists and dicts with string keys"
    )
    raise TypeError(f"save: {name if path else 'the data'} is a {type(data).__name__}, which cannot be saved; {remedy}")


def _built(plan: Tree, arrays: Mapping[str, Tensor]) -> object:
    ((kind, content),) = plan.items()
    if kind == "dict":
        return {key: _built(x, arrays) for key, x in content}
    if kind in ("list", "tuple"):
        items = [_built(x, arrays) for x in content]
        return items if kind == "list" else tuple(items)
    return arrays[content] if kind == "tensor" else float(content) if kind == "float" else plan["value"]


def tensors_of(contents: format.Contents) -> dict[str, Tensor]:
    return {name: wrap(x.astype(canonical(x.dtype, "load"), copy=False)) for name, x in contents.arrays.items()}


def save(data: object, path: PathLike) -> None:
    """Write a tensor, or lists, tuples and dicts of tensors, numbers and strings, as a safetensors file.

    The file appears whole or not at all. A flat dict's keys are the names that other libraries see.
    """
    if isinstance(data, str | os.PathLike) and not isinstance(path, str | os.PathLike):
        raise TypeError("save: the data comes first, and then the path")
    arrays: dict[str, np.ndarray] = {}
    plan = _plan(data, (), arrays)
    format.write(Path(path).expanduser(), format.Contents(arrays, {"tree": plan}))


def load(path: PathLike) -> Tree:
    """What `save` wrote. Of any other safetensors file, a checkpoint too, a dict of its tensors."""
    contents = format.read(Path(path).expanduser())
    tensors = tensors_of(contents)
    try:
        return _built(contents.notes["tree"], tensors) if "tree" in contents.notes else tensors
    except (KeyError, ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged: its tree does not match its tensors ({error!r})") from None
