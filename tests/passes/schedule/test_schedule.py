import pytest

import hlotool
from hlotool.hlo import HloError, opcodes
from hlotool.passes.cleanup.synchronous import make_synchronous
from hlotool.passes.schedule import Schedule

BIG = "f32[8192,8192]"
BIG_BYTES = 8192 * 8192 * 4

EVERY_KIND = """ENTRY main_spmd {
  x = f32[8,4] parameter(0)
  y = f32[4,4] parameter(1)
  gathered = f32[32,4] all-gather(x), dimensions={0}, ALL
  summed = f32[8,4] all-reduce(x), to_apply=sum, ALL
  scattered = f32[2,4] reduce-scatter(x), dimensions={0}, to_apply=sum, ALL
  swapped = f32[8,4] all-to-all(x), dimensions={0}, channel_id=3, replica_groups={{0,1,2,3}}
  passed = f32[8,4] collective-permute(x), RING
  work = f32[8,4] dot(x, y), MATMUL
  ROOT t = tuple(gathered, summed, scattered, swapped, passed, work)
}"""


def entry(*lines):
    return "ENTRY main_spmd {\n" + "\n".join(lines) + "\n}"


def sharded_layers(count, rows=65536):
    """All the gathers are written first."""
    x = f"f32[{rows},8192]"
    return entry(
        f"x0 = {x} parameter(0)",
        *(f"s{n} = f32[2048,8192] parameter({n + 1})" for n in range(count)),
        *(f"w{n} = {BIG} all-gather(s{n}), dimensions={{0}}, ALL" for n in range(count)),
        *(f"x{n + 1} = {x} dot(x{n}, w{n}), MATMUL" for n in range(count)),
    )


def training_step(count):
    """Data parallel. As XLA prints it, the gradients and their reductions come last."""
    x = "f32[65536,8192]"
    outer = "lhs_contracting_dims={0}, rhs_contracting_dims={0}"
    return entry(
        f"x0 = {x} parameter(0)",
        *(f"w{n} = {BIG} parameter({n + 1})" for n in range(count)),
        *(f"x{n + 1} = {x} dot(x{n}, w{n}), MATMUL" for n in range(count)),
        f"d{count} = {x} tanh(x{count})",
        *(f"d{n} = {x} dot(d{n + 1}, w{n}), MATMUL" for n in reversed(range(1, count))),
        *(f"g{n} = {BIG} dot(x{n}, d{n + 1}), {outer}" for n in range(count)),
        *(f"r{n} = {BIG} all-reduce(g{n}), to_apply=sum, ALL" for n in range(count)),
        *(f"u{n} = {BIG} subtract(w{n}, r{n})" for n in range(count)),
        f"ROOT t = tuple({', '.join(f'u{n}' for n in range(count))})",
    )


def seconds_of(scheduled, name):
    return scheduled.context.cost.op(scheduled.module.entry[name]).seconds


def test_every_kind_becomes_asynchronous_and_back(program, schedule, assert_same_results, hlo_golden):
    before = program(EVERY_KIND)
    after = schedule(before).module
    assert not after.entry.find(*opcodes.COLLECTIVE)
    assert_same_results(before, after)
    hlo_golden(after)
    assert make_synchronous(after) == 5
    assert sorted(i.opcode for i in after.entry) == sorted(i.opcode for i in before.entry)
    assert_same_results(before, after)


def test_several_arrays_go_one_by_one_where_that_is_no_slower(program, schedule, assert_same_results):
    def sums(shape, *lines):
        return program(entry(f"x = {shape} parameter(0)", f"y = {shape} parameter(1)", *lines))

    together = "ROOT both = all-reduce(x, y), to_apply=sum, ALL"
    assert len(schedule(sums(BIG, together)).module.find("all-reduce-start")) == 2
    assert "its 2 arrays would be slower" in schedule(sums("f32[8]", together)).refusals
    apart = [f"r{name} = all-reduce({name}), to_apply=sum, ALL" for name in "xy"]
    forced = schedule(sums("f32[8]", together), force=True).module
    assert_same_results(sums("f32[8]", *apart, "ROOT t = tuple(rx, ry)"), forced)


