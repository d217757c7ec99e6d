"""Runs code once another library has been imported, so that wengert can plug into it without importing it."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Notifier:
    """A finder that lets the usual finders locate one module, and calls `callback` when that module has run."""

    def __init__(self, name: str, callback: Callable[[], object]) -> None:
        self._name, self._callback = name, callback
        self._is_searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            run_module = spec.loader.exec_module

            def run_and_notify(module: ModuleType) -> None:
                run_module(module)
                if module.__name__ == name:  # A loader may serve several modules.
                    self._callback()

            vars(spec.loader)["exec_module"] = run_and_notify
        return spec


def when_imported(name: str, callback: Callable[[], object]) -> None:
    """Call `callback` now if the top-level module `name` is imported, and otherwise as soon as it is."""
    if sys.modules.get(name) is not None:
        callback()
    else:
        sys.meta_path.insert(0, _Notifier(name, callback))
