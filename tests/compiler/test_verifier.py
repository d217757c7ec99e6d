"""The verifier of the kernel IR accepts what the compiler produces, and rejects a broken plan of each kind."""

import numpy as np
import pytest

import wengert as wg
from wengert.backends.cpu.rewrites import rewrite
from wengert.compiler import memory, pipeline
from wengert.compiler.kernels import (
    Access,
    BoundsCheckStep,
    Buffer,
    HostCall,
    Kernel,
    LoopNest,
    MatmulStep,
    Plan,
    SortStep,
    Store,
    StridedView,
    WhileLoop,
    dense_access,
    load,
)
from wengert.compiler.verifier import verify_plan, verify_workspace
from wengert.core.dtypes import bool_, complex64, float16, float32, float64, int64
from wengert.core.ir import verifier
from wengert.core.ir.scalar import Expr, literal
from wengert.core.ir.verifier import VerificationError
from wengert.core.values import ArrayType
from wengert.ops.effects import Effect
from wengert.ops.gathering import BoundsCheck


def floats(count, size=4):
    return [Buffer(float32, size) for _ in range(count)]


def whole(buffer):
    return dense_access(buffer, (buffer.size,))


def fill(target, value):
    return LoopNest((target.size,), [Store(whole(target), value)])


def copy(source, target):
    return fill(target, load(whole(source)))


def assert_rejected(inputs, outputs, steps, message, **options):
    with pytest.raises(VerificationError, match=message):
        verify_plan(Plan(inputs, outputs, steps), "a test", **options)


@pytest.mark.parametrize("dtype", ["float32", "float16", "complex64"])
def test_a_compiled_program_with_every_kind_of_step_is_accepted(dtype, monkeypatch):
    def f(x, indices):
        x = wg.fori_loop(0, 3, lambda _, y: y @ y, x)
        order = wg.argsort(abs(x[indices]))
        return x - x.sum(axis=1, keepdims=True), order, wg.fft.fft(x.astype(wg.complex64))

    monkeypatch.setattr(verifier, "ENABLED", True)
    program = wg.make_program(f)(wg.ones((16, 16), dtype=dtype), wg.arange(3))
    memory.assign_offsets(pipeline.plan_for(program, rewrite))


class TestWrittenBeforeRead:
    def test_a_temporary_is_read_too_early(self):
        x, temporary, out = floats(3)
        verify_plan(Plan([x], [out], [copy(x, temporary), copy(temporary, out)]), "a test")
        assert_rejected([x], [out], [copy(temporary, out), copy(x, temporary)], "read before")

    def test_an_output_is_only_partly_written(self):
        x, out = floats(2)
        assert_rejected([x], [out], [LoopNest((3,), copy(x, out).stores)], "read before all of it is written")

    def test_a_product_adds_to_an_unwritten_buffer(self):
        x, out = floats(2)
        a = dense_access(x, (2, 2, 1))
        product = MatmulStep((2, 2, 1), 1, a, Access(x, 0, (1, 0, 0)), a._replace(buffer=out), None, True)
        assert_rejected([x], [out], [product], "read before")

    def test_a_loop_may_not_run(self):
        x, out = floats(2)
        flag = Buffer(bool_, 1)
        assert_rejected([x], [], [WhileLoop([flag], [])], r"bool\[1\] is read before")
        steps = [fill(flag, literal(False, bool_)), WhileLoop([flag], [copy(x, out)])]
        assert_rejected([x], [out], steps, r"f32\[4\] is read before")

    def test_a_local_buffer_does_not_outlive_its_kernel(self):
        x, local, out = floats(3)
        assert_rejected([x], [out], [Kernel([copy(x, local)], {local: 1}), copy(local, out)], "read before")

    def test_a_range_check_reads_an_unwritten_buffer(self):
        bound = Access(Buffer(int64, 1), 0, ())
        assert_rejected([], [], [BoundsCheckStep(bound, bound, BoundsCheck(0, 1, IndexError, ""))], "read before")

    def test_an_input_or_a_constant_is_overwritten(self):
        x, y = floats(2)
        assert_rejected([x, y], [], [copy(x, y)], "overwritten")
        assert_rejected([x], [], [copy(x, Buffer(float32, 4, np.ones(4, float32)))], "overwritten")


class TestBounds:
    @pytest.mark.parametrize(("offset", "stride"), [(1, 1), (0, 2), (2, -1), (-1, 1)])
    def test_a_load_or_a_store(self, offset, stride):
        x, out = floats(2)
        assert_rejected([x], [out], [fill(out, load(Access(x, offset, (stride,))))], "out of bounds")
        store = Store(Access(out, offset, (stride,)), load(whole(x)))
        assert_rejected([x], [out], [LoopNest((4,), [store])], "out of bounds")

    def test_the_strides_do_not_match_the_loops(self):
        x, out = floats(2)
        assert_rejected([x], [out], [fill(out, load(Access(x, 0, (2, 1))))], "2 strides for 1 loops")

    def test_a_product(self):
        x, out = floats(2)
        a, result = dense_access(x, (2, 2)), dense_access(out, (2, 2))
        verify_plan(Plan([x], [out], [MatmulStep((2, 2), 2, a, a, result)]), "a test")
        assert_rejected([x], [out], [MatmulStep((2, 2), 3, a, a, result)], "out of bounds")
        assert_rejected([x], [out], [MatmulStep((2, 2), 2, a, a, result, ([(2, 3)], [(2, 1)]))], "out of bounds")

    def test_the_scratch_space_of_a_sort(self):
        keys, scratch, out = (Buffer(int64, 4) for _ in range(3))
        steps = [fill(keys, literal(0, int64)), SortStep(1, 4, whole(keys), whole(scratch), whole(out))]
        assert_rejected([], [out], steps, "elements 0 to 7")

    def test_the_argument_of_a_host_call(self):
        (x,) = floats(1)
        assert_rejected(
            [x], [], [HostCall(Effect(), [StridedView(whole(x), ArrayType((5,), float32))], [])], "out of bounds"
        )

    def test_a_row_of_a_local_buffer(self):
        x, local = floats(2)
        assert_rejected([x], [], [Kernel([copy(x, local)], {local: 2})], "leaves its row")

    def test_the_nests_of_a_kernel_have_different_rows(self):
        nests = [fill(Buffer(float32, size), literal(0, float32)) for size in (3, 4)]
        assert_rejected([], [], [Kernel(nests)], "differ in their first loop")

    def test_a_reduction_moves_along_its_reduced_loop(self):
        x, out = floats(2)
        nest = LoopNest((4,), [Store(whole(out), load(whole(x)), "add")], frozenset({0}))
        assert_rejected([x], [out], [nest], "varies along a reduced loop")


