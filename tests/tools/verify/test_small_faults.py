"""Faults that hide under a tolerance or away from ordinary data, each beside a right rewrite like it."""

import numpy as np
import pytest

import hlotool
from hlotool.hlo import Builder, parse
from hlotool.tools.verify.inputs import Inputs
from hlotool.xla.dtypes import numpy_dtype
from hlotool.xla.portable import portable


def named(*lines, dtype="f32", arguments="x y"):
    """`c = 3` is that constant in every place. The last line is the result."""
    text = [f"{name} = T[64] parameter({n})" for n, name in enumerate(arguments.split())]
    for line in lines:
        name, _, value = line.partition(" = ")
        if "(" not in value:
            value = f"broadcast(T[] constant({value})), dimensions={{}}"
        has_shape = "[" in value.partition("(")[0] or value.startswith("(")
        text.append(line if has_shape else f"{name} = T[64] {value}")
    text[-1] = f"ROOT {text[-1]}"
    return "\n".join(["HloModule m\nENTRY main {", *text, "}"]).replace("T[", f"{dtype}[")


def check(verdict, status, reason=""):
    assert verdict.status == status, verdict
    assert reason in verdict.reason


def test_a_learning_rate_that_changes_sign(compare_results, faults):
    before = hlotool.load(faults / "trials/sgd_bf16.hlo")
    after = before.copy()
    (rate,) = after.find("constant")
    rate.computation.replace(rate, Builder(rate.computation).constant(-0.00011, "bf16"))
    check(compare_results(before, after), "different", "result 0")


def test_an_integer_sum_sent_as_bf16(compare_results, faults):
    texts = [(faults / f"trials/int_allreduce{form}.hlo").read_text() for form in ("", ".via_bf16")]
    check(compare_results(*texts), "different")


def decayed(scaling, step="subtract", dtype="bf16"):
    lines = (*scaling, "rate = 1e-7", "u = multiply(y, rate)", f"r = {step}(w, u)")
    return named(*lines, dtype=dtype)


@pytest.mark.parametrize(
    ("factor", "step", "status"),
    [
        ("0.334", "subtract", "equal"),
        ("0.334", "add", "different"),
        ("0.336", "subtract", "not verified"),  # the next bf16
        ("0.4", "subtract", "different"),
    ],
)
def test_a_rounded_constant_hides_nothing_in_the_same_result(compare_results, factor, step, status):
    before = decayed(["c = 3", "w = divide(x, c)"])
    check(compare_results(before, decayed([f"c = {factor}", "w = multiply(x, c)"], step)), status)


def test_a_rounded_constant_may_equal_an_old_one(compare_results):
    end = ("b = 0.1", "u = multiply(y, b)", "r = add(w, u)")
    before = named("c = 10", "w = divide(x, c)", *end)
    check(compare_results(before, named("c = 0.1", "w = multiply(x, c)", *end)), "equal")


@pytest.mark.parametrize(
    ("dtype", "step", "status"),
    [("f32", "add", "equal"), ("f32", "subtract", "different"), ("bf16", "add", "not verified")],
)
def test_a_rounded_table_loosens_only_the_results_that_it_reaches(compare_results, dtype, step, status):
    def scaled(opcode, table, step):
        lines = [f"c = constant({{{', '.join(map(str, table))}}})", f"w = {opcode}(x, c)", "b = 1e-7"]
        lines += ["u = multiply(y, b)", f"v = {step}(y, u)", "r = (T[64], T[64]) tuple(w, v)"]
        return named(*lines, dtype=dtype)

    before = scaled("divide", range(3, 67), "add")
    check(compare_results(before, scaled("multiply", [1 / n for n in range(3, 67)], step)), status)


