"""Every public function is called with one argument at a time replaced by an unexpected value."""

import dis
import inspect
import traceback
import warnings
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import wengert as wg
from tests.support.heavy import sample_cases
from tests.support.public_api import public_members, public_objects
from wengert import nn, optim
from wengert.data import Dataset

SQUARE = lambda: wg.tensor([[2.0, 0.5, 0.1], [0.5, 3.0, 0.2], [0.1, 0.2, 4.0]]) / 5
ones = lambda *shape: lambda: wg.ones(shape)
ints = lambda *values: lambda: wg.tensor(values)
constant = lambda value: lambda: value
variable = lambda: wg.Variable([1.0, 2.0])
total = lambda *xs: wg.sum(xs[0])

UNEXPECTED = {
    "None": constant(None),
    "text": constant("text"),
    "object": object,
    "function": constant(total),
    "dict": lambda: {"a": 1},
    "empty list": list,
    "mixed list": lambda: [1, "a"],
    "ragged": lambda: [[1], [1, 2]],
    "0": constant(0),
    "-7": constant(-7),
    "7": constant(7),
    "2**60": constant(2**60),
    "2**70": constant(2**70),
    "1.5": constant(1.5),
    "nan": constant(np.nan),
    "1j": constant(1j),
    "(0, 0)": constant((0, 0)),
    "(-1, 7)": constant((-1, 7)),
    "no axes": ones(),
    "one axis": ones(3),
    "five axes": ones(1, 2, 1, 2, 1),
    "empty": ones(0),
    "no rows": ones(0, 3),
    "no columns": ones(3, 0),
    "bools": lambda: SQUARE() > 0.2,
    "integers": lambda: wg.ones((3, 3), wg.int8),
    "complex": lambda: SQUARE() * 1j,
    "float16": lambda: SQUARE().astype(wg.float16),
    "strings": lambda: np.array(["a"]),
}

