"""Settings for every test, including the examples in docstrings and in the manual."""

import doctest
import gc
import importlib.util
import os
import signal

import numpy as np
import pytest

# wengert reads this variable on import, and then verifies its IR after every pass.
os.environ.setdefault("WENGERT_VERIFY", "1")

# XLA's CPU client reads this flag when it starts, and then offers eight devices.
os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count=8 {os.environ.get('XLA_FLAGS', '')}"

# Many tests start a new interpreter. Without cached bytecode, each of those spends a second compiling wengert's source.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# A background job of a shell ignores Ctrl-C, but the tests that send Ctrl-C need the usual handler.
signal.signal(signal.SIGINT, signal.default_int_handler)

# pytest imports every module to find its doctests. These modules cannot be imported without an optional package.
MODULES_THAT_NEED = {
    "einops": "src/wengert/einops_backend.py",
    "jax": "src/wengert/backends/xla/*",
    "mpi4py": "src/wengert/distributed/mpi.py",
    "wgpu": "src/wengert/backends/webgpu/*",
}
collect_ignore_glob = [files for package, files in MODULES_THAT_NEED.items() if not importlib.util.find_spec(package)]

# A doctest cannot carry a marker, so it counts as heavy if it contains one of these calls.
HEAVY_CALLS = ("debug.draw(", 'devices("xla")', 'device="xla"')


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector from rescanning the modules and test items, which live for the whole run."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()  # `dataclass(slots=True)` discards classes, which would otherwise stay in `__subclasses__()`.
        gc.freeze()
        gc.enable()


def pytest_itemcollected(item):
    if isinstance(item, pytest.DoctestItem):
        sources = [example.source for example in item.dtest.examples if not example.options.get(doctest.SKIP)]
        if any(call in source for call in HEAVY_CALLS for source in sources):
            item.add_marker(pytest.mark.heavy)


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    """Keep compiled code and downloads out of the user's cache folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WENGERT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _names_in_examples(doctest_namespace):
    """Let doctests use `wg` and `np` without importing them."""
    doctest_namespace.update(wg=importlib.import_module("wengert"), np=np)
