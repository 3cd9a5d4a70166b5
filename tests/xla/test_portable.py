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
