import copy
import cProfile
import functools
import json
import pstats
import re
import subprocess
import sys
import threading
import traceback
from xml.etree import ElementTree

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close
from tests.support.inputs import normal
from tests.support.jit import eager_and_jit
from wengert import debug, nn
from wengert.tensors import history_collector, leak_warning
from wengert.tensors.cell import TOP_LEVEL_TAG


def line_of(f, offset=0):
    return f"test_debug.py:{f.__code__.co_firstlineno + offset}"


class TestExplainGradient:
    @pytest.mark.parametrize("wrap", [lambda f: f, wg.jit, wg.remat, wg.vmap], ids=["eager", "jit", "remat", "vmap"])
    @pytest.mark.parametrize(
        ("cut", "words"),
        [
            (lambda x: x.detach(), "no gradient.*detach"),
            (lambda x: wg.stop_gradient(x), "no gradient.*stop_gradient"),
            (lambda x: x.astype(wg.uint8) * 1.0, "no gradient.*uint8"),
            (lambda x: (x > 0) * 1.0, "no gradient.*has no derivative"),
            (lambda x: wg.no_grad(wg.exp)(x), "no gradient.*no_grad"),
            (lambda x: wg.Variable(x), "no gradient.*new leaf"),
            (lambda x: wg.round(x), "zero.*round is flat"),
            (lambda x: nn.relu(-x), "zero.*relu is dead"),
            (lambda x: wg.where(x > 99, x, 1), "zero.*selects none"),
        ],
    )
    def test_the_report_names_the_line_that_cuts_the_gradient(self, wrap, cut, words):
        w = wg.Variable([1.2, 2.3])
        report = debug.explain_gradient(lambda: nn.log_softmax(wrap(cut)(w * 3))[0], w)
        assert re.search(words, report, re.DOTALL)
        assert line_of(cut) in report

    @pytest.mark.parametrize("read", ["item", "numpy", "tolist"])
    def test_a_conversion_to_python_or_numpy_is_reported(self, read):
        w = wg.Variable(2.0)
        assert f"{read} takes" in debug.explain_gradient(lambda: wg.tensor(getattr(w * w, read)()) + 1, w)

    def test_what_is_not_the_cause_is_not_blamed(self):
        w, other = wg.Variable(2.0, name="w"), wg.Variable(1.0)

        def loss():
            str(w), w.item(), w.detach(), other.detach()
            return wg.floor(w) * other

        assert [line.split()[1] for line in debug.explain_gradient(loss, w).splitlines() if line[0] == "-"] == ["floor"]

    def test_unused_frozen_copied_and_cancelled_gradients_are_explained(self):
        w, frozen = wg.Variable([0.0, 2.0], name="w"), wg.Variable(1.0, trainable=False)
        before = 3 * w
        assert "exists" in debug.explain_gradient(lambda: [y := (w * w).sum(), y.backward()][0], w)
        assert "never used" in debug.explain_gradient(lambda: frozen * 2, w)
        assert "not computed from" in debug.explain_gradient(lambda: [w + 1, frozen][1], w)
        assert "does not require grad" in debug.explain_gradient(lambda: frozen * 2, frozen)
        assert "copy" in debug.explain_gradient(lambda: copy.deepcopy(w).sum(), w)
        assert "cancel" in debug.explain_gradient(lambda: (w - w).sum(), w)
        assert "detect_nans" in debug.explain_gradient(lambda: (wg.sqrt(w) ** 2).sum(), w)
        assert "2 of 2 elements are not zero, the largest 3." in debug.explain_gradient(lambda: before.sum(), w)
        assert "detach" in debug.explain_gradient(lambda: (w + w.detach()).sum(), w)

    def test_explaining_changes_no_state(self):
        model, x = nn.Sequential(nn.Dense(3), nn.BatchNorm(), nn.Dropout(0.5), nn.LSTM(2)), normal(4, 5, 2, dtype="f")
        model(x)
        before, draw = copy.deepcopy(model.state_dict()), lambda: wg.random.normal(wg.random.next_key(), 3)
        wg.random.seed(0)
        expected = draw()
        wg.random.seed(0)
        assert "exists" in debug.explain_gradient(lambda: model(x)[0].sum(), w := next(iter(model.parameters())))
        assert_close(draw(), expected)
        assert w.grad is None
        wg.tree.map(assert_close, model.state_dict(), before)


