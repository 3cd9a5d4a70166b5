"""The comparison must pass right rewrites, fail planted wrong ones, and never pass what it didn't see."""

import jax
import numpy as np
import pytest

import hlotool
from hlotool.hlo import parse
from hlotool.tools.verify.inputs import TRIALS, Inputs
from hlotool.xla.execute import Executable
from hlotool.xla.portable import portable

GROUPS = "replica_groups={{0,1,2,3}}, use_global_device_ids=true"


def module(body, dtype="f32", header=", num_partitions=4", callees=""):
    text = f"""HloModule m{header}
add {{
  a = T[] parameter(0)
  b = T[] parameter(1)
  ROOT s = T[] add(a, b)
}}
{callees}
ENTRY main {{
{body}
}}"""
    return text.replace("T[", f"{dtype}[")


def run(text, *arguments):
    return Executable(portable(parse(text)))(arguments)


MATMUL = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"
STEP = f"""
  x = T[8,64] parameter(0)
  y = T[64,8] parameter(1)
  w = T[8,8] parameter(2)
  GRADIENT
  sum = T[8,8] all-reduce(g), channel_id=1, {GROUPS}, to_apply=add
  c = T[] constant(0.0001)
  rate = T[8,8] broadcast(c), dimensions={{}}
  update = T[8,8] multiply(sum, rate)
  ROOT new = T[8,8] subtract(w, update)"""
WHOLE = STEP.replace("GRADIENT", f"g = T[8,8] dot(x, y), {MATMUL}")
CHUNKED = STEP.replace(
    "GRADIENT",
    f"""x0 = T[8,32] slice(x), slice={{[0:8], [0:32]}}
  x1 = T[8,32] slice(x), slice={{[0:8], [32:64]}}
  y0 = T[32,8] slice(y), slice={{[0:32], [0:8]}}
  y1 = T[32,8] slice(y), slice={{[32:64], [0:8]}}
  g0 = T[8,8] dot(x0, y0), {MATMUL}
  g1 = T[8,8] dot(x1, y1), {MATMUL}
  g = T[8,8] add(g1, g0)""",
)
PLANTED = {
    "swapped chunk": ("dot(x1, y1)", "dot(x1, y0)"),
    "dropped partial": ("add(g1, g0)", "copy(g0)"),
    "wrong devices": ("{{0,1,2,3}}", "{{0,1},{2,3}}"),
}


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_a_reordered_sum_is_equal(compare_results, dtype):
    assert compare_results(module(WHOLE, dtype), module(CHUNKED, dtype)).status == "equal"


@pytest.mark.parametrize("fault", PLANTED)
def test_a_wrong_gradient_is_caught_although_bf16_rounds_it_away(compare_results, fault):
    verdict = compare_results(module(WHOLE, "bf16"), module(CHUNKED.replace(*PLANTED[fault]), "bf16"))
    assert verdict.status == "different"
    assert "result 0 (new, bf16[8,8]) differs" in verdict.reason


SCALED = """
  x = T[64] parameter(0)
  c = T[] constant(NUMBER)
  b = T[64] broadcast(c), dimensions={}
  ROOT r = T[64] OP(x, b)"""


def scaled(op, number):
    return module(SCALED.replace("OP", op).replace("NUMBER", number), header="")


def test_a_rounded_constant_is_equal_and_a_slightly_wrong_one_is_not(compare_results):
    third = scaled("divide", "3")
    assert compare_results(third, scaled("multiply", "0.333333343"))
    assert compare_results(third, scaled("multiply", "0.33334")).status == "different"
    assert compare_results(third, scaled("multiply", "0.33334"), tolerance=1e-4)


def test_lost_precision_is_caught(compare_results):
    exact = "x = f32[64] parameter(0)\n ROOT r = f32[64] copy(x)"
    lossy = "x = f32[64] parameter(0)\n h = bf16[64] convert(x)\n ROOT r = f32[64] convert(h)"
    verdict = compare_results(module(exact), module(lossy))
    assert verdict.status == "different"
    assert "relative error grew" in verdict.reason


