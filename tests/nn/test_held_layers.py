"""Layers and Variables that a module holds through functions, helper objects and containers that are no trees."""

import copy
import dataclasses
import functools
import gc
import itertools
import logging
import pickle
import threading
import weakref
from collections import UserDict, deque
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close
from tests.support.inputs import normal
from tests.support.jit import eager_and_jit
from tests.support.paths import TESTS
from tests.support.processes import run_python
from wengert import nn, optim

X = normal(5, 3, dtype=np.float32)


def dense(units=2):
    return nn.Dense(units, input_size=3, bias=False)


class Helper:
    def __init__(self, layer):
        self.layer, self.itself, self.lock = layer, self, None

    def apply(self, x):
        return self.chosen(x)

    @property
    def chosen(self):
        return self.layer


class Slotted:
    __slots__ = ("layer",)

    def __init__(self, layer):
        self.layer = layer

    def __call__(self, x):
        return self.layer(x)


class Layers(list):
    pass


@dataclasses.dataclass(frozen=True)
class Derived:
    given: dataclasses.InitVar[object]

    def __post_init__(self, given):
        object.__setattr__(self, "layer", given)


def object_array(layer):
    array = np.empty((1, 1), object)
    array[0, 0] = layer
    return array


def with_rule(layer):
    f = wg.custom_jvp(lambda x: x)
    f.defjvp(lambda primals, tangents: (primals[0], tangents[0]))
    return lambda x: f(layer(x))


call = lambda held: held
# How to hold a layer, and how to get a function that applies it from the holder.
WAYS = {
    "partial": (functools.partial, call),
    "keyword of a partial": (lambda layer: functools.partial(nn.dense, weight=layer.weight), call),
    "argument of a partial": (lambda layer: functools.partial(Helper.apply, Helper(layer)), call),
    "closure": (lambda layer: lambda x: layer(x), call),
    "closure over a weight": (lambda layer: (lambda w: lambda x: x @ w)(layer.weight), call),
    "closure over a helper": (lambda layer: (lambda helper: lambda x: helper.apply(x))(Helper(layer)), call),
    "default": (lambda layer: lambda x, layer=layer: layer(x), call),
    "keyword default": (lambda layer: lambda x, *, layer=layer: layer(x), call),
    "method of the layer": (lambda layer: layer.forward, call),
    "method of a helper": (lambda layer: Helper(layer).apply, call),
    "helper": (Helper, lambda held: held.apply),
    "helper with slots": (Slotted, call),
    "jit": (lambda layer: wg.jit(lambda x: layer(x)), call),
    "vmap": (lambda layer: wg.vmap(functools.partial(layer)), call),
    "pmap": (lambda layer: wg.pmap(lambda x: layer(x)), call),
    "remat": (lambda layer: wg.remat(lambda x: layer(x)), call),
    "custom rule": (with_rule, call),
    "cached function": (lambda layer: functools.lru_cache(lambda: layer), lambda held: held()),
    "deque": (lambda layer: deque([layer], 4), lambda held: held[0]),
    "namespace": (lambda layer: SimpleNamespace(inner={"a": (layer,)}), lambda held: held.inner["a"][0]),
    "subclass of list": (lambda layer: Layers([layer]), lambda held: held[0]),
    "UserDict": (lambda layer: UserDict(a=layer), lambda held: held["a"]),
    "mapping proxy": (lambda layer: MappingProxyType({"a": layer}), lambda held: held["a"]),
    "object array": (object_array, lambda held: held[0, 0]),
    "key of a dict": (lambda layer: {layer: 1.0}, lambda held: next(iter(held))),
    "function as a key": (lambda layer: {functools.partial(layer): 1.0}, lambda held: next(iter(held))),
    "attribute of a dataclass": (Derived, lambda held: held.layer),
}


class Model(nn.Module):
    def __init__(self, way, layer):
        self.held, self.way = WAYS[way][0](layer), way

    def forward(self, x):
        return WAYS[self.way][1](self.held)(x)


def loss(model):
    return (model(X) ** 2).sum()


@pytest.mark.parametrize("way", WAYS)
def test_a_held_layer_is_trained_saved_mapped_and_copied(way):
    model, other = Model(way, layer := dense()), Model(way, dense())
    weight = layer.weight.numpy()
    expected = 2 * X.T @ X @ weight
    assert list(map(id, model.parameters())) == [id(layer.weight)]
    compiled = wg.jit(wg.grad(loss))
    compiled(other)
    for gradient in (wg.grad(loss), compiled):
        assert_close(gradient(model).parameters()[0], expected, 1e-4)
    other.load_state_dict(model.state_dict())
    total = wg.tree.map(wg.add, model, other)
    assert_close(total(X).numpy(), 2 * X @ weight, 1e-5)
    assert_close(wg.grad(loss)(total).parameters()[0].numpy(), 2 * expected, 1e-4)
    copied = copy.deepcopy(model)
    optim.SGD(model, lr=0.01).minimize(lambda: loss(model))
    assert_close(layer.weight.numpy(), weight - 0.01 * expected, 1e-5)
    assert_close(copied(X).numpy(), X @ weight, 1e-5)
    assert model.to(wg.float64).requires_grad_(False).parameters()[0] is layer.weight
    assert (layer.weight.dtype, layer.weight.trainable) == (wg.float64, False)