def alarm(run):
    with pytest.raises(FloatingPointError) as caught, debug.detect_nans():
        run()
    return str(caught.value)


def two_nans(x):
    masked = wg.where(x > 0, wg.log(x), 0)
    harmful = wg.asin(x)
    return wg.exp(masked + harmful).sum()


class TestDetectNans:
    def test_half_precision_names_every_possible_origin(self):
        def run(x):
            kept, masked = wg.log(x), wg.sqrt(x)
            return wg.where(x < 0, kept, masked).item()

        with pytest.raises(FloatingPointError, match=r"(?s)from sqrt.*may instead.*- log"), debug.detect_nans():
            run(wg.tensor(-1.0, dtype=wg.float16))

    @eager_and_jit
    @pytest.mark.parametrize("dtype", [wg.float16, wg.float32, wg.float64])
    @pytest.mark.parametrize("size", [1, 20_000])
    @pytest.mark.parametrize(
        "transform", [lambda f: f, wg.grad, wg.jacfwd, wg.vmap], ids=["plain", "grad", "jvp", "vmap"]
    )
    def test_the_nan_that_matters_is_named(self, wrap, dtype, size, transform):
        f = transform(lambda x: two_nans(wg.tile(x, (size,))))
        message = alarm(lambda: wrap(f)(wg.tensor([[-0.5], [2.0]], dtype)))
        assert " asin at" in message
        assert line_of(two_nans, 2) in message

    @eager_and_jit
    def test_in_a_backward_pass_through_a_compiled_call(self, wrap):
        f, x = lambda x: wg.sqrt(x) ** 2, wg.Variable([1.0, 0.0])
        message = alarm(lambda: wrap(f)(x).sum().backward())
        assert "derivative of sqrt" in message
        assert line_of(f) in message
        assert x.grad is None

    @eager_and_jit
    def test_in_a_long_loop_which_prints_once(self, wrap, capfd):
        def step(x, n):
            debug.print("{}", n)
            return x + wg.sqrt(50.0 - n), None

        assert line_of(step, 2) in alarm(lambda: wrap(lambda: wg.scan(step, 0.0, wg.arange(60))[0])())
        assert capfd.readouterr().out.split() == list(map(str, range(60)))

    def test_a_step_that_raises_changes_nothing(self):
        w = wg.Variable(np.ones(4))
        step = wg.jit(lambda x: w.assign_sub(wg.log(x)) is None)
        step(wg.ones(4)), step(wg.ones(4))
        assert "log" in alarm(lambda: step(-wg.ones(4)))
        assert_close(w, np.ones(4))

    @eager_and_jit
    def test_a_masked_nan_does_not_raise(self, wrap):
        f, x = lambda x: wg.where(x > 0, wg.jit(wg.log)(x), 0).sum() + wg.sqrt(x)[0], wg.Variable([4.0, -1.0])
        with debug.detect_nans():
            assert_close(wrap(wg.grad(f))(x), [0.5, 0])
            assert_close(wrap(lambda x: wg.where(x > 0, wg.vmap(wg.log)(x), 0)[1:] + wg.sqrt(x)[:1])(x), [2])
            assert_close(wg.vmap(lambda x: wg.cond(x > 0, wg.sqrt, wg.negative, x))(x), [2, 1])

    def test_overwriting_a_nan_clears_it_but_indexing_past_it_does_not(self):
        with debug.detect_nans():
            y = wg.log(wg.tensor([-1.0, 4.0]))
            y[wg.isnan(y)] = 0
        kept = []
        assert "end of the block" in alarm(lambda: kept.extend([2 * (y := wg.log(wg.tensor([1.0, -1.0]))), y[0]]))

    def test_the_source_of_a_nan_is_named_for_inputs_and_composite_ops(self):
        data, layer = wg.tensor([1, np.nan]), nn.Conv2D(1, 1)
        assert "already in an argument of multiply" in alarm(lambda: (2 * data).sum().item())
        assert "from mean" in alarm(lambda: wg.mean(wg.zeros(0)).item())
        assert "cholesky at" in alarm(lambda: wg.linalg.cholesky(-wg.eye(2)))
        assert "in softmax" in alarm(lambda: nn.softmax(wg.tensor([wg.inf, 1])).numpy())
        assert "divide" in alarm(lambda: wg.zeros(2, wg.complex64) / 0)
        for use in (lambda: layer(wg.zeros((1, 1, 1, 1)) * wg.inf).item(), lambda: layer(data.reshape(1, 2, 1, 1))):
            assert "test_debug.py" in alarm(use)

    @pytest.mark.heavy
    @eager_and_jit
    def test_on_a_device(self, wrap):
        assert line_of(two_nans, 2) in alarm(lambda: wrap(two_nans)(wg.tensor([-0.5, 2.0], device="xla")).item())

    def test_other_threads_and_later_code_go_on(self):
        found, f = [], wg.jit(wg.log)
        with debug.detect_nans():
            (thread := threading.Thread(target=lambda: found.append(f(-1.0).item()))).start()
            thread.join()
            f(1.0)
        assert np.isnan([*found, f(-1.0).item()]).all()