def test_an_all_to_all_of_several_arrays_stays_synchronous(program, schedule):
    exchange = "ROOT t = (f32[8], f32[8]) all-to-all(x, x), channel_id=3, replica_groups={{0,1},{2,3}}"
    after = schedule(program(entry("x = f32[8] parameter(0)", exchange)), force=True)
    assert after.module.entry.root.opcode == "all-to-all"
    assert "left synchronous" in after.refusals


def test_like_xla_keeps_several_arrays_together(program, schedule):
    gather = "ROOT both = (f32[32], f32[32]) all-gather(x, x), dimensions={0}, ALL"
    module = schedule(program(entry("x = f32[8] parameter(0)", gather)), like_xla=True).module
    assert [i.opcode for i in module.entry] == ["parameter", "async-start", "async-done"]
    make_synchronous(module)
    assert [i.opcode for i in module.entry] == ["parameter", "all-gather"]


def test_like_xla_leaves_the_kinds_that_xla_does(program, schedule):
    module = schedule(program(EVERY_KIND), chip="v6e", collectives="as-compiled", like_xla=True).module
    plain = {collective.opcode for collective in module.entry.find(*opcodes.COLLECTIVE)}
    assert plain == {"all-gather", "all-reduce", "reduce-scatter", "all-to-all"}  # with no flags


def test_blocking_makes_everything_synchronous(program, schedule):
    module = schedule(schedule(program(EVERY_KIND)).module, collectives="blocking").module
    assert not [i for i in module.instructions() if opcodes.is_async_start(i.opcode)]


def test_gathers_are_hidden_and_issued_just_in_time(program, schedule):
    after = schedule(program(sharded_layers(8)))
    assert after.estimate.exposed_collective_seconds == pytest.approx(seconds_of(after, "w0-start"), rel=0.05)
    for n in range(2, 8):
        assert after.names.index(f"x{n - 1}") < after.names.index(f"w{n}-start") < after.names.index(f"x{n}")


def test_a_busy_network_does_not_draw_in_all_the_gathers(program, schedule):
    module = program(sharded_layers(12, rows=512))
    least = schedule(module, collectives="blocking").estimate.peak_hbm_bytes
    assert schedule(module).estimate.peak_hbm_bytes <= least + 2 * BIG_BYTES


def test_gradient_reductions_overlap_the_backward_pass(program, schedule):
    after = schedule(program(training_step(6)))
    assert after.estimate.exposed_collective_seconds <= 1.05 * seconds_of(after, "r0-start")


def test_gradients_are_made_as_soon_as_that_frees_activations(program, schedule):
    after = schedule(program(training_step(6)), collectives="blocking")
    arguments_and_outputs = (8 + 6 + 6) * BIG_BYTES
    assert after.estimate.peak_hbm_bytes <= arguments_and_outputs + (7 * 8 + 1) * BIG_BYTES


@pytest.mark.parametrize("spare", [0, 0.5, 1, 3])
def test_the_cap_is_kept(program, schedule, spare):
    module = program(sharded_layers(6))
    cap = schedule(module, collectives="blocking").estimate.peak_hbm_bytes + int(spare * BIG_BYTES)
    after = schedule(module, memory_limit=cap)
    assert after.estimate.peak_hbm_bytes <= cap
    assert "fits" not in after.refusals
    is_hidden = after.estimate.exposed_collective_seconds < 1.05 * seconds_of(after, "w0-start")
    assert is_hidden == (spare >= 1)


def test_a_cap_that_is_out_of_reach_is_reported(program, schedule):
    module = program(sharded_layers(6))
    after = schedule(module, memory_limit=1000)
    assert after.estimate.peak_hbm_bytes == schedule(module, collectives="blocking").estimate.peak_hbm_bytes
    assert "no order found fits in 1,000 bytes" in after.refusals


