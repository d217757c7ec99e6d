"""Detects the small pointer file that a Git checkout has instead of a large file that Git LFS has not fetched."""

from pathlib import Path


def refuse_lfs_pointer(head: bytes, path: Path) -> None:
    """Raise if `head`, the first bytes of the file at `path`, shows that the file is a Git LFS pointer."""
    if head.startswith(b"version https://git-lfs.github.com/spec/"):
        raise ValueError(f"{path} is a Git LFS pointer, not the real file; fetch the file with `git lfs pull`")
