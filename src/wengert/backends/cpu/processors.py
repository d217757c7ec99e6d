"""Finds out how many threads this process may use, from WENGERT_THREADS, its CPU affinity and its cgroup quota."""

from __future__ import annotations

import math
import os
from functools import cache
from pathlib import Path

MAX_THREADS = 1024

# cgroup v2 has the quota and the period in one file, and v1 has a file for each.
_QUOTA_FILES = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")


def affinity() -> frozenset[int]:
    """Return the numbers of the processors that this process may run on."""
    return frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def requested_threads() -> int | None:
    """Return the value of WENGERT_THREADS, or None if it is not set."""
    text = os.environ.get("WENGERT_THREADS", "").strip()
    if not text:
        return None
    if not (text.isascii() and text.isdigit() and 1 <= int(text) <= MAX_THREADS):
        raise ValueError(f"WENGERT_THREADS must be a whole number from 1 to {MAX_THREADS}, not {text!r}")
    return int(text)


@cache
def max_threads() -> int:
    """Return the most threads that ever run a kernel: WENGERT_THREADS, or else the number of usable processors."""
    return requested_threads() or max(1, int(min(len(affinity()), cgroup_quota(), MAX_THREADS)))


def cgroup_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """Return the CPU time that Linux control groups allow this process, in processors. It is infinite without a limit.

    The lowest limit of the process's group and of that group's ancestors applies.
    """
    folders = {root, root / "cpu"}
    for line in _read_or_empty(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        is_v2 = not controllers
        if is_v2 or "cpu" in controllers.split(","):
            hierarchy = root if is_v2 else root / "cpu"
            group = Path(path.lstrip("/"))
            folders.update(hierarchy / ancestor for ancestor in (group, *group.parents))
    limits = [math.inf]
    for folder in folders:
        words = [word for name in _QUOTA_FILES for word in _read_or_empty(folder / name).split()]
        if len(words) == 2 and all(word.isdigit() and int(word) for word in words):  # No limit is "max" or "-1".
            quota, period = map(int, words)
            limits.append(quota / period)
    return min(limits)


def _read_or_empty(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
