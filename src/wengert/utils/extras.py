"""Checks for optional dependencies, which pip installs as extras."""

import importlib.util


def require(module: str, extra: str, caller: str) -> None:
    """Raise an `ImportError` that names the `extra` to install, unless `module` is installed."""
    if importlib.util.find_spec(module) is None:
        raise ImportError(f"{caller}: {module} is not installed; run `pip install 'wengert[{extra}]'`")
