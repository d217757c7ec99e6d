"""Optimizers beside PyTorch's, and the ways of giving them parameters and gradients."""

import copy
import gc
import pickle
import tracemalloc
import weakref

import numpy as np
import pytest
import scipy.optimize

import wengert as wg
from tests.support.assertions import assert_close, assert_same
from tests.support.heavy import torch
from tests.support.inputs import normal
from tests.support.jit import eager_and_jit
from wengert import nn, optim

X = normal(8, 3, dtype=np.float32)
SETTINGS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.5, "nesterov": True}),
    ("Adam", {"weight_decay": 0.1, "amsgrad": True, "betas": (0.5, 0.6)}),
    ("Adam", {"betas": (0.0, 0.9), "eps": 0.0}),
    ("AdamW", {}),
    ("RMSprop", {"centered": True, "momentum": 0.5, "weight_decay": 0.1}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "weight_decay": 0.1}),
]


@pytest.mark.heavy
@eager_and_jit
@pytest.mark.parametrize(("name", "options"), SETTINGS)
def test_the_numbers_are_pytorchs_with_groups_complex_weights_and_missing_gradients(wrap, name, options):
    def run(library, wrap):
        arrays = normal(2, 3), normal(2, seed=1), normal(2) + 1j * normal(2, seed=2)
        a, b, c = weights = [library.tensor(x, requires_grad=True) for x in arrays]
        optimizer = getattr(library.optim, name)([{"params": [a, c]}, {"params": [b], "lr": 0.1}], lr=0.01, **options)

        @wrap
        def step(with_b):
            optimizer.zero_grad()
            ((a**4).sum() + (abs(c) ** 3).sum() + ((b**2).sum() if with_b else 0)).backward()
            optimizer.step()

        for n in range(9):
            optimizer.param_groups[0]["lr"] *= 0.9
            step(n % 3 > 0)
        return [x.detach().numpy() for x in weights]

    assert_same(run(wg, wrap), run(torch, lambda f: f), 1e-12)


def model_and_loss():
    wg.random.seed(0)
    return nn.Sequential(
        nn.Dense(4, wg.tanh), nn.BatchNorm(), nn.Dense(1)
    ), lambda model: (model(X) - 1).var() + model(X).mean() ** 2


@eager_and_jit
@pytest.mark.parametrize(
    "choose",
    [
        lambda model: model,
        lambda model: model[2].parameters(),
        lambda model: [{"params": model[0].parameters(), "lr": 0.5}, {"params": model[1:]}],
        lambda model: (x for name, x in model.named_parameters() if "bias" in name),
    ],
)
@pytest.mark.heavy
def test_a_module_of_gradients_finds_its_parameters_among_any_choice(wrap, choose):
    def run(step):
        model, loss = model_and_loss()
        model.build(X)[1].bias.requires_grad_(False)
        optimizer = optim.SGD(choose(model), lr=0.1, momentum=0.5, weight_decay=0.1)
        for _ in range(3):
            step(model, optimizer, loss)
        return model.state_dict()

    expected = run(lambda model, optimizer, loss: optimizer.minimize(lambda: loss(model)))
    assert_same(run(wrap(lambda model, optimizer, loss: optimizer.step(wg.grad(loss)(model)))), expected, 1e-5)
    assert not expected["layers.1.bias"].any()


@eager_and_jit
def test_plain_tensors_in_a_dict_learn_from_a_dict_of_gradients(wrap):
    weights = {"b": wg.tensor([1.0, 2.0]), "a": wg.tensor(3.0)}
    optimizer, loss = optim.SGD(weights, lr=0.25), lambda w: w["a"] ** 2 + w["b"].sum()
    wrap(lambda: optimizer.step(wg.grad(loss)(weights)))()
    wrap(lambda: optimizer.minimize(lambda: loss(weights), [weights["a"]]))()
    optimizer.step({"a": None, "b": np.array([1, 0])})
    assert_same(weights, {"a": np.float32(0.75), "b": np.float32([0.5, 1.75])})
    assert weights["a"].grad is None
    assert optimizer.steps == 3