class TestDtypes:
    X = Buffer(float32, 4)
    SINGLE, DOUBLE = literal(1, float32), literal(1, float64)

    @pytest.mark.parametrize(
        "value",
        [
            Expr("add", (SINGLE, DOUBLE), float32),
            Expr("less", (SINGLE, DOUBLE), bool_),
            Expr("less", (SINGLE, SINGLE), float32),
            Expr("where", (SINGLE, SINGLE, SINGLE), float32),
            Expr("bitcast", (DOUBLE,), float32),
            Expr("real", (SINGLE,), float32),
            Expr("complex", (DOUBLE, DOUBLE), complex64),
            Expr("constant", (), float32, DOUBLE.detail),
            Expr("load", (), float64, whole(X)),
            load(whole(X), dynamic_offset=SINGLE),
        ],
        ids=lambda value: value.opcode,
    )
    def test_an_expression(self, value):
        out = Buffer(value.dtype, 4)
        assert_rejected([self.X], [out], [fill(out, value)], f"the dtypes of {value.opcode}")

    def test_a_store(self):
        (out,) = floats(1)
        assert_rejected([], [out], [fill(out, self.DOUBLE)], "used for values of dtype f64")
        nest = LoopNest((4,), [Store(whole(out), self.SINGLE, dynamic_offset=self.SINGLE)])
        assert_rejected([], [out], [nest], "the index of a store")

    def test_a_product(self):
        a, out = dense_access(self.X, (2, 2)), dense_access(Buffer(float64, 4), (2, 2))
        assert_rejected([self.X], [], [MatmulStep((2, 2), 2, a, a, out)], "used for values of dtype f64")

    @pytest.mark.parametrize("dtype", [float16, complex64])
    def test_legalization_leaves_a_dtype_behind(self, dtype):
        out = Buffer(dtype, 4)
        verify_plan(Plan([], [out], [fill(out, literal(1, dtype))]), "a test")
        assert_rejected([], [out], [fill(out, literal(1, dtype))], "still has dtype", is_legalized=True)


class TestWorkspace:
    def test_only_buffers_that_are_live_at_once_must_be_apart(self):
        x, a, b, c, out = floats(5)
        plan = Plan([x], [out], [copy(x, a), copy(a, b), copy(b, c), copy(c, out)])
        verify_workspace(plan, {a: 0, b: 16, c: 0}, 32)
        for offsets in ({a: 0, b: 12, c: 32}, {a: 0, b: 16, c: 4}, {a: 0, b: 16, c: 16}):
            with pytest.raises(VerificationError, match=r"after memory planning: .* overlaps"):
                verify_workspace(plan, offsets, 48)

    def test_a_buffer_from_before_a_loop_is_live_in_all_of_it(self):
        x, before, a, b = floats(4)
        flag = Buffer(bool_, 1)
        loop = WhileLoop([flag], [copy(before, a), copy(a, b)])
        plan = Plan([x], [], [fill(flag, literal(True, bool_)), copy(x, before), loop])
        verify_workspace(plan, *memory.assign_offsets(plan))
        for offset in (0, 16):
            with pytest.raises(VerificationError, match="overlaps"):
                verify_workspace(plan, {flag: 0, before: 16, a: 32, b: offset}, 48)

    @pytest.mark.parametrize(("offset", "message"), [(None, "does not lie"), (20, "does not lie"), (2, "misaligned")])
    def test_a_buffer_has_no_valid_offset(self, offset, message):
        x, temporary = floats(2)
        with pytest.raises(VerificationError, match=message):
            verify_workspace(Plan([x], [], [copy(x, temporary)]), {} if offset is None else {temporary: offset}, 32)

    def test_the_planner_is_verified(self, monkeypatch):
        x, a, b = floats(3)
        monkeypatch.setattr(verifier, "ENABLED", True)
        monkeypatch.setattr(memory, "_reserved_bytes", lambda buffer, capacities: 8)
        with pytest.raises(VerificationError, match="after memory planning"):
            memory.assign_offsets(Plan([x], [], [copy(x, a), copy(a, b)]))


@pytest.mark.parametrize("name", ["lower", "legalize", "fuse"])
def test_a_broken_pass_is_blamed(name, monkeypatch):
    real_pass = getattr(pipeline, name)

    def drop_first_step(argument):
        plan = real_pass(argument)
        return Plan(plan.inputs, plan.outputs, plan.steps[1:])

    monkeypatch.setattr(verifier, "ENABLED", True)
    monkeypatch.setattr(pipeline, name, drop_first_step)
    with pytest.raises(VerificationError, match=rf"after {name}: .*\n> loop \[100\]: .*subtract"):
        wg.jit(lambda x: x - x.sum())(wg.ones(100))
