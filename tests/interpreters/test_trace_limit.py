"""Tracing a function that never ends raises an error."""

import pytest

import wengert as wg
from wengert.interpreters import guards


def test_a_trace_has_a_limit(monkeypatch):
    def endless(x):
        while True:
            x = x + 1

    monkeypatch.setattr(guards, "MAX_OPS", 1000)
    with pytest.raises(RuntimeError, match=r"1,000 ops.*scan"):
        wg.jit(endless)(1.0)
