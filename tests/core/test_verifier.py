"""The verifier of programs accepts what tracing produces, and rejects a broken program of each kind."""

import numpy as np
import pytest

import wengert as wg
from wengert.compiler import pipeline
from wengert.core.ir import verifier
from wengert.core.ir.program import Equation, Literal, Program, Var
from wengert.core.ir.verifier import VerificationError, verify_program
from wengert.core.values import ArrayType
from wengert.interpreters.control.branch import Branch
from wengert.interpreters.control.call import Call
from wengert.interpreters.control.loop import Loop
from wengert.interpreters.control.scan import Scan
from wengert.interpreters.staging import StagingInterpreter
from wengert.ops.elementwise import add, cos, sin


def var(*shape, dtype="float32"):
    return Var(ArrayType(shape, np.dtype(dtype)))


def one_equation(op, args, results):
    return Program(tuple(args), (Equation(op, tuple(args), tuple(results)),), tuple(results))


def identity(*variables):
    return Program(variables, (), variables)


def assert_rejected(program, message):
    with pytest.raises(VerificationError, match=message):
        verify_program(program, "a test")


def test_a_traced_program_with_control_flow_is_accepted():
    def f(xs):
        total, ys = wg.scan(lambda carry, x: (carry + x.sum(), wg.sin(x)), wg.zeros(()), xs)
        total = wg.while_loop(lambda value: value < 10, lambda value: value + 1, total)
        return wg.cond(total > 0, wg.sin, wg.cos, ys)

    verify_program(wg.make_program(f)(wg.ones((4, 3))), "tracing")


def test_a_variable_is_used_before_it_is_defined():
    x, y, z = var(), var(), var()
    assert_rejected(Program((x,), (Equation(cos, (y,), (z,)), Equation(sin, (x,), (y,))), (z,)), "cos uses a variable")


def test_a_variable_is_defined_twice():
    x, y = var(), var()
    assert_rejected(Program((x,), (Equation(sin, (x,), (y,)), Equation(cos, (x,), (y,))), (y,)), "cos defines")
    assert_rejected(one_equation(sin, [x], [x]), "sin defines")
    assert_rejected(one_equation(Call(identity(var(), var())), [x, var()], [y, y]), "a second time")
    assert_rejected(identity(x, x), "an input is listed twice")


def test_an_output_is_not_defined():
    assert_rejected(Program((var(),), (), (var(),)), "an output is never defined")
    verify_program(Program((), (), (Literal(np.ones(3)),)), "a test")


@pytest.mark.parametrize("results", [[var(4)], [var(3, dtype="float64")], [var(3), var(3)]])
def test_the_results_have_other_types_than_the_op_infers(results):
    assert_rejected(one_equation(sin, [var(3)], results), r"the results of sin .* should have \(f32\[3\]\)")


def test_the_op_rejects_its_operands():
    assert_rejected(one_equation(add, [var(3), var(4)], [var(4)]), "add rejects operands")


def test_a_nested_program_is_broken():
    broken = Program((var(),), (), (var(),))
    assert_rejected(one_equation(Call(broken), [var()], [var()]), "a test, inside jit: an output is never defined")
    branch = Branch(identity(var()), broken)
    assert_rejected(one_equation(branch, [var(dtype="int64"), var()], [var()]), "inside branch")


def flag():
    return var(dtype="bool")


@pytest.mark.parametrize(
    ("op", "args", "results"),
    [
        (Call(identity(var(3))), [var(4)], [var(3)]),
        (Call(identity(var(3))), [var(3), var(3)], [var(3)]),
        (Loop(identity(flag(), var(3))), [flag(), var(4)], [flag(), var(4)]),
        (Branch(identity(var(3)), identity(var(4))), [var(dtype="int64"), var(3)], [var(3)]),
        (Scan(identity(var(3)), 0, 1, 5, False), [var(5, 4)], [var(5, 3)]),
    ],
    ids=["call", "call with an extra operand", "loop", "branch", "scan"],
)
def test_the_inputs_of_a_nested_program_differ_from_the_operands(op, args, results):
    assert_rejected(one_equation(op, args, results), f"the inputs of the program in {op.name}")


@pytest.mark.parametrize(
    ("op", "args", "results"),
    [
        (Loop(Program((flag(),), (), (Literal(np.ones(())),))), [flag()], [flag()]),
        (Branch(identity(var()), Program((var(),), (), ())), [var(dtype="int64"), var()], [var()]),
        (Scan(Program((var(),), (), (Literal(np.ones(2)),)), 1, 0, 5, False), [var()], [var()]),
    ],
    ids=["loop", "branch", "scan"],
)
def test_the_outputs_of_a_nested_program_differ_from_the_results(op, args, results):
    assert_rejected(one_equation(op, args, results), f"the outputs of the program in {op.name}")


def test_a_pass_changes_the_types_of_the_program():
    x = var(3)
    with pytest.raises(VerificationError, match="the inputs have types"):
        verify_program(identity(x), "a test", original=identity(var(4)))
    with pytest.raises(VerificationError, match="the outputs have types"):
        verify_program(Program((x,), (), ()), "a test", original=identity(x))


def test_the_error_names_the_pass_and_shows_the_nearby_equations():
    chain = [var() for _ in range(21)]
    equations = [Equation(sin, (chain[n],), (chain[n + 1],)) for n in range(20)]
    equations[10] = Equation(cos, (var(),), (chain[11],))
    with pytest.raises(VerificationError) as caught:
        verify_program(Program((chain[0],), tuple(equations), ()), "my pass")
    first, *excerpt = str(caught.value).splitlines()
    assert first.startswith("invalid IR after my pass: ")
    assert ["cos(" in line for line in excerpt] == [line.startswith(">") for line in excerpt]
    assert sum("sin(" in line for line in excerpt) == 6


def test_tracing_is_verified_only_if_the_switch_is_on(monkeypatch):
    interpreter = StagingInterpreter("jit")
    interpreter.add_equation(sin, (var(),), [var().type])
    monkeypatch.setattr(verifier, "ENABLED", False)
    interpreter.finish([])
    monkeypatch.setattr(verifier, "ENABLED", True)
    with pytest.raises(VerificationError, match="after tracing"):
        interpreter.finish([])


@pytest.mark.parametrize("name", ["simplify", "narrow"])
def test_a_broken_compiler_pass_is_blamed(name, monkeypatch):
    monkeypatch.setattr(verifier, "ENABLED", True)
    monkeypatch.setattr(pipeline, name, lambda program: Program(program.inputs, (), program.outputs))
    with pytest.raises(VerificationError, match=f"after {name}"):
        wg.jit(lambda x: wg.sin(x))(wg.ones(3))


def test_pruning_does_not_define_an_input_again():
    x, y, first, second = var(), var(), var(), var()
    equation = Equation(Call(identity(var(), var())), (x, y), (first, second))
    program = Program((x, y, first), (equation,), (first, second)).pruned()
    verify_program(program, "pruning")
    assert program.replay([np.float32(1), np.float32(2), np.float32(3)]) == [3, 2]
