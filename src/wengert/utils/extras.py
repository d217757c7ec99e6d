"""Dependencies that are not installed by default."""

import importlib.util


def require(module: str, extra: str, caller: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise ImportError(f"{caller}: {module} is not installed; run `pip install 'wengert[{extra}]'`")
