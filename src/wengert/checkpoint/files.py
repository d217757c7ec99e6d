"""`save` and `load`, for trees of tensors.

The tensors are stored flat in a safetensors file. The tree around them is encoded as JSON in the file's metadata, with
each node as an object whose only key gives the node's kind: `{"list": [{"tensor": "0"}, {"value": 5}]}`.
"""

from __future__ import annotations

import os
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from wengert.checkpoint import format, shards
from wengert.core.dtypes import as_dtype
from wengert.core.tree import MAX_DEPTH, Tree
from wengert.tensors.restorable import Restorable
from wengert.tensors.tensor import Tensor, as_tensor, wrap
from wengert.utils.arguments import as_path
from wengert.utils.habit_hooks import explains_arguments

PathLike = str | os.PathLike[str]
_MAX_INT_DIGITS = 4300  # by default, Python refuses to parse a longer integer, so `load` would fail
_INT_LIMIT = 10**_MAX_INT_DIGITS


def _check_int_size(number: object, name: str) -> None:
    if isinstance(number, int) and abs(number) >= _INT_LIMIT:
        raise ValueError(f"save: {name} has an integer of more than {_MAX_INT_DIGITS:,} digits; save its hex() instead")


def _encode_tree(data: object, path: tuple[object, ...], arrays: dict[str, np.ndarray]) -> object:
    """Return the JSON encoding of `data`, the subtree at `path`, and add its arrays to `arrays` under unique names."""
    name = ".".join(map(str, path)) if path else "tensor"
    if isinstance(data, Tensor | np.ndarray | np.generic) and not isinstance(data, str):
        name = name.encode(errors="backslashreplace").decode()  # a key may be a file name with lone surrogates
        while name in arrays or name == "__metadata__":  # safetensors reserves that name
            name += "'"
        arrays[name] = as_tensor(data, f"save: {name}").numpy()
        return {"tensor": name}
    if isinstance(data, float):
        return {"float": repr(float(data))}  # JSON has no infinity and no NaN
    if data is None or isinstance(data, bool | int | str):
        _check_int_size(data, name if path else "the data")
        return {"value": data}
    if isinstance(data, list | tuple | Mapping) and len(path) >= MAX_DEPTH:
        raise ValueError(
            f"save: the data is nested more than {MAX_DEPTH} levels deep, or contains itself, at {name:.60}...; "
            "flatten it"
        )
    if isinstance(data, list | tuple):
        items = [_encode_tree(x, (*path, n), arrays) for n, x in enumerate(data)]
        return {"list" if isinstance(data, list) else "tuple": items}
    if isinstance(data, Mapping) and all(isinstance(key, str | int) for key in data):
        for key in data:
            _check_int_size(key, name if path else "the data")
        return {"dict": [[key, _encode_tree(x, (*path, key), arrays)] for key, x in data.items()]}
    remedy = (
        "save its state_dict()"
        if isinstance(data, Restorable)
        else "use tensors, numbers, strings, lists and dicts with string keys"
    )
    raise TypeError(f"save: {name if path else 'the data'} is a {type(data).__name__}, which cannot be saved; {remedy}")


def _is_dict_item(x: object) -> bool:
    return isinstance(x, list) and len(x) == 2 and isinstance(x[0], str | int)


def _decode_tree(node: object, unused: dict[str, Tensor], depth: int, path: Path) -> object:
    """Return the tree that the JSON `node` of the file `path` encodes, and remove its tensors from `unused`."""
    kind, content = next(iter(node.items())) if isinstance(node, dict) and len(node) == 1 else (None, None)
    if isinstance(content, list):
        format.check_depth(depth + 1, path)
        if kind == "dict" and all(map(_is_dict_item, content)):
            return {key: _decode_tree(x, unused, depth + 1, path) for key, x in content}
        if kind in ("list", "tuple"):
            items = [_decode_tree(x, unused, depth + 1, path) for x in content]
            return items if kind == "list" else tuple(items)
    if kind == "value" and isinstance(content, int | str | None):
        return content
    if kind == "tensor" and isinstance(content, str) and content in unused:
        return unused.pop(content)
    if kind == "float" and isinstance(content, str):
        with suppress(ValueError):
            return float(content)
    raise ValueError(f"{path} is damaged: in its tree, {reprlib.repr(node):.200} is malformed or lacks its tensor")


def tensors_of(contents: format.Contents) -> dict[str, Tensor]:
    """Return the arrays that were read from a file as tensors, without copying them."""
    return {name: wrap(x.astype(as_dtype(x.dtype, "load"), copy=False)) for name, x in contents.arrays.items()}


def save(data: object, path: PathLike) -> None:
    """Write a tensor or a tree of tensors to a safetensors file.

    The write is atomic: the file appears complete or not at all. Other libraries can read the file, and see the keys of
    a flat dict as the tensors' names.

    Args:
        data: A tensor or an array, or nested lists, tuples and dicts of tensors, arrays, numbers, strings and None.
            Dict keys must be strings or integers. For a model or an optimizer, pass its `state_dict()`.
        path: The file to write. An existing file is replaced.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     wg.save({"weight": wg.ones(2), "epoch": 3}, f"{folder}/state.safetensors")
    ...     wg.load(f"{folder}/state.safetensors")
    {'weight': Tensor([1., 1.], dtype=float32), 'epoch': 3}
    """
    if isinstance(data, str | os.PathLike) and not isinstance(path, str | os.PathLike):
        raise TypeError("save: the data comes first, and then the path")
    arrays: dict[str, np.ndarray] = {}
    encoded = _encode_tree(data, (), arrays)
    format.write(as_path(path, "save"), format.Contents(arrays, {"tree": encoded}))


@explains_arguments
def load(path: PathLike) -> Tree:
    """Read a safetensors file. Nothing is ever unpickled, and the tensors are on the CPU.

    Args:
        path: A safetensors file, or the index of a sharded model, such as `model.safetensors.index.json`.

    Returns:
        For a file that `save` wrote, the saved tree, with tensors in place of arrays. For any other file, including a
        checkpoint, a dict of its tensors by name. For an index, one dict of the tensors in all the files that it lists.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     wg.save([np.arange(2), "text"], f"{folder}/data.safetensors")
    ...     wg.load(f"{folder}/data.safetensors")
    [Tensor([0, 1], dtype=int64), 'text']
    """
    file = as_path(path, "load")
    contents = shards.read(file) if shards.is_index(file) else format.read(file)
    tensors = tensors_of(contents)
    if "tree" not in contents.metadata:
        return tensors
    data = _decode_tree(contents.metadata["tree"], tensors, 0, Path(path))
    if tensors:
        raise ValueError(f"{path} is damaged: its tree has no place for the tensor {next(iter(tensors))!r:.80}")
    return data