class TestPrint:
    @pytest.mark.parametrize(
        ("run", "lines"),
        [
            (lambda f: wg.grad(f)(0.1), ["0.1"]),
            (lambda f: wg.jit(wg.hessian(wg.remat(f)))(wg.tensor(0.1)), ["0.1"]),
            (lambda f: wg.vmap(wg.grad(f))(wg.arange(2.0)), ["0.0", "1.0"]),
            (lambda f: wg.pmap(f)(wg.arange(2)), ["0", "1"]),
            (lambda f: wg.grad(lambda x: wg.fori_loop(0, 2, lambda _, y: f(y), x))(2.0), ["2.0", "4.0"]),
            (lambda f: wg.vmap(lambda x: wg.cond(x > 0, f, abs, x))(wg.arange(2)), ["1"]),
        ],
    )
    def test_under_transforms(self, run, lines, capfd):
        run(lambda x: debug.print("{}", x) or x * x)
        assert capfd.readouterr().out.splitlines() == lines

    def test_formats(self, capfd):
        wg.jit(lambda x: debug.print("{name}: {:.1f} {p[a]} {{}}", x, name="{x}", p={"a": x[0]}))(wg.ones(2))
        assert capfd.readouterr().out == "{x}: [1.0 1.0] 1.0 {}\n"
        with pytest.raises(ValueError, match="does not fit"):
            debug.print("{} {}", 1)
        with pytest.raises(ValueError, match="no field"):
            debug.print("x is", 1)


def cube(forward=None, backward=None):
    f = wg.custom_vjp(lambda x: x**3)
    if forward:
        f.defjvp(lambda xs, ts: (f(*xs), forward(*xs) * ts[0]))
    if backward:
        f.defvjp(lambda x: (f(x), x), lambda x, g: (backward(x) * g,))
    return f


