import pytest

import hlotool
from hlotool.rewrite import Builder, Loop
from tests.rewrite.programs import ARGUMENTS, GATHERED, GROUPS, STATE, loop_parts, module_of, run_loop


def one_loop(work=GATHERED, trips=3):
    return module_of(ARGUMENTS + run_loop("l", "x", "w", "y"), loop_parts("l", work, trips))


def hoist(module, context):
    for loop in Loop.all_in(module):
        loop.hoist(loop.body.find("all-gather"), context)


def test_invariance():
    noise = "\n@lo = f32[] constant(0)\n @noise = f32[4] rng(@lo, @lo), distribution=rng_uniform"
    (loop,) = Loop.all_in(one_loop(GATHERED + noise))
    invariant = {value.name for value in loop.body if loop.is_invariant(value)}
    assert (invariant, loop.trips) == ({"l.w", "l.one", "l.half", "l.g", "l.lo"}, 3)


def test_hoisting_leaves_nested_loops_and_keeps_a_shared_body_whole(assert_same_results):
    parts = loop_parts("inner", GATHERED) + loop_parts("outer", run_loop("inner", "@x", "@w", "@y"), 2)
    before = module_of(ARGUMENTS + run_loop("outer", "x", "w", "y") + run_loop("inner", "y", "x", "z"), parts)
    after = hlotool.optimize(before, hoist)
    assert [gather.computation for gather in after.find("all-gather")] == [after.entry] * 2
    assert_same_results(before, after)


def test_a_loop_whose_state_is_used_whole(assert_same_results):
    text = f"{ARGUMENTS} {run_loop('l', 'x', 'w', 'y')}\n ROOT again = {STATE} while(y.loop), condition=k.test, body=k.body"
    before = module_of(
        text, loop_parts("l", GATHERED, 2) + loop_parts("k", GATHERED.replace("=1,", "=2,"), 4)
    )
    after = hlotool.optimize(before, hoist)
    assert len(after.entry.find("all-gather")) == 2
    assert_same_results(before, after)


@pytest.mark.parametrize(
    ("half", "why"),
    [("negate(@x)", "it changes from trip to trip"), ("opt-barrier(@w)", "the opt-barrier %l.half holds it")],
)
def test_it_says_why_a_value_stays(half, why):
    (report,) = hlotool.run_passes(one_loop(GATHERED.replace("negate(@w)", half)), hoist).passes
    assert not report.changed
    assert why in report.refusals[0].text


def test_a_gather_stays_where_its_partner_may_not_come():
    """Device 0 alone takes the branch, whose loop runs no trip: hoisted, its gather would wait for ever."""
    pair = "(f32[4,8], f32[4,8])"
    branches = f"""taken {{ p = {pair} parameter(0)
      px = f32[4,8] get-tuple-element(p), index=0
      {run_loop("l", "px", "px", "py")} }}
    other {{ q = {pair} parameter(0)\n ROOT qx = f32[4,8] get-tuple-element(q), index=0 }}"""
    text = f"""{ARGUMENTS} id = u32[] partition-id()\n first = u32[] constant(0)
      mine = pred[] compare(id, first), direction=EQ\n both = {pair} tuple(x, w)
      ROOT c = f32[4,8] conditional(mine, both, both), true_computation=taken, false_computation=other"""
    (report,) = hlotool.run_passes(module_of(text, loop_parts("l", GATHERED, 0) + branches), hoist).passes
    assert [r.text for r in report.refusals] == ["the loop may run no trip, and not all devices may reach it"]


def test_a_carried_value_changes_from_trip_to_trip(assert_same_results):
    def scale_by_powers(module):
        (loop,) = Loop.all_in(module)
        (power,) = loop.carry([module.entry["w"]])
        loop.body["l.y"].set_operand(1, power)
        loop.set_next(power, Builder(loop.body).op("multiply", power, loop.body["l.w"]))
        assert not loop.is_invariant(power)

    after = hlotool.optimize(one_loop("@y = f32[4,8] add(@x, @w)", 2), scale_by_powers)
    expected = "a = f32[4,8] add(x, w)\n ww = f32[4,8] multiply(w, w)\n ROOT y = f32[4,8] add(a, ww)"
    assert_same_results(module_of(ARGUMENTS + expected), after)


def test_sinking(assert_same_results):
    made = f"total = f32[4,8] all-reduce(w), channel_id=1, {GROUPS}, to_apply=sum\n v = f32[4,8] tanh(total)"
    before = module_of(
        ARGUMENTS + made + run_loop("l", "x", "v", "y"), loop_parts("l", "@y = f32[4,8] add(@x, @w)")
    )

    def sink(slot, source):
        return lambda module: next(Loop.all_in(module)).sink([slot], [module.entry[source]])

    after = hlotool.optimize(before, sink(2, "total"))
    assert [tanh.computation.name for tanh in after.find("tanh")] == ["l.body"]
    assert_same_results(before, after)
    with pytest.raises(hlotool.HloError, match="total: it can't be computed again"):
        hlotool.optimize(before, sink(2, "w"))
    with pytest.raises(hlotool.HloError, match="changes or tests slot 1"):
        hlotool.optimize(before, sink(1, "x"))


