import pytest

import hlotool
from hlotool import estimate
from hlotool.analysis.loops import TripCounts
from hlotool.hlo import parse
from hlotool.passes.fusion import Fusion
from hlotool.passes.schedule.queries import is_heavy
from hlotool.rewrite.base import PassContext

SCAN = """
body {{
  s = {state} parameter(0)
  i = s32[] get-tuple-element(s), index=0
  x = f32[{b},{n}] get-tuple-element(s), index=1
  weights = f32[6,{q},{n}] get-tuple-element(s), index=2
  grads = f32[6,{q},{n}] get-tuple-element(s), index=3
  total = f32[{n},{n}] get-tuple-element(s), index=4
  bound = s32[] get-tuple-element(s), index=5
  zero = s32[] constant(0)
  layer = f32[1,{q},{n}] dynamic-slice(weights, i, zero, zero), dynamic_slice_sizes={{1,{q},{n}}}
  shard = f32[{q},{n}] reshape(layer)
  w = f32[{n},{n}] all-gather(shard), dimensions={{0}}, ALL
  h = f32[{b},{n}] dot(x, w), MATMUL
  y = f32[{b},{n}] tanh(h)
  dw = f32[{n},{n}] dot(x, y), lhs_contracting_dims={{0}}, rhs_contracting_dims={{0}}
  mine = f32[{q},{n}] reduce-scatter(dw), dimensions={{0}}, to_apply=sum, ALL
  decayed = f32[{q},{n}] add(mine, shard)
  row = f32[1,{q},{n}] reshape(decayed)
  new_grads = f32[6,{q},{n}] dynamic-update-slice(grads, row, i, zero, zero)
  everyone = f32[{n},{n}] all-reduce(dw), to_apply=sum, ALL
  new_total = f32[{n},{n}] add(total, everyone)
  stride = s32[] constant({stride})
  next = s32[] add(i, stride)
  ROOT t = {state} tuple(next, y, weights, new_grads, new_total, bound)
}}
more {{
  cs = {state} parameter(0)
  ci = s32[] get-tuple-element(cs), index=0
  cb = s32[] get-tuple-element(cs), index=5
  ROOT go = pred[] compare(ci, cb), direction={direction}
}}
ENTRY main_spmd {{
  x0 = f32[{b},{n}] parameter(0)
  w0 = f32[6,{q},{n}] parameter(1)
  g0 = f32[6,{q},{n}] parameter(2)
  t0 = f32[{n},{n}] parameter(3)
  first = s32[] constant({first})
  last = s32[] constant({last})
  init = {state} tuple(first, x0, w0, g0, t0, last)
  ROOT loop = {state} while(init), condition=more, body=body
}}
"""


@pytest.fixture
def scan(program):
    def build(first=0, last=6, stride=1, *, n=8, b=4, edit=("", "")):
        q = n // 4
        state = f"(s32[], f32[{b},{n}], f32[6,{q},{n}], f32[6,{q},{n}], f32[{n},{n}], s32[])"
        direction = "LT" if stride > 0 else "GT"
        sizes = {"n": n, "q": q, "b": b, "state": state}
        text = SCAN.replace(*edit)
        return program(text.format(first=first, last=last, stride=stride, direction=direction, **sizes))

    return build


@pytest.mark.parametrize(
    ("first", "last", "stride", "trips"),
    [(0, 0, 1, 0), (0, 1, 1, 1), (0, 2, 1, 2), (2, 6, 1, 4), (5, -1, -1, 6), (1, 6, 2, 3)],
)
def test_results_are_equal_for_any_counter(scan, schedule, assert_same_results, first, last, stride, trips):
    before = scan(first, last, stride)
    after = schedule(before, force=True)
    assert "moved 1 of its gathers" in after.changes
    assert ("moved 2 of its reductions" in after.changes) == (trips > 0)
    assert TripCounts(after.module).of(*after.module.find("while")) == max(trips - 1, 0)
    assert_same_results(before, after.module)


def test_a_fused_loop_is_pipelined(scan, schedule, assert_same_results):
    before = scan(n=32, b=8)
    fused = before.copy()
    Fusion().run(fused, PassContext(schedule(before).context.cost, force=True))
    assert fused.find("while")[0].callee("body").find("fusion")
    after = schedule(fused, force=True)
    assert "moved 1 of its gathers" in after.changes
    assert "moved 2 of its reductions" in after.changes
    callees = [fusion.callees[0] for fusion in after.module.find("fusion")]
    assert len(set(callees)) == len(callees)
    assert_same_results(before, after.module)


def test_the_loop_hides_all_but_the_first_gather_and_the_last_reductions(scan, schedule):
    module = scan(n=4096, b=65536)
    plain, pipelined = schedule(module, pipeline_loops=False).estimate, schedule(module).estimate
    assert pipelined.exposed_collective_seconds <= 1.3 * plain.exposed_collective_seconds / 6
    assert pipelined.matmul_flops == plain.matmul_flops
    assert pipelined.step_seconds < plain.step_seconds


def test_one_iteration_is_not_worth_it(scan, schedule):
    after = schedule(scan(0, 1, n=4096, b=65536))
    assert "moved" not in after.changes
    assert "doesn't pay in 1 iterations" in after.refusals


def test_the_memory_cap_forbids_it(scan, schedule):
    module = scan(n=4096, b=65536)
    least = schedule(module, memory_limit=1).estimate.peak_hbm_bytes
    after = schedule(module, memory_limit=least, force=True)
    assert "would pass the memory cap" in after.refusals
    assert after.estimate.peak_hbm_bytes <= least