@eager_and_jit
def test_of_two_identical_models_the_right_one_is_updated_or_the_step_raises(wrap):
    loss, a, b = lambda model: model(X).sum(), nn.Dense(1, input_size=3), nn.Dense(1, input_size=3)
    optimizer, halved = optim.SGD({"b": b, "a": a}, lr=1.0), wg.jit(lambda g: wg.tree.map(lambda x: x / 2, g))
    wrap(lambda model: optimizer.step(wg.grad(loss)(model)))(b)
    optimizer.step(wrap(lambda: wg.grad(loss)(b))())
    halved(wg.grad(loss)(a))
    optimizer.step({"b": halved(wg.grad(loss)(b))})
    optimizer.step(halved(wg.grad(loss)(b)))
    with pytest.raises(ValueError, match="2 Dense"):
        optimizer.step(wg.grad(loss)(copy.deepcopy(b)))
    assert (a.bias.item(), b.bias.item()) == (0, -24)


@pytest.mark.parametrize("passed_on", [lambda x: x, wg.jit(lambda g: wg.tree.map(wg.positive, g))])
def test_compiled_gradients_know_their_own_models_on_every_call(passed_on):
    a, b, traces = nn.Dense(1, input_size=3), nn.Dense(1, input_size=3), []
    loss = lambda models: traces.append(1) or models[0].bias.sum() + 10 * models[1].bias.sum()
    compiled = wg.jit(wg.grad(loss))
    for gradients in [passed_on(compiled(models)) for models in ([a, b], [b, a], [b, a], [b, a])]:
        optim.SGD([a, b], lr=1.0).step(gradients)
    assert (a.bias.item(), b.bias.item(), len(traces)) == (-31, -13, 1)
    optim.SGD(a, lr=1.0).step(wg.jit(wg.grad(lambda both: both[1].bias.sum()))(nn.Sequential(b, a)))
    assert (a.bias.item(), b.bias.item()) == (-32, -13)


def test_optimizer_state_loads_after_a_change_of_dtype_or_options_but_not_with_other_slots():
    model = nn.Dense(1, dtype=wg.float16)
    optimizer = optim.SGD(model, lr=(rate := wg.Variable(0.5)), momentum=0.5)
    optimizer.minimize(lambda: model(X).mean())
    with pytest.raises(ValueError, match="momentum"):
        optim.Adam(nn.Dense(1)).load_state_dict(optimizer.state_dict())
    in_half = optimizer.state_dict()
    model.to(dtype=wg.float32)
    optimizer.load_state_dict(in_half)
    optimizer.param_groups[0]["momentum"] = 0
    optimizer.load_state_dict(optimizer.state_dict())
    rate.assign(2.0)
    optimizer.minimize(lambda: model(X).mean())
    assert model.bias == -2.5


def test_a_stacked_ensemble_trains_like_its_members():
    loss, models = (
        model_and_loss()[1],
        [nn.Sequential(nn.Dense(2, input_size=3), nn.BatchNorm(input_size=2)) for _ in range(2)],
    )
    stacked = wg.tree.map(lambda *xs: wg.stack(xs), *models).requires_grad_()
    for model, gradient in [(stacked, wg.vmap(wg.grad(loss))), (models[1], wg.grad(loss))]:
        optimizer = optim.SGD(model, lr=0.1, momentum=0.5)
        for _ in range(2):
            optimizer.step(gradient(model))
    assert_same(wg.tree.map(lambda x: x[1], stacked), models[1], 1e-5)


@eager_and_jit
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_small_steps_add_up_in_half_precision_and_an_assignment_wins(wrap, dtype):
    w = wg.Variable([1.0, 1.0], dtype=dtype)
    optimizer = optim.Adam(w, lr=1e-4)
    step = wrap(lambda: optimizer.minimize(lambda: w.sum()))
    for n in range(400):
        step()
        if n == 199:
            w[1:].assign(2.0)
    assert_close(w.astype(wg.float32), [0.96, 1.98], 0.003)
    assert {x.dtype for name, x in optimizer.state_dict().items() if x.ndim} == {wg.float32}


def test_schedules_and_a_rate_that_is_set_inside_compile_nothing():
    w, v, traces = wg.Variable(0.0), wg.Variable(0.0), []
    scheduled, halving = optim.SGD(w, lr=optim.piecewise_constant([2, 4], [1, 10, 100])), optim.SGD(v, lr=1.0)

    @wg.jit
    def step():
        traces.append(1)
        scheduled.minimize(lambda: -w)
        halving.minimize(lambda: -v)
        halving.lr /= 2

    for _ in range(5):
        step()
    assert (w.item(), scheduled.lr, v.item(), halving.lr, len(traces)) == (122, 100, 1.9375, 1 / 32, 1)