def test_a_cap_must_be_positive():
    with pytest.raises(HloError, match="memory_limit"):
        Schedule(memory_limit=0)


@pytest.mark.parametrize("columns", [8192, 16384, 24576, 65536])
def test_a_gather_ring_takes_its_critical_path(program, schedule, columns):
    lines = [f"x0 = {BIG} parameter(0)", f"w = f32[8192,{columns}] parameter(1)"]
    lines += [f"x{n + 1} = {BIG} collective-permute(x{n}), RING" for n in range(3)]
    lines += [f"y{n} = f32[8192,{columns}] dot(x{n}, w), MATMUL" for n in range(4)]
    after = schedule(program(entry(*lines, "ROOT t = tuple(y0, y1, y2, y3)")))
    matmul, hop = seconds_of(after, "y0"), seconds_of(after, "x1-start")
    assert after.estimate.step_seconds == pytest.approx(3 * max(matmul, hop) + matmul, rel=0.03)


@pytest.mark.parametrize("depth", [8192, 16384, 24576, 65536])
def test_a_scatter_ring_takes_its_critical_path(program, schedule, depth):
    lines = [f"x{n} = f32[8192,{depth}] parameter({n})" for n in range(4)]
    lines += [f"w = f32[{depth},8192] parameter(4)", f"a0 = {BIG} dot(x0, w), MATMUL"]
    for n in range(1, 4):
        lines += [f"p{n} = {BIG} collective-permute(a{n - 1}), RING", f"y{n} = {BIG} dot(x{n}, w), MATMUL"]
        lines += [f"a{n} = {BIG} add(p{n}, y{n})"]
    after = schedule(program(entry(*lines)))
    matmul, hop, add = (seconds_of(after, name) for name in ("y1", "p1-start", "a1"))
    assert after.estimate.step_seconds <= 1.03 * (matmul + 3 * (max(matmul, hop) + add))


@pytest.mark.parametrize("interleaved", [False, True])
def test_chunks_are_staggered(program, schedule, interleaved):
    def step(chunk, n):
        return [
            f"{chunk}h{n} = f32[8192,32768] dot({chunk}{n}, up), MATMUL",
            f"{chunk}y{n} = {BIG} dot({chunk}h{n}, down), MATMUL",
            f"{chunk}{n + 1} = {BIG} all-reduce({chunk}y{n}), to_apply=sum, ALL",
        ]

    a, b = ([line for n in range(4) for line in step(chunk, n)] for chunk in "ab")
    lines = [line for pair in zip(a, b, strict=True) for line in pair] if interleaved else a + b
    inputs = [f"a0 = {BIG} parameter(0)", f"b0 = {BIG} parameter(1)"]
    inputs += ["up = f32[8192,32768] parameter(2)", "down = f32[32768,8192] parameter(3)"]
    after = schedule(program(entry(*inputs, *lines, "ROOT t = tuple(a4, b4)")))
    assert after.estimate.exposed_collective_seconds <= 1.05 * seconds_of(after, "a1-start")


def test_effects_control_edges_and_barriers_keep_their_order(program, schedule):
    effect = 'custom_call_target="log", custom_call_has_side_effect=true'
    text = entry(
        f"x = {BIG} parameter(0)",
        f"first = {BIG} dot(x, x), MATMUL",
        f"r = {BIG} all-reduce(x), to_apply=sum, ALL, control-predecessors={{first}}",
        f"said = f32[] custom-call(r), {effect}",
        f"said_next = f32[] custom-call(x), {effect}",
        f"ordered = {BIG} dot(first, x), MATMUL, control-predecessors={{r}}",
        "pair = tuple(r, x)",
        "barrier = opt-barrier(pair)",
        f"again = {BIG} get-tuple-element(barrier), index=1",
        f"recomputed = {BIG} dot(again, again), MATMUL",
        "ROOT t = tuple(said, said_next, ordered, recomputed)",
    )
    after = schedule(program(text))
    place = after.names.index
    assert place("first") < place("r-start") < place("r-done") < place("said") < place("said_next")
    assert place("r-done") < min(place("ordered"), place("recomputed"))
    assert [edge.name for edge in after.module.entry["ordered"].control_predecessors] == ["r-done"]
    assert "no independent work" in after.refusals


