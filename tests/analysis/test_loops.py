import itertools
import operator

import ml_dtypes
import numpy as np
import pytest

from hlotool.analysis.loops import TripCounts
from hlotool.hlo import parse, verify
from hlotool.hlo.sources import source_location

STATE = "(s32[], s32[])"


def loop(start, direction, limit, step, *, update="add(i, step)", bound="s32[] constant({})", carry="n"):
    return f"""HloModule m
cond {{
  s = {STATE} parameter(0)
  i = s32[] get-tuple-element(s), index=0
  n = s32[] get-tuple-element(s), index=1
  ROOT t = pred[] compare(i, n), direction={direction}
}}
body {{
  s = {STATE} parameter(0)
  i = s32[] get-tuple-element(s), index=0
  n = s32[] get-tuple-element(s), index=1
  step = s32[] constant({step})
  next = s32[] {update}
  less = s32[] subtract(n, step)
  ROOT r = {STATE} tuple(next, {carry})
}}
ENTRY e {{
  first = s32[] constant({start})
  copied = s32[] copy(first)
  limit = {bound.format(limit)}
  state = {STATE} tuple(copied, limit)
  ROOT w = {STATE} while(state), condition=cond, body=body
}}"""


def trips(text):
    module = parse(text)
    verify(module)
    return TripCounts(module).of(module.find("while")[-1])


@pytest.mark.parametrize("direction", ["LT", "LE", "GT", "GE", "NE", "EQ"])
def test_counts_match_running_the_loop(direction):
    holds = getattr(operator, direction.lower())
    for start, limit, step in itertools.product([-3, 1, 8], [1, 7], [-2, 0, 1, 3]):
        ran = next((n for n in range(100) if not holds(start + n * step, limit)), None)
        assert trips(loop(start, direction, limit, step)) == ran, (start, limit, step)


def test_both_sides_may_move():
    assert trips(loop(0, "LT", 10, 1, carry="less")) == 5


def test_unknown_counts():
    assert trips(loop(0, "LT", 0, 1, bound="s32[] parameter({})")) is None
    assert trips(loop(0, "LT", 64, 2, update="multiply(i, step)")) is None
    assert trips(loop(0, "LE", 2**31 - 1, 1)) is None  # the counter wraps around


def test_a_bound_is_followed_out_through_a_call():
    inner = loop(0, "LT", 0, 1, bound="s32[] parameter({})").replace("ENTRY e", "inner")
    assert trips(f"{inner}\nENTRY e {{ n = s32[] constant(9) c = {STATE} call(n), to_apply=inner }}") == 9


def test_a_recorded_count_is_used():
    text = loop(0, "LT", 0, 1, bound="s32[] parameter({})")
    assert trips(text.replace("body=body", 'body=body, backend_config={"known_trip_count":{"n":"6"}}')) == 6


@pytest.mark.parametrize("name", ["scan_counted_once.hlo", "scan_counted_once.pre.hlo"])
def test_a_scan_before_and_after_compiling(faults, name):
    assert trips((faults / name).read_text()) == 12


def test_source_locations_from_tables_and_from_metadata(forms):
    fusion = parse((forms / "plain.hlo").read_text()).entry.root
    found = source_location(fusion)
    assert (str(found), found.function) == ("forms.py:6", "tiny")
    old = parse('a = f32[] parameter(0), metadata={source_file="/x/y.py" source_line=3}').entry.root
    assert str(source_location(old)) == "y.py:3"


TEST = "ROOT t = pred[] compare(i, n), direction=LT"


def test_negated_and_combined_tests():
    text = loop(0, "LT", 10, 1)
    assert trips(text.replace(TEST, "c = pred[] compare(i, n), direction=GE ROOT t = pred[] not(c)")) == 10
    both = "k = s32[] constant(4) a = compare(i, n), direction=LT b = compare(i, k), direction=LE"
    assert trips(text.replace(TEST, f"{both} ROOT t = pred[] and(a, b)")) == 5


@pytest.mark.parametrize(("start", "expected"), [(2, 5), (7, 0)])
def test_the_state_may_carry_the_answer(start, expected):
    text = f"""cond {{ s = (s32[], pred[]) parameter(0) ROOT t = get-tuple-element(s), index=1 }}
    body {{
      s = (s32[], pred[]) parameter(0) i = get-tuple-element(s), index=0
      one = s32[] constant(1) n = s32[] constant(7) j = add(i, one) t = compare(j, n), direction=LT
      ROOT r = tuple(j, t)
    }}
    ENTRY e {{
      i = s32[] constant({start}) n = s32[] constant(7) t = compare(i, n), direction=LT s = tuple(i, t)
      ROOT w = while(s), condition=cond, body=body
    }}"""
    assert trips(text) == expected


def test_a_loop_may_start_where_another_ended():
    second = """w = while(state), condition=cond, body=body
    reached = get-tuple-element(w), index=0 end = s32[] constant(30) again = tuple(reached, end)
    ROOT v ="""
    module = parse(loop(0, "LT", 10, 3).replace(f"ROOT w = {STATE} while(state)", f"{second} while(again)"))
    assert [TripCounts(module).of(each) for each in module.find("while")] == [4, 6]


