"""Keeps the tests apart from their surroundings, and lets the examples in docstrings and docs use `wg` and `np`."""

import os
import signal

import numpy as np
import pytest

import wengert as wg

# Eight devices on XLA's CPU client, which reads this when it starts.
os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count=8 {os.environ.get('XLA_FLAGS', '')}"

# A shell's background job ignores Ctrl-C, and so would the tests that send it, and their children.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WENGERT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _names_in_examples(doctest_namespace):
    doctest_namespace.update(wg=wg, np=np)
