"""Tells which package a piece of code belongs to, and whether that package is a library or the user's own code."""

import sys
import sysconfig
from collections.abc import Iterator
from functools import cache, lru_cache
from types import FrameType


def package_of(module_name: str | None) -> str:
    """Return the top-level package of a module, such as "numpy" for "numpy.linalg"."""
    return (module_name or "").partition(".")[0]


@cache
def _library_folders() -> tuple[str, ...]:
    return tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})


def is_standard_or_ours(module_name: str | None) -> bool:
    """Return whether the module is part of the standard library or of wengert."""
    return package_of(module_name) in sys.stdlib_module_names or package_of(module_name) == "wengert"


@lru_cache(maxsize=1024)
def is_library(module_name: str | None) -> bool:
    """Return whether the module is part of the standard library, of wengert, or of an installed package."""
    path = None if module_name == "__main__" else getattr(sys.modules.get(module_name or ""), "__file__", None)
    is_cython = (module_name or "").startswith("_cython_")  # The type of a Cython function is in such a module.
    return is_standard_or_ours(module_name) or is_cython or (path is not None and path.startswith(_library_folders()))


def module_of(frame: FrameType) -> str:
    """Return the name of the module whose code a Python stack frame is running."""
    name: str = frame.f_globals.get("__name__", "")
    return name


def isinstance_caller_module(frame: FrameType) -> str:
    """Return the name of the module that has called `isinstance`. `frame` is the caller of the `__class__` lookup.

    For an abstract class, such as `numbers.Real`, `frame` belongs to `abc`, so the frame before it is used.
    """
    return module_of(frame.f_back if module_of(frame) == "abc" and frame.f_back is not None else frame)


def callers() -> Iterator[FrameType]:
    """Yield the Python stack frames that are not wengert's own, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if package_of(module_of(frame)) != "wengert":
            yield frame
        frame = frame.f_back
