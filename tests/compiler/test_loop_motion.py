import pytest

import hlotool
from hlotool.hlo import verify
from tests.fixtures.texts import module_of

A = "f32[1024,1024]"
STATE = f"(s32[], {A}, {A}, {A})"
GROUP = "channel_id=1, use_global_device_ids=true, replica_groups={{0,1,2,3}}"


def runs(body):
    """How often each op runs in eight trips. `body` makes `x2` and `sum2`, and `w` doesn't change."""
    computations = f"""
    body {{
      s = {STATE} parameter(0)
      i = s32[] get-tuple-element(s), index=0
      x = {A} get-tuple-element(s), index=1
      total = {A} get-tuple-element(s), index=2
      w = {A} get-tuple-element(s), index=3
      one = s32[] constant(1)
      i2 = s32[] add(i, one)
      {body}
      ROOT s2 = {STATE} tuple(i2, x2, total2, w)
    }}
    condition {{
      t = {STATE} parameter(0)
      j = s32[] get-tuple-element(t), index=0
      n = s32[] constant(8)
      ROOT more = pred[] compare(j, n), direction=LT
    }}"""
    entry = f"""p = {A} parameter(0)
      q = {A} parameter(1)
      r = {A} parameter(2)
      zero = s32[] constant(0)
      first = {STATE} tuple(zero, p, q, r)
      loop = {STATE} while(first), condition=condition, body=body
      last = {A} get-tuple-element(loop), index=1
      all = {A} get-tuple-element(loop), index=2
      ROOT both = ({A}, {A}) tuple(last, all)"""
    result = hlotool.estimate(module_of(entry, computations, devices=4), chip="v5p")
    verify(result.module)
    transfers = [op for op in result.ops if op.cost.transfer and op.cost.transfer.is_network]
    return [op.runs for op in transfers or [op for op in result.ops if op.cost.matmul_flops]]


@pytest.mark.parametrize(
    ("reducer", "next_x", "expected"),
    [
        ("sum", "multiply(x, w)", 1),
        ("largest", "multiply(x, w)", 8),
        ("sum", "multiply(x, total)", 8),
        ("sum", "multiply(x, g)", 8),
    ],
)
def test_a_sum_that_is_only_accumulated_runs_once(reducer, next_x, expected):
    body = f"""g = {A} all-reduce(x), {GROUP}, to_apply={reducer}
      turned = {A} transpose(g), dimensions={{1,0}}
      total2 = {A} add(turned, total)
      x2 = {A} {next_x}"""
    assert runs(body) == [expected]


@pytest.mark.parametrize(("operand", "expected"), [("w", 1), ("x", 8)])
def test_work_on_what_does_not_change_runs_once(operand, expected):
    body = f"""turned = {A} transpose(w), dimensions={{1,0}}
      square = {A} dot({operand}, turned), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
      x2 = {A} multiply(x, square)
      total2 = {A} add(total, x)"""
    assert runs(body) == [expected]


def test_a_gather_stays_since_it_grows():
    body = f"""part = f32[256,1024] slice(w), slice={{[0:256], [0:1024]}}
      whole = {A} all-gather(part), dimensions={{0}}, {GROUP}
      x2 = {A} multiply(x, whole)
      total2 = {A} add(total, x)"""
    assert runs(body) == [8]
