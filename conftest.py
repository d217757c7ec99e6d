"""Lets the examples in docstrings and docs use `wg` and `np`."""

import numpy as np
import pytest

import wengert as wg


@pytest.fixture(autouse=True)
def _names_in_examples(doctest_namespace):
    doctest_namespace.update(wg=wg, np=np)