def test_each_device_has_its_own_data(compare_results):
    ring = "channel_id=1, source_target_pairs={{0,1},{1,2},{2,3},{3,0}}"
    start = "x = s32[8] parameter(0)\n ROOT r = s32[8] "
    verdict = compare_results(module(start + "copy(x)"), module(start + f"collective-permute(x), {ring}"))
    assert verdict.status == "different"


def test_a_changed_signature_is_different(compare_results):
    verdict = compare_results(module(WHOLE), module(WHOLE, "bf16"))
    assert str(verdict) == "different: the arguments changed: f32[8,64] became bf16[8,64]"


@pytest.mark.parametrize(
    ("body", "what"),
    [
        ("e = T[8] exponential(x)\n n = T[8] negate(e)\n ROOT r = T[8] sqrt(n)", "NaN or infinite"),
        ("d = T[8] subtract(x, x)\n ROOT r = (T[8], T[8]) tuple(x, d)", "zero"),
    ],
)
def test_results_without_information_are_not_verified(compare_results, body, what):
    text = module(f"x = T[8] parameter(0)\n {body}", header="")
    verdict = compare_results(text, text)
    assert verdict.status == "not verified"
    assert f"was {what}" in verdict.reason


def test_inputs_suit_square_roots_and_tables():
    text = module("""
  state = (T[64], T[64]) parameter(0)
  table = T[5,4] parameter(1)
  ids = s32[64,1] parameter(2)
  v = T[64] get-tuple-element(state), index=0
  g = T[64] get-tuple-element(state), index=1
  square = T[64] multiply(g, g)
  moment = T[64] add(v, square)
  root = T[64] sqrt(moment)
  rows = T[64,4] gather(table, ids), offset_dims={1}, collapsed_slice_dims={0}, start_index_map={0},
    index_vector_dim=1, slice_sizes={1,4}
  ROOT r = (T[64], T[64,4]) tuple(root, rows)""")
    v, g, _, ids = Inputs(portable(parse(text))).draw(TRIALS[0], seed=0)
    assert v.min() > 0 > g.min()
    assert set(ids.ravel()) == {0, 1, 2, 3, 4}


def test_replicas_and_partitions_are_numbered_as_xla_numbers_them():
    text = module(
        """
  x = f32[] parameter(0)
  r = u32[] replica-id()
  p = u32[] partition-id()
  replicas = f32[] all-reduce(x), replica_groups={}, to_apply=add
  swapped = f32[] collective-permute(x), channel_id=1, source_target_pairs={{0,1},{1,0}}
  ROOT t = (u32[], u32[], f32[], f32[]) tuple(r, p, replicas, swapped)""",
        header=", replica_count=3, num_partitions=2",
    )
    replica, partition, summed, swapped = run(text, np.arange(6, dtype=np.float32))
    assert (replica.tolist(), partition.tolist()) == ([0, 0, 1, 1, 2, 2], [0, 1] * 3)
    assert (summed.tolist(), swapped.tolist()) == ([6, 9] * 3, [1, 0, 3, 2, 5, 4])


def test_groups_given_as_a_mesh():
    groups = "replica_groups=mesh['a'=2,'b'=2] {'a'}, use_global_device_ids=true"
    text = module(f"x = T[] parameter(0)\n ROOT r = T[] all-reduce(x), channel_id=1, {groups}, to_apply=add")
    assert run(text, np.float32([1, 2, 4, 8]))[0].tolist() == [5, 10, 5, 10]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("[4,6]{1,0}", "[6,4]{0,1}", lambda x: x.T),
        ("[4,6]{0,1}", "[24]{0}", lambda x: x.T.ravel()),
        ("[4,6]{1,0:T(2,3)}", "[2,2,2,3]{3,2,1,0:T(2,3)}", lambda x: x.reshape(2, 2, 2, 3).swapaxes(1, 2)),
        ("[4,6]{1,0:T(8,128)(2,1)}", "[1,4,6]{2,1,0:T(8,128)(2,1)}", lambda x: x[None]),
    ],
)
def test_a_bitcast_follows_its_layouts(before, after, expected):
    x = np.arange(24, dtype=np.float32).reshape(4, 6)
    (result,) = run(module(f"x = T{before} parameter(0)\n ROOT r = T{after} bitcast(x)", header=""), x[None])
    np.testing.assert_array_equal(result[0], expected(x))


