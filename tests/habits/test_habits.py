"""A name or a call from another library raises an error that says what to write, and disturbs nothing else."""

import abc
import copy
import dataclasses
import functools
import inspect
import pickle
import pydoc
import re

import numpy as np
import pytest

import wengert as wg
from tests.support.porting_tables import generated_files
from tests.support.processes import run_python
from wengert import nn, optim
from wengert.habits.table import LIBRARIES, habits, rows

INSTANCES = {
    "Tensor": lambda: [wg.ones(2), wg.Variable(1.0)],
    "Module": lambda: [nn.Module(), nn.Sequential(), nn.Dense(1)],
    "Optimizer": lambda: [optim.Adam(wg.Variable(1.0))],
    "Dataset": lambda: [wg.data.Dataset.from_tensor_slices([1]), wg.data.Dataset],
    "Compiled": lambda: [wg.jit(abs)],
}


def resolve(dotted_name):
    return functools.reduce(getattr, dotted_name.split(".")[1:], wg)


def owners(habit):
    return INSTANCES[habit.owner]() if habit.owner in INSTANCES else [resolve(habit.owner)]


def we_have(habit):
    return all(habit.name in getattr(x, "__all__", dir(x)) for x in owners(habit))


# The table


def test_the_porting_pages_and_the_list_of_attributes_match_the_table():
    stale = [path.name for path, text in generated_files().items() if path.read_text("utf-8") != text]
    assert stale == [], "run `python -m tests.support.porting_tables`"


def test_every_name_in_the_advice_exists():
    advice = " ".join(habit.advice for habit in habits())
    for name in set(re.findall(r"\bwg(?:\.\w+)+", advice)):
        resolve(name)
    assert [name for name in re.findall(r"\bwengert\.numpy\.(\w+)", advice) if not hasattr(np, name)] == []
    receivers = {"x": wg.ones(2), "model": nn.Sequential(), "dataset": wg.data.Dataset}
    receivers["optimizer"] = optim.Adam(wg.Variable(1.0))
    members = set(re.findall(rf"(?<![\w.])({'|'.join(receivers)})\.(\w+)", advice))
    assert [(x, name) for x, name in members if not hasattr(receivers[x], name)] == []


def test_the_table_calls_no_name_foreign_that_we_have():
    assert [habit.spelling for habit in habits() if habit.kind == "name" and we_have(habit)] == []


def test_we_have_each_name_that_the_table_says_is_used_differently():
    calls = [habit for habit in habits() if habit.kind == "call" and habit.name not in ("ops", "export")]
    assert [habit.spelling for habit in calls if not we_have(habit)] == []


def test_few_spellings_appear_only_in_the_manual():
    spellings = {x.removeprefix("~") for library in LIBRARIES for row in rows(library) for x in row.spellings}
    assert spellings - {habit.spelling for habit in habits()} == {'padding="causal"', "orbax.checkpoint"}


def test_every_foreign_name_raises_its_advice():
    for habit in habits():
        for owner in owners(habit) if habit.kind == "name" else []:
            if not inspect.ismodule(vars(owner).get(habit.name) if inspect.ismodule(owner) else None):
                with pytest.raises(AttributeError, match=re.escape(habit.advice)):
                    getattr(owner, habit.name)


# Messages


class WithCall(nn.Module):
    def call(self, x):
        return x


