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


def regrouped(made):
    """Columns split four ways are gathered in two steps, around a reshape, and split again by rows."""
    channel = "use_global_device_ids=true, dimensions={1}, channel_id"
    return sliced(
        f"""table = f32[512,1024] parameter(0)
        ids = s32[4096,1] parameter(1)
        {made}
        half = f32[4096,2048] all-gather(x), {channel}=1, replica_groups={{{{0,1}},{{2,3}}}}, {NAMED}
        split = f32[4096,8,256] reshape(half), {NAMED}
        all = f32[4096,16,256] all-gather(split), {channel}=2, replica_groups={{{{0,2}},{{1,3}}}}, {NAMED}
        whole = f32[4096,4096] reshape(all), {NAMED}"""
    )


def test_a_lookup_reaches_each_device_by_one_all_to_all():
    lookup = """x = f32[4096,1024] gather(table, ids), offset_dims={1}, collapsed_slice_dims={0},
        start_index_map={0}, index_vector_dim=1, slice_sizes={1,1024}"""
    transfers = [op.cost.transfer for op in hlotool.estimate(regrouped(lookup)).ops if op.cost.transfer]
    sent = [(each.kind, each.group_size, each.size_bytes) for each in transfers if each.is_network]
    assert sent == [("all-to-all", 4, 4096 * 1024 * 4)]


@pytest.mark.parametrize("machine", [{"chip": "v5e"}, {"chip": "7x"}])
def test_anything_else_is_still_gathered_and_named(machine):
    estimate = hlotool.estimate(regrouped("x = f32[4096,1024] parameter(2)"), **machine)
    assert gathers(estimate)
    assert any("keeps only a part" in sentence for sentence in estimate.assumptions)


def test_an_array_that_the_devices_dont_divide_is_drawn_by_shard_too():
    module = sliced(
        f"""key = u64[2] parameter(0)
        both = (u64[2], u32[4094,4096]) rng-bit-generator(key), algorithm=rng_default, {NAMED}
        bits = u32[4094,4096] get-tuple-element(both), index=1
        filler = u32[] constant(0)
        whole = u32[4096,4096] pad(bits, filler), padding=0_2x0_0, {NAMED}""",
        "u32[1024,4096]",
    )
    assert drawn_rows(hlotool.estimate(module, flags=UNSAFE)) == 1024


def test_an_op_with_several_results_is_named_too():
    module = gathered(
        f"""both = (f32[4096,4096], f32[4096,4096]) sort(all, all), dimensions={{0}}, to_apply=sum, {NAMED}
        first = f32[4096,4096] get-tuple-element(both), index=0
        second = f32[4096,4096] get-tuple-element(both), index=1
        whole = f32[4096,4096] add(first, second), {NAMED}"""
    )
    (sentence,) = (each for each in hlotool.estimate(module).assumptions if "keeps only a part" in each)
    assert "such as both" in sentence