@pytest.mark.parametrize("keep_structure", [False, True])
def test_fusions_and_asynchronous_collectives(compare_results, keep_structure):
    ring = "channel_id=3, source_target_pairs={{0,1},{1,2},{2,3},{3,0}}"
    scatter = f"channel_id=4, {GROUPS}, dimensions={{0}}, to_apply=add"
    plain = f"""
  x = T[2] parameter(0)
  g = T[8] all-gather(x), channel_id=1, {GROUPS}, dimensions={{0}}
  t = T[8] tanh(g)
  s = T[8] all-reduce(t), channel_id=2, {GROUPS}, to_apply=add
  p = T[8] collective-permute(s), {ring}
  ROOT r = T[2] reduce-scatter(p), {scatter}"""
    callees = f"""fused {{\n v = T[8] parameter(0)\n ROOT h = T[8] tanh(v)\n}}
wrapped {{\n u = T[8] parameter(0)\n ROOT rs = T[2] reduce-scatter(u), {scatter}\n}}"""
    structured = f"""
  x = T[2] parameter(0)
  g0 = (T[2], T[8]) all-gather-start(x), channel_id=1, {GROUPS}, dimensions={{0}}
  g = T[8] all-gather-done(g0)
  t = T[8] fusion(g), kind=kLoop, calls=fused
  s0 = T[8] all-reduce-start(t), channel_id=2, {GROUPS}, to_apply=add
  s = T[8] all-reduce-done(s0)
  p0 = (T[8], T[8], u32[], u32[]) collective-permute-start(s), {ring}
  p = T[8] collective-permute-done(p0)
  r0 = ((T[8]), T[2]) async-start(p), calls=wrapped
  ROOT r = T[2] async-done(r0)"""
    verdict = compare_results(
        module(plain), module(structured, callees=callees), keep_structure=keep_structure
    )
    assert verdict, verdict


def test_from_a_child_process():
    verdict = hlotool.check_equivalence(module(WHOLE), module(CHUNKED.replace(*PLANTED["swapped chunk"])))
    assert verdict.status == "different"
    assert not verdict


@pytest.mark.parametrize(
    ("body", "header", "reason"),
    [
        ("ROOT c = T[64] constant({...})", "", "elided"),
        ('ROOT c = T[8] custom-call(), custom_call_target="tpu_custom_call"', "", "TPU kernel"),
        ('ROOT c = T[8] custom-call(), custom_call_target="mine"', "", "custom call to mine"),
        ("ROOT x = T[65536,65536] parameter(0)", "", "too large"),
        ("ROOT x = T[8] parameter(0)", ", num_partitions=256", "256 devices"),
    ],
)
def test_what_cannot_run_is_not_verified(body, header, reason):
    text = module(body, header=header)
    verdict = hlotool.check_equivalence(text, text)
    assert (verdict.status, bool(verdict)) == ("not verified", False)
    assert reason in verdict.reason


def cosine_loop(direction):
    """Goes on for ever with EQ, and ends at once with NE. Its names are ones that XLA keeps for types."""
    callees = f"""test {{\n s1 = T[] parameter(0)\n ROOT pred = pred[] compare(s1, s1), direction={direction}\n}}
again {{\n s2 = T[] parameter(0)\n ROOT next = T[] cosine(s2)\n}}"""
    body = "x = T[] parameter(0)\n ROOT r = T[] while(x), condition=test, body=again"
    return module(body, header="", callees=callees)