X = "r = copy(x)"
HIDDEN = {
    "abs of integers": ("s32", ["r = abs(x)"], [X]),
    "integers through f32": ("s32", [X], ["r = convert(f32[64] convert(x))"]),
    "the top bit": ("u32", [X], ["c = 2147483647", "r = and(x, c)"]),
    "one value": (
        "s32",
        [X],
        ["c = 77777", "p = pred[64] compare(x, c), direction=EQ", "r = select(p, y, x)"],
    ),
    "a high clip": ("f32", ["c = 30000", "r = minimum(x, c)"], [X]),
    "the sign under a power": ("f32", ["c = 3", "r = power(x, c)"], ["c = 3", "r = power(T[64] abs(x), c)"]),
    "a tiny update": ("f32", ["c = 1e-13", "r = add(x, T[64] multiply(y, c))"], [X]),
    "a tie": (
        "f32",
        ["c = 6", "p = pred[64] compare(x, c), direction=GE", "r = select(p, x, y)"],
        ["c = 6", "p = pred[64] compare(x, c), direction=GT", "r = select(p, x, y)"],
    ),
    "a guard against NaN": ("f32", ["p = pred[64] compare(x, x), direction=EQ", "r = select(p, x, y)"], [X]),
    "the range of f16": ("bf16", [X], ["r = convert(f16[64] convert(x))"]),
    "an update in bf16": (
        "f32",
        ["c = 1e-5", "u = multiply(y, c)", "r = add(x, u)"],
        ["c = 1e-5", "u = multiply(T[64] convert(bf16[64] convert(y)), c)", "r = add(x, u)"],
    ),
}


@pytest.mark.parametrize("fault", HIDDEN)
def test_a_fault_that_ordinary_data_hides(compare_results, fault):
    dtype, before, after = HIDDEN[fault]
    check(compare_results(named(*before, dtype=dtype), named(*after, dtype=dtype)), "different")


def test_another_form_of_a_function_is_equal_on_extreme_data(compare_results):
    halves = named("h = 0.5", "t = tanh(T[64] multiply(x, h))", "r = add(h, T[64] multiply(h, t))")
    check(compare_results(named("r = logistic(x)"), halves), "equal")


def test_a_step_count_meets_its_threshold(compare_results):
    def warm(direction):
        test = f"p = pred[] compare(step, s32[] constant(2000)), direction={direction}"
        every = "all = pred[64] broadcast(p), dimensions={}"
        return named("step = s32[] parameter(2)", test, every, "r = select(all, x, y)")

    check(compare_results(warm("GE"), warm("GT")), "different", "thresholds")


def test_rounding_that_other_rounding_hides_is_not_verified(compare_results):
    end = ("q = convert(f8e5m2[64] convert(y))", "r = add(w, q)")
    before, after = named("w = copy(x)", *end), named("w = convert(bf16[64] convert(x))", *end)
    check(compare_results(before, after), "not verified", "is rounded to bf16")
    check(compare_results(before, after, tolerance=0.01), "equal")
    check(compare_results(after, before), "equal")


def test_a_trip_count_stays_small_while_data_takes_its_full_range(compare_results):
    text = """HloModule m
      test { s = (s32[], s32[4]) parameter(0)
        left = s32[] get-tuple-element(s), index=0
        ROOT more = pred[] compare(left, s32[] constant(0)), direction=NE }
      body { t = (s32[], s32[4]) parameter(0)
        n = s32[] get-tuple-element(t), index=0
        x = s32[4] get-tuple-element(t), index=1
        ROOT next = (s32[], s32[4]) tuple(s32[] subtract(n, s32[] constant(1)), s32[4] STEP(x)) }
      ENTRY main { start = (s32[], s32[4]) parameter(0)
        ROOT end = (s32[], s32[4]) while(start), condition=test, body=body }"""
    check(compare_results(text.replace("STEP", "abs"), text.replace("STEP", "abs")), "equal")
    check(compare_results(text.replace("STEP", "abs"), text.replace("STEP", "copy")), "different")


@pytest.mark.parametrize("dtype", ["s4", "u8", "s32", "s64", "u64", "f8e4m3fn", "f16", "bf16", "f64", "c64"])
def test_arguments_of_each_type_are_finite_and_reach_its_limits(dtype):
    inputs = Inputs(portable(parse(named("r = copy(x)", dtype=dtype))))
    drawn = np.concatenate([inputs.draw(trial, 0)[0] for trial in inputs.extremes()])
    assert drawn.dtype == numpy_dtype(dtype)
    if dtype[0] in "su":
        bits, is_signed = int(dtype[1:]), dtype[0] == "s"
        lowest = -(2 ** (bits - 1)) if is_signed else 0
        assert (int(drawn.min()), int(drawn.max())) == (lowest, lowest + 2**bits - 1)
    else:
        sizes = np.abs(drawn.astype(np.complex128))
        assert np.isfinite(sizes).all()
        assert sizes.min() == 0
        assert sizes.max() >= 448
