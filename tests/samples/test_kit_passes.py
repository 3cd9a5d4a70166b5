"""The sample passes, and the three that they were rewritten from, which use only what 0.1.0 offered."""

from pathlib import Path

import pytest

import hlotool
from tests.rewrite.programs import ARGUMENTS, GATHERED, GROUPS, loop_parts, module_of, run_loop

ROOT = Path(__file__).parent.parent.parent
SUMS = "lhs_contracting_dims={1}, rhs_contracting_dims"
MODULE = module_of(
    f"""{ARGUMENTS} v = f32[2,8,3] parameter(2)
    d1 = f32[4,4] dot(x, w), {SUMS}={{1}}
    d2 = f32[4,2,3] dot(x, v), {SUMS}={{1}}
    wide = f32[4,8] concatenate(d1, d1), dimensions={{1}}
    d3 = f32[4,4] dot(x, wide), {SUMS}={{1}}
    r1 = f32[4,4] all-reduce(d1), channel_id=2, {GROUPS}, to_apply=sum
    r2 = f32[4,2,3] all-reduce(d2), channel_id=3, replica_groups=[2,2]<=[4], use_global_device_ids=true, to_apply=sum
    r3 = f32[4,4] all-reduce(r1), channel_id=4, {GROUPS}, to_apply=sum
    r4 = f32[4,4] all-reduce(d3), channel_id=5, replica_groups=[1,4]<=[4], use_global_device_ids=true, to_apply=sum
    {run_loop("l", "x", "w", "y")}
    ROOT t = (f32[4,2,3], f32[4,4], f32[4,4], f32[4,8]) tuple(r2, r3, r4, y)""",
    loop_parts("l", GATHERED.replace("all-gather(@half)", "all-gather(@w)")),
)


@pytest.mark.parametrize(
    ("file", "all_reduces"), [("samples/kit_passes.py", 3), ("tests/data/faults/trials/my_passes.py", 4)]
)
def test_they_rewrite_and_keep_results(file, all_reduces, assert_same_results):
    """Only the kit sees that two spellings are the same groups."""
    names = ("merge_dots", "combine_all_reduces", "hoist_all_gathers")
    after = hlotool.optimize(MODULE, [f"{ROOT / file}:{name}" for name in names])
    counts = [len(after.entry.find(opcode)) for opcode in ("dot", "all-reduce", "all-gather")]
    assert counts == [2, all_reduces, 1]
    assert_same_results(MODULE, after)