class TestCheckGrads:
    right = staticmethod(lambda x: 3 * x * x)

    @pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
    def test_right_rules_pass_and_slightly_wrong_ones_fail(self, scale):
        x, off = normal(50) * scale, 3.001 if scale >= 1 else 3.1
        for f in (cube(self.right), cube(None, self.right), cube(self.right, self.right)):
            debug.check_grads(f, (x,), order=2)
        for mode, f in {
            "forward": cube(lambda x: off * x * x),
            "reverse": cube(self.right, lambda x: off * x * x),
        }.items():
            with pytest.raises(AssertionError, match=rf"{mode} mode .* args\[0\]"):
                debug.check_grads(f, (x,))

    @pytest.mark.parametrize("x", [1e-10, 0.0, np.full(100, 0.01)])
    @pytest.mark.parametrize("after", [lambda y: y, lambda y: y.astype(wg.float32), lambda y: y.sum() + 1e6])
    def test_rounding_excuses_no_wrong_rule(self, x, after):
        wrong = wg.custom_vjp(wg.exp)
        wrong.defvjp(lambda x: (wg.exp(x), x), lambda x, g: (1.1 * wg.exp(x) * g,))
        debug.check_grads(lambda x: after(wg.exp(x)), (x,))
        with pytest.raises(AssertionError):
            debug.check_grads(lambda x: after(wrong(x)), (x,))

    @pytest.mark.parametrize(
        ("f", "x"),
        [
            (wg.log, [1e-12, 1e-4, 1e3]),
            (lambda p: p[0] * wg.sin(p[1]), [2e11, 0.3]),
            (lambda x: (x * x).astype(wg.float32) * x, [1.0, 2.0]),
            (wg.tanh, [8.0]),
            (nn.sigmoid, [20.0]),
            (lambda x: nn.log_softmax(wg.where([True, True, False], x, -wg.inf)), [1.0, 2.0, 3.0]),
        ],
    )
    def test_awkward_functions_pass(self, f, x):
        debug.check_grads(f, (np.array(x),), order=2)

    def test_a_wrong_second_order(self):
        debug.check_grads(f := cube(None, lambda x: 3 * x * x.detach()), (2.0,))
        with pytest.raises(AssertionError, match="over reverse"):
            debug.check_grads(f, (2.0,), order=2)

    def test_trees_complex_numbers_zeros_and_models(self):
        debug.check_grads(lambda p, n, z: (p["a"] ** n, abs(z) * z, n), ({"a": wg.zeros(2)}, 3, 1 + 2j), order=3)
        model = nn.Sequential(nn.Dense(3), nn.BatchNorm(), nn.Dropout(0.5), wg.tanh)
        model(x := normal(5, 2, dtype="f"))
        debug.check_grads(lambda model, x: model(x), (model, x))
        debug.check_grads(lambda x: wg.sin(x.astype(wg.float32)), (x,))

    def test_no_derivative_at_all_is_an_error(self):
        with pytest.raises(TypeError, match="no derivative"):
            debug.check_grads(lambda x: wg.callback(np.sin, x, x), (1.0,))
        with pytest.raises(TypeError, match="no float"):
            debug.check_grads(wg.sin, (1,))


def texts(x):
    return [
        node.text for node in ElementTree.fromstring(debug.draw(x)._repr_svg_()).iter() if node.tag.endswith("}text")
    ]


@pytest.mark.heavy
class TestDraw:
    @pytest.mark.parametrize("name", ["<b>w</b>", r"a\n\G\"", "&amp; &#x41;", '"]; x -> y', "重み"])
    def test_variable_names_are_drawn_verbatim(self, name):
        assert texts(wg.tanh(wg.Variable([1.0], name=name))) == [name, "(1,) float32", "tanh", "(1,) float32"]

    def test_characters_that_xml_forbids_are_escaped(self):
        assert texts(wg.Variable(1.0, name="a\0\nb"))[0] == r"a\x00\nb"

    def test_programs_and_compiled_calls(self):
        program = wg.make_program(lambda x: wg.linalg.qr(x @ np.eye(2, dtype="f")))(wg.ones((3, 2)))
        assert {"input 0", "constant", "matmul", "qr", "(3, 2) float32, (2, 2) float32"} <= set(texts(program))
        assert "jit" in texts(wg.jit(wg.sin)(wg.Variable(1.0)))

    def test_large_graphs_are_folded(self):
        x = w = wg.Variable(np.eye(2), name="w")
        for _ in range(3000):
            x = wg.tanh(x @ w + wg.Variable(1.0))
        found = texts(x.sum())
        assert len(found) <= 2 * 80
        assert {"w", "sum", "cast, add, tanh"} <= set(found)
        assert any(text.startswith("folded") for text in found)

    def test_graphviz_stays_out_of_a_process_that_may_load_vulkan(self):
        debug.draw(wg.ones(2))
        assert "pygraphviz" not in sys.modules

    def test_a_drawing_is_saved_as_svg(self, tmp_path):
        debug.draw(wg.ones(2)).save(tmp_path / "graph.svg")
        assert "without history" in (tmp_path / "graph.svg").read_text()
        with pytest.raises(ValueError, match="svg"):
            debug.draw(wg.ones(2)).save(tmp_path / "graph.png")


