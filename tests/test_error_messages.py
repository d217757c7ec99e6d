"""Bad input raises the class of error that NumPy would use, with a helpful message, and changes no state."""

import math

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close
from wengert.tensors.frames import thread_state

AxisError = np.exceptions.AxisError

# Each function takes a float32 tensor of shape (2, 3), and is also tried inside each transform.
ON_A_TENSOR = [
    (lambda x: x + wg.ones(4), ValueError, r"add.*\(2, 3\) and \(4,\).*broadcast"),
    (lambda x: wg.where(x > 0, x, wg.ones(4)), ValueError, r"where.*\(2, 3\).*\(4,\)"),
    (lambda x: wg.clip(x, wg.ones(4)), ValueError, r"clip.*\(2, 3\).*\(4,\)"),
    (lambda x: x @ x, ValueError, r"matmul.*\(2, 3\) and \(2, 3\)"),
    (lambda x: x @ 2, ValueError, r"matmul.*\(\).*\*"),
    (lambda x: wg.dot(x, wg.ones(2)), ValueError, r"dot.*\(2, 3\) and \(2,\)"),
    (lambda x: x[:, None] @ wg.ones((4, 3, 1)), ValueError, r"matmul.*\(2, 1, 3\) and \(4, 3, 1\)"),
    (lambda x: x * "text", TypeError, "multiply.*str 'text'"),
    (lambda x: wg.maximum(x, None), TypeError, "maximum.*None"),
    (lambda x: x & x, TypeError, "bitwise_and.*float32.*astype"),
    (lambda x: -(x > 0), TypeError, "negative.*bool"),
    (lambda x: x.astype(wg.int8) + 300, OverflowError, "add.*300.*int8"),
    (lambda x: x.astype(wg.int8) ** -1, ValueError, "pow.*negative power -1"),
    (lambda x: x.astype("text"), TypeError, "astype.*'text'"),
    (lambda x: x.sum(2), AxisError, "sum.*axis 2.*-2 to 1"),
    (lambda x: x.mean((0, -2)), ValueError, "mean.*twice"),
    (lambda x: x.max(1.0), TypeError, "max.*axis.*float"),
    (lambda x: x[:0].max(0), ValueError, r"max.*\(0, 3\)"),
    (lambda x: wg.nn.softmax(x, 5), AxisError, "softmax.*axis 5"),
    (lambda x: x.reshape(4, -1), ValueError, r"reshape.*\(2, 3\).*\(4, -1\)"),
    (lambda x: x.reshape(-1, -1), ValueError, "reshape"),
    (lambda x: x.reshape(-2, -3), ValueError, "reshape"),
    (lambda x: x.squeeze(0), ValueError, r"squeeze.*\(2, 3\)"),
    (lambda x: wg.permute_dims(x, (0,)), ValueError, "permute_dims.*2 axes"),
    (lambda x: wg.moveaxis(x, (0, 1), 0), ValueError, "moveaxis"),
    (lambda x: wg.broadcast_to(x, (3,)), ValueError, r"broadcast_to.*\(2, 3\).*\(3,\)"),
    (lambda x: wg.concat([x, x.T]), ValueError, r"concat.*\(2, 3\) and \(3, 2\)"),
    (lambda x: wg.stack([x, x[0]]), ValueError, r"stack.*\(2, 3\) and \(3,\)"),
    (lambda x: wg.concat(x), TypeError, "concat.*list"),
    (lambda x: wg.asarray([x, x[0]]), ValueError, r"ragged.*\(2, 3\) and \(3,\)"),
    (lambda x: x[2], IndexError, r"2 is out of range for axis 0 of shape \(2, 3\)"),
    (lambda x: x[:, [0, -4]], IndexError, r"-4 is out of range for axis 1"),
    (lambda x: x[0, 0, 0], IndexError, "too many"),
    (lambda x: x[0.5], IndexError, "float"),
    (lambda x: x["a"], IndexError, "str"),
    (lambda x: x[x], IndexError, "float32"),
    (lambda x: x[[0, 1], [0, 1, 2]], IndexError, r"\(2,\) and \(3,\)"),
    (lambda x: x[[True]], IndexError, r"mask of shape \(1,\)"),
    (lambda x: x.__setitem__(0, wg.ones(2)), ValueError, r"\(2,\).*\(3,\)"),
    (lambda x: x[0].__iadd__(x), ValueError, r"in-place add.*\(2, 3\).*\(3,\)"),
    (lambda x: x.astype(wg.int32).__imul__(0.5), TypeError, "float32.*int32"),
    (lambda x: x.assign(wg.ones(3)), ValueError, r"assign.*\(3,\).*\(2, 3\)"),
    (lambda x: bool(x), ValueError, r"\(2, 3\).*any"),
    (lambda x: (x * 1j).max(), TypeError, "max.*complex"),
    (lambda x: x * 1j < 0, TypeError, "less.*complex64"),
    (lambda x: (x * 1j).astype(wg.float32), TypeError, "astype.*real"),
    (lambda x: x.__setitem__(0, 1j), TypeError, "setitem.*1j.*float32"),
    (lambda x: wg.einsum("ij,jk", x, x), ValueError, r"einsum.*\(2, 3\) and \(2, 3\)"),
    (lambda x: wg.einsum("ijk", x), ValueError, r"einsum.*'ijk'.*\(2, 3\)"),
    (lambda x: wg.einsum("ij->k", x), ValueError, "einsum.*result"),
    (lambda x: wg.einsum("i$,j", x), ValueError, "einsum.*letters"),
    (lambda x: wg.linalg.inv(x), np.linalg.LinAlgError, r"inv.*\(2, 3\).*square"),
    (lambda x: wg.linalg.solve(x[:, :2], x[0]), ValueError, r"solve.*\(2, 2\).*\(3,\)"),
    (lambda x: wg.linalg.norm(x, "nuc", 0), ValueError, "norm.*'nuc'"),
    (lambda x: wg.fft.fft(x, n=0), ValueError, "fft.*one point"),
    (lambda x: wg.fft.rfft(x * 1j), TypeError, "rfft.*real"),
    (lambda x: wg.cumulative_sum(x), ValueError, "cumulative_sum.*axis="),
    (lambda x: wg.split(x, 2, 1), ValueError, r"split.*\(2, 3\)"),
    (lambda x: wg.pad(x, -1), ValueError, "pad.*negative"),
    (lambda x: wg.top_k(x, 4), ValueError, r"top_k.*4.*\(2, 3\)"),
    (lambda x: wg.quantile(x, 2 * x[0, 0]), ValueError, "quantile.*0 to 1"),
    (lambda x: wg.take_along_axis(x, (3 * x).astype(wg.int8)), IndexError, "take_along_axis: index 3"),
    (lambda x: wg.segment_sum(x, -x[:, 0].astype(wg.int8), 2), IndexError, "segment_sum: index -1"),
    (lambda x: wg.dynamic_slice(x, (0, 2 * x[0, 0].astype(wg.int8)), (1, 2)), IndexError, "dynamic_slice.*from 2"),
    (lambda x: wg.random.normal(x), TypeError, r"normal.*key.*\(2, 3\)"),
    (lambda x: wg.random.uniform(wg.random.key(0), (3,), minval=x), ValueError, r"uniform.*\(2, 3\).*\(3,\)"),
    (lambda x: wg.random.randint(wg.random.key(0), (), x[0, 0].astype(wg.int8), 1), ValueError, "randint.*below"),
    (lambda x: wg.random.choice(wg.random.key(0), 3, p=-x[0]), ValueError, "choice.*negative"),
    (lambda x: wg.random.categorical(wg.random.key(0), x * math.nan), ValueError, "categorical.*NaN"),
    (lambda x: wg.nn.cross_entropy(x, wg.ones(2)), TypeError, "cross_entropy.*float32"),
    (lambda x: wg.nn.cross_entropy(x, [0, 1, 2]), ValueError, r"cross_entropy.*\(2, 3\).*\(3,\)"),
    (lambda x: wg.nn.cross_entropy(x, (x[:, 0] * 3).astype(wg.int64)), IndexError, "label 3.*3 classes"),
    (lambda x: wg.nn.cross_entropy(x, [0, -1]), IndexError, "label -1"),
]

