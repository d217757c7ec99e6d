"""Keeps the tests out of the user's cache, and lets the examples in docstrings and docs use `wg` and `np`."""

import numpy as np
import pytest

import wengert as wg


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WENGERT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _names_in_examples(doctest_namespace):
    doctest_namespace.update(wg=wg, np=np)
