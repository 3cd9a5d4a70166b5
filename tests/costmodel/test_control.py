import pytest

import hlotool

MATMUL = 2 * 512**3
BRANCHES = """HloModule m, num_partitions=4, is_scheduled=true
idle { ROOT x = f32[512,512] parameter(0) }
once { x = f32[512,512] parameter(0)
  ROOT y = f32[512,512] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0} }
twice { x = f32[512,512] parameter(0)
  y = f32[512,512] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  ROOT z = f32[512,512] dot(y, y), lhs_contracting_dims={1}, rhs_contracting_dims={0} }
ENTRY e { x = f32[512,512] parameter(0)
  stage = u32[] partition-id()  zero = u32[] constant(0)  three = u32[] constant(3)
  first = pred[] compare(stage, zero), direction=EQ
  last = pred[] compare(stage, three), direction=EQ
  a = f32[512,512] conditional(first, x, x), true_computation=once, false_computation=idle
  b = f32[512,512] BETWEEN
  ROOT c = f32[512,512] conditional(last, b, b), true_computation=twice, false_computation=idle }
"""
LOOP = """HloModule m, num_partitions=4, is_scheduled=true
test { s = (s32[], s32[], f32[512,512]) parameter(0)
  i = s32[] get-tuple-element(s), index=0  n = s32[] get-tuple-element(s), index=1
  ROOT more = pred[] compare(i, n), direction=LT }
body { s = (s32[], s32[], f32[512,512]) parameter(0)
  i = s32[] get-tuple-element(s), index=0  n = s32[] get-tuple-element(s), index=1
  x = f32[512,512] get-tuple-element(s), index=2  one = s32[] constant(1)  j = s32[] add(i, one)
  y = f32[512,512] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  ROOT t = (s32[], s32[], f32[512,512]) tuple(j, n, y) }
ENTRY e { x = f32[512,512] parameter(0)
  layers = s32[1] parameter(1), sharding={devices=[4]<=[4]}
  table = s32[4] constant({3, 9, 4, 4})  stage = u32[] partition-id()
  own = s32[1] dynamic-slice(table, stage), dynamic_slice_sizes={1}
  n = s32[] reshape(SOURCE)  zero = s32[] constant(0)
  s = (s32[], s32[], f32[512,512]) tuple(zero, n, x)
  ROOT w = (s32[], s32[], f32[512,512]) while(s), condition=test, body=body }
"""


@pytest.mark.parametrize(
    ("between", "matmuls"),
    [("negate(a)", 2), ("collective-permute(a), channel_id=1, source_target_pairs={{0,1},{1,2},{2,3}}", 3)],
)
def test_stages_work_side_by_side_until_they_wait_for_each_other(between, matmuls):
    estimate = hlotool.estimate(hlotool.parse(BRANCHES.replace("BETWEEN", between)))
    assert estimate.matmul_flops == matmuls * MATMUL
    assert any("the slowest one is timed" in said for said in estimate.assumptions)


@pytest.mark.parametrize(
    ("source", "options", "trips"),
    [
        ("own", {}, 9),
        ("own", {"trip_counts": {"w": 2}}, 2),
        ("layers", {"values": {"layers": 5}}, 5),
        ("layers", {"values": {"1": [1, 2, 7, 3]}}, 7),
    ],
)
def test_the_stage_with_the_most_layers_sets_the_step(source, options, trips):
    estimate = hlotool.estimate(hlotool.parse(LOOP.replace("SOURCE", source)), **options)
    assert estimate.matmul_flops == trips * MATMUL
    assert not estimate.unmodelled
