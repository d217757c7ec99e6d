"""Modules: what they find, how they come apart as trees, and how they learn their sizes."""

import copy
import dataclasses
import pickle
from functools import partial

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close, assert_same
from tests.support.inputs import normal
from tests.support.jit import eager_and_jit
from wengert import nn

X = normal(6, 3, dtype=np.float32)


class Net(nn.Module):
    def __init__(self):
        shared = nn.Dense(3, wg.tanh, name="twice")
        self.body = [shared, nn.BatchNorm(), {"again": shared, "drop": nn.Dropout(0.0)}]
        self.scale, self.calls = wg.Variable(2.0), wg.Variable(0)
        self.head, self.offset, self.sizes = nn.Dense(1), wg.tensor(0.5), [1, 2]

    def forward(self, x):
        self.calls.assign_add(1)
        return self.head(self.body[2]["again"](self.body[1](self.body[0](x))))[:, 0] * self.scale + self.offset


def built(seed=0):
    wg.random.seed(seed)
    return Net().build(X)


def loss(model):
    return (model(X) ** 2).mean()


def test_a_module_finds_each_variable_once_and_keeps_state_apart():
    model, weights = built(), ["body.0.weight", "body.0.bias", "body.1.weight", "body.1.bias", "scale"]
    assert [name for name, _ in model.named_parameters()] == [*weights, "head.weight", "head.bias"]
    assert model.state_dict().keys() - dict(model.named_parameters()) == {
        "body.1.running_mean",
        "body.1.running_var",
        "calls",
    }
    model.requires_grad_(False).requires_grad_()
    assert [model.scale.trainable, model.body[1].running_mean.trainable] == [True, False]


def test_a_cycle_and_a_dataclass_are_fine():
    @dataclasses.dataclass
    class Tied(nn.Module):
        inner: nn.Module

    model = Tied(nn.Dense(2, input_size=1))
    model.inner.parent, model.tied = model, model.inner.weight
    doubled = wg.tree.map(lambda x: 2 * x, model)
    assert len(model.parameters()) == 2
    assert doubled.inner.parent is doubled
    assert doubled.tied is doubled.inner.weight


def test_build_changes_neither_statistics_nor_the_random_stream():
    wg.random.seed(0)
    model = nn.Sequential(Net(), nn.Dropout())
    expected = wg.random.stream.state()
    model.build(X[:1])
    assert_same(
        [wg.random.stream.state(), model[0].calls, model[0].body[1].running_mean], [expected, 0, np.zeros(3, "f")]
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda model: wg.jit(lambda: model(X))(),
        lambda model: wg.jit(lambda model: model(X))(model),
        lambda model: wg.jit(model)(X),
        lambda model: wg.vmap(model.eval())(X[None]),
        lambda model: wg.grad(lambda x: model(x).sum())(X),
        lambda model: wg.scan(lambda _, x: (None, model(x)), None, X[None]),
        lambda model: wg.remat(model)(X),
        wg.no_grad()(lambda model: model(X)),
    ],
)
def test_the_weights_are_the_same_wherever_the_first_call_comes(call):
    wg.random.seed(0)
    call(model := Net())
    assert_same(model.parameters(), built().parameters())
    assert model.calls == 1
    loss(model).backward()
    assert all(x.grad is not None for x in model.parameters())


def test_backward_goes_through_the_compiled_call_that_built_it():
    wg.random.seed(0)
    model = Net()
    wg.jit(loss)(model).backward()
    assert_same([x.grad for x in model.parameters()], wg.grad(loss)(built()).parameters(), 1e-4)


@pytest.mark.parametrize("use", [wg.tree.leaves, pickle.dumps, lambda m: len(m.parameters()), lambda m: m.head.weight])
def test_the_error_for_an_unbuilt_module_suggests_build(use):
    with pytest.raises((RuntimeError, AttributeError), match="build"):
        use(Net())


@eager_and_jit
def test_the_gradient_is_a_module_with_zeros_for_state_and_frozen_leaves(wrap):
    model = built().eval()
    model.head.requires_grad_(False)
    gradients = wrap(wg.grad(loss))(model)
    loss(model).backward()
    for (_, x), (_, g) in zip(model.named_parameters(), gradients.named_parameters(), strict=True):
        assert_close(g, np.zeros(x.shape) if x.grad is None else x.grad, 1e-5)
    assert model.head.weight.grad is None
    assert not any(x.any() for x in (gradients.body[1].running_var, gradients.calls, gradients.offset))
    assert model.calls == 2