# Functions that make a valid argument for a required parameter, by its name. Other parameters get a matrix.
VALID_BY_PARAMETER = {
    **dict.fromkeys(["f", "true_fun", "false_fun", "hook", "predicate"], constant(total)),
    **dict.fromkeys(["shape", "repetitions"], constant((3, 3))),
    **dict.fromkeys(["n", "k", "num", "n_rows", "count", "size", "units", "filters", "steps", "seed"], constant(3)),
    **dict.fromkeys(
        ["kernel_size", "groups", "heads", "shift", "repeats", "pad_width", "batch_size", "stop"], constant(1)
    ),
    **dict.fromkeys(["start", "end", "peak", "factor", "max_norm", "fill_value", "q", "value", "scale"], constant(0.5)),
    **dict.fromkeys(["dtype", "type", "from_", "to"], constant(wg.float32)),
    **dict.fromkeys(["indices", "labels", "segment_ids"], ints(0, 2, 1)),
    **dict.fromkeys(["params", "parameters", "gradients"], lambda: [variable()]),
    "arrays": lambda: [SQUARE(), SQUARE()],
    "key": lambda: wg.random.key(0),
    "axes": constant((1, 0)),
    "axis_name": constant("i"),
    "device": constant("cpu"),
}
BITS = {"x": ints(1, 2), "x1": ints(1, 2), "x2": ints(1, 2)}
VECTORS = dict.fromkeys(["x", "x1", "x2", "a", "v", "xp", "fp"], lambda: wg.arange(3.0))
LINE, IMAGE = {"x": ones(1, 3, 3), "weight": ones(1, 3, 3)}, {"x": ones(1, 3, 3, 3), "weight": ones(1, 1, 3, 3)}
recurrent_cell_arguments = lambda gates, state: {
    "state": state,
    "input_weight": ones(3, gates),
    "hidden_weight": ones(3, gates),
}
TAPE_METHODS = [("gradient", "sources"), ("jacobian", "sources"), ("batch_jacobian", "source")]
RESTORABLE = ["nn.Module", "optim.Optimizer", "optim.LBFGS", "data.Dataset"]
VALID_BY_FUNCTION = {
    **{name: BITS for name, _ in public_objects() if name.startswith("bitwise")},
    **dict.fromkeys(
        ["convolve", "interp", "searchsorted", "linalg.outer", "cumulative_sum", "cumulative_prod"], VECTORS
    ),
    **dict.fromkeys(["nn.conv1d", "nn.conv_transpose1d", "nn.max_pool1d", "nn.avg_pool1d"], LINE),
    **dict.fromkeys(["nn.conv2d", "nn.conv_transpose2d", "nn.max_pool2d", "nn.avg_pool2d"], IMAGE),
    "all_to_all": {"split_axis": constant(0), "concat_axis": constant(0)},
    "ppermute": {"perm": constant([(0, 1)])},
    "broadcast_arrays": {"arrays": SQUARE},
    "broadcast_shapes": {"shapes": constant((3,))},
    "callback": {"f": constant(np.sin)},
    "cond": {"pred": constant(True)},
    "switch": {"index": constant(0), "branches": constant([total])},
    "scan": {"f": constant(lambda c, x: (c, x)), "xs": SQUARE},
    "fori_loop": {"lower": constant(0), "upper": constant(2), "body_fun": constant(lambda i, x: x)},
    "while_loop": {"cond_fun": constant(lambda x: False), "body_fun": constant(lambda x: x)},
    "root": {"f": constant(lambda x: x), "solver": constant(lambda f, x: x - f(x))},
    "jit": {"f": constant(total)},
    "jvp": {"primals": lambda: (SQUARE(),), "tangents": lambda: (SQUARE(),)},
    "gradients": {"y": lambda: variable().sum(), "xs": variable},
    "dynamic_slice": {"start_indices": constant((0, 1)), "slice_sizes": constant((1, 1))},
    "dynamic_update_slice": {"start_indices": constant((0, 0))},
    "einsum": {"subscripts": constant("ij->j")},
    "isdtype": {"kind": constant("bool")},
    "moveaxis": {"source": constant(0), "destination": constant(1)},
    "split": {"indices_or_sections": constant(3)},
    "take": {"axis": constant(0)},
    "take_along_axis": {"indices": lambda: wg.zeros((3, 1), int)},
    "nn.batch_norm": {"running_mean": ones(3), "running_var": ones(3)},
    "nn.gru_cell": recurrent_cell_arguments(9, SQUARE),
    "nn.lstm_cell": recurrent_cell_arguments(12, lambda: (SQUARE(), SQUARE())),
    "nn.one_hot": {"num_classes": constant(3)},
    "nn.scaled_dot_product_attention": {"key": SQUARE, "value": SQUARE},
    "nn.Sequential": {"layers": nn.Flatten},
    "nn.initializers.variance_scaling": {"mode": constant("fan_in"), "distribution": constant("uniform")},
    "optim.piecewise_constant": {"boundaries": constant([1]), "values": constant([1.0, 2.0])},
    "random.fold_in": {"data": constant(1)},
    "random.randint": {"minval": constant(0), "maxval": constant(3)},
    "random.truncated_normal": {"lower": constant(0), "upper": constant(3)},
    "tree.unflatten": {"structure": lambda: wg.tree.structure([1]), "leaves": constant([1])},
    "tree.register": {"cls": lambda: type("New", (), {}), "flatten": constant(total), "unflatten": constant(total)},
    "debug.check_grads": {"args": constant((1.0,))},
    "debug.explain_gradient": {"loss_fn": constant(lambda: 1.0)},
    "debug.print": {"template": constant("{}")},
    "save": {"path": constant("saved")},
    "load": {"path": lambda: wg.save(1, "saved") or "saved"},
    "latest_checkpoint": {"folder": constant(".")},
    "Checkpoint.save": {"folder": constant(".")},
    "Checkpoint.restore": {"path": constant(None)},
    **{f"GradientTape.{name}": {"target": lambda: TAPED[1], source: lambda: TAPED[0]} for name, source in TAPE_METHODS},
    "iinfo": {"type": constant(wg.int8)},
    "optim.LBFGS": {"params": lambda: WEIGHT.assign(1)},
    **{f"{x}.load_state_dict": {"state": lambda x=x: INSTANCES[x]().state_dict()} for x in RESTORABLE},
    "special.multigammaln": {"d": constant(2)},
    "Tensor.compress": {"condition": constant([True, False])},
    "Tensor.choose": {"self": ints(0, 1), "choices": constant([[1, 2], [3, 4]])},
    "Tensor.partition": {"kth": constant(1)},
    "Tensor.argpartition": {"kth": constant(1)},
    "Tensor.searchsorted": {"self": lambda: wg.arange(3.0)},
    "Tensor.swapaxes": {"axis1": constant(0), "axis2": constant(1)},
    "Tensor.item": {"self": ones()},
    "Tensor.backward": {"self": lambda: variable().sum()},
    "Tensor.register_hook": {"self": variable},
    "Tensor.retain_grad": {"self": variable},
    "Tensor.__getitem__": {"index": constant(0)},
    "Tensor.__setitem__": {"index": constant(0)},
    "nn.Module.to": {"target": constant("cpu")},
    "optim.Optimizer.apply_gradients": {"pairs": list},
    "optim.Optimizer.minimize": {"f": constant(lambda: WEIGHT.sum())},
    "optim.LBFGS.minimize": {"f": constant(lambda: (WEIGHT**2).sum())},
    "data.Dataset.from_generator": {"generate": constant(lambda: iter([1]))},
    "data.Dataset.from_text_lines": {"paths": lambda: Path("a.csv").write_text("a\n1\n") and "a.csv"},
    "data.Dataset.from_csv": {"paths": lambda: Path("a.csv").write_text("a\n1\n") and "a.csv"},
    "data.Dataset.shard": {"num_shards": constant(2), "index": constant(0)},
    "data.Dataset.repeat": {"count": constant(2)},
}
WEIGHT = variable()
TAPED = []