def test_a_trip_count_given_for_the_input_holds_for_a_peeled_output():
    work = f"""@d = f32[4,4] dot(@w, @w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{1}}
      @c = f32[4,4] convert(@d)
      @e = f32[4,8] concatenate(@c, @c), dimensions={{1}}
      @total = f32[4,8] all-reduce(@e), channel_id=1, {GROUPS}, to_apply=sum
      @y = f32[4,8] add(@x, @total)"""
    after = hlotool.parse(
        str(hlotool.optimize(one_loop(work), "schedule", force=True, chip="v5p", collectives="sparsecore"))
    )
    assert next(Loop.all_in(after)).trips == 2
    for trips in (3, 10):
        assert hlotool.estimate(after, trip_counts={"y.loop": trips}).matmul_flops == trips * 2 * 4 * 4 * 8


def hoist_all(module):
    for loop in list(Loop.all_in(module)):
        loop.hoist([value for value in loop.body if loop.is_invariant(value)])


STARTED = """@start = ((f32[4,8]), f32[8,8]) async-start(@w), calls=wrapped
      @g = f32[8,8] async-done(@start), calls=wrapped
      @y = f32[4,8] dot(@x, @g), lhs_contracting_dims={1}, rhs_contracting_dims={0}"""
WRAPPED = f"wrapped {{ q = f32[4,8] parameter(0)\n ROOT all = f32[8,8] all-gather(q), dimensions={{0}}, channel_id=1, {GROUPS} }}"


@pytest.mark.parametrize("trips", [0, 3])
@pytest.mark.parametrize(("work", "others"), [(GATHERED, ""), (STARTED, WRAPPED)], ids=["plain", "wrapped"])
def test_hoisting_all_that_is_invariant_from_loops_that_share_a_body(
    assert_same_results, work, others, trips
):
    entry = ARGUMENTS + run_loop("l", "x", "w", "y") + run_loop("l", "y", "x", "z")
    before = module_of(entry, others + loop_parts("l", work, trips))
    after = hlotool.optimize(before, hoist_all)
    for loop in Loop.all_in(after):
        assert {value.opcode for value in loop.body if loop.is_invariant(value)} == {"get-tuple-element"}
        assert (loop.slot_count, loop.trips) == (5, trips)  # with the gathered array and the step
    assert_same_results(before, after)


def test_invariance_follows_edits_to_the_body():
    (loop,) = Loop.all_in(one_loop())
    gather = loop.body["l.g"]
    assert loop.is_invariant(gather)
    loop.body["l.half"].set_operand(0, loop.body["l.x"])
    assert not loop.hoist([gather])
    again = Builder(loop.body).element(loop.body["l.s"], 2)
    assert (loop.reads[again], loop.is_invariant(again)) == (2, True)


def test_a_loop_that_is_unrolled_loses_its_recorded_length(assert_same_results):
    def unroll(module):
        (loop,) = Loop.all_in(module)
        state = {slot: read for read, slot in loop.reads.items()}
        b, body = Builder(loop.body), loop.body
        loop.set_next(state[1], b.clone(body["l.y"], [body["l.y"], state[2]]))
        assert loop.instruction.mentions("known_trip_count")
        loop.set_next(state[0], b.clone(body["l.j"], [body["l.j"], body["l.one"]]))

    before = one_loop("@y = f32[4,8] add(@x, @w)", 4)
    before.entry["y.loop"].set_attrs(backend_config='{"known_trip_count":{"n":"4"}}')
    after = hlotool.optimize(before, unroll)
    assert_same_results(before, after)
    assert next(Loop.all_in(after)).trips == 2


@pytest.mark.parametrize("trips", [0, 3])
def test_sinking_into_one_of_two_loops_that_share_a_body(assert_same_results, trips):
    entry = f"{ARGUMENTS} v = f32[4,8] tanh(w) {run_loop('l', 'x', 'v', 'y')} {run_loop('l', 'y', 'x', 'z')}"
    entry += "\n left = f32[4,8] get-tuple-element(y.loop), index=2\n ROOT all = f32[4,8] add(z, left)"
    entry += run_loop("l", "x", "x", "dead")

    def sink(module):
        for loop in Loop.all_in(module):
            if loop.instruction.name != "z.loop":
                loop.sink([2], module.entry.parameters)

    before = module_of(entry, loop_parts("l", "@y = f32[4,8] add(@x, @w)", trips))
    after = hlotool.optimize(before, sink)
    assert after.entry["y.loop"].callee("body").find("tanh")
    assert_same_results(before, after)


def test_a_side_effect_stays_in_its_loop_however_deep_it_is():
    noisy = """noisy { n = f32[4,8] parameter(0)
      ROOT told = f32[4,8] custom-call(n), custom_call_target="tell", custom_call_has_side_effect=true }"""
    work = "@c = f32[4,8] call(@w), to_apply=noisy\n @unread = f32[4,8] call(@w), to_apply=noisy\n @y = f32[4,8] negate(@c)"
    after = hlotool.optimize(
        module_of(ARGUMENTS + run_loop("l", "x", "w", "y"), noisy + loop_parts("l", work)), hoist_all
    )
    assert [value.name for value in after.computation("l.body").find("call", "negate")] == [
        "l.c",
        "l.unread",
        "l.y",
    ]
