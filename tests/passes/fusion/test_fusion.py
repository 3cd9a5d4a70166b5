import pytest

import hlotool
from hlotool.tools.analyze.modelling import cost_model
from tests.fixtures.texts import MATMUL, module_of, opcodes_in, rewritten

SMALL, LARGE = "f32[16,16]", "f32[4096,4096]"
ARRAY_BYTES = 4096 * 4096 * 4

CASES = {
    "loop": """
        x = T parameter(0)
        y = T parameter(1)
        half = f32[] constant(0.5)
        halves = T broadcast(half), dimensions={}
        s = T add(x, y)
        t = T tanh(s)
        ROOT r = T multiply(t, halves)""",
    "reduce": """
        x = T parameter(0)
        square = T multiply(x, x)
        zero = f32[] constant(0)
        ROOT r = V reduce(square, zero), dimensions={1}, to_apply=sum""",
    "matmul": f"""
        x = T parameter(0)
        w = T parameter(1)
        bias = V parameter(2)
        flipped = T negate(x)
        h = T dot(flipped, w), {MATMUL}
        biases = T broadcast(bias), dimensions={{1}}
        shifted = T add(h, biases)
        ROOT r = T tanh(shifted)""",
    "multi_output": f"""
        x = T parameter(0)
        w = T parameter(1)
        h = T dot(x, w), {MATMUL}
        zero = f32[] constant(0)
        s = V reduce(h, zero), dimensions={{1}}, to_apply=sum
        ROOT r = (T, V) tuple(h, s)""",
    "siblings": """
        x = T parameter(0)
        zero = f32[] constant(0)
        square = T multiply(x, x)
        s = V reduce(x, zero), dimensions={1}, to_apply=sum
        q = V reduce(square, zero), dimensions={1}, to_apply=sum
        ROOT r = (V, V) tuple(s, q)""",
}


def sized(text, shape, **options):
    vector = shape.partition(",")[0] + "]"
    text = text.replace("ROOT", "root").replace("T", shape).replace("V", vector).replace("root", "ROOT")
    return module_of(text, **options)


def fusions(module):
    return [opcodes_in(fusion.callees[0]) for fusion in module.entry.find("fusion")]


@pytest.mark.parametrize("case", CASES)
def test_each_kind_becomes_one_fusion(case, assert_same_results, hlo_golden):
    module = sized(CASES[case], SMALL)
    result, _ = rewritten(module, "fusion", force=True)
    assert set(opcodes_in(result.entry)) <= {"fusion", "get-tuple-element", "tuple"}
    assert len(fusions(result)) == 1
    assert_same_results(module, result)
    hlo_golden(result)


@pytest.mark.parametrize(("case", "arrays"), [("loop", 3), ("reduce", 1), ("siblings", 1)])
def test_only_inputs_and_results_cross_hbm(case, arrays):
    result, _ = rewritten(sized(CASES[case], LARGE), "fusion")
    assert hlotool.estimate(result, as_is=True, chip="v5p").hbm_bytes == pytest.approx(
        arrays * ARRAY_BYTES, 0.01
    )


def test_reports_the_gain_that_the_estimate_shows():
    (report,) = hlotool.run_passes(sized(CASES["loop"], LARGE), "fusion", chip="v5p").passes
    before, after = report.seconds
    assert sum(change.gain_seconds or 0 for change in report.changes) == pytest.approx(before - after, 0.1)


def test_multi_output_can_be_switched_off():
    result, reasons = rewritten(sized(CASES["multi_output"], LARGE), "fusion(multi_output=false)")
    assert not fusions(result)
    assert "multi-output fusion is off" in reasons


def test_a_matmul_is_never_computed_twice_nor_fused_with_another():
    module = sized(
        f"""x = T parameter(0)
        h = T dot(x, x), {MATMUL}
        a = T tanh(h)
        g = T dot(a, x), {MATMUL}
        ROOT r = T add(g, h)""",
        LARGE,
    )
    result, _ = rewritten(module, "fusion", force=True)
    assert len(result.find("dot")) == 2
    assert {inside["dot"] for inside in fusions(result)} == {1}


SOFTMAX = """
    x = bf16[4096,4096] parameter(0)
    wide = T convert(x)
    e = T exponential(wide)
    zero = f32[] constant(0)
    s = V reduce(e, zero), dimensions={1}, to_apply=sum
    sums = T broadcast(s), dimensions={0}
    p = T divide(e, sums)
    ROOT r = bf16[4096,4096] convert(p)"""


@pytest.mark.parametrize(("passes", "count"), [("fusion", 2), ("fusion(recompute=false)", 1)])
def test_a_softmax_takes_two_loops_and_may_recompute_its_exponential(passes, count):
    result, reasons = rewritten(sized(SOFTMAX, LARGE), passes)
    assert len(fusions(result)) == 2
    assert len(result.find("exponential")) == count
    assert "many times over" in reasons


def test_makes_no_cycle(assert_same_results):
    module = sized(
        """x = T parameter(0)
        h = T dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}
        held = T opt-barrier(h)
        ROOT r = T add(h, held)""",
        SMALL,
    )
    result, reasons = rewritten(module, "fusion", force=True)
    assert not fusions(result)
    assert "cycle" in reasons