def test_a_mapped_module_is_differentiable_to_second_order():
    def adapted_loss(model):
        return loss(wg.tree.map(lambda p, g: p - 0.1 * g, model, wg.grad(loss)(model)))

    with wg.default_dtype(wg.float64):
        model = nn.Sequential(nn.Dense(4, wg.tanh), nn.BatchNorm(), nn.Dense(1)).build(X).eval()
    gradient = wg.jit(wg.grad(adapted_loss))(model)
    moved = lambda step: adapted_loss(wg.tree.map(lambda p, g: p + step * g, model, gradient))
    assert_close((moved(1e-6) - moved(-1e-6)) / 2e-6, sum((g * g).sum() for g in wg.tree.leaves(gradient)))


def test_modules_of_one_structure_share_a_trace_and_see_their_mode():
    make = lambda: nn.Sequential(nn.Dense(4, input_size=3), lambda x: x * 2, nn.Dropout(1.0)).eval()
    traces = []
    f = wg.jit(lambda model: traces.append(1) or model(X))
    for model in (make(), make(), copy.deepcopy(make()), *[wg.tree.map(lambda x: x * 3, make()) for _ in range(3)]):
        assert_close(f(model), model(X))
    assert len(traces) == 2
    assert not f(model.train()).any()


def test_jit_sees_what_the_forward_of_an_argument_reads():
    class Scaled(nn.Module):
        def forward(self, x):
            return x * factor * self.options["sign"]

    f, model = wg.jit(lambda model: model(wg.tensor(1.0))), Scaled()
    model.options = {}
    for factor, model.options["sign"] in [(2, 1), (3, 1), (3, -1)]:
        assert f(model) == factor * model.options["sign"]


def test_a_change_of_mode_inside_jit_is_not_silently_lost():
    with pytest.raises(RuntimeError, match="module"):
        wg.jit(lambda model: model.eval()(X))(built())


@pytest.mark.parametrize(
    "store",
    [
        lambda model: model.run,
        lambda model: wg.jit(model.run),
        lambda model: wg.remat(model.layer),
        lambda model: (lambda layers: lambda x: layers[0](x))([model.layer]),
        lambda model: partial(nn.dense, weight=model.layer.weight),
        lambda model: nn.Sequential(wg.vmap(vars(model).pop("layer"))),
        lambda model: wg.jit(vars(model).pop("layer")),
    ],
)
def test_a_stored_function_follows_the_module_that_it_is_in(store):
    class Holder(nn.Module):
        def __init__(self):
            self.layer = nn.Dense(2, input_size=3, bias=False)
            self.f = store(self)

        def run(self, x):
            return self.layer(x)

        def forward(self, x):
            return self.f(x)

    model = Holder()
    loss(model).backward()
    for gradient in (wg.grad(loss), wg.jit(wg.grad(loss))):
        assert_same(gradient(model).parameters(), [model.parameters()[0].grad], 1e-5)
    other = copy.deepcopy(model)
    other.parameters()[0].zero_()
    assert loss(other) == loss(wg.tree.map(wg.subtract, model, model)) == 0 != loss(model)
    assert wg.tree.structure(other) == wg.tree.structure(model) == wg.tree.structure(Holder())


def test_no_weight_is_silently_dropped():
    model = nn.Dense(2, input_size=3)
    model.extra = model.again = wg.ones(1, requires_grad=True)
    assert list(model.requires_grad_(False).state_dict()) == ["weight", "bias", "extra"]
    assert model.requires_grad_().extra.requires_grad
    with pytest.raises(TypeError, match="assign"):
        model.weight = model.weight / 2
    tied = nn.Dense(2)
    tied.weight = model.weight
    assert tied.build(X).weight is model.weight


def test_the_leaves_of_a_module_can_be_mapped_to_any_type():
    shapes = wg.tree.map(lambda x: x.shape, layer := nn.Dense(2, input_size=3))
    assert (shapes.weight, wg.tree.leaves(shapes)) == ((3, 2), [3, 2, 2])
    axes = wg.tree.map(lambda x: 0 if x.ndim == 1 else None, layer)
    layer.bias = wg.Variable(wg.eye(2))
    assert_close(wg.vmap(lambda layer: layer(X), (axes,))(layer)[1], X @ layer.weight + [0, 1])


def test_modules_with_other_settings_do_not_pair_up():
    with pytest.raises(ValueError, match="settings"):
        wg.tree.map(wg.add, nn.Dense(2, wg.tanh, input_size=3), nn.Dense(2, input_size=3))


