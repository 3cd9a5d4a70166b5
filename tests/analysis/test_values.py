import pytest

from hlotool.analysis.values import Value, ValueFlow, local_origin
from hlotool.hlo import parse, verify

STATE = "(f32[], f32[])"
TEXT = f"""HloModule m
same {{ ROOT x = f32[] parameter(0) }}
negated {{ y = f32[] parameter(0) ROOT minus = negate(y) }}
second {{ u = f32[] parameter(0) v = f32[] parameter(1) ROOT copied = copy(v) }}
test {{ tested = {STATE} parameter(0) ROOT never = pred[] constant(false) }}
body {{
  state = {STATE} parameter(0)
  kept = get-tuple-element(state), index=0
  old = get-tuple-element(state), index=1
  new = add(old, kept)
  fused = fusion(new, kept), kind=kLoop, calls=second
  ROOT next = tuple(fused, new)
}}
ENTRY e {{
  a = f32[] parameter(0) b = f32[] parameter(1) which = pred[] parameter(2)
  first = tuple(a, b)
  loop = while(first), condition=test, body=body
  carried = get-tuple-element(loop), index=0
  summed = get-tuple-element(loop), index=1
  ROOT chosen = conditional(which, carried, summed), true_computation=same, false_computation=negated
}}"""
MODULE = parse(TEXT)
NAMED = {instruction.name: instruction for instruction in MODULE.instructions()}


@pytest.mark.parametrize(
    ("name", "origins"),
    [("kept", {"a"}), ("carried", {"a"}), ("old", {"b", "new"}), ("chosen", {"a", "minus"}), ("a", {"a"})],
)
def test_origins(name, origins):
    verify(MODULE)
    assert {found.instruction.name for found in ValueFlow(MODULE).origins([Value(NAMED[name])])} == origins


def test_origins_through_arithmetic():
    found = ValueFlow(MODULE).origins([Value(NAMED["minus"])], lambda op: op.operands)
    assert set(found) == {Value(NAMED["a"]), Value(NAMED["b"])}


def test_destinations_reverse_sources():
    flow = ValueFlow(MODULE)
    values = [
        Value(op, (n,) if op.shape.is_tuple else ())
        for op in NAMED.values()
        for n in range(len(op.shape.elements) or 1)
    ]
    forwards = {(value, to) for value in values for to in flow.destinations(value)}
    assert len(forwards) > 15
    assert forwards == {(source, value) for value in values for source in flow.sources(value)}


def test_a_local_origin_stays_in_its_computation():
    assert local_origin(Value(NAMED["first"], (1,))) == Value(NAMED["b"])
    assert local_origin(Value(NAMED["old"])) == Value(NAMED["state"], (1,))
