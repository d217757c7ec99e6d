"""Keeps import paths working that stored pickles contain, after the classes and functions there have moved."""

import sys
from collections.abc import Mapping
from types import ModuleType


def keep_old_path(module_name: str, objects: Mapping[str, object]) -> None:
    """Let `pickle` find `objects` by their old names in `module_name`. If that module is gone, an empty one is made.

    Call this while the module's package is imported. Python imports the package first, and then finds the module.
    """
    module = sys.modules.setdefault(module_name, ModuleType(module_name))
    vars(module).update(objects)
