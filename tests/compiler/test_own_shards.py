import pytest

import hlotool
from tests.fixtures.texts import module_of

NAMED = 'metadata={op_name="jit(step)/op"}'
GROUPS = "channel_id=1, use_global_device_ids=true, replica_groups={{0,1,2,3}}"
UNSAFE = "xla_tpu_spmd_rng_bit_generator_unsafe=true"


def sliced(body, shape="f32[1024,4096]", order="0, 1024, 2048, 3072"):
    """Each of four devices keeps 1,024 rows of `whole`."""
    sizes = shape[shape.index("[") + 1 : -1]
    module = module_of(
        f"""{body}
        id = u32[] partition-id()
        starts = s32[4] constant({{{order}}})
        listed = s32[1] dynamic-slice(starts, id), dynamic_slice_sizes={{1}}
        start = s32[] reshape(listed)
        zero = s32[] constant(0)
        ROOT part = {shape} dynamic-slice(whole, start, zero), dynamic_slice_sizes={{{sizes}}}""",
        devices=4,
    )
    module.hints["partitioner"] = "cpu"
    return module


def draw(metadata=NAMED):
    return sliced(
        f"""key = u64[2] parameter(0)
        both = (u64[2], u32[4096,4096]) rng-bit-generator(key), algorithm=rng_default, {metadata}
        whole = u32[4096,4096] get-tuple-element(both), index=1""",
        "u32[1024,4096]",
    )


def gathered(then, **options):
    return sliced(
        f"""x = f32[1024,4096] parameter(0)
        all = f32[4096,4096] all-gather(x), dimensions={{0}}, {GROUPS}, {NAMED}
        {then}""",
        **options,
    )


def drawn_rows(estimate):
    (generator,) = estimate.module.find("rng-bit-generator")
    return generator.shape.elements[1].dims[0]


def gathers(estimate):
    return any(op.cost.transfer and op.cost.transfer.kind == "all-gather" for op in estimate.ops)


def test_a_device_draws_only_its_shard_if_the_flag_allows():
    assert drawn_rows(hlotool.estimate(draw(), flags=UNSAFE)) == 1024
    safe = hlotool.estimate(draw())
    assert drawn_rows(safe) == 4096
    assert any(UNSAFE in sentence for sentence in safe.assumptions)


def test_a_draw_under_shard_map_is_the_users_own():
    by_hand = draw('metadata={op_name="jit(step)/shard_map/rng_bit_generator"}')
    assert drawn_rows(hlotool.estimate(by_hand, flags=UNSAFE)) == 4096


def test_topk_takes_only_the_devices_rows():
    top = f"""top = (f32[4096,2], s32[4096,2]) topk(all), k=2, largest=true, {NAMED}
        whole = s32[4096,2] get-tuple-element(top), index=1"""
    estimate = hlotool.estimate(gathered(top, shape="s32[1024,2]"))
    assert [op.operands[0].shape.dims for op in estimate.module.find("topk")] == [(1024, 4096)]
    assert not gathers(estimate)


@pytest.mark.parametrize(
    ("order", "is_needed"), [("0, 1024, 2048, 3072", False), ("1024, 2048, 3072, 0", True)]
)
def test_nothing_is_gathered_for_a_device_to_take_its_own_part_back(order, is_needed):
    estimate = hlotool.estimate(gathered("whole = f32[4096,4096] copy(all)", order=order))
    assert gathers(estimate) == is_needed


def test_other_work_on_the_whole_array_is_named_and_widens_the_range():
    module = gathered('whole = f32[4096,4096] cholesky(all), metadata={op_name="jit(step)/factor"}')
    ours = hlotool.estimate(module)
    module.hints["partitioner"] = "tpu"
    theirs = hlotool.estimate(module)
    assert ours.step_seconds == pytest.approx(theirs.step_seconds)
    assert ours.step_seconds_range[0] < theirs.step_seconds_range[0]
    assert [any("keeps only a part" in s for s in e.assumptions) for e in (ours, theirs)] == [True, False]
