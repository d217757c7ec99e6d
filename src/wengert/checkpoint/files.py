"""Saving and loading trees of tensors."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from wengert.checkpoint import format, shards
from wengert.core.dtypes import as_dtype
from wengert.core.tree import Tree
from wengert.tensors.restorable import Restorable
from wengert.tensors.tensor import Tensor, as_tensor, wrap
from wengert.utils.arguments import as_path

PathLike = str | os.PathLike[str]
_DIGITS = 4300  # the most that Python reads from JSON by default
_TOO_LARGE = 10**_DIGITS


def _require_short(number: object, name: str) -> None:
    if isinstance(number, int) and abs(number) >= _TOO_LARGE:
        raise ValueError(f"save: {name} has an integer of more than {_DIGITS:,} digits; save its hex() instead")


def _plan(data: object, path: tuple[object, ...], arrays: dict[str, np.ndarray]) -> object:
    """`data` as JSON, with its arrays moved to `arrays`."""
    name = ".".join(map(str, path)) if path else "tensor"
    if isinstance(data, Tensor | np.ndarray | np.generic) and not isinstance(data, str):
        name = name.encode(errors="backslashreplace").decode()  # a key made from a file's name may not be Unicode
        while name in arrays or name == "__metadata__":
            name += "'"
        arrays[name] = as_tensor(data, f"save: {name}").numpy()
        return {"tensor": name}
    if isinstance(data, float):
        return {"float": repr(float(data))}  # JSON has no infinity and no NaN
    if data is None or isinstance(data, bool | int | str):
        _require_short(data, name if path else "the data")
        return {"value": data}
    if isinstance(data, list | tuple | Mapping) and len(path) >= format.MAX_DEPTH:
        raise ValueError(
            f"save: the data is nested more than {format.MAX_DEPTH} levels deep, or contains itself, at {name:.60}...; "
            "flatten it"
        )
    if isinstance(data, list | tuple):
        items = [_plan(x, (*path, n), arrays) for n, x in enumerate(data)]
        return {"list" if isinstance(data, list) else "tuple": items}
    if isinstance(data, Mapping) and all(isinstance(key, str | int) for key in data):
        for key in data:
            _require_short(key, name if path else "the data")
        return {"dict": [[key, _plan(x, (*path, key), arrays)] for key, x in data.items()]}
    remedy = (
        "save its state_dict()"
        if isinstance(data, Restorable)
        else "use tensors, numbers, strings, lists and dicts with string keys"
    )
    raise TypeError(f"save: {name if path else 'the data'} is a {type(data).__name__}, which cannot be saved; {remedy}")


def _is_entry(x: object) -> bool:
    return isinstance(x, list) and len(x) == 2 and isinstance(x[0], str | int)


def _built(plan: object, unused: dict[str, Tensor], depth: int, path: Path) -> object:
    """The tree that `plan` describes. Its tensors are taken out of `unused`."""
    kind, content = next(iter(plan.items())) if isinstance(plan, dict) and len(plan) == 1 else (None, None)
    if isinstance(content, list):
        format.require_shallow(depth + 1, path)
        if kind == "dict" and all(map(_is_entry, content)):
            return {key: _built(x, unused, depth + 1, path) for key, x in content}
        if kind in ("list", "tuple"):
            items = [_built(x, unused, depth + 1, path) for x in content]
            return items if kind == "list" else tuple(items)
    if kind == "value" and isinstance(content, int | str | None):
        return content
    if kind == "tensor" and isinstance(content, str) and content in unused:
        return unused.pop(content)
    if kind == "float" and isinstance(content, str):
        with suppress(ValueError):
            return float(content)
    raise ValueError(f"{path} is damaged: in its tree, {reprlib.repr(plan):.200} is malformed or lacks its tensor")


def tensors_of(contents: format.Contents) -> dict[str, Tensor]:
    return {name: wrap(x.astype(as_dtype(x.dtype, "load"), copy=False)) for name, x in contents.arrays.items()}


def save(data: object, path: PathLike) -> None:
    """Write a tensor, or lists, tuples and dicts of tensors, numbers and strings, as a safetensors file.

    The file appears whole or not at all. A flat dict's keys are the names that other libraries see.
    """
    if isinstance(data, str | os.PathLike) and not isinstance(path, str | os.PathLike):
        raise TypeError("save: the data comes first, and then the path")
    arrays: dict[str, np.ndarray] = {}
    plan = _plan(data, (), arrays)
    format.write(as_path(path, "save"), format.Contents(arrays, {"tree": plan}))


def load(path: PathLike) -> Tree:
    """What `save` wrote. Of any other safetensors file, a checkpoint too, a dict of its tensors.

    Of an index such as `model.safetensors.index.json`, one dict of the tensors in all the files that it names.
    """
    file = as_path(path, "load")
    contents = shards.read(file) if shards.is_index(file) else format.read(file)
    tensors = tensors_of(contents)
    if "tree" not in contents.notes:
        return tensors
    data = _built(contents.notes["tree"], tensors, 0, Path(path))
    if tensors:
        raise ValueError(f"{path} is damaged: its tree has no place for the tensor {next(iter(tensors))!r:.80}")
    return data