TRANSFORMS = {
    "eager": lambda f: f,
    "jit": wg.jit,
    "grad": wg.grad,
    "jvp": lambda f: lambda x: wg.jvp(f, (x,), (x,)),
    "vmap": lambda f: lambda x: wg.vmap(f)(wg.stack([x] * 5)),
}


def leaf():
    return wg.ones(3, requires_grad=True)


def used_tape():
    with wg.GradientTape() as tape:
        pass
    return tape


OTHERS = [
    (lambda: wg.tensor([[1, 2], [3]]), ValueError, r"tensor.*ragged.*\(2,\) and \(1,\)"),
    (lambda: wg.tensor([1, [2]]), ValueError, "ragged"),
    (lambda: wg.tensor("1.5"), TypeError, "tensor.*str"),
    (lambda: wg.tensor([1, "2"], wg.float32), TypeError, "tensor.*str"),
    (lambda: wg.tensor([None]), TypeError, "None"),
    (lambda: wg.tensor(np.array(["a"])), TypeError, "tensor.*dtype"),
    (lambda: wg.tensor(np.ma.masked_array([1.0], [True])), TypeError, "mask"),
    (lambda: wg.tensor(2**70), OverflowError, "int64"),
    (lambda: wg.tensor([1], requires_grad=True), TypeError, "int64"),
    (lambda: wg.Tensor([1.0]), TypeError, r"wg\.tensor"),
    (lambda: wg.zeros(1, device="moon"), ValueError, "zeros.*moon"),
    (
        lambda: wg.scan(lambda c, x: ({"h": c["h"][1:]}, x), {"h": wg.ones(2)}, wg.ones(3)),
        ValueError,
        r"carry\['h'\].*\(2,\).*\(1,\)",
    ),
    (lambda: wg.scan(lambda c, x: (c * x, x), wg.arange(2), wg.ones(3)), TypeError, "carry.*int64.*float32"),
    (lambda: wg.scan(lambda c, x: ([c], x), (0.0,), wg.ones(3)), ValueError, "scan.*carry.*tuple.*list"),
    (lambda: wg.scan(lambda c, x: c, 0.0, wg.ones(3)), TypeError, "scan.*pair"),
    (
        lambda: wg.scan(lambda c, x: (c, x), 0.0, [wg.ones(3), wg.ones(2)]),
        ValueError,
        r"xs\[0\].*\(3,\).*xs\[1\].*\(2,\)",
    ),
    (lambda: wg.scan(lambda c, x: (c if x else -c, x), 0.0, wg.ones(3)), TypeError, r"scan.*wg\.cond"),
    (lambda: wg.while_loop(lambda x: x > 0, wg.sin, wg.ones(2)), TypeError, r"while_loop.*\(2,\)"),
    (lambda: wg.fori_loop(0, 2.5, max, 0), TypeError, "fori_loop.*2.5"),
    (lambda: wg.cond(True, lambda: (1.0, 2.0), lambda: [1.0]), ValueError, "false_fun.*true_fun.*tuple.*list"),
    (lambda: wg.cond(True, lambda: [wg.ones(2)], lambda: [wg.ones(3)]), ValueError, r"result\[0\].*\(2,\).*\(3,\)"),
    (lambda: wg.jit(lambda n: wg.switch(n, [wg.sin], 1.0))(1), IndexError, "no branch 1"),
    (lambda: wg.zeros(-1), ValueError, r"zeros.*\(-1,\)"),
    (lambda: wg.zeros(2, 3), TypeError, "zeros.*3 is not a dtype.*tuple"),
    (lambda: wg.ones((2.0,)), TypeError, "ones.*shape.*float"),
    (lambda: wg.arange(0, 5, 0), ValueError, "arange.*step"),
    (lambda: wg.arange(math.inf), ValueError, "arange.*stop"),
    (lambda: wg.default_dtype(wg.int32).__enter__(), TypeError, "default_dtype.*int32"),
    (lambda: wg.ones(1).backward(), RuntimeError, "requires_grad=True"),
    (lambda: leaf().backward(), ValueError, r"\(3,\) is not a scalar"),
    (lambda: leaf().backward(wg.ones(2)), ValueError, r"\(2,\).*\(3,\)"),
    (lambda: setattr(leaf(), "grad", wg.ones(2)), ValueError, r"grad.*\(2,\).*\(3,\)"),
    (lambda: (leaf() * 2).requires_grad_(False), RuntimeError, "detach"),
    (lambda: wg.gradients(leaf().sum(), [wg.ones(1)]), RuntimeError, "input 0.*watch"),
    (lambda: wg.GradientTape().gradient(leaf(), leaf()), RuntimeError, "recorded nothing"),
    (lambda: used_tape().gradient(leaf(), [np.ones(3)]), TypeError, "sources.*ndarray"),
    (lambda: used_tape().watch(wg.arange(2)), TypeError, "watch.*int64"),
    (lambda: used_tape().batch_jacobian(leaf(), wg.ones(2)), ValueError, r"\(3,\).*\(2,\)"),
    (lambda: wg.grad(3), TypeError, "grad.*function"),
    (lambda: wg.grad(wg.sin)(1), TypeError, "argument 0.*int64.*1.0"),
    (lambda: wg.grad(wg.sin, 1)(1.0), TypeError, "argnums is 1.*1 positional"),
    (lambda: wg.grad(len)({"w": "text"}), TypeError, r"argument 0\['w'\].*str"),
    (lambda: wg.grad(lambda x: (x, x))(1.0), TypeError, "has_aux"),
    (lambda: wg.grad(lambda x: None)(1.0), TypeError, "scalar.*None"),
    (lambda: wg.grad(wg.sin, has_aux=True)(1.0), TypeError, "pair"),
    (lambda: wg.grad(lambda x: leaf().sum().backward())(1.0), RuntimeError, "backward.*inside grad"),
    (lambda: wg.jvp(math.sin, (1.0,), (1.0,)), TypeError, "inside jvp.*item"),
    (lambda: wg.grad(lambda x: np.asarray(x * leaf()))(1.0), TypeError, "inside grad"),
    (lambda: wg.jvp(wg.sin, wg.ones(1), wg.ones(1)), TypeError, "tuples"),
    (lambda: wg.jvp(wg.sin, (wg.ones(2),), (wg.ones(3),)), ValueError, r"primals\[0\].*\(2,\).*\(3,\)"),
    (lambda: wg.jvp(len, ({"a": 1.0},), ({"b": 1.0},)), ValueError, r"at \[0\].*'a'.*'b'"),
    (lambda: wg.vjp(wg.sin, wg.ones(2))[1](wg.ones(3)), ValueError, r"vjp.*\(3,\).*\(2,\)"),
    (lambda: wg.vmap(wg.add)(wg.ones(2), wg.ones((3, 2))), ValueError, r"2 in argument \[0\].*3 in argument \[1\]"),
    (lambda: wg.vmap(wg.add)(wg.ones(2), 1.0), ValueError, r"argument \[1\].*None"),
    (lambda: wg.vmap(wg.add, (0,))(wg.ones(2), wg.ones(2)), ValueError, "in_axes"),
    (lambda: wg.vmap(wg.sin, 1)(wg.ones(2)), AxisError, r"\(2,\).*in_axes 1"),
    (lambda: wg.vmap(wg.sin, None)(wg.ones(2)), ValueError, "no argument is mapped"),
    (lambda: wg.vmap(wg.sin, out_axes=None)(wg.ones(2)), ValueError, "out_axes"),
    (lambda: wg.vmap(wg.sin, chunk_size=0), ValueError, "chunk_size"),
    (lambda: wg.vmap(lambda x: x if x else -x)(wg.ones(2)), TypeError, "vmap.*where"),
    (lambda: wg.vmap(lambda x: x[x > 0])(wg.ones((2, 2))), TypeError, "vmap.*where"),
    (lambda: wg.vmap(lambda x: wg.psum(x, "typo"), axis_name="batch")(wg.ones(2)), NameError, "typo.*batch"),
    (lambda: wg.jit(lambda x: x.numpy())(wg.ones(2)), TypeError, "jit.*static_argnums"),
    (lambda: wg.jit(len, static_argnames="size"), ValueError, "static_argnames.*size"),
    (lambda: wg.jit(len, static_argnums=0)([1]), TypeError, "argument 0.*hashable.*list"),
    (lambda: wg.jit(len)({"a": {1}}), TypeError, r"argument 0\['a'\].*hashable.*set"),
    (lambda: wg.jit(len, static_argnums=0)(wg.ones(2)), TypeError, "tensor.*static_argnums"),
    (lambda: wg.tree.map(max, {"a": [1, 2]}, {"a": [1]}), ValueError, r"at \['a'\].*list\(\*, \*\).*list\(\*\)"),
    (lambda: wg.tree.map(max, [1], [[1]]), ValueError, "differs"),
    (lambda: wg.tree.unflatten(wg.tree.structure([1, 2]), [1]), ValueError, "2 leaves.*1"),
    (lambda: wg.tree.register(list, len, len), ValueError, "already"),
]


