import pytest

from hlotool.hlo import parse, verify
from hlotool.passes.cleanup.padded_scatters import unpad_reduce_scatters

PADDED = """HloModule padded, num_partitions=4

sum {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT c = f32[] add(a, b)
}

ENTRY main {
  x = f32[16,3] parameter(0)
  zero = f32[] constant(0)
  padded = f32[20,3] pad(x, zero), padding=0_4x0_0
  part = f32[5,3] reduce-scatter(padded), channel_id=1, replica_groups={{0,1,2,3}},
    use_global_device_ids=true, dimensions={0}, to_apply=sum
  tail = f32[3,3] slice(part), slice={[2:5], [0:3]}
  edge = f32[3,3] collective-permute(tail), channel_id=2, source_target_pairs={{0,1},{1,2},{2,3}}
  joined = f32[8,3] concatenate(edge, part), dimensions={0}
  id = u32[] partition-id()
  first = u32[] constant(3)
  none = u32[] constant(0)
  offset = u32[] subtract(first, id)
  ROOT mine = f32[4,3] dynamic-slice(joined, offset, none), dynamic_slice_sizes={4,3}
}
"""


def test_the_padding_and_the_permute_go(assert_same_results):
    unpad_reduce_scatters(module := parse(PADDED))
    verify(module)
    assert [instruction.opcode for instruction in module.entry] == ["parameter", "reduce-scatter"]
    assert_same_results(PADDED, module)


@pytest.mark.parametrize(
    ("old", "new"),
    [("constant(3)", "constant(4)"), (",{2,3}}\n", "}\n"), ("[2:5]", "[1:4]"), ("0_4x", "1_3x")],
)
def test_other_rows_are_left_alone(old, new):
    assert old in PADDED
    module = parse(PADDED.replace(old, new))
    before = str(module)
    unpad_reduce_scatters(module)
    assert str(module) == before