def test_a_float_counter_stalls_where_its_type_cannot_add_one():
    assert trips(loop(0, "LT", 200, 1).replace("s32", "bf16")) == 200
    assert trips(loop(0, "LT", 512, 1).replace("s32", "bf16")) is None


def test_a_value_is_never_below_itself():
    text = loop(0, "LT", 0, 1, bound="s32[] parameter({})")
    assert trips(text.replace("compare(i, n)", "compare(n, n)")) == 0


def test_a_counter_that_does_not_step_evenly_is_run():
    assert trips(loop(1, "LT", 100, 2, update="multiply(i, step)")) == 7
    assert trips(loop(-100, "NE", 0, 3, update="divide(i, step)")) == 5  # -33, -11, -3, -1, 0


def test_a_64_bit_counter_as_the_tpu_compiler_splits_it():
    state = "(u32[], u32[])"
    halves = f"""s = {state} parameter(0)
      low = u32[] get-tuple-element(s), index=0
      high = u32[] get-tuple-element(s), index=1
      one = u32[] constant(1)"""
    text = f"""HloModule m
    cond {{ {halves}
      signed = s32[] bitcast-convert(high)
      under = pred[] compare(signed, s32[] constant(1)), direction=LT
      level = pred[] compare(high, one), direction=EQ
      below = pred[] compare(low, u32[] constant(5)), direction=LT
      ROOT t = pred[] or(under, pred[] and(level, below))
    }}
    body {{ {halves}
      next = u32[] add(low, one)
      carries = pred[] compare(next, low), direction=LT
      ROOT r = {state} tuple(next, u32[] select(carries, u32[] add(high, one), high))
    }}
    ENTRY e {{
      first = {state} tuple(u32[] constant({2**32 - 3}), u32[] constant(0))
      ROOT w = {state} while(first), condition=cond, body=body
    }}"""
    assert trips(text) == 3 + 5


def through(dtypes, value):
    """HLO that converts an s32 to each type in turn, and back."""
    for dtype in [*dtypes, "s32"]:
        value = f"{dtype}[] convert({value})"
    return value


@pytest.mark.parametrize("dtype", ["bf16", "f16", "f32", "s8", "u8", "s16", "u32", "s64", "pred"])
@pytest.mark.parametrize("place", ["test", "bound", "start", "update"])
def test_converts_round_and_wrap_as_numpy_does(dtype, place):
    names = {"bf16": ml_dtypes.bfloat16, "f16": np.float16, "f32": np.float32, "pred": np.bool_}
    held = names.get(dtype) or np.dtype(f"{dtype[0].replace('s', 'i')}{int(dtype[1:]) // 8}")

    def at(where, value):
        return int(np.int32(value).astype(held).astype(np.int32)) if where == place else value

    for start, limit, step in [(259, 260, 1), (100, 300, 1), (-5, 131, 7), (2040, 2061, 3), (0, 100, 9)]:
        text = loop(start, "LT", limit, step)
        old, new = {
            "test": ("compare(i, n)", f"compare({through([dtype], 'i')}, n)"),
            "bound": ("tuple(copied, limit)", f"tuple(copied, {through([dtype], 'limit')})"),
            "start": ("copy(first)", f"copy({through([dtype], 'first')})"),
            "update": ("tuple(next, n)", f"tuple({through([dtype], 'next')}, n)"),
        }[place]
        i, ran = at("start", start), 0
        while at("test", i) < at("bound", limit) and ran < 1000:
            i, ran = at("update", i + step), ran + 1
        assert trips(text.replace(old, new)) == (ran if ran < 1000 else None), (start, limit, step)


def test_a_counter_that_rounds_up_to_its_bound_runs_no_trip(faults):
    assert trips((faults / "trials/bf16_counter.hlo").read_text()) == 0


def test_a_long_loop_is_counted_through_a_convert_that_keeps_its_values():
    text = loop(0, "LT", 10**7, 1).replace("compare(i, n)", f"compare({through(['f32', 'u32'], 'i')}, n)")
    assert trips(text) == 10**7


def test_rounding_that_xla_may_skip_leaves_the_count_unknown():
    text = loop(259, "LT", 260, 1).replace("compare(i, n)", f"compare({through(['f32', 'bf16'], 'i')}, n)")
    assert trips(text) is None


def test_a_literal_is_rounded_to_its_type():
    assert trips(loop(0, "LT", 257, 4).replace("s32", "bf16")) == 64  # the bound is 256


def test_a_value_and_its_rounded_copy_are_not_the_same():
    text = loop(0, "LT", 0, 1, bound="s32[] parameter({})")
    assert trips(text.replace("compare(i, n)", f"compare(n, {through(['bf16'], 'n')})")) is None


def test_an_inner_loop_may_advance_the_counter():
    inner = loop(0, "LT", 0, 1).split("ENTRY")[0].replace("cond", "cond2").replace("body", "body2")
    update = "get-tuple-element(while(tuple(i, add(i, step))), condition=cond2, body=body2), index=0"
    assert trips(loop(0, "LT", 20, 3, update=update).replace("HloModule m\n", inner)) == 7


def test_any_test_of_even_counters_may_be_long():
    either = "k = s32[] constant(4) a = compare(i, n), direction=LT b = compare(i, k), direction=LE"
    assert trips(loop(0, "LT", 10**9, 1).replace(TEST, f"{either} ROOT t = pred[] or(a, b)")) == 10**9