def rows(profile, by):
    cells = [
        re.match(r" *(\S+) +\S+% +(\d*) +(\d+\.\d+)  (.*)", x).groups() for x in profile.table(by, 99).splitlines()[1:]
    ]
    return {name: (int(calls or 0), float(megabytes)) for _, calls, megabytes, name in cells}


class TestProfile:
    @eager_and_jit
    def test_calls_and_memory_by_op_and_line(self, wrap, tmp_path):
        def f(x):
            y = x @ x
            return wg.tanh(y)

        x, run = wg.ones((500, 500)), wrap(f)
        run(x)
        with debug.profile() as profile:
            for _ in range(3):
                assert_close(run(x)[0, 0], 1)
        assert rows(profile, "op")["matmul"] == rows(profile, "op")["tanh"] == (3, 3.0)
        assert rows(profile, "line")[f"{line_of(f, 1)}  y = x @ x"] == (3, 3.0)
        assert any(name.startswith("matmul [500, 500]") for name in rows(profile, "kernel")) == (run is not f)
        profile.save(tmp_path / "trace.json")
        events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
        assert sum(x["args"]["line"] == line_of(f, 2) and x["ph"] == "X" and x["dur"] > 0 for x in events) == 3

    @eager_and_jit
    def test_a_backward_pass_is_charged_to_the_forward_line(self, wrap):
        f, w = lambda w: (w @ w).sum(), wg.Variable(np.ones((64, 64)))
        with debug.profile() as profile:
            wrap(lambda: f(w).backward())()
        assert_close(w.grad, np.full((64, 64), 128))
        assert "matmul, derivative" in rows(profile, "op")
        assert {name.split()[0] for name in rows(profile, "line") if name[0] != "("} >= {line_of(f)}

    def test_layers_that_share_a_compiled_function_keep_their_own_lines(self):
        layer, x = nn.Conv2D(2, 3, padding="same"), wg.ones((8, 64, 64, 2))
        first = lambda: layer(x)
        second = lambda: layer(x)
        with debug.profile() as profile:
            first(), second()
        assert {line_of(first), line_of(second)} <= set(re.findall(r"\((\S+)\)$", profile.table("kernel"), re.M))

    def test_loops_checks_and_both_tools_at_once(self):
        table, f = wg.arange(9.0), wg.jit(lambda n: wg.fori_loop(0, n, lambda i, x: x + table[i], wg.zeros(())))
        with debug.profile(), debug.detect_nans():
            assert_close(f(9), 36)
            with pytest.raises(IndexError, match="9"):
                f(10)