def test_a_mapped_module_is_freed_without_the_garbage_collector():
    model = Model("closure", dense())
    gc.disable()
    try:
        weight = weakref.ref(wg.tree.map(wg.negative, model).parameters()[0])
        assert weight() is None
    finally:
        gc.enable()


def test_modes_sizes_and_pickles_reach_a_held_layer():
    model = nn.Sequential(functools.partial(nn.Dense(2)), Helper(nn.Dropout(1.0)).apply)
    assert not model(X).any()
    assert model.eval()(X).all()
    assert list(model.state_dict()) == ["layers.0.func.weight", "layers.0.func.bias"]
    assert_close(pickle.loads(pickle.dumps(model))(X).numpy(), model(X).numpy())


def test_a_function_that_names_a_global_layer_holds_it_and_keeps_its_other_globals_live():
    source = """
        import wengert as wg
        layer, scale = wg.nn.Dense(1, input_size=1, bias=False, weight_init=wg.nn.initializers.ones), 2
        model = wg.nn.Sequential(lambda x: layer(x) * scale)
        gradient = wg.jit(wg.grad(lambda model: model(wg.ones(1)).sum()))
        tripled = wg.tree.map(lambda w: 3 * w, model)
        run = wg.jit(lambda: tripled(wg.ones(1)))
        for scale in (2, 5):
            print(*gradient(model).state_dict(), gradient(model).parameters()[0].item(), run().item())
    """
    assert run_python(source).split() == ["layers.0.layer.weight", "2.0", "6.0", "layers.0.layer.weight", "5.0", "15.0"]


def test_slots_and_class_attributes_of_a_module_are_found():
    @dataclasses.dataclass(slots=True, eq=False)
    class Both(nn.Module):
        own: nn.Module
        shared = dense()

        def forward(self, x):
            return self.own(x) + self.shared(x)

    model = Both(dense())
    gradient = wg.grad(lambda model: model(X).sum())(model)
    assert list(model.state_dict()) == ["own.weight", "shared.weight"]
    assert_close(wg.stack(wg.tree.leaves(gradient)), np.broadcast_to(X.sum(0)[:, None], (2, 3, 2)))
    assert copy.deepcopy(model).shared.weight is not Both.shared.weight


def test_a_weight_keeps_the_name_of_its_attribute_whatever_else_holds_it():
    model, layer = nn.Module(), dense()
    model.f, model.frozen, model.layer = functools.partial(layer), {layer}, layer
    assert list(model.state_dict()) == ["layer.weight"]
    mapped = wg.tree.map(wg.negative, model)
    assert mapped.frozen == {mapped.layer} == {mapped.f.func} != {layer}


@pytest.mark.parametrize("hold", [lambda x: {x}, lambda x: frozenset([(1, x)]), lambda x: itertools.cycle([x])])
def test_a_layer_that_has_no_name_is_refused(hold):
    model = nn.Module()
    model.held = hold(dense())
    with pytest.raises(TypeError, match=r"held is a \w+.*keep it in an attribute"):
        model.state_dict()


def test_a_holder_that_cannot_be_copied_is_refused_where_the_gradient_would_be_zero():
    model = nn.Sequential(dense())
    model.turns = itertools.cycle(model.layers)
    assert len(model.parameters()) == 1
    with pytest.raises(TypeError, match="turns is a cycle"):
        wg.grad(lambda model: next(model.turns)(X).sum())(model)


@pytest.mark.parametrize("base", [nn.Module, object])
def test_a_submodule_that_closes_over_its_parent_holds_only_the_weights_that_it_reads(base):
    class Pair(base):
        def __init__(self):
            self.scale, self.critic = wg.Variable(2.0), dense()
            self.body = nn.Sequential(dense(), lambda x: self.scaled(x))

        def scaled(self, x):
            return x * self.scale

    pair = Pair()
    for part in (pair.body, pair.body[:2], wg.tree.map(wg.positive, pair.body)):
        assert list(part.state_dict()) == ["layers.0.weight", "layers.1.self.scale"]
    expected = (X @ pair.body[0].weight.numpy()).sum()
    assert_close(wg.grad(lambda body: body(X).sum())(pair.body).parameters()[1].numpy(), expected, 1e-5)
    optimizer = optim.SGD([{"params": pair.body}, {"params": pair.scale, "lr": 0}], lr=1.0)
    optimizer.minimize(lambda: pair.body(X).sum())
    assert pair.scale == 2


