"""Keeps old pickles loadable after the classes and functions that they refer to have moved to other modules."""

import sys
from collections.abc import Mapping
from types import ModuleType


def keep_old_path(module_name: str, objects: Mapping[str, object]) -> None:
    """Let `pickle` find `objects` by their old names in `module_name`. If that module is gone, an empty one is made.

    Call this while the module's package is being imported. `pickle` imports the package before it looks for the module.
    """
    module = sys.modules.setdefault(module_name, ModuleType(module_name))
    vars(module).update(objects)