class TestLeak:
    @pytest.fixture(autouse=True)
    def _small_limit(self, monkeypatch):
        monkeypatch.setattr(leak_warning, "LIMIT", 4 << 20)
        monkeypatch.setattr(leak_warning, "_warned", set())
        monkeypatch.setattr(TOP_LEVEL_TAG.recorder, "collector", history_collector.HistoryCollector())

    def evaluate(self, loss, steps=100, size=20_000):
        w, total = wg.Variable(np.ones(size)), 0
        for _ in range(steps):
            total += loss(w)

    def evaluate_with_plus(self, loss, steps=100, size=20_000):
        w, total = wg.Variable(np.ones(size)), 0
        for _ in range(steps):
            total = total + loss(w) / steps

    @eager_and_jit
    @pytest.mark.parametrize("spelling", ["evaluate", "evaluate_with_plus"])
    def test_one_warning_names_the_line(self, wrap, spelling):
        loss, loop = wrap(lambda w: wg.tanh(w[:, None] @ w[None, :1]).sum()), getattr(self, spelling)
        with pytest.warns(UserWarning, match=line_of(loop, 3) + ".* [45] MiB.*no_grad") as caught:
            loop(loss), loop(loss)
        assert [x.filename for x in caught] == [__file__]

    @pytest.mark.parametrize("compiled", ["nothing", "the step", "the gradient"])
    def test_one_warning_for_steps_from_a_model_that_is_still_held(self, compiled):
        gradient = (wg.jit if compiled == "the gradient" else lambda f: f)(wg.grad(lambda w: wg.tanh(w).sum()))
        step = (wg.jit if compiled == "the step" else lambda f: f)(lambda w: w - 0.1 * gradient(w))
        first = wg.Variable(np.ones(20_000))
        with pytest.warns(UserWarning, match="test_debug.py.*all its steps.*stop_gradient") as caught:
            functools.reduce(lambda w, _: step(w), range(100), first)
        assert len(caught) == 1

    @eager_and_jit
    def test_no_warning_for_a_deep_model_and_its_penalty(self, wrap):
        weights, h = [wg.Variable(np.ones(20_000)) for _ in range(100)], np.ones(20_000)
        sum((w * w).sum() for w in weights)
        layer = wrap(lambda h, w: h + wg.tanh(h * w))
        for w in weights:
            h = layer(h, w)
        sum(h[n] for n in range(1000))

    def test_a_leaf_may_be_added_to(self):
        w = wg.Variable(0.0)
        for _ in range(20):
            with wg.no_grad():
                w += 1
        assert w.item() == 20

    def test_no_warning_if_history_holds_little_memory(self):
        loss = lambda w: wg.exp(w).sum()
        self.evaluate(wg.no_grad(loss))
        self.evaluate(lambda w: [y := loss(w), y.backward()][0])
        self.evaluate(lambda w: w @ w, 20, size=1_000_000)  # the weights are no leak


class TestPythonsTools:
    failing = staticmethod(lambda x: x @ wg.ones((5, 5)))

    def frames(self, run):
        with pytest.raises(ValueError, match="matmul") as caught:
            run()
        return [x.filename for x in traceback.extract_tb(caught.tb)]

    @pytest.mark.parametrize(
        "wrap", [wg.jit, wg.grad, wg.hessian, wg.vmap, wg.pmap, wg.remat, lambda f: lambda x: wg.cond(True, f, f, x)]
    )
    def test_a_traceback_has_only_the_user_s_frames(self, wrap, monkeypatch):
        run = lambda: wrap(lambda x: wg.vmap(self.failing)(x))(wg.ones((2, 2, 2)))
        assert set(files := self.frames(run)) == {__file__}
        assert len(files) >= 4
        monkeypatch.setenv("WENGERT_TRACEBACK", "full")
        assert len(set(self.frames(run))) > 3

    def test_cprofile(self):
        def my_loss(x):
            return wg.callback(np.sin, x, x)

        with cProfile.Profile() as profile:
            wg.jit(my_loss)(wg.ones(3))
        assert "my_loss" in pstats.Stats(profile).get_stats_profile().func_profiles

    def test_pdb_steps_through_a_transformed_function(self, tmp_path):
        source = (
            "import wengert as wg\ndef f(x):\n    breakpoint()\n    y = x * x\n    return y\nprint(wg.grad(f)(3.0))"
        )
        (tmp_path / "main.py").write_text(source)
        typed = "until 5\np y.item()\nc\n"
        done = subprocess.run([sys.executable, tmp_path / "main.py"], input=typed, capture_output=True, text=True)
        assert re.search(r"9\.0.*Tensor\(6\.", done.stdout, re.DOTALL)