def test_what_a_model_only_refers_to_stays_outside():
    model, teacher = nn.Sequential(dense()), dense()
    model.teacher, model.log, model.lock = weakref.ref(teacher), logging.getLogger(), threading.Lock()
    model.also, model.optimizer = weakref.proxy(teacher), optim.Adam([model, teacher])
    model.batches = (model.training for _ in range(3))
    model.fresh = nn.Dense(2, weight_init=lambda key, shape, dtype: teacher.weight)
    model.fresh.requires_grad_(False).build(X)
    assert list(model.state_dict()) == ["layers.0.weight", "fresh.weight", "fresh.bias"]
    assert len(wg.tree.leaves(wg.grad(loss)(model))) == 3
    assert teacher.weight.trainable


@eager_and_jit
def test_a_helper_is_shared_in_a_new_module_as_it_was_and_its_settings_stay_live(wrap):
    model = nn.Module()
    model.helper = helper = Helper(dense())
    model.f, helper.factor = (lambda x: helper.apply(x) * helper.factor), 1
    for other in (wg.tree.map(wg.positive, model), copy.deepcopy(model)):
        other.helper.factor = 0
        assert other.helper.itself is other.helper
        assert not other.f(X).any()
    run = wrap(lambda model: model.f(X))
    for helper.factor in (1, 3):
        assert_close(run(model).numpy(), helper.factor * X @ helper.layer.weight.numpy(), 1e-5)


def test_a_checkpoint_from_before_held_layers_were_saved_still_restores(tmp_path):
    layer = functools.partial(nn.Dense, 1, input_size=1, bias=False)
    old, new = nn.Sequential(layer(), nn.relu), nn.Sequential(layer(), functools.partial(layer()))
    with pytest.warns(UserWarning, match="layers.1.func.weight"):
        wg.Checkpoint(model=new).restore(TESTS / "format_1" / "without-held-layers.safetensors")
    assert_close(new[0].weight, [[1]])
    with pytest.raises(ValueError, match=r"lacks layers\.1\.func\.weight"):
        wg.Checkpoint(model=new).restore(wg.Checkpoint(model=old).save(tmp_path))
    with pytest.raises(ValueError, match=r"lacks layers\.1\.func\.weight"):
        new.load_state_dict(old.state_dict())


@pytest.mark.parametrize(("refer", "follow"), [(weakref.ref, lambda x: x()), (weakref.proxy, call)])
def test_a_weak_reference_to_a_part_follows_that_part_into_a_new_module(refer, follow):
    model = nn.Sequential(dense())
    model.again = refer(model[0])
    gradient = wg.grad(lambda model: follow(model.again)(X).sum())(model)
    assert_close(gradient[0].weight.numpy(), np.broadcast_to(X.sum(0)[:, None], (3, 2)))
    other = copy.deepcopy(model)
    assert follow(other.again).weight is other[0].weight


@pytest.mark.parametrize("way", ["closure", "helper"])
def test_a_trace_keeps_no_model_alive_that_was_its_argument(way):
    compiled, model = wg.jit(wg.grad(loss)), Model(way, dense())
    compiled(model)
    weight = weakref.ref(model.parameters()[0])
    del model
    gc.collect()
    assert weight() is None


class Player(nn.Module):
    """Reads a setting of the object that owns it."""

    def __init__(self, context):
        self.layer, self.context = dense(3), context

    def forward(self, x):
        return self.layer(x) * self.context.scale


class KeyedPlayer(Player):
    def forward(self, x):
        return self.layer(x) * self.context["scale"]


class Trainer:
    def __call__(self):
        return self.second(self.first(X))


@dataclasses.dataclass
class Settings:
    scale: float = 1.0
    first: object = None
    second: object = None


def players(kind, second=None):
    context = kind()
    items, player = (context, KeyedPlayer) if kind is dict else (vars(context), Player)
    items.update(scale=1.0, first=player(context), second=second or player(context))
    return items


@pytest.mark.parametrize("kind", [Trainer, SimpleNamespace, Settings, dict])
def test_models_that_share_their_owner_stay_apart(kind):
    items = players(kind)
    first, second = items["first"], items["second"]
    before = second.layer.weight.numpy()
    optim.SGD(first.parameters(), lr=1.0).minimize(lambda: second(first(X)).sum())
    assert_close(second.layer.weight.numpy(), before)
    second.requires_grad_(False).eval()
    assert first.layer.weight.trainable
    assert first.training
    for model in (first, wg.tree.map(wg.positive, first), copy.deepcopy(first), wg.grad(loss)(first)):
        assert list(model.state_dict()) == ["layer.weight"]


