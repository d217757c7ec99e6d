"""A transformed function's changes to its list, dict, module and array arguments reach the caller."""

import dataclasses
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close
from wengert import nn

DERIVATIVES = {
    "grad": lambda f, x: wg.grad(f)(x),
    "vjp": lambda f, x: wg.vjp(f, x),
    "jvp": lambda f, x: wg.jvp(f, (x,), (wg.tree.map(wg.ones_like, x),)),
    "jacfwd": lambda f, x: wg.jacfwd(f)(x),
    "hessian": lambda f, x: wg.hessian(f)(x),
}
derivatives = pytest.mark.parametrize("run", DERIVATIVES.values(), ids=DERIVATIVES)


class Tally:
    def __init__(self, layer):
        self.layer, self.calls = layer, 0

    def apply(self, x):
        self.calls += 1
        return self.layer(x)


class Recurrent(nn.Module):
    def __init__(self):
        self.w, self.h, self.steps, self.past = wg.Variable(2.0), wg.zeros(()), 0, [wg.zeros(())]
        self.tally, self.scratch = Tally(nn.Dense(1, input_size=1)), None

    def forward(self):
        self.h, self.steps = (self.h + self.w).detach(), self.steps + 1
        self.past.append(self.h)
        self.tied = {"to": (self.w, self.tally.layer)}
        vars(self).pop("scratch", None)
        return self.eval().w * self.h + self.tally.apply(wg.zeros(1)).sum()


@derivatives
def test_a_model_can_write_to_its_attributes(run):
    model = Recurrent()
    for _ in range(2):
        run(lambda model: model(), model)
    assert (model.h, model.steps, model.past, model.tally.calls) == (4, 2, [0, 2, 4], 2)
    assert model.tied["to"][0] is model.w
    assert model.tied["to"][1] is model.tally.layer
    assert (model.training, hasattr(model, "scratch")) == (False, False)


def test_each_call_of_grad_sees_the_state_from_the_previous_call():
    model = Recurrent()
    step = lambda: wg.grad(lambda model: model())(model).w
    assert [f().item() for f in (step, wg.jit(step), step, wg.jit(step))] == [2, 4, 6, 8]
    with pytest.raises(RuntimeError, match="assign"):
        wg.jit(wg.grad(lambda model: model()))(model)


@derivatives
def test_changes_to_lists_dicts_and_dataclasses(run):
    @dataclasses.dataclass
    class Box:
        x: wg.Tensor

    def f(data):
        data["box"].x = data["box"].x * data.pop("by")
        data["log"].append(data["box"].x + 1)
        return data["log"][-1]

    data = {"box": Box(wg.tensor(2.0)), "by": wg.tensor(3.0), "log": (log := [1.0])}
    run(f, data)
    assert data == {"box": Box(6), "log": [1, 7]}
    assert (data["log"] is log, type(log[0])) == (True, float)


def test_a_stored_result_keeps_the_history_that_it_has_outside():
    data = [w := wg.Variable(3.0)]
    wg.grad(lambda data: data.append(data[0] ** 2) or data[0])(data)
    data[1].backward()
    assert w.grad == 6


def test_a_call_that_raises_changes_nothing():
    data = [wg.ones(())]
    with pytest.raises(ZeroDivisionError):
        wg.grad(lambda data: data.clear() or 1 / 0)(data)
    with pytest.raises(RuntimeError, match="use the argument alone"):
        wg.grad(lambda given: given.append(given[0]) or data.append(2.0) or given[0])(data)
    assert data == [1, 2]


def test_vmap_stacks_values_stored_in_a_mapped_argument():
    def f(data, shared):
        data.update(sums=data["x"].sum(keepdims=True), one=wg.ones(1))
        shared["zero"] = wg.zeros(())
        return data["x"]

    data, shared = {"x": wg.arange(6.0).reshape(2, 3)}, {}
    wg.vmap(f, (1, None))(data, shared)
    assert (data["sums"].tolist(), data["one"].tolist(), shared["zero"].shape) == ([[3, 5, 7]], [[1, 1, 1]], ())


def test_each_member_of_an_ensemble_keeps_its_own_attributes():
    members = wg.tree.map(lambda x: wg.stack([x, 2 * x]), Recurrent())
    for _ in range(2):
        wg.vmap(lambda model: model())(model=members)
    assert (members.h.tolist(), members.steps) == ([4, 8], 2)


@pytest.mark.parametrize("options", [{"in_axes": (None, 0)}, {"chunk_size": 1}])
def test_vmap_refuses_a_batched_change_to_an_unmapped_or_chunked_container(options):
    data = [wg.ones(2)]
    with pytest.raises(RuntimeError, match="Variable"):
        wg.vmap(lambda data, x: data.append(x + 1) or x, **options)(data, wg.ones(2))
    assert len(data) == 1


@pytest.mark.parametrize("run", [*DERIVATIVES.values(), lambda f, x: wg.vmap(f, chunk_size=1)(x)])
def test_a_write_to_a_numpy_argument(run):
    array = np.ones((2, 2))
    run(partial(lambda step, x: x.assign_add(step).sum(), 2), array)
    assert_close(array, np.full((2, 2), 3))


@pytest.mark.parametrize("scope", [nullcontext, wg.no_jit])
def test_scanned_layers_keep_their_running_statistics(scope):
    x = wg.tensor([[1.0], [5.0]])
    layers = wg.tree.map(lambda *ws: wg.stack(ws), *[nn.BatchNorm(momentum=1.0).build(x)] * 2)
    with scope():
        wg.scan(lambda x, layer: (layer(x) + 7, None), x, layers, reverse=True)
    assert_close(layers.running_mean.numpy(), [[7], [3]], 1e-5)


@pytest.mark.parametrize(
    "run",
    [
        lambda model: wg.scan(lambda _, layer: (None, layer()), None, wg.tree.map(lambda x: x[None], model)),
        lambda model: wg.cond(True, Recurrent.forward, lambda model: model.w, model),
        lambda model: wg.remat(Recurrent.forward)(model),
    ],
)
def test_a_traced_body_refuses_to_change_the_attributes_of_an_operand(run):
    with pytest.raises(RuntimeError, match="state in a Variable"):
        run(Recurrent())


class Noting(nn.Module):
    def __init__(self):
        self.calls, self.w = 0, wg.Variable(2.0)

    def forward(self, x):
        self.calls += 1
        self.last = self.w * x
        return self.last.sum()


@pytest.mark.parametrize("gradient", [lambda f, x: wg.grad(f)(x), lambda f, x: wg.vjp(f, x)[1](1.0)[0]])
def test_a_gradient_pairs_with_a_model_whose_forward_sets_attributes(gradient):
    of = lambda model, size: gradient(lambda model: model(wg.ones(size)), model)
    model = Noting()
    wg.optim.SGD(model, lr=0.1).step(of(model, 1))
    assert_close(model.w.item(), 1.9, 1e-6)
    for size in (2, 3):
        total = wg.tree.map(wg.add, of(model, size), of(model, size))
        model = wg.tree.map(lambda w, g: w - 0.1 * g, model, total)
    assert_close(model.w.item(), 0.9, 1e-6)
    assert_close(model.last.numpy(), [1.5] * 3, 1e-6)
    assert model.calls == 5


def test_a_gradient_keeps_an_item_that_the_function_removed():
    assert wg.grad(lambda xs: 3 * xs.pop())([1.0, 2.0]) == [0, 3]
