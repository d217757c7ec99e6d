"""Checkpoints: the state of a training run, in numbered files."""

from __future__ import annotations

import re
import shutil
from contextlib import suppress
from pathlib import Path

from wengert.checkpoint import format
from wengert.checkpoint.files import PathLike, tensors_of
from wengert.core import tree
from wengert.core.shapes import as_positive_int
from wengert.core.world import job
from wengert.random import stream
from wengert.tensors.functionalization import Commit
from wengert.tensors.restorable import (
    FirstReleaseState,
    Restorable,
    Snapshot,
    assignment,
    check_ties,
    dotted,
    require_names,
)
from wengert.tensors.tensor import Tensor
from wengert.utils.arguments import as_path
from wengert.utils.files import PARTIAL
from wengert.utils.source_info import warn

_FILE = r"checkpoint-(\d+)\.safetensors"
_STREAM = "random stream"  # no keyword has a space


def _numbered(folder: Path, pattern: str = _FILE) -> list[tuple[int, Path]]:
    matches = [(re.fullmatch(pattern, path.name), path) for path in folder.iterdir()] if folder.is_dir() else []
    return sorted((int(match[1]), path) for match, path in matches if match)


def latest_checkpoint(folder: PathLike) -> Path | None:
    """The checkpoint in `folder` that was saved last, or None if there is none."""
    folder = as_path(folder, "latest_checkpoint")
    if folder.is_file():
        raise NotADirectoryError(f"latest_checkpoint: {folder} is a file; pass its folder, or restore it as it is")
    if found := _numbered(folder):
        return found[-1][1]
    inner = (path for depth in ("*/", "*/*/") for path in folder.glob(depth + "checkpoint-*.safetensors"))
    if (path := next(inner, None)) is not None:
        warn(f"latest_checkpoint: {folder} has no checkpoint, but its subfolder {path.parent} has")
    return None


class Checkpoint:
    """Saves and restores the things that it is given by name, and the random stream.

    Each is a tensor, a module, an optimizer, a data set, an iterator over one, or a list or dict of those. Keep a count
    of epochs in a Variable.
    """

    def __init__(self, **parts: object) -> None:
        self._parts = parts
        if bad := [name for name in parts if not name.isidentifier()]:
            raise ValueError(f"Checkpoint: {bad[0]!r} is not a name that one could write as a keyword")
        self._targets()

    def _targets(self) -> dict[str, Tensor | Restorable]:
        targets: dict[str, Tensor | Restorable] = {}
        for name, part in self._parts.items():
            leaves, structure = tree.flatten(part, lambda x: isinstance(x, Restorable | Snapshot))
            for steps, leaf in zip(structure.steps(), leaves, strict=True):
                key = dotted([f".{name}", *steps])
                if isinstance(leaf, Snapshot):
                    raise TypeError(f"Checkpoint: {key} is a state_dict(), which is only a snapshot; pass its owner")
                if not isinstance(leaf, Tensor | Restorable):
                    raise TypeError(
                        f"Checkpoint: {key} is of type {type(leaf).__name__}, which cannot be restored in place; "
                        "keep numbers and arrays in a wg.Variable"
                    )
                if targets.setdefault(key, leaf) is not leaf:
                    raise ValueError(f"Checkpoint: two parts have the name {key}; change a dict's key")
        return targets

    def save(self, folder: PathLike, keep: int | None = None) -> Path | None:
        """Write the next numbered file in `folder`, and return its path. Then delete all but the last `keep`.

        The file appears only once it is whole and on the disk. In a job only rank 0 writes, and the others get None.
        """
        folder, count = as_path(folder, "save"), None if keep is None else as_positive_int(keep, "save", "keep")
        if job.world.rank:
            return None
        state = {_STREAM: stream.state()}
        for name, x in self._targets().items():
            state |= {name: x} if isinstance(x, Tensor) else {f"{name}/{key}": y for key, y in x.state_dict().items()}
        number = 1 + max((n for n, _ in _numbered(folder)), default=0)
        for n, leftover in _numbered(folder, rf"\.{_FILE}\.\w+{re.escape(PARTIAL)}"):
            if n <= number:  # of a run that was killed, on whichever host
                with suppress(OSError):
                    shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
        path = folder / f"checkpoint-{number:06}.safetensors"
        format.write(
            path, format.Contents({name: x.numpy() for name, x in state.items()}, {"parts": list(self._parts)})
        )
        for _, old in _numbered(folder)[:-count] if count else ():
            with suppress(FileNotFoundError):
                old.unlink()
        return path

    def restore(self, path: PathLike | None) -> bool:
        """Restore from a file, and say whether there was one: None, as from `latest_checkpoint`, restores nothing.

        If anything does not fit, nothing changes. A layer that is not built yet takes its part, or raises, when it is.
        The file may hold further parts, such as an optimizer that is not wanted now.
        """
        if path is None:
            return False
        file, where = as_path(path, "restore"), f"restore from {path}"
        if file.is_dir():
            raise IsADirectoryError(f"restore: {path} is a folder; pass wg.latest_checkpoint(folder)")
        contents = format.read(file)
        if not isinstance(saved_parts := contents.notes.get("parts"), list):
            raise ValueError(f"{where}: it is no checkpoint; use model.load_state_dict(wg.load(path))")
        if missing := [name for name in self._parts if name not in saved_parts]:
            raise ValueError(f"{where}: it has {', '.join(saved_parts):.300}, but no {', '.join(missing)}")
        state = tensors_of(contents)
        commits = self._prepare(state if "types" in contents.notes else FirstReleaseState(state), where)
        for commit in [*check_ties(commits), *stream.prepare_load(state.get(_STREAM), where)]:
            commit()
        return True

    def _prepare(self, state: dict[str, Tensor], where: str) -> list[Commit]:
        rest = {name: x for name, x in state.items() if name != _STREAM and re.split("[./]", name)[0] in self._parts}
        targets, commits = self._targets(), list[Commit]()
        for name, x in targets.items():
            if isinstance(x, Restorable):
                own = {key.removeprefix(f"{name}/"): rest.pop(key) for key in list(rest) if key.startswith(f"{name}/")}
                commits += x._prepare_load(type(state)(own), f"{where}, {name}")
        tensors = {name: x for name, x in targets.items() if isinstance(x, Tensor)}
        require_names(rest, tensors, where)
        return commits + [assignment(x, rest[name], name, where) for name, x in tensors.items()]
