"""Forms that XLA prints, but that don't survive the way back through StableHLO as they are."""

import pytest

import hlotool
from tests.fixtures.texts import module_of

ALL = "channel_id=1, replica_groups={{2,0,3,1}}, use_global_device_ids=true"
PAIR = "(f32[4,2], f32[8])"
COMBINED = {
    "all-reduce": (PAIR, "RESULT", "to_apply=sum"),
    "all-gather": ("(f32[16,2], f32[32])", f"({PAIR}, RESULT)", "dimensions={0}"),
    "reduce-scatter": ("(f32[1,2], f32[2])", f"({PAIR}, RESULT)", "dimensions={0}, to_apply=sum"),
}


@pytest.mark.parametrize("kind", COMBINED)
def test_an_asynchronous_collective_of_several_arrays_runs(kind, assert_same_results):
    result, state, attributes = COMBINED[kind]
    arguments = "x = f32[4,2] parameter(0)\ny = f32[8] parameter(1)"
    plain = f"{arguments}\nROOT r = {result} {kind}(x, y), {attributes}, {ALL}"
    started = f"""{arguments}
        s = {state.replace("RESULT", result)} {kind}-start(x, y), {attributes}, {ALL}
        ROOT r = {result} {kind}-done(s)"""
    assert_same_results(module_of(plain, devices=4), module_of(started, devices=4), keep_structure=False)


def test_a_reduce_of_several_arrays_may_give_a_narrower_type_than_its_reducer(assert_same_results):
    reducer = """both {
      a = f32[] parameter(0)  b = f32[] parameter(1)  c = f32[] parameter(2)  d = f32[] parameter(3)
      ROOT t = (f32[], f32[]) tuple(f32[] add(a, c), f32[] maximum(b, d))
    }"""
    start = "x = f32[4,8] parameter(0)\nz = f32[] constant(0)\ny = f32[4,8]{1,0:T(8,128)} negate(x)\n"
    compiled = module_of(
        start + "ROOT r = (bf16[4], f32[4]) reduce(x, y, z, z), dimensions={1}, to_apply=both", reducer
    )
    plain = module_of(
        start
        + """s = f32[4] reduce(x, z), dimensions={1}, to_apply=sum
        m = f32[4] reduce(y, z), dimensions={1}, to_apply=largest
        ROOT r = (bf16[4], f32[4]) tuple(bf16[4] convert(s), m)"""
    )
    assert_same_results(plain, compiled)
    unfused = hlotool.optimize(compiled, "unfuse")
    assert [leaf.dtype for leaf in unfused.find("reduce")[0].shape.leaves()] == ["f32", "f32"]
    assert_same_results(plain, unfused)


def test_a_compiled_instruction_may_mix_float_types(assert_same_results):
    start = "x = f32[4] parameter(0)\none = bf16[] constant(1)\n"
    compiled = f"""padded = bf16[6] pad(x, one), padding=1_1
        ROOT r = bf16[6] all-reduce(padded), to_apply=sum, {ALL}"""
    plain = f"""padded = f32[6] pad(x, f32[] convert(one)), padding=1_1
        total = f32[6] all-reduce(f32[6] convert(bf16[6] convert(padded))), to_apply=sum, {ALL}
        ROOT r = bf16[6] convert(total)"""
    assert_same_results(*(module_of(start + rest, devices=4) for rest in (plain, compiled)))


def test_work_on_sparsecore_runs_without_its_launch_and_its_hints(assert_same_results):
    lookup = (
        "gather(x, rows), offset_dims={1}, collapsed_slice_dims={0}, start_index_map={0}, "
        "index_vector_dim=1, slice_sizes={1,2}"
    )
    work = f"""work {{
      x = f32[8,2] parameter(0)  i = s32[3,1] parameter(1)  t = token[] parameter(2)
      rows = s32[3,1] custom-call(i), custom_call_target="GatherScatterIndicesBitpacked"
      ROOT g = f32[3,2] {lookup}
    }}, execution_thread="sparsecore" """
    start = "x = f32[8,2] parameter(0)\nrows = s32[3,1] parameter(1)\n"
    offloaded = """asked = s32[] custom-call(), custom_call_target="PrepareAsyncCallStart"
        ready = token[] custom-call(asked), custom_call_target="PrepareAsyncCallDone"
        s = ((f32[8,2], s32[3,1], token[]), f32[3,2]) call-start(x, rows, ready), to_apply=work,
          async_execution_thread="sparsecore"
        ROOT r = f32[3,2] call-done(s)"""
    plain = module_of(f"{start}ROOT g = f32[3,2] {lookup}")
    assert_same_results(plain, module_of(start + offloaded, work), keep_structure=False)


@pytest.mark.parametrize("passes_on", ["copy({})", 'custom-call({}), custom_call_target="MoveToDevice"'])
def test_control_edges_on_what_is_dropped_make_no_cycle(passes_on, assert_same_results):
    module = module_of(f"""x = f32[4] parameter(0)
        a = f32[4] tanh(x)
        b = f32[4] sine(a)
        c = f32[4] {passes_on.format("a")}, control-predecessors={{b}}
        ROOT r = f32[4] add(b, c)""")
    assert_same_results(module, module)