def tape():
    with wg.GradientTape() as tape:
        TAPED[:] = (x := wg.Variable(SQUARE())), x * x
    return tape


INSTANCES = {
    "Tensor": SQUARE,
    "GradientTape": tape,
    "Checkpoint": lambda: wg.Checkpoint(x=variable()),
    "nn.Module": lambda: nn.Dense(1, input_size=3),
    "optim.Optimizer": lambda: optim.Adam(WEIGHT.assign(1)),
    "optim.LBFGS": lambda: optim.LBFGS(WEIGHT.assign(1)),
    "data.Dataset": lambda: Dataset.from_tensor_slices(SQUARE()),
}
OPERATORS = ("__getitem__", "__setitem__", "__contains__", "__pow__", "__iadd__", "__matmul__", "__round__")
# These are not called here. Downloads, ranks and devices have tests of their own.
LEFT_OUT = {
    "Tensor",
    "data.Dataset",
    "optim.Optimizer",
    "distributed.World",
    "distributed.init",
    "data.get_file",
    "devices",
    "set_default_dtype",  # A valid dtype would change the default for all later tests.
}
LEFT_OUT |= {"GradientTape.stop_recording", "optim.LBFGS.step", "optim.LBFGS.apply_gradients"}
# Parameters that are passed on to the user's code unchecked, or that can make a loop endless.
UNCHECKED = {("callback", "args"), ("nn.Module.build", "kwargs"), ("while_loop", "cond_fun"), ("fori_loop", "upper")}
UNCHECKED |= {("Tensor.put", "values")}  # As in NumPy, complex values give a warning.
PUBLIC = dict(public_objects())
CALLABLE = {name: f for name, f in PUBLIC.items() if callable(f) and name not in LEFT_OUT} | {
    f"{owner}.{name}": f
    for owner in INSTANCES
    for name, f in public_members(PUBLIC[owner])
    if callable(f)
    and name != "forward"
    and f"{owner}.{name}" not in LEFT_OUT
    and (name[0] != "_" or (owner == "Tensor" and name in OPERATORS))
}


