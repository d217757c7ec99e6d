"""Liveness and partitioning, on steps written as text: "c=ab" reads a and b, and writes c."""

from wengert.core.ir.analysis import Dataflow, dead_after, last_uses

DATAFLOW = Dataflow(reads=lambda step: step.split("=")[1], writes=lambda step: step.split("=")[0])
STEPS = ["b=a", "c=x", "d=b", "e=c"]


def test_liveness_keeps_what_the_outputs_need():
    live = DATAFLOW.liveness(STEPS, "d")
    assert (live.steps, live.values) == (["b=a", "d=b"], set("abd"))


def test_a_step_that_must_run_keeps_its_operands_alive():
    assert DATAFLOW.liveness(STEPS, "", must_run=lambda step: step == "e=c").steps == ["c=x", "e=c"]


def test_an_available_value_is_not_computed():
    assert DATAFLOW.liveness(STEPS, "d", available="b").steps == ["d=b"]


def test_a_trimmed_step_needs_less():
    def trim(step, needed):
        return "y=b" if step == "yz=bc" and "z" not in needed else step

    assert DATAFLOW.liveness([*STEPS, "yz=bc"], "y", trim=trim).steps == ["b=a", "y=b"]


def test_free_values_come_in_the_order_of_their_first_use():
    assert DATAFLOW.free_values(["c=xa", "d=cax"], "dq") == ("x", "a", "q")


def test_a_stage_returns_only_what_is_used_after_it():
    stages = DATAFLOW.partition([["b=a", "c=b", "d=b"], ["e=a"], ["f=ce"]], "fd")
    assert [("".join(stage.inputs), "".join(stage.outputs)) for stage in stages] == [
        ("a", "cd"),
        ("a", "e"),
        ("ce", "f"),
    ]


def test_a_value_dies_at_its_last_use_unless_it_is_an_output():
    uses = ["ab", "bc", "ad"]
    assert last_uses(uses) == {"a": 2, "b": 1, "c": 1, "d": 2}
    assert dead_after(uses, "d") == [[], ["b", "c"], ["a"]]