def test_names_that_xla_keeps_for_itself_are_no_obstacle():
    assert hlotool.check_equivalence(cosine_loop("NE"), cosine_loop("NE"))


def test_a_hang_is_a_message():
    verdict = hlotool.check_equivalence(cosine_loop("EQ"), cosine_loop("EQ"), timeout=1)
    assert str(verdict) == "not verified: XLA was still running the modules after 1 s, and was stopped"


def test_a_module_that_xla_refuses_is_a_message():
    text = module("x = T[8] parameter(0)\n ROOT r = T[8] frobnicate(x)", header="")
    verdict = hlotool.check_equivalence(text, text)
    assert verdict.status == "not verified"
    assert "frobnicate" in verdict.reason


def test_integers_sent_as_narrow_floats_are_caught(compare_results):
    start = "x = s32[8,64] parameter(0)\ny = s32[64,8] parameter(1)\n"
    exact = module(f"{start}ROOT p = s32[8,8] dot(x, y), {MATMUL}", header="")
    through = f"""{start}p = T[8,8] dot(T[8,64] convert(x), T[64,8] convert(y)), {MATMUL}
        ROOT r = s32[8,8] convert(p)"""
    assert compare_results(exact, module(through, "bf16", header="")).status == "different"


@pytest.mark.parametrize("seed", range(4))
def test_a_flag_and_a_counter_take_each_of_their_first_branches(seed):
    branches = "\n".join(f"{name} {{ ROOT x = T[4] parameter(0) }}" for name in "abcd")
    body = """flag = pred[] parameter(0)
        step = s32[] parameter(1)
        x = T[4] parameter(2)
        y = T[4] conditional(flag, x, x), true_computation=a, false_computation=b
        ROOT z = T[4] conditional(step, y, y), branch_computations={c, d}"""
    inputs = Inputs(portable(parse(module(body, header="", callees=branches))))
    for number in (0, 1):
        assert {int(inputs.draw(trial, seed)[number][0]) for trial in TRIALS} >= {0, 1}


@pytest.mark.parametrize(("second_half", "status"), [("y1", "equal"), ("y0", "different")])
def test_a_truncation_that_rounding_tips_hides_no_fault_and_is_none(compare_results, second_half, status):
    """The largest of a row, over itself and times 127, may come out as 126.99999999999999."""
    quantize = """
      size = T[8,32] abs(g)
      top = T[8] reduce(size, T[] constant(0)), dimensions={1}, to_apply=largest
      full = T[8] broadcast(T[] constant(127)), dimensions={}
      scale = T[8,32] broadcast(T[8] divide(full, top)), dimensions={0}
      ROOT q = s8[8,32] convert(T[8,32] multiply(g, scale))"""
    largest = "largest { a = T[] parameter(0)  b = T[] parameter(1)  ROOT m = T[] maximum(a, b) }"
    start = "x = T[8,64] parameter(0)\ny = T[64,32] parameter(1)\n"
    whole = f"g = T[8,32] dot(x, y), {MATMUL}"
    halves = f"""x0 = T[8,32] slice(x), slice={{[0:8], [0:32]}}
      x1 = T[8,32] slice(x), slice={{[0:8], [32:64]}}
      y0 = T[32,32] slice(y), slice={{[0:32], [0:32]}}
      y1 = T[32,32] slice(y), slice={{[32:64], [0:32]}}
      g0 = T[8,32] dot(x0, y0), {MATMUL}
      g1 = T[8,32] dot(x1, {second_half}), {MATMUL}
      g = T[8,32] add(g1, g0)"""
    before, after = (module(start + product + quantize, callees=largest) for product in (whole, halves))
    verdict = compare_results(before, after)
    assert verdict.status == status, verdict


def test_a_library_routine_runs_in_a_process_that_never_lowered_one():
    text = jax.jit(lambda x: jax.numpy.linalg.cholesky(x @ x.T)).lower(np.eye(4)).as_text("hlo")
    assert hlotool.check_equivalence(text, text).status == "equal"