def use_result(name, result):
    """Run a lazy result, such as a layer or a data set, so that its deferred checks happen."""
    if isinstance(result, Dataset):
        list(islice(result, 3))
    elif isinstance(result, optim.LBFGS):
        result.minimize(lambda: WEIGHT.sum())
    elif isinstance(result, optim.Optimizer):
        result.step([wg.ones(2)])
    elif name.startswith("nn.initializers") and callable(result):
        result(wg.random.key(0), (3, 3))
    elif name.startswith("optim") and callable(result):
        result(wg.tensor(1))
    elif isinstance(result, nn.Module) and type(result) is not nn.Module:
        result(wg.zeros((1, 3, 3, 3)[: 4 if "2D" in name else 3], int if name == "nn.Embedding" else None))
    elif hasattr(result, "__enter__") and not isinstance(result, Path):
        with result:
            wg.ones(1)
    elif callable(result) and not name.startswith(("custom", "nn.", "tree.", "stop_")) and "_loop" not in name:
        result(SQUARE())


def call(name, changed=None, odd=None):
    """Call a public function with valid arguments, except that the parameter `changed` gets `odd()`."""
    f, args, kwargs, valid = CALLABLE[name], [], {}, VALID_BY_FUNCTION.get(name, {})
    for x in inspect.signature(f).parameters.values():
        usual = INSTANCES.get(name.rpartition(".")[0]) if x.name == "self" else VALID_BY_PARAMETER.get(x.name, SQUARE)
        make = odd if x.name == changed else valid.get(x.name, usual if x.default is x.empty else constant(x.default))
        if x.kind is x.KEYWORD_ONLY or (x.kind is x.VAR_KEYWORD and x.name == changed):
            kwargs[x.name] = make()
        elif x.kind is not x.VAR_KEYWORD:
            args.append(make())
    if "axis_name" in inspect.signature(f).parameters and name not in ("vmap", "pmap"):
        return wg.vmap(lambda _: f(*args, **kwargs), axis_name="i")(wg.ones(3))
    return use_result(name, f(*args, **kwargs))


def is_deliberate(error):
    """Return whether the error comes from a `raise` in wengert, from this file, or from the operating system."""
    *_, (frame, _) = traceback.walk_tb(last := error.__traceback__)
    while last.tb_next:
        last = last.tb_next
    is_raise = dis.opname[frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    is_ours = frame.f_globals["__name__"].startswith("wengert") and is_raise and not isinstance(error, AssertionError)
    return is_ours or frame.f_code.co_filename == __file__ or isinstance(error, OSError)


@pytest.mark.parametrize("name", sample_cases(CALLABLE, every=7))
def test_a_bad_argument_gives_a_result_or_a_deliberate_error(name, monkeypatch, tmp_path):
    monkeypatch.setenv("WENGERT_TRACEBACK", "full")
    monkeypatch.chdir(tmp_path)
    call(name)
    faults = {}
    for parameter in inspect.signature(CALLABLE[name]).parameters.keys() - {
        "self",
        *[x for f, x in UNCHECKED if f == name],
    }:
        for label, odd in UNEXPECTED.items():
            try:
                with warnings.catch_warnings(action="error"):
                    call(name, parameter, odd)
            except Exception as error:
                if not is_deliberate(error):
                    where = [x for x in traceback.extract_tb(error.__traceback__) if "wengert" in x.filename][-1:]
                    location = "".join(f"{Path(x.filename).name}:{x.lineno}" for x in where)
                    faults.setdefault(f"{parameter} at {location}", {})[label] = repr(error)
    assert not faults, "\n".join(f"{key}: {list(found)} {next(iter(found.values()))}" for key, found in faults.items())