@pytest.fixture(autouse=True)
def _the_library_keeps_working():
    before = thread_state.frame, thread_state.frame.mode
    yield
    assert (thread_state.frame, thread_state.frame.mode) == before
    assert_close(wg.grad(wg.sin)(0.0), 1)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(("f", "error", "message"), ON_A_TENSOR, ids=[row[2] for row in ON_A_TENSOR])
def test_an_op_fails_alike_under_every_transform(transform, f, error, message):
    with pytest.raises(error, match=message):
        TRANSFORMS[transform](f)(wg.ones((2, 3)))


@pytest.mark.parametrize(("f", "error", "message"), OTHERS, ids=[row[2] for row in OTHERS])
def test_misuse_gives_a_clear_error(f, error, message):
    with pytest.raises(error, match=message):
        f()


@pytest.mark.parametrize("wrap", [lambda f: f, wg.jit], ids=["eager", "jit"])
def test_a_range_check_applies_to_a_tensor_argument_too(wrap):
    x = wg.ones(2)
    for f in (wg.optim.clip_by_global_norm, wg.nn.dropout, lambda x, delta: wg.nn.huber_loss(x, x, delta=delta)):
        with pytest.raises(ValueError, match="must"):
            wrap(f)(x, wg.tensor(-0.5))


def test_options_may_be_traced_values_or_numpy_scalars():
    x = wg.tensor([3.0, -4.0])
    assert wg.jit(wg.pad)(x, 1).tolist() == [0, 3, -4, 0]
    assert wg.jit(wg.linalg.norm)(x, 1).item() == wg.linalg.norm(x, np.int64(1)).item() == 7
    assert wg.jit(wg.grad(wg.nn.elu))(0.0, 2.0).item() == 1
    assert wg.optim.Adam(x, amsgrad=np.True_).param_groups[0]["amsgrad"] is True
    with pytest.raises(TypeError, match="argnums"):
        wg.grad(wg.add, np.array([0, 1]))(1.0, 2.0)