def test_a_loop_of_unknown_length_keeps_its_reductions(scan, schedule, assert_same_results):
    hidden_bound = "three = f32[] constant(3.5)\n  root = f32[] sqrt(three)\n  last = s32[] convert(root)"
    before = scan(edit=("last = s32[] constant({last})", hidden_bound))
    after = schedule(before, force=True)
    assert "moved 1 of its gathers" in after.changes
    assert "isn't known to run at least once" in after.refusals
    assert_same_results(before, after.module)


def test_the_users_trip_count_decides_what_pays_but_is_not_written_down(scan):
    unknown = scan(n=4096, b=65536, edit=("last = s32[] constant({last})", "last = s32[] parameter(4)"))
    machine = {"chip": "v5p", "collectives": "sparsecore"}
    (blind,) = hlotool.run_passes(unknown, "schedule", **machine).passes
    told = hlotool.run_passes(unknown, "schedule", trip_counts={"loop": 6}, **machine)
    (known,) = hlotool.run_passes(scan(n=4096, b=65536), "schedule", **machine).passes

    def gathers_gain(report):
        return [change.gain_seconds for change in report.changes if "of its gathers" in change.text]

    assert not gathers_gain(blind)
    assert gathers_gain(told.passes[0]) == pytest.approx(gathers_gain(known))
    assert gathers_gain(known)[0] > 0
    assert TripCounts(told.module).of(*told.module.find("while")) is None


def test_weights_that_the_loop_updates_stay_in_step(scan, schedule, assert_same_results):
    before = scan(edit=("tuple(next, y, weights,", "tuple(next, y, new_grads,"))
    after = schedule(before, force=True)
    assert "its operand isn't known an iteration ahead, as it depends on %" in after.refusals
    assert "can't wait an iteration for its result" in after.refusals
    assert "moved 1 of its reductions" in after.changes  # the all-reduce, which only adds to a total
    assert_same_results(before, after.module)


def test_a_barrier_holds_its_gather(scan, schedule):
    held = "flat = f32[{q},{n}] reshape(layer)\n  shard = f32[{q},{n}] opt-barrier(flat)"
    after = schedule(scan(edit=("shard = f32[{q},{n}] reshape(layer)", held)), force=True)
    assert "the barrier %shard holds it in its own iteration" in after.refusals
    assert "of its gathers" not in after.changes


def test_a_second_run_moves_nothing_further(scan, schedule):
    assert "moved" not in schedule(schedule(scan(), force=True).module, force=True).changes


def test_like_xla_moves_no_collective(scan, schedule):
    assert "moved" not in schedule(scan(n=4096, b=65536), like_xla=True).changes


def test_the_compiler_fetches_from_the_host_an_iteration_ahead(program):
    stack, layer, x = "f32[16,8192,512]{2,1,0:S(5)}", "f32[1,8192,512]", "f32[262144,8192]"
    state = f"(s32[], {stack}, {x}, f32[262144,512])"
    module = program(f"""
    body {{
      s = {state} parameter(0)
      i = get-tuple-element(s), index=0
      stack = get-tuple-element(s), index=1
      x = get-tuple-element(s), index=2
      zero = s32[] constant(0)
      one = s32[] constant(1)
      fetch = (({stack}, s32[], s32[], s32[]), {layer}, u32[]) dynamic-slice-start(stack, i, zero, zero),
        dynamic_slice_sizes={{1,8192,512}}
      fetched = {layer} dynamic-slice-done(fetch)
      w = f32[8192,512] reshape(fetched)
      y = f32[262144,512] dot(x, w), MATMUL
      next = add(i, one)
      ROOT t = tuple(next, stack, x, y)
    }}
    more {{
      cs = {state} parameter(0)
      ci = get-tuple-element(cs), index=0
      last = s32[] constant(16)
      ROOT go = pred[] compare(ci, last), direction=LT
    }}
    ENTRY main_spmd {{
      init = {state} parameter(0)
      first = s32[] constant(0)
      a = get-tuple-element(init), index=1
      b = get-tuple-element(init), index=2
      c = get-tuple-element(init), index=3
      from = tuple(first, a, b, c)
      ROOT loop = {state} while(from), condition=more, body=body
    }}""")
    (loop,) = estimate(module, chip="v5p").module.find("while")
    body = loop.callee("body")
    order = [i.opcode for i in body if i.opcode.startswith("dynamic-slice-") or is_heavy(i)]
    assert order[::2] == ["dynamic-slice-start", "dynamic-slice-done"] and len(order) == 3


def test_golden(scan, schedule, hlo_golden):
    hlo_golden(schedule(scan(), force=True).module)


def test_a_condition_with_a_side_effect_runs_as_often_as_before(scan, schedule):
    log = 'log = () custom-call(ci), custom_call_target="log", custom_call_has_side_effect=true\n  ROOT go'
    after = schedule(scan(edit=("ROOT go", log)), force=True)
    assert "of its reductions" not in after.changes
    assert "condition has a side effect" in after.refusals


def test_a_pipelined_loop_keeps_its_place_among_side_effects(scan, schedule):
    def log(name, value):
        return (
            f'{name} = () custom-call({value}), custom_call_target="{name}", custom_call_has_side_effect=true'
        )

    module = scan(edit=("ROOT t =", f"{log('inside', 'i')}\n  ROOT t ="))
    text = (
        str(module)
        .replace("  ROOT %loop", f"  {log('early', 'x0')}\n  ROOT %loop")
        .rstrip()
        .removesuffix("}")
    )
    after = schedule(parse(f"{text}  {log('late', 'x0')}\n}}"), force=True)
    assert "moved 2 of its reductions" in after.changes
    effects = [
        i.string("custom_call_target") or i.opcode for i in after.module.entry.find("custom-call", "while")
    ]
    assert effects == ["early", "inside", "while", "late"]