def test_an_ensemble_can_be_made_under_vmap_and_keeps_its_own_statistics():
    models = wg.vmap(lambda _: nn.Sequential(nn.Dense(2), nn.BatchNorm(momentum=1.0)).build(X))(wg.arange(4))
    wg.vmap(lambda model: model(X))(models)
    assert len(wg.unique_values(models[0].weight)) == 24
    assert_close(models[1].running_mean, X.mean(0) @ models[0].weight, 1e-5)


def test_a_state_dict_is_a_snapshot_and_loads_whole_or_not_at_all():
    model, other = built(), built(1)
    state, before = model.state_dict(), other.state_dict()
    model.scale.assign(7.0)
    for wrong, words in [
        (state | {"head.bias": wg.zeros(2)}, r"head.bias.*\(2,\).*\(1,\)"),
        (state | {"calls": wg.tensor(1.5)}, "calls.*float32.*int64"),
        (state | {"extra": 1}, "no use for extra"),
        ({}, "lacks body.0.weight"),
    ]:
        with pytest.raises(ValueError, match=words):
            other.load_state_dict(wrong)
        assert_same(other.state_dict(), before)
    assert other.load_state_dict({"scale": np.float64(5), "extra": 1}, strict=False).unexpected_keys == ["extra"]
    assert other.scale == 5
    for target in (other, Net()):
        target.load_state_dict(state)
        assert_close(target(X), built()(X))


def test_a_load_that_does_not_fit_an_unbuilt_layer_raises_at_each_call():
    model = Net()
    model.load_state_dict(built().state_dict())
    for _ in range(2):
        with pytest.raises(ValueError, match=r"Dense 'twice' at body.0.*weight.*\(3, 3\).*\(2, 3\)"):
            model(X[:, :2])


@pytest.mark.parametrize("dtype", [wg.float64, "bfloat16"])
def test_to_converts_in_place_and_layers_cast_their_input(dtype):
    model = built()
    weight, expected = model.head.weight, model.eval()(X)
    for converted in (model.to(dtype).to("cpu"), Net().to(dtype)):
        assert converted(X.astype(np.float16)).dtype == converted.head.weight.dtype == np.dtype(dtype)
    assert model.head.weight is weight
    assert (weight.trainable, model.calls.dtype) == (True, wg.int64)
    assert_close(model(X).astype(wg.float32), expected, 0.05)


def test_copies_are_independent_and_keep_what_is_shared_or_frozen():
    model = built()
    model.head.requires_grad_(False)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        other.scale.assign(9.0)
        assert other.body[0] is other.body[2]["again"]
        assert wg.tree.structure(other) == wg.tree.structure(model)
        assert (model.scale.item(), other.head.weight.trainable, len(other.parameters())) == (2, False, 7)


def test_a_module_prints_shapes_and_counts():
    model = nn.Sequential(nn.Dense(1000, name="wide"), nn.relu, nn.BatchNorm())
    assert "not built" in str(model)
    assert str(model.build(X)).splitlines() == [
        "Sequential",
        "  layers.0: Dense(1000, name='wide')  weight (3, 1000), bias (1000,)" + " " * 43 + "4,000",
        "  layers.2: BatchNorm                 "
        "weight (1000,), bias (1000,), running_mean (1000,), running_var (1000,)  4,000",
        "6,000 trainable, 2,000 of state",
    ]


def test_freezing_as_in_keras_is_refused_with_the_remedy():
    for module in (nn.Dense(1), nn.Sequential(nn.Dense(1, input_size=2))):
        with pytest.raises(AttributeError, match=r"requires_grad_\(False\)"):
            module.trainable = False


@eager_and_jit
@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.__imul__(0.5),
        lambda x: x.__setitem__(..., 0),
        lambda x: x.assign(1.0),
        lambda x: x.zero_(),
        lambda x: x.reshape(-1)[:1].assign_add(1),
        lambda x: wg.vmap(lambda row: row.zero_())(x[None]),
        lambda x: wg.grad(lambda x: x.zero_().sum())(x),
        lambda x: wg.cond(True, x.zero_, x.clone),
    ],
)
def test_a_write_to_a_value_of_a_state_dict_is_refused(wrap, write):
    model = nn.Dense(2, input_size=3)
    optimizer = wg.optim.Adam(model)
    optimizer.minimize(lambda: loss(model))
    for value in (model.state_dict()["weight"], optimizer.state_dict()["lr.0"], model.state_dict()["bias"].T):
        before = value.numpy()
        with pytest.raises(RuntimeError, match=r"assign.*load_state_dict"):
            wrap(write)(value)
        assert_same(value, before)