GUESSES = {
    "wg.cat": "PyTorch's `torch.cat`, write `wg.concat`",
    "wg.gather": "(?s)PyTorch.*take_along_axis.*TensorFlow.*wg.take",
    "wg.unsqueeze": "expand_dims",
    "wg.softmax": "wg.nn.softmax",
    "wg.Linear": "wg.nn.Dense",
    "wg.cumsum": "(?s)cumulative_sum.*wengert.numpy",
    "wg.geomspace": "import wengert.numpy as np",
    "wg.busday_count": "NumPy's own|wengert.numpy",
    "wg.lispace": "did you mean `wg.linspace`",
    "wg.nothing_like_it": "'nothing_like_it'$",
    "wg.utils.data": "wg.data.Dataset",
    "wg.Checkpoint and wg.checkpoint(abs)": "wg.remat",
    "nn.Relu": "did you mean `wg.nn.relu`",
    "wg.linalg.cond": "^(?s:(?!wg.cond).)*numpy",
    "exec('from wengert.nn import Linear')": "cannot import name 'Linear'.*wg.nn.Dense",
    "exec('from wengert import cat')": "wg.concat",
    "x.sum(dim=0, keepdim=True)": "(?s)`axis=`.*`keepdims=`",
    "x.var(unbiased=False)": "`correction=`",
    "x.squeeze(dim=0)": "`axis=`",
    "x.flatten(1, 2)": "reshape",
    "x.to(dtype=wg.float32)": "astype",
    "x.to(wg.float32)": r"x.astype\(wg.float32\)",
    "x.to(wg.device('cpu'))": '`with` block.*"cpu"',
    "setattr(x, 'shape', (2, 1))": r"x.reshape\(\(2, 1\)\)",
    "wg.concat([x, x], dim=0)": "write `axis=`$",
    "wg.permute_dims(x, dims=(0,))": "write `axes=`$",
    "wg.std(x, ddof=1)": "`correction=`",
    "wg.sum(x, nonsense=1)": r"the signature is `sum\(x, /, axis=None",
    "wg.zeros(2, 3)": r"zeros\(\(2, 3\)\)",
    "wg.ones(2, 3, 4)": r"wg.ones\(\(2, 3\)\)",
    "wg.Tensor([1])": "wg.tensor",
    "wg.random.normal((2, 3))": "next_key",
    "wg.random.normal(size=3)": "(?s)`shape=`.*next_key",
    "wg.random.randint(0, 5, (3,))": "next_key",
    "wg.vmap(abs, in_dims=0)": "`in_axes=`",
    "wg.scan(abs, 0, x, unroll=2)": "leave it out",
    "nn.softmax(x, dim=0)": "`axis=`",
    "nn.Dense(784, 10)": r"Dense\(10\)",
    "nn.Dense(in_features=3, out_features=4)": "(?s)`input_size=`.*`units=`",
    "nn.Conv2D(3, 16, 3)": r"Conv2D\(16, 3\)",
    "nn.Conv2D(3, 16, kernel_size=5)": r"Conv2D\(16, 5\)",
    "nn.Conv2D(16, 3, padding_mode='reflect')": "wg.pad",
    "nn.LSTM(10, 20)": r"LSTM\(20\)",
    "nn.Dropout(p=0.1)": "write `rate=`$",
    "nn.Flatten(input_shape=(2, 2))": "leave it out",
    "nn.Sequential(nn.Dropout())(x, training=True)": r"`training=`, call `model.train\(\)`",
    "WithCall()(x)": "rename its method `call` to `forward`",
    "nn.Module()(x)": "define `forward",
    "optim.Adam(0.1)": r"Adam\(model, lr=0.1\)",
    "optim.Adam(learning_rate=0.1)": r"(?s)`lr=`.*Adam\(model, lr=r\)",
    "type('Images', (wg.data.Dataset,), {})()": "from_generator",
}


@pytest.mark.parametrize("guess", GUESSES)
def test_the_error_says_what_to_write(guess):
    with pytest.raises((AttributeError, TypeError, ValueError, ImportError), match=GUESSES[guess]):
        eval(guess, globals(), {"x": wg.ones(2)})


def test_an_error_from_inside_a_function_is_left_as_it_is():
    class Broken(nn.Module):
        def forward(self, x, fail):
            return fail(x)

    with pytest.raises(TypeError, match=r"has no len\(\)$"):
        Broken()(1, fail=len)
    with pytest.raises(AttributeError, match=r"'nothing'$"):
        Broken()(1, lambda x: x.nothing)


def test_an_error_keeps_its_advice_in_a_pickle():
    with pytest.raises(AttributeError) as caught:
        _ = wg.cat
    assert "wg.concat" in pickle.loads(pickle.dumps(caught.value)).args[0]


# What must not change


@pytest.mark.parametrize(("owner", "name"), [("Tensor", "numel"), ("Module", "named_buffers"), ("Dataset", "unbatch")])
def test_introspection_does_not_see_foreign_attributes(owner, name):
    instance = INSTANCES[owner]()[0]
    for x in (instance, type(instance)):
        assert not hasattr(x, name)
        assert name not in dir(x)
        assert inspect.getattr_static(x, name, None) is None
    assert name not in dict(inspect.getmembers(type(instance)))
    assert name not in pydoc.render_doc(type(instance))
    assert type(type(instance)) is type


class Mixin:
    def fit(self):
        return "fitted"

    @property
    def summary(self):
        return self.missing


@dataclasses.dataclass
class Model(nn.Module, Mixin, abc.ABC):
    weights: list

    def predict(self):
        return "predicted"


def test_a_module_s_own_attributes_have_precedence():
    model = Model([wg.Variable(1.0)])
    model.kernel = wg.Variable(2.0)
    for x in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert (x.fit(), x.predict(), x.kernel.item(), len(x.parameters())) == ("fitted", "predicted", 2.0, 2)
    assert Model.fit is Mixin.fit
    with pytest.raises(AttributeError, match="'missing'"):
        _ = model.summary


def test_working_code_and_hasattr_do_not_load_the_table():
    source = """
        import sys, wengert as wg
        assert "wengert.utils.habit_hooks" not in sys.modules
        try:
            wg.numpy
        except AttributeError as error:
            numpy_error = error
        from wengert import data, numpy, optim
        optim.SGD(wg.nn.Dense(2).build(wg.ones(3).sum(keepdims=True))).zero_grad()
        assert not hasattr(wg, "cat") and not hasattr(wg.ones(1), "view") and not hasattr(wg.nn, "Linear")
        assert "wengert.habits" not in sys.modules
        assert "import wengert.numpy" in str(numpy_error)
    """
    run_python(source)
