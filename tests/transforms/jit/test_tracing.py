"""When `jit` traces again, how it treats captured tensors, and which state a call changes."""

import math
from dataclasses import dataclass, field

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close, assert_same
from tests.support.inputs import normal
from tests.support.jit import count_calls


class TestSignatures:
    def test_new_values_reuse_a_trace_and_new_types_do_not(self):
        f = count_calls(lambda x, n=1: x * n)
        compiled = wg.jit(f)
        for x, n, traces in [(wg.ones(2), 2.0, 1), (wg.zeros(2), 3.0, 1), (wg.ones(3), 2.0, 2), (wg.ones(3), 2, 3)]:
            assert_close(compiled(x, n=n), x * n)
            assert len(f.calls) == traces

    def test_slices_of_one_tensor_share_a_trace(self):
        f, x = count_calls(wg.sum), wg.arange(10)
        compiled = wg.jit(f)
        assert [int(compiled(x[i : i + 2])) for i in range(3)] == [1, 3, 5]
        assert len(f.calls) == 1

    def test_static_values_that_compare_equal_are_told_apart(self):
        f = wg.jit(lambda c: wg.asarray(c[0]), static_argnums=0)
        assert [f((c,)).dtype for c in (1, 1.0, True)] == [wg.int64, wg.float32, wg.bool]
        assert [math.copysign(1, f((c,))) for c in (0.0, -0.0)] == [1, -1]

    def test_bools_strings_and_static_fields_pick_a_path(self):
        @dataclass
        class Model:
            w: object
            kind: str = field(metadata={"static": True})

        f = wg.jit(lambda model, flip, name: getattr(wg, name)(getattr(model.w, model.kind)() * (-1 if flip else 1)))
        x = wg.tensor([1.0, 3.0])
        assert_close([f(Model(x, "sum"), True, "positive"), f(Model(x, "max"), False, "square")], [-4, 9])

    def test_the_order_of_a_dict_is_kept(self):
        f = wg.jit(lambda d: (wg.stack(list(d.values())), d))
        for d in ({"b": 1.0, "a": 2.0}, {"a": 2.0, "b": 1.0}):
            stacked, returned = f(d)
            assert (stacked.tolist(), list(returned)) == (list(d.values()), list(d))

    def test_default_dtype_and_no_grad_are_part_of_the_signature(self):
        w = wg.Variable(1.0)
        f = wg.jit(lambda: w + wg.ones(()))
        assert (f().dtype, f().requires_grad) == (wg.float32, True)
        with wg.default_dtype(wg.float64), wg.no_grad():
            assert (f().dtype, f().requires_grad) == (wg.float64, False)

    def test_numbers_combine_as_in_python(self):
        def f(x, lr, step):
            lr *= 0.5 ** (step // 2) / (step + 1)
            return x * lr

        assert wg.jit(f)(np.ones(()), 0.1, 3).item() == f(1.0, 0.1, 3)

    def test_a_traced_count_never_multiplies_a_list_elementwise(self):
        assert wg.jit(lambda x, n: wg.stack([x] * n))(wg.ones(2), 3).shape == (3, 2)

    def test_numpy_arguments_are_not_kept(self):
        def f(x):
            y = x * w
            x[0] = 9
            return x, y

        data, w = np.ones(2), wg.Variable(np.ones(2))
        unchanged, (changed, y) = wg.jit(lambda x: x)(data), wg.jit(f)(data)
        assert_close(data, [9, 1])
        data[:] = 5
        y.sum().backward()
        assert_close([unchanged, changed, w.grad], [[1, 1], [9, 1], [1, 1]])

    def test_results_are_the_tensors_that_the_function_would_return(self):
        def f(x):
            y = x * 2
            return x, y, y, y.clone(), "text", 3

        x = wg.ones(2)
        argument, first, second, clone, *rest = wg.jit(f)(x)
        first[0] = 9
        assert (argument is x, second is first, clone.tolist(), rest) == (True, True, [2, 2], ["text", 3])


class TestCapturedTensors:
    def test_captured_tensors_are_live_and_differentiable(self):
        w, table = wg.Variable([1.0, 2.0]), wg.zeros((2, 2))
        row = table[0]
        f = count_calls(lambda x: (w * w * x + row).sum())
        compiled = wg.jit(f)
        assert_close(compiled(1.0), 5)
        w.assign([2.0, 3.0])
        table[0, 0] = 100
        compiled(1.0).backward()
        assert (float(compiled(1.0)), w.grad.tolist(), len(f.calls)) == (113, [4, 6], 1)

    def test_a_tensor_may_start_to_require_grad_later(self):
        w = wg.tensor(3.0)
        f = wg.jit(lambda: w * w)
        assert not f().requires_grad
        with wg.GradientTape() as tape:
            tape.watch(w)
            y = f()
        w.requires_grad_()
        f().backward()
        assert_close(w.grad, 6)
        w.requires_grad_(False)
        assert_close(tape.gradient(y, w), 6)

    def test_a_tensor_that_is_passed_and_captured_is_one_cell(self):
        w, other = wg.ones(1), wg.ones(1)

        @wg.jit
        def f(x):
            x += 1
            return w * 1

        assert [float(f(x)) for x in (other, w, other, w)] == [1, 2, 2, 3]

    def test_a_result_computed_after_assign_still_depends_on_the_leaf(self):
        def f():
            w.assign(3.0)
            return w * w

        w = wg.Variable(1.0)
        wg.jit(f)().backward()
        assert_close([w, w.grad], [3, 6])

    def test_the_backward_pass_does_not_repeat_a_matmul(self):
        w = wg.Variable(normal(20, 20))
        node = wg.jit(lambda x: wg.tanh(x @ w).sum())(normal(20, 20)).grad_fn
        call, residuals = node.pullback.func.__self__, node.pullback.args[0]
        program = residuals.trace_backward((1,), (False, False), call.program)[0]
        assert [line.op.name for line in program.equations].count("matmul") == 1


class TestState:
    @pytest.mark.parametrize("style", ["backward", "tape", "grad"])
    def test_a_training_step_leaves_what_the_eager_one_leaves(self, style):
        def train(wrap):
            w, average = wg.Variable(normal(3)), wg.Variable(np.zeros(3), trainable=False)

            @count_calls
            def step(x):
                loss_of = lambda w: ((x @ w - 1) ** 2).mean()
                with wg.GradientTape() as tape:
                    loss = loss_of(w)
                if style == "backward":
                    loss.backward()
                else:
                    w.grad = tape.gradient(loss, w) if style == "tape" else wg.grad(loss_of)(w)
                with wg.no_grad():
                    w[:] -= 0.1 * w.grad
                average.assign(0.9 * average + 0.1 * w)
                w.grad = None
                return loss

            run = wrap(step)
            return [run(wg.asarray(normal(8, 3, seed=seed))) for seed in range(5)], w, average, len(step.calls)

        *eager, _ = train(lambda f: f)
        *compiled, traces = train(wg.jit)
        assert_same(compiled, eager)
        assert (traces, compiled[1].trainable, compiled[2].requires_grad) == (1, True, False)

    def test_grad_accumulates_and_can_be_zeroed_inside(self):
        w = wg.Variable(1.0)
        step, clear = wg.jit(lambda w, x: (w * x).backward()), wg.jit(lambda: w.grad.zero_())
        for x in (1.0, 2.0, 4.0):
            step(w, x)
        assert_close(w.grad, 7)
        clear()
        step(w, 5.0)
        assert_close(w.grad, 5)

    def test_backward_raises_on_a_loss_whose_history_was_freed_inside_jit(self):
        def step():
            loss = w * w
            loss.backward()
            return loss

        w = wg.Variable(1.0)
        with pytest.raises(RuntimeError, match="retain_graph"):
            (wg.jit(step)() + w).backward()

    def test_a_failed_check_changes_nothing_even_if_its_result_is_unused(self):
        calls, table = wg.zeros(()), wg.arange(3.0)

        @wg.jit
        def f(i):
            calls.assign_add(1)
            table[i]

        f(-3)
        for index in (3, -4, wg.tensor([0, 2**40]), wg.tensor([2**64 - 1], wg.uint64)):
            with pytest.raises(IndexError, match=r"out of range for axis 0 of shape \(3,\)"):
                f(index)
        assert_close(calls, 1)

    def test_a_row_at_a_traced_position_is_a_view(self):
        @wg.jit
        def bump(x, i):
            row = x[i]
            row += 1

        x = wg.zeros((3, 2))
        bump(x, 1)
        assert_close(x, [[0, 0], [1, 1], [0, 0]])

    def test_a_write_that_cannot_reach_the_caller_raises(self):
        x = wg.zeros((2, 2))
        with pytest.raises(RuntimeError, match="container"):
            wg.jit(lambda state: state.update(w=state["w"] + 1))({"w": x})
        with pytest.raises(RuntimeError, match="view"):
            wg.vmap(lambda base, row: base.assign(1) + row)(x, x[0])
        assert_close(x, np.zeros((2, 2)))

    def test_views_that_are_passed_or_captured_beside_their_base_stay_live(self):
        def run(wrap):
            x, other = wg.arange(4.0).reshape(2, 2).clone(), wg.ones(2)
            column = x.T[1]

            def f(base, row):
                before = column * 1
                base[0] += 10
                row *= 2
                return before + column + base.sum()

            f = wrap(f)
            return [f(x, row) for row in (other, x[0], x[1], other)], x, other

        assert_same(run(wg.jit), run(lambda f: f))

    def test_a_traced_value_that_escapes_is_refused(self):
        kept = []
        wg.jit(lambda x: kept.append(x * 2))(wg.ones(2))
        with pytest.raises(RuntimeError, match="after jit ended"):
            kept[0] + 1


def features_and_loss(wrap, x):
    h, loss = wrap(lambda x: (h := x * 2, (h * h).sum()))(x)
    h.retain_grad()
    (loss + h.sum()).backward()
    return h.grad, x.grad


def a_written_argument_feeds_the_result(wrap, x):
    y = x * 1
    return wg.gradients(wrap(lambda y: (y.__imul__(2) ** 2).sum())(y), y)


def independent_results(wrap, x):
    spent = x * x
    spent.sum().backward()
    for y in wrap(lambda x, _: ((x**3).sum(), wg.exp(x).sum()))(x, spent):
        y.backward()
    return x.grad


def a_partial_write_of_constants(wrap, x):
    y = x * 2
    wrap(lambda y: y[:1].zero_())(y)
    with wg.no_grad():
        wrap(lambda y: y.__setitem__(1, 5))(y)
    return wg.gradients((y * y).sum(), x)


def an_assign_to_a_watched_tensor(wrap, x):
    x = x.detach()
    with wg.GradientTape() as tape:
        tape.watch(x)
        y = wrap(lambda x: (x.assign(x * 2) ** 2).sum())(x)
    return tape.gradient(y, x), x.requires_grad


def leaves_that_are_made_or_frozen_inside(wrap, x):
    plain = x.detach()
    made, y = wrap(lambda a, b: (wg.Variable(a.requires_grad_(False).__iadd__(1)), b.requires_grad_() ** 2))(x, plain)
    (made * y).sum().backward()
    return made.grad, plain.grad, x, x.requires_grad, isinstance(made, wg.Variable)


def a_compiled_pullback_of_a_compiled_call(wrap, x):
    return wrap(wg.vjp(wrap(wg.multiply), x, x)[1])(x)


def a_sum_of_an_unbatched_value(wrap, x):
    return wg.vmap(wg.grad(wrap(lambda y: (wg.psum(y, "i") + wg.psum(x, "i")).sum())), axis_name="i")(x)


@pytest.mark.parametrize(
    "scenario",
    [
        features_and_loss,
        a_written_argument_feeds_the_result,
        independent_results,
        a_partial_write_of_constants,
        an_assign_to_a_watched_tensor,
        leaves_that_are_made_or_frozen_inside,
        a_compiled_pullback_of_a_compiled_call,
        a_sum_of_an_unbatched_value,
    ],
)
def test_history_across_a_call_is_the_eager_one(scenario):
    eager, compiled = (scenario(wrap, wg.tensor([1.0, 2, 3], requires_grad=True)) for wrap in (lambda f: f, wg.jit))
    assert wg.tree.structure(compiled) == wg.tree.structure(eager)
    assert_same(compiled, eager)


def test_a_traced_integer_does_not_wrap_into_a_narrow_dtype():
    f, x = wg.jit(lambda x, n: x + n), wg.ones(1, wg.uint8)
    assert f(x, 254).tolist() == [255]
    with pytest.raises(OverflowError, match=r"300.*uint8"):
        f(x, 300)


def test_a_program_prints_as_a_typed_listing():
    w = wg.ones((3, 2))
    program = wg.make_program(lambda x, n: (x, (wg.tanh(x @ w)[:, ::-1] * np.float32([1, 2])).sum(1) * n), 1)(
        wg.ones((4, 3)), 2
    )
    assert str(program).splitlines() == [
        "program(a: f32[4,3], b: f32[3,2]):",
        "  c: f32[4,2] = matmul(a, b)",
        "  d: f32[4,2] = tanh(c)",
        "  e: f32[4,2] = slice[0:4, 1::-1](d)",
        "  f: f32[2] = constant([1.0, 2.0])",
        "  g: f32[4,2] = multiply(e, f)",
        "  h: f32[4] = sum[1](g)",
        "  i: f32[4] = multiply(h, 2.0)",
        "  return a, i",
    ]


def test_the_trace_that_creates_an_optimizers_slots_is_reused():
    def train(wrap):
        w = wg.Variable([1.0, -2.0])
        adam = wg.optim.Adam([w], lr=0.1)
        step = count_calls(lambda: adam.minimize(lambda: (w**4).sum()))
        run, saved = wrap(step), None
        for n in range(6):
            run()
            saved = adam.state_dict() if n == 1 else saved
            if n == 3:
                adam.load_state_dict(saved)  # This replaces the slots, which the next call must notice.
        return w, len(step.calls)

    (found, traces), (wanted, _) = train(wg.jit), train(lambda f: f)
    assert_close(found, wanted)
    assert traces == 2
