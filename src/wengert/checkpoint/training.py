"""`Checkpoint`, which saves the state of a training run in numbered files and restores it.

Restoring has two phases, so that it changes everything or nothing. The first phase checks the saved state, and returns
*commits*: functions that apply the checked changes. The second phase calls the commits.
"""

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
    check_tied_weights,
    prepare_assignment,
    require_names,
    state_key,
)
from wengert.tensors.tensor import Tensor
from wengert.utils.arguments import as_path
from wengert.utils.files import PARTIAL
from wengert.utils.habit_hooks import explains_arguments
from wengert.utils.source_info import warn

_FILE_PATTERN = r"checkpoint-(\d+)\.safetensors"
_PARTIAL_FILE_PATTERN = rf"\.{_FILE_PATTERN}\.\w+{re.escape(PARTIAL)}"  # the temporary name during an atomic write
_RANDOM_STREAM = "random stream"  # this name has a space, so it is never the name of a part


def _numbered_files(folder: Path, pattern: str = _FILE_PATTERN) -> list[tuple[int, Path]]:
    """Return the number and the path of each file in `folder` whose name matches `pattern`, sorted by number."""
    matches = [(re.fullmatch(pattern, path.name), path) for path in folder.iterdir()] if folder.is_dir() else []
    return sorted((int(match[1]), path) for match, path in matches if match)


def _remove_partial_files(folder: Path, max_number: int) -> None:
    """Delete the unfinished checkpoints up to `max_number`, which were left by runs that were killed while saving."""
    for number, path in _numbered_files(folder, _PARTIAL_FILE_PATTERN):
        if number <= max_number:
            with suppress(OSError):
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()


def latest_checkpoint(folder: PathLike) -> Path | None:
    """Return the path of the checkpoint with the highest number in `folder`, or None if there is none.

    Args:
        folder: The folder that was passed to `Checkpoint.save`. It need not exist.

    >>> print(wg.latest_checkpoint("a/folder/that/does/not/exist"))
    None
    """
    folder = as_path(folder, "latest_checkpoint")
    if folder.is_file():
        raise NotADirectoryError(f"latest_checkpoint: {folder} is a file; pass its folder, or restore it as it is")
    if checkpoints := _numbered_files(folder):
        return checkpoints[-1][1]
    # The user may have passed a parent of the right folder. Training would then silently start from scratch.
    in_subfolders = (path for depth in ("*/", "*/*/") for path in folder.glob(depth + "checkpoint-*.safetensors"))
    if (path := next(in_subfolders, None)) is not None:
        warn(f"latest_checkpoint: {folder} has no checkpoint, but its subfolder {path.parent} has")
    return None