def test_schedules():
    for schedule, expected in [
        (optim.linear_schedule(1, 0.5, 2), [1, 0.75, 0.5, 0.5]),
        (optim.exponential_decay(1, 2, 0.25), [1, 0.5, 0.25, 0.125]),
        (optim.exponential_decay(1, 2, 0.25, staircase=True), [1, 1, 0.25, 0.25]),
        (optim.cosine_decay(3, 2, end=1), [3, 2, 1, 1]),
    ]:
        assert_close([schedule(n) for n in range(4)], expected)


@eager_and_jit
def test_clipping_survives_squares_that_overflow(wrap):
    a, b = wg.Variable(0.0), wg.Variable([0.0])
    loss = lambda: 3e30 * a + 4e30 * b.sum()
    loss().backward()
    assert_close(wrap(lambda: optim.clip_grad_norm_([a, b, a], 1.0))(), 5e30)
    assert_close([a.grad, b.grad[0]], [0.6, 0.8])
    for options, expected in [({"clip_norm": 5.0}, [-3, -4]), ({"clip_value": 2.0}, [-5, -6])]:
        optimizer = optim.SGD([a, b], lr=1.0, **options)
        wrap(lambda optimizer=optimizer: optimizer.minimize(loss))()
        assert_close([a, b[0]], expected)
    assert_close(optim.clip_by_global_norm({"x": wg.zeros(2)}, 1.0)[0]["x"], [0, 0])


@eager_and_jit
def test_lbfgs_finds_the_minimum_of_rosenbrock_across_calls(wrap):
    head, tail = wg.Variable(np.float64(-1.2)), wg.Variable(np.ones((2, 2)))

    def loss():
        x = wg.concat([head[None], tail.flatten()])
        return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()

    optimizer = optim.LBFGS([head, tail], max_iter=15)
    step = wrap(lambda: optimizer.minimize(loss))
    assert_close(step(), scipy.optimize.rosen([-1.2, 1, 1, 1, 1]))
    for _ in range(5):
        step()
    assert np.abs(scipy.optimize.rosen_der(np.r_[head.item(), tail.numpy().ravel()])).max() < 1e-5


def test_lbfgs_backs_away_from_nan_and_takes_python_branches():
    w = wg.Variable(0.5)
    optim.LBFGS(w, lr=50.0).minimize(lambda: 10 * w - wg.log(w) if w < 9 else w)
    assert_close(w, 0.1, 1e-3)


def test_optimizer_state_loads_before_the_model_is_built():
    (model, loss), (other, _) = model_and_loss(), model_and_loss()
    optimizer, resumed = optim.Adam(model, lr=0.1), optim.Adam(other)
    optimizer.minimize(lambda: loss(model))
    other.load_state_dict(model.state_dict())
    resumed.load_state_dict(optimizer.state_dict())
    optimizer.minimize(lambda: loss(model))
    resumed.minimize(lambda: loss(other))
    assert_same([other.state_dict(), resumed.state_dict()], [model.state_dict(), optimizer.state_dict()], 1e-30)
    with pytest.raises(ValueError, match=r"lacks slots.0.layers.0.weight.momentum|no use"):
        optim.SGD(other, momentum=0.5).load_state_dict(optimizer.state_dict())


@pytest.mark.heavy
@eager_and_jit
def test_training_leaks_no_memory(wrap):
    (model, loss), average = model_and_loss(), wg.Variable(wg.zeros((3, 4)), trainable=False)
    optimizer = optim.Adam(model.build(X)[1:])

    @wrap
    def step():
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()
        weight = model[0].weight
        weight.assign_sub(0.01 * weight.grad).grad = None
        average.assign(0.9 * average + 0.1 * weight)

    def held_after(steps):
        for _ in range(steps):
            step()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    held_after(3)
    tracemalloc.start()
    before, after = held_after(500), held_after(200)  # the first steps fill bounded caches of Python and NumPy
    tracemalloc.stop()
    assert after - before < 200 * 40