def test_a_control_edge_counts_as_a_path_and_keeps_its_ends_out():
    module = sized(
        """x = T parameter(0)
        a = T tanh(x)
        b = T negate(x), control-predecessors={a}
        ROOT r = T add(a, b)""",
        SMALL,
    )
    result, _ = rewritten(module, "fusion", force=True)
    assert str(result) == str(module)


@pytest.mark.parametrize(("source", "is_inside"), [("i", True), ("zero", False)])
def test_an_update_in_place_takes_in_only_the_slice_that_it_replaces(source, is_inside):
    module = module_of(f"""
        x = f32[16,16] parameter(0)
        i = s32[] parameter(1)
        zero = s32[] constant(0)
        row = f32[2,16] dynamic-slice(x, {source}, zero), dynamic_slice_sizes={{2,16}}
        new = f32[2,16] tanh(row)
        ROOT r = f32[16,16] dynamic-update-slice(x, new, i, zero)""")
    result, _ = rewritten(module, "fusion", force=True)
    assert ("dynamic-slice" in opcodes_in(result.entry.root.callees[0])) == is_inside


def test_a_matmul_is_not_made_to_wait_for_a_transfer():
    module = sized(
        f"""x = T parameter(0)
        partial = T parameter(1)
        arrived = T collective-permute(partial), channel_id=1, source_target_pairs={{{{0,1}},{{1,0}}}}
        h = T dot(x, x), {MATMUL}
        ROOT r = T add(arrived, h)""",
        LARGE,
        devices=2,
    )
    result, reasons = rewritten(module, "fusion")
    assert not fusions(result)
    assert "wait for a collective" in reasons


def test_stays_within_the_vmem_limit():
    lines = [f"p{n} = {LARGE} parameter({n})" for n in range(40)] + [f"s0 = {LARGE} negate(p0)"]
    lines += [f"s{n} = {LARGE} add(s{n - 1}, p{n})" for n in range(1, 40)]
    module = module_of("\n".join(lines))
    assert len(fusions(rewritten(module, "fusion")[0])) == 1
    result, reasons = rewritten(module, "fusion", force=True, vmem_limit="256KiB")
    cost = cost_model(result, chip="v5p", vmem_limit="256KiB")
    needs = [cost.op(fusion).vmem_bytes for fusion in result.find("fusion")]
    assert len(needs) > 1
    assert max(needs) <= 256 << 10
    assert "VMEM" in reasons


def test_a_long_chain_is_cut_at_the_size_limit():
    lines = [f"v0 = {SMALL} parameter(0)"]
    lines += [f"v{n} = {SMALL} add(v{n - 1}, v{max(n - 2, 0)})" for n in range(1, 400)]
    result, _ = rewritten(module_of("\n".join(lines)), "fusion(max_instructions=100)")
    sizes = [inside["add"] for inside in fusions(result)]
    assert max(sizes) <= 100
    assert len(sizes) < 16


def test_random_numbers_and_side_effects_stay_outside():
    module = module_of("""
        low = f32[] constant(0)
        high = f32[] constant(1)
        noise = f32[16,16] rng(low, high), distribution=rng_uniform
        seen = f32[16,16] custom-call(noise), custom_call_target="log", custom_call_has_side_effect=true
        a = f32[16,16] tanh(noise)
        ROOT r = f32[16,16] add(a, noise)""")
    result, _ = rewritten(module, "fusion", force=True)
    assert opcodes_in(result.entry) == {"constant": 2, "rng": 1, "custom-call": 1, "fusion": 1}


def test_like_xla_computes_an_activation_in_each_matmul_that_reads_it():
    module = sized(
        f"""x = T parameter(0)
        w = T parameter(1)
        a = T sine(x)
        g = T dot(a, w), {MATMUL}
        h = T dot(w, a), {MATMUL}
        ROOT r = (T, T) tuple(g, h)""",
        LARGE,
    )
    ours, theirs = (rewritten(module, name)[0] for name in ("fusion", "fusion(like_xla=true)"))
    assert not fusions(ours)  # a sine for each tile costs more than writing it out once
    assert fusions(theirs) == [{"sine": 1, "dot": 1}] * 2


def test_a_matmul_that_frees_memory_does_not_wait_for_a_loop():
    loop = """more {
        s = f32[256,256] parameter(0)
        ROOT go = pred[] constant(false)
    }
    step {
        t = f32[256,256] parameter(0)
        ROOT u = f32[256,256] negate(t)
    }"""
    module = module_of(
        """x = f32[256,8192] parameter(0)
        y = f32[256,256] parameter(1)
        logits = f32[256,8192] opt-barrier(x)
        g = f32[256,256] dot(logits, logits), lhs_contracting_dims={1}, rhs_contracting_dims={1}
        late = f32[256,256] while(y), condition=more, body=step
        ROOT r = f32[256,256] add(g, late)""",
        loop,
    )
    result, reasons = rewritten(module, "fusion")
    assert not fusions(result)
    assert "wait for a loop" in reasons


def test_a_module_that_was_only_scheduled_is_not_taken_for_a_compiled_one():
    def estimate(passes):
        return hlotool.estimate(rewritten(sized(CASES["loop"], LARGE), passes)[0], chip="v5p")

    assert estimate("schedule").stage != "compiled"
    assert any("never fused" in note for note in estimate("schedule").assumptions)
    assert not any("never fused" in note for note in estimate("fusion,schedule").assumptions)