class Checkpoint:
    """A set of named objects that are saved and restored together, along with the global random stream.

    Args:
        **parts: The objects. Each is a tensor, a module, an optimizer, a dataset, an iterator over a dataset, or a list
            or dict of these. They are restored in place, so keep a number such as the epoch in a Variable.

    >>> import tempfile
    >>> epoch = wg.Variable(3)
    >>> checkpoint = wg.Checkpoint(model=wg.nn.Dense(1, input_size=2), epoch=epoch)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     print(checkpoint.save(folder).name)
    ...     _ = epoch.assign(0)
    ...     print(checkpoint.restore(wg.latest_checkpoint(folder)), epoch.item())
    checkpoint-000001.safetensors
    True 3
    """

    def __init__(self, **parts: object) -> None:
        self._parts = parts
        if invalid := [name for name in parts if not name.isidentifier()]:
            raise ValueError(f"Checkpoint: {invalid[0]!r} is not a name that one could write as a keyword")
        self._targets()  # raises now if a part cannot be restored

    def _targets(self) -> dict[str, Tensor | Restorable]:
        """Return the tensors and the objects with a `state_dict` in all parts, by their dotted names."""
        targets: dict[str, Tensor | Restorable] = {}
        for name, part in self._parts.items():
            leaves, structure = tree.flatten(part, lambda x: isinstance(x, Restorable | Snapshot))
            for steps, leaf in zip(structure.path_labels(), leaves, strict=True):
                key = state_key([f".{name}", *steps])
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

    @explains_arguments
    def save(self, folder: PathLike, keep: int | None = None) -> Path | None:
        """Write the state of all parts to the next numbered file in `folder`, such as `checkpoint-000001.safetensors`.

        The file appears only once it is complete and on the disk, so a crash cannot leave half a checkpoint.

        Args:
            folder: The folder for this run's checkpoints. It is created if it does not exist.
            keep: If given, all but the latest `keep` checkpoints are deleted after the write.

        Returns:
            The path of the new file. In a job of several processes only rank 0 writes, and the other ranks get None.
        """
        folder = as_path(folder, "save")
        if keep is not None:
            keep = as_positive_int(keep, "save", "keep")
        if job.world.rank != 0:
            return None
        state = {_RANDOM_STREAM: stream.state()}
        for name, target in self._targets().items():
            if isinstance(target, Tensor):
                state[name] = target
            else:
                state |= {f"{name}/{key}": x for key, x in target.state_dict().items()}
        number = 1 + max((n for n, _ in _numbered_files(folder)), default=0)
        _remove_partial_files(folder, number)
        path = folder / f"checkpoint-{number:06}.safetensors"
        arrays = {name: x.numpy() for name, x in state.items()}
        format.write(path, format.Contents(arrays, {"parts": list(self._parts)}))
        if keep is not None:
            for _, old_path in _numbered_files(folder)[:-keep]:
                old_path.unlink(missing_ok=True)
        return path

    def restore(self, path: PathLike | None) -> bool:
        """Load all parts and the random stream from a file, in place. If any part does not fit, nothing changes.

        A layer that is not built yet loads its weights when it is built, and raises then if they do not fit. Parts in
        the file that this checkpoint does not have are ignored, so a model can be restored without its optimizer.

        Args:
            path: A file that `save` wrote. Or None, as `latest_checkpoint` returns on a first run, to restore nothing.

        Returns:
            True if a file was restored, and False if `path` is None.
        """
        if path is None:
            return False
        file = as_path(path, "restore")
        where = f"restore from {path}"
        if file.is_dir():
            raise IsADirectoryError(f"restore: {path} is a folder; pass wg.latest_checkpoint(folder)")
        contents = format.read(file)
        saved_parts = contents.metadata.get("parts")
        if not isinstance(saved_parts, list):
            raise ValueError(f"{where}: it is no checkpoint; use model.load_state_dict(wg.load(path))")
        if missing := [name for name in self._parts if name not in saved_parts]:
            raise ValueError(f"{where}: it has {', '.join(saved_parts):.300}, but no {', '.join(missing)}")
        state = tensors_of(contents)
        # The first release did not save layers that a module holds inside functions or helper objects.
        is_from_first_release = "types" not in contents.metadata  # all later releases write this checksum
        commits = self._prepare_load(FirstReleaseState(state) if is_from_first_release else state, where)
        # Tied weights are one tensor with several names, whose saved values must agree.
        for commit in [*check_tied_weights(commits), *stream.prepare_load(state.get(_RANDOM_STREAM), where)]:
            commit()
        return True

    def _prepare_load(self, state: dict[str, Tensor], where: str) -> list[Commit]:
        """Return the commits that load this checkpoint's parts from `state`, or raise if one of them does not fit."""
        # The entries of this checkpoint's parts. The loop removes those of modules and other `Restorable` objects.
        remaining = {key: x for key, x in state.items() if re.split("[./]", key)[0] in self._parts}
        targets = self._targets()
        commits: list[Commit] = []
        for name, target in targets.items():
            if isinstance(target, Restorable):
                prefix = f"{name}/"
                keys = [key for key in remaining if key.startswith(prefix)]
                # `type(state)` may be `FirstReleaseState`, which tells a module that some layers were not saved.
                target_state = type(state)({key.removeprefix(prefix): remaining.pop(key) for key in keys})
                commits += target._prepare_load(target_state, f"{where}, {name}")
        tensors = {name: target for name, target in targets.items() if isinstance(target, Tensor)}
        require_names(remaining, tensors, where)
        return commits + [prepare_assignment(x, remaining[name], name, where) for name, x in tensors.items()]