W = wg.Variable([1.0, 2.0])


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda: optim.SGD([]), ValueError, "no parameters"),
        (lambda: optim.SGD(nn.Flatten()).step(), ValueError, "no parameters"),
        (lambda: optim.SGD([W * 2]), ValueError, "computed from"),
        (lambda: optim.SGD([np.ones(2)]), TypeError, r"parameter 0.*ndarray"),
        (lambda: optim.SGD(W, lr=-1), ValueError, "lr"),
        (lambda: optim.Adam(W, betas=(0.9, 1.0)), ValueError, "betas"),
        (lambda: optim.SGD([{"params": W, "rate": 1}]), TypeError, "rate"),
        (lambda: optim.SGD([{"params": W}, {"params": [W]}]), ValueError, "two groups"),
        (lambda: optim.SGD(nn.Dense(1)).step(), RuntimeError, "build"),
        (lambda: optim.SGD([W]).step([W, W]), ValueError, "laid out"),
        (lambda: optim.SGD([W]).step([wg.ones(1)]), ValueError, r"\(2,\).*\(1,\)"),
        (lambda: optim.SGD(W).step(nn.Dense(7, input_size=1)), ValueError, "no Dense"),
        (lambda: optim.SGD(W).apply_gradients([(W, W.clone())]), ValueError, "not among"),
        (lambda: optim.SGD(W).minimize(W.sum()), TypeError, "function"),
        (lambda: optim.SGD(W).minimize(lambda: W), TypeError, "one element"),
        (lambda: optim.SGD(W).minimize(lambda: W.detach().sum()), ValueError, "no gradient"),
        (lambda: setattr(optim.SGD(W), "learning_rate", 1), AttributeError, "optimizer.lr"),
        (lambda: optim.LBFGS(W).step(), TypeError, "minimize"),
    ],
)
def test_misuse_gives_a_clear_error_and_changes_nothing(misuse, error, words):
    with pytest.raises(error, match=words):
        misuse()
    assert_close(W, [1, 2])


@pytest.mark.parametrize(
    ("tree_of", "name"), [(lambda a, b: {"a.b": a, "a": {"b": b}}, "a.b"), (lambda a, b: {1: a, "1": b}, "1")]
)
def test_parameters_of_one_name_are_refused_so_that_neither_goes_untrained(tree_of, name):
    a, b = wg.tensor([1.0], requires_grad=True), wg.tensor([2.0], requires_grad=True)
    with pytest.raises(ValueError, match=f"both named '{name}'"):
        optim.SGD(tree_of(a, b), lr=0.1)


@eager_and_jit
def test_a_replaced_layer_takes_its_slots_along_and_its_successor_is_trained(wrap):
    model = nn.Sequential(nn.Dense(1, input_size=3))
    optimizer = optim.Adam(model.layers, lr=0.5)
    step = lambda: wrap(lambda: optimizer.minimize(lambda: model(X).sum()))()
    step()
    first, count = model[0], lambda: optimizer.state_dict()["slots.0.0.bias.step"]
    model.layers[0] = nn.Dense(1, input_size=3)
    step()
    assert (model[0].bias.item(), count()) == (pytest.approx(-0.5), 1)
    replaced, model.layers[0] = weakref.ref(model[0].weight), first
    step()
    gc.collect()
    assert (replaced(), count(), len(optimizer._slots.as_dict())) == (None, 2, 2)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_an_optimizer_keeps_the_slots(duplicate):
    model = nn.Dense(1, input_size=3)
    optimizer = optim.Adam(model)
    optimizer.minimize(lambda: model(X).sum())
    assert_same(duplicate(optimizer).state_dict(), optimizer.state_dict())


@pytest.mark.parametrize(
    "gradient_of", [lambda f: f, lambda f: lambda models: wg.vmap(f)(models)], ids=["grad", "vmap"]
)
def test_a_compiled_step_gives_each_of_two_similar_models_its_own_gradient(gradient_of):
    a, b = (wg.vmap(lambda _: nn.Dense(1, input_size=3))(wg.arange(1)) for _ in range(2))
    a, b = a.requires_grad_(), b.requires_grad_()
    gradients = gradient_of(wg.grad(lambda models: models[0].bias.sum() + 10 * models[1].bias.sum()))
    step = wg.jit(optim.SGD([a, b], lr=1.0).step)
    for models in ([a, b], [b, a], [b, a]):
        step(gradients(models))
    assert (a.bias.item(), b.bias.item()) == (-21, -12)
