"""Cases that must not fire, even when forced."""

import pytest

from hlotool.hlo import HloError, parse
from hlotool.passes.cleanup import to_dataflow
from hlotool.passes.decompose import DecomposeCollectives
from tests.passes.decompose.cases import MATMUL, decompose, matmul, over, program

ALL = over([[0, 1, 2, 3]])
GATHER = f"""
  shard = f32[2,8] parameter(0)
  w = f32[8,8] parameter(1)
  x = f32[8,8] all-gather(shard), {ALL}, dimensions={{0}}
"""
PRODUCT = f"""
  x = f32[8,8] parameter(0)
  w = f32[8,8] parameter(1)
  y = f32[8,8] dot(x, w), {MATMUL}
"""
REDUCE = f"  z = f32[8,8] all-reduce(y), {ALL}, to_apply=sum\n"
DOT = f"y = f32[8,8] dot(v, w), {MATMUL}"

CASES = {
    "feeds no matmul": program(4, GATHER + "y = f32[8,8] add(x, w)"),
    "it feeds no matmul": program(4, GATHER + f"v = f32[8,8] reverse(x), dimensions={{0}}\n{DOT}"),
    "reshape %v can't be computed a shard at a time": program(
        4, GATHER + f"v = f32[2,32] reshape(x)\nu = f32[32,8] parameter(2)\ny = f32[2,8] dot(v, u), {MATMUL}"
    ),
    "slice %v can't be computed a shard at a time": program(
        4, GATHER + f"v = f32[4,8] slice(x), slice={{[1:5], [0:8]}}\ny = f32[4,8] dot(v, w), {MATMUL}"
    ),
    "other operand of %y depends on it": program(
        4, GATHER + f"v = f32[8,8] tanh(x)\ny = f32[8,8] dot(x, v), {MATMUL}"
    ),
    "%y is a convolution": program(
        4,
        GATHER + "v = f32[8,8,1] reshape(x)\nk = f32[3,1,2] parameter(2)\n"
        "y = f32[8,6,2] convolution(v, k), window={size=3}, dim_labels=b0f_0io->b0f",
    ),
    "%y is ordered by a control edge": program(
        4, GATHER + f"v = f32[8,8] tanh(w)\ny = f32[8,8] dot(x, v), {MATMUL}, control-predecessors={{w}}"
    ),
    "%y is in a scheduling group": program(
        4, GATHER + f'y = f32[8,8] dot(x, w), {MATMUL}, frontend_attributes={{_scheduling_group_id="1"}}'
    ),
    "something other than a sum": program(4, PRODUCT + REDUCE, reducer="maximum"),
    "other than a sum": program(4, PRODUCT + REDUCE).replace("add(a, b)", "add(a, a)"),
    "something else needs the whole result of %y": program(4, PRODUCT + REDUCE + "r = f32[8,8] add(z, y)"),
    "no matmul feeds it": program(4, PRODUCT + "t = f32[8,8] tanh(y)\n" + REDUCE.replace("(y)", "(t)")),
    "its layout is fixed": program(4, PRODUCT + REDUCE.replace("=sum", "=sum, constrain_layout=true")),
    "too small to share out": matmul(4, (1, 3, 8, 2), reduce=[[0, 1, 2, 3]]),
    "groups differ in size": matmul(4, (1, 8, 8, 8), reduce=[[0, 1, 2], [3]]),
    "leave some devices out": matmul(4, (1, 8, 8, 8), reduce=[[0, 1]]),
    "both replicas and partitions": matmul(2, (1, 8, 8, 8), reduce=[[0, 1, 2, 3]]).replace(
        "num_partitions=2", "num_partitions=2, replica_count=2"
    ),
    "the header gives no num_partitions": program(
        4, PRODUCT + "z = f32[8,8] all-reduce(y), to_apply=sum"
    ).replace(", num_partitions=4", ""),
    "has a dynamic shape": program(4, PRODUCT + REDUCE).replace("f32[8,8]", "f32[<=8,<=8]"),
}


def as_dataflow(text):
    to_dataflow(module := parse(text))
    return str(module)


@pytest.mark.parametrize("reason", CASES)
def test_it_says_why_and_changes_nothing(reason):
    after, context = decompose(CASES[reason])
    assert str(after) == as_dataflow(CASES[reason])
    assert not context.changes
    (refusal,) = context.refusals
    assert reason in refusal.text


def test_a_combined_collective_that_does_not_pay_stays_combined():
    text = program(4, PRODUCT + f"z = (f32[8,8], f32[8,8]) all-reduce(y, w), {ALL}, to_apply=sum")
    after, context = decompose(text, force=False)
    assert str(after) == as_dataflow(text)
    assert [(refusal.instruction, refusal.text[:9]) for refusal in context.refusals] == [
        ("z", "operand 0"),
        ("z", "operand 1"),
    ]


def test_an_unknown_option_value_is_an_error():
    with pytest.raises(HloError, match="no direction 'left'"):
        DecomposeCollectives(direction="left")