def test_copies_of_a_state_dict_s_values_are_writable():
    state = nn.Dense(2, input_size=3).state_dict()
    value = state["bias"]
    whole = [copy.deepcopy(state)["bias"], pickle.loads(pickle.dumps(state))["bias"]]
    for other in (value.clone(), value.detach(), copy.copy(value), value + 0, wg.tensor(value), *whole):
        other += 1
        assert (other.tolist(), value.tolist()) == ([1, 1], [0, 0])


@eager_and_jit
def test_hooks_outlive_freezing_and_converting_and_can_still_be_removed(wrap):
    model = nn.Dense(1, input_size=3)
    handle = model.bias.register_hook(lambda g: g * 10)
    model.requires_grad_(False).to(wg.float64)
    wrap(lambda: model.requires_grad_()(X).sum().backward())()
    assert (model.bias.grad.tolist(), model.bias.grad.dtype) == ([60], wg.float64)
    model.requires_grad_(False).zero_grad()
    handle.remove()
    model.requires_grad_()(X).sum().backward()
    assert model.bias.grad.tolist() == [6]


def test_a_result_from_before_a_freeze_still_reaches_its_leaf():
    x = wg.tensor(2.0, requires_grad=True)
    y = x * x
    x.requires_grad_(False).requires_grad_()
    y.backward()
    assert x.grad == 4


def test_a_conversion_that_fails_changes_nothing():
    model = nn.Sequential(nn.Dense(3, input_size=3), nn.Dense(1, input_size=3), nn.Dense(1))
    model[1].bias.assign(1e5)
    with pytest.raises(ValueError, match=r"layers\.1\.bias holds 100000.*float16"):
        model.to(wg.float16)
    assert {x.dtype for x in model.build(X).parameters()} == {wg.float32}


def test_a_view_of_a_weight_and_the_grad_of_a_frozen_one_follow_a_conversion():
    model = nn.Dense(2, input_size=3)
    model.turned = model.weight.T
    loss(model).backward()
    model.bias.requires_grad_(False)
    model.to(wg.float64).weight.assign(7.0)
    assert model.turned.dtype == model.bias.grad.dtype == wg.float64
    assert (model.turned == 7).all()


def test_loading_refuses_an_overflow_and_rounds_only_once():
    half, double = (nn.Dense(1, input_size=1, dtype=dtype) for dtype in (wg.float16, wg.float64))
    with pytest.raises(ValueError, match="bias holds 70000"):
        half.load_state_dict({"weight": [[2.0]], "bias": [7e4]})
    assert half.weight != 2
    half.load_state_dict({"weight": [[-np.inf]], "bias": [65504.0]})
    double.load_state_dict({"weight": [[1e300]], "bias": [0.1]})
    assert [x.item() for x in (*half.parameters(), *double.parameters())] == [-np.inf, 65504, 1e300, 0.1]


@pytest.mark.parametrize("make", [built, Net])
def test_a_tied_weight_loads_under_any_of_its_names_unless_they_disagree(make):
    model, state = make(), built(1).state_dict()
    model.also = model.scale
    renamed = {name.replace("body.0", "body.2.again").replace("scale", "also"): x for name, x in state.items()}
    with pytest.raises(ValueError, match=r"body\.0\.bias and body\.2\.again\.bias are one tied weight"):
        model.load_state_dict(state | {"body.2.again.bias": wg.ones(3)}, strict=False)
    assert model.load_state_dict(renamed) == model.load_state_dict(state | renamed) == ([], [])
    assert_same(model.build(X).state_dict(), state)


def test_a_weight_that_two_parts_of_a_checkpoint_share_takes_only_one_value(tmp_path):
    a, b = nn.Dense(1, input_size=3), nn.Dense(1, input_size=3)
    checkpoint = wg.Checkpoint(a=a, b=b)
    untied = checkpoint.save(tmp_path)
    b.weight = a.weight
    assert checkpoint.restore(checkpoint.save(tmp_path))
    with pytest.raises(ValueError, match="one tied weight"):
        checkpoint.restore(untied)


def test_an_assignment_that_would_hide_weights_from_training_raises():
    layer = wg.nn.Dense(1, input_size=1)
    for name, value in {"name": wg.nn.Dense(1), "training": [layer], "bias": 0.5}.items():
        with pytest.raises(TypeError, match="neither trained"):
            setattr(layer, name, value)
    assert wg.nn.Sequential(layer, abs, layer).modules()[1:] == [layer]