def test_reorder_only_changes_nothing_but_the_order(program, schedule):
    before = schedule(program(sharded_layers(4)), memory_limit=1)
    after = schedule(before.module, reorder_only=True)
    assert sorted(str(after.module).splitlines()) == sorted(str(before.module).splitlines())
    assert after.estimate.exposed_collective_seconds < before.estimate.exposed_collective_seconds / 2
    assert not schedule(program(EVERY_KIND), reorder_only=True).module.find("all-reduce-start")


@pytest.mark.parametrize(
    "writer",
    [
        "dynamic-update-slice(x, y, i, i)",
        "dot(y, y), MATMUL",
        'custom-call(x), custom_call_target="k", output_to_operand_aliasing={{}: (0, {})}',
    ],
)
def test_reorder_only_never_overwrites_what_is_still_to_be_read(program, schedule, writer):
    module = program(
        entry(
            f"x = {BIG} parameter(0)",
            f"y = {BIG} parameter(1)",
            "i = s32[] constant(0)",
            f"s = {BIG} all-reduce-start(y), to_apply=sum, ALL",
            f"d = {BIG} all-reduce-done(s)",
            f"reader = {BIG} dot(x, d), MATMUL",
            f"writer = {BIG} {writer}",
            "ROOT t = tuple(writer, reader)",
        )
    )
    module.attrs["input_output_alias"] = "{ {0}: (0, {}, must-alias) }"
    module.is_scheduled = True
    names = schedule(module, reorder_only=True).names
    assert names.index("reader") < names.index("writer")


def test_a_copy_from_the_host_is_hidden_too(program, schedule):
    on_host = "f32[512,8192]{1,0:S(5)}"
    text = entry(
        f"x = {BIG} parameter(0)",
        f"far = {on_host} parameter(1)",
        f"y = {BIG} dot(x, x), MATMUL",
        f"fetch = (f32[512,8192], {on_host}, u32[]) copy-start(far)",
        "near = f32[512,8192] copy-done(fetch)",
        "z = f32[512,8192] dot(near, y), MATMUL",
    )
    names = schedule(program(text)).names
    assert names.index("fetch") < names.index("y") < names.index("near")


def test_a_long_chain_needs_no_recursion(program, schedule):
    steps = [f"x{n + 1} = f32[8] negate(x{n})" for n in range(5000)]
    text = entry("x0 = f32[8] parameter(0)", *steps, "r = f32[8] all-reduce(x5000), to_apply=sum, ALL")
    assert schedule(program(text)).names[-3:] == ["x5000", "r-start", "r-done"]


@pytest.mark.parametrize(("seed", "devices"), [(0, 2), (1, 3), (4, 4), (3, 8)])
def test_random_programs_give_equal_results(random_program, schedule, assert_same_results, seed, devices):
    before = random_program(seed, devices)
    after = schedule(before, force=True).module
    assert str(after) == str(schedule(before, force=True).module)
    assert_same_results(before, after)


def test_a_scanned_transformer_gives_equal_results(samples, schedule, assert_same_results):
    before = hlotool.load(samples / "dumps/transformer_fsdp.small.hlo")
    assert_same_results(before, schedule(before, chip="v6e", force=True).module)


def test_an_empty_collective_stays_synchronous_since_xla_refuses_to_start_it(program, schedule):
    text = entry("x = f32[0,4] parameter(0)", "r = f32[0,4] all-reduce(x), to_apply=sum, ALL")
    assert schedule(program(text), force=True).names == ["x", "r"]