@eager_and_jit
@pytest.mark.parametrize("kind", [Trainer, SimpleNamespace])
def test_a_mapped_model_keeps_its_owner_whose_other_models_need_no_reference_back(kind, wrap):
    items = players(kind, second=dense())
    step = wrap(lambda model: wg.tree.map(lambda w, g: w - 0.01 * g, model, wg.grad(loss)(model)))
    weight = items["first"].layer.weight.numpy()
    for items["scale"] in (1.0, 2.0, 0.5):
        items["first"] = step(items["first"])
        weight = weight - 0.02 * items["scale"] ** 2 * X.T @ X @ weight
    assert_close(wg.tree.leaves(items["first"])[0].numpy(), weight, 1e-5)
    assert vars(items["first"].context) is items
    assert list(items["first"].state_dict()) == ["layer.weight"]


class Average:
    def __init__(self, model):
        self.shadow, self.model = copy.deepcopy(model), model

    def report(self):
        return self.shadow(X) - self.model(X)


@pytest.mark.parametrize("hold", [call, lambda x: [x], lambda x: x.report, lambda x: SimpleNamespace(inner=x)])
def test_a_callback_s_copy_of_the_model_adds_no_weights_to_the_model(hold):
    model = nn.Sequential(dense())
    model.callback = hold(Average(model))
    assert list(model.state_dict()) == ["layers.0.weight"]
    assert len(wg.tree.leaves(wg.grad(loss)(model))) == 1


def test_a_block_that_knows_the_trainer_of_the_whole_model_takes_nothing_from_it():
    trainer = Trainer()
    trainer.scale, trainer.first, trainer.second = 1.0, nn.Sequential(Player(trainer)), dense()
    assert list(trainer.first.state_dict()) == ["layers.0.layer.weight"]
    assert list(trainer.first[0].state_dict()) == ["layer.weight"]


def test_blocks_that_share_a_namespace_belong_to_the_model_that_runs_them():
    class Whole(nn.Module):
        def __init__(self):
            self.blocks = players(SimpleNamespace)["first"].context

        def forward(self, x):
            return self.blocks.second(self.blocks.first(x))

    model = Whole()
    a, b = (x.numpy() for x in model.parameters())
    assert list(model.state_dict()) == ["blocks.first.layer.weight", "blocks.second.layer.weight"]
    assert_close(wg.grad(loss)(model).blocks.first.layer.weight.numpy(), 2 * X.T @ X @ a @ b @ b.T, 1e-4)


def test_a_layer_that_forward_reaches_in_an_object_that_holds_the_model_is_ambiguous():
    class Adapter:
        def __init__(self, model):
            self.model, self.layer = model, dense(3)

        def __call__(self, x):
            return self.model.head(self.layer(x))

    class Adapted(nn.Module):
        def __init__(self):
            self.head, self.adapter = dense(), Adapter(self)

        def forward(self, x):
            return self.adapter(x)

    model = Adapted()
    with pytest.raises(TypeError, match=r"adapter\.layer lies in.*attribute of the module.*weakref\.proxy"):
        model.state_dict()
    model.layer = model.adapter.layer
    a, b = model.layer.weight.numpy(), model.head.weight.numpy()
    gradient = wg.grad(loss)(model)
    assert_close(gradient.layer.weight.numpy(), 2 * X.T @ X @ a @ b @ b.T, 1e-4)
    assert_close(gradient.head.weight.numpy(), 2 * a.T @ X.T @ X @ a @ b, 1e-4)


def test_a_global_model_that_only_a_callback_names_is_not_a_submodule():
    source = """
        import wengert as wg
        model, critic = wg.nn.Sequential(wg.nn.Dense(1, input_size=1, bias=False)), wg.nn.Dense(1, input_size=1)
        class Logger:
            def report(self):
                return critic(model(wg.ones(1)))
        model.score, model.report = lambda x: critic(x), Logger().report
        print(*model.state_dict(), len(wg.tree.leaves(wg.grad(lambda model: model(wg.ones(1)).sum())(model))))
    """
    assert run_python(source).split() == ["layers.0.weight", "1"]


def test_a_teacher_in_the_settings_and_a_callback_s_copy_of_the_model_stay_outside():
    model = Player(SimpleNamespace(scale=1.0, teacher=dense()))
    model.callback = SimpleNamespace()
    model.callback.best = copy.deepcopy(model)
    assert list(model.state_dict()) == ["layer.weight"]
    assert wg.tree.map(wg.positive, model).context is model.context
    model.context.scale = wg.Variable(1.0)
    assert "context.scale" in model.state_dict()
