"""How many threads this process may use."""

import math
import os
from functools import cache
from pathlib import Path

MOST_THREADS = 1024


def allowed() -> frozenset[int]:
    """Those that this process may run on."""
    return frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def setting() -> int | None:
    if not (text := os.environ.get("WENGERT_THREADS", "").strip()):
        return None
    if not (text.isascii() and text.isdigit() and 1 <= int(text) <= MOST_THREADS):
        raise ValueError(f"WENGERT_THREADS must be a whole number from 1 to {MOST_THREADS}, not {text!r}")
    return int(text)


@cache
def count() -> int:
    """The most threads that ever run: WENGERT_THREADS, or else the number of processors that this process may use."""
    return setting() or max(1, int(min(len(allowed()), quota(), MOST_THREADS)))


def quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """The processors' worth of time that Linux control groups, of either version, allow this process."""
    folders = {root, root / "cpu"}
    for line in _text(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            group = Path(path.lstrip("/"))
            folders.update(root / ("cpu" if controllers else "") / part for part in (group, *group.parents))
    limits = [math.inf]
    for folder in folders:
        words = " ".join(_text(folder / name) for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")).split()
        if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
            limits.append(int(words[0]) / int(words[1]))
    return min(limits)


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
