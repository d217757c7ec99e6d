"""The errors that tracing a function can raise."""

import numpy as np
import pytest

import wengert as wg
from wengert.core.values import type_of
from wengert.interpreters import guards
from wengert.interpreters.staging import StagingInterpreter


def test_tracing_an_endless_loop_raises(monkeypatch):
    def endless(x):
        while True:
            x = x + 1

    monkeypatch.setattr(guards, "MAX_OPS", 1000)
    with pytest.raises(RuntimeError, match=r"1,000 ops.*scan"):
        wg.jit(endless)(1.0)


def test_only_jit_suggests_static_argnums():
    with pytest.raises(TypeError, match=r"inside jit.*static_argnums"):
        wg.jit(lambda x: x.numpy())(wg.ones(3))
    with pytest.raises(TypeError, match="no values yet") as error:
        wg.scan(lambda carry, x: (carry, x.numpy()), 0.0, wg.ones((2, 3)))
    assert "static_argnums" not in str(error.value)


@pytest.mark.parametrize(("name", "is_jit"), [("jit", False), ("another label", True)])
def test_the_suggested_remedy_does_not_depend_on_the_label(name, is_jit):
    tracer = StagingInterpreter(name, is_jit).input(type_of(np.ones(3)))
    with pytest.raises(TypeError, match=f"inside {name}") as error:
        tracer.lower()
    assert ("static_argnums" in str(error.value)) == is_jit


@pytest.mark.parametrize(
    ("wrap", "name"),
    [(wg.jit, "jit"), (wg.remat, "a traced function"), (lambda f: wg.jit(wg.remat(f)), "jit")],
    ids=["jit", "remat", "remat in jit"],
)
def test_an_error_in_a_traced_backward_rule_names_no_transform_that_is_not_there(wrap, name):
    f = wg.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, g: (g.numpy(),))
    with pytest.raises(TypeError, match=f"inside {name} a tensor has no values"):
        wg.grad(wrap(f))(1.0)
