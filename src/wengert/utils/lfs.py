"""Telling a file from the pointer that Git LFS leaves in its place."""

from pathlib import Path


def refuse_lfs_pointer(head: bytes, path: Path) -> None:
    if head.startswith(b"version https://git-lfs.github.com/spec/"):
        raise ValueError(
            f"{path} is a Git LFS pointer, not the file that it stands for; fetch that with `git lfs pull`"
        )
