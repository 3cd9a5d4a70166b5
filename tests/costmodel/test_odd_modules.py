"""Modules that no compiler would write: each gets a sound estimate, or says why not."""

import pytest

import hlotool
from tests.fixtures.hlo_text import CONTRACT, ON_ALL, scheduled

A = "f32[512,512]"
DOT_FLOPS = 2 * 512**3
STATE = f"(s32[], {A})"
TO_NINTH = 'frontend_attributes={_xla_send_recv_source_target_pairs="{{0,9}}"}'
ENDLESS = f"""
cond {{ s = {STATE} parameter(0) i = get-tuple-element(s), index=0 ROOT t = compare(i, i), direction=EQ }}
b0 {{
  s = {STATE} parameter(0) i = get-tuple-element(s), index=0 x = get-tuple-element(s), index=1
  d = dot(x, x), {CONTRACT} ROOT r = tuple(i, d)
}}"""


def doubling(caller, depth):
    levels = [f"c0 {{ p = {A} parameter(0) ROOT r = dot(p, p), {CONTRACT} }}"]
    levels += [
        f"c{i + 1} {{ p = {A} parameter(0) a = {caller.format('p', i)} ROOT b = {caller.format('a', i)} }}"
        for i in range(depth)
    ]
    return scheduled(
        f"p = {A} parameter(0)", f"r = {caller.format('p', depth)}", computations="\n".join(levels)
    )


def said(estimate, words):
    return any(words in sentence for sentence in estimate.assumptions)


@pytest.mark.parametrize("is_scheduled", [True, False])
def test_shared_calls_are_not_multiplied_out(is_scheduled):
    module = doubling("call({}), to_apply=c{}", 40)
    module.is_scheduled = is_scheduled
    assert not module.entry.root.has_side_effect
    assert hlotool.estimate(module).matmul_flops == 2**40 * DOT_FLOPS


def test_a_fusion_that_doubles_at_each_level_is_refused():
    with pytest.raises(hlotool.HloError, match="opens into more than"):
        hlotool.estimate(doubling("fusion({}), kind=kLoop, calls=c{}", 40))


def test_trip_counts_too_large_to_add_up():
    def run(body, trips):
        config = f'{{"known_trip_count":{{"n":"{trips}"}}}}'
        return f"while(s), condition=cond, body={body}, backend_config={config}"

    nested = "".join(f"b{i + 1} {{ s = {STATE} parameter(0) w = {run(f'b{i}', 2**62)} }}" for i in range(30))
    start = f"s = {STATE} parameter(0)"
    with pytest.raises(hlotool.HloError, match="would run for more than"):
        hlotool.estimate(scheduled(start, f"w = {run('b30', 2)}", computations=ENDLESS + nested))
    (unknown,) = hlotool.estimate(
        scheduled(start, f"w = {run('b0', '9' * 5000)}", computations=ENDLESS)
    ).unmodelled
    assert unknown.name == "w"


@pytest.mark.parametrize("sharding", ["", ", sharding={{replicated}, {devices=[4,1]<=[4]}}"])
def test_the_users_names_outlast_inlining_and_partitioning(sharding):
    module = hlotool.parse(f"""HloModule m {ENDLESS}
    f {{ s = {STATE} parameter(0) ROOT mine.7 = while(s), condition=cond, body=b0 }}
    ENTRY e {{
      s = {STATE} parameter(0){sharding}
      a = call(s), to_apply=f
      b = call(a), to_apply=f
      x = get-tuple-element(b), index=1
      ROOT opaque.3 = {A} custom-call(x), custom_call_target="x"
    }}""")
    once = hlotool.estimate(module)
    assert [item.name for item in once.unmodelled if "trip" in item.reason] == ["mine.7"]
    given = hlotool.estimate(module, trip_counts={"mine.7": 10}, custom_calls={"opaque.3": 1.0})
    assert (given.matmul_flops, given.unmodelled) == (10 * once.matmul_flops, ())
    assert given.step_seconds > 1
    assert "hlotool_place" not in str(given.module)


def test_a_call_made_only_for_its_effect_is_listed():
    module = scheduled(f"p = {A} parameter(0)", 'c = () custom-call(p), custom_call_target="log"')
    assert [item.name for item in hlotool.estimate(module).unmodelled] == ["c"]


@pytest.mark.parametrize(("size", "words"), [("<=512", "at its bound"), ("?", "taken to be 1")])
def test_a_dynamic_size_is_said(size, words):
    assert said(hlotool.estimate(scheduled(f"p = f32[{size},8] parameter(0)", "n = negate(p)")), words)


def test_empty_groups_mean_all_devices_where_the_header_counts_none():
    gather = "g = f32[2048,512] all-gather(p), dimensions={0}, replica_groups="
    implied = hlotool.estimate(scheduled(f"p = {A} parameter(0)", gather + "{}"))
    stated = hlotool.estimate(
        scheduled(f"p = {A} parameter(0)", gather + f"{{{{0,1,2,3}}}}, {ON_ALL}", devices=4)
    )
    assert (implied.devices, implied.step_seconds) == (4, stated.step_seconds)


def test_a_collective_among_one_device_is_said():
    module = scheduled(f"p = {A} parameter(0)", "r = all-reduce(p), to_apply=add", devices=4)
    assert said(hlotool.estimate(module), "only one device")


def test_a_recv_without_its_send_takes_time():
    receive = f"r = ({A}, u32[], token[]) recv(k), channel_id=1"
    module = scheduled(
        "k = after-all()", receive, f"d = ({A}, token[]) recv-done(r), channel_id=1", devices=4
    )
    estimate = hlotool.estimate(module, chip="v5e")
    assert estimate.exposed_collective_seconds > 2**20 / estimate.machine.chip.link_bandwidth
    assert said(estimate, "between neighbours")


@pytest.mark.parametrize(
    ("header", "line", "cause"),
    [
        ({}, f"s = (f32[], u32[], token[]) send(p, k), {TO_NINTH}", "device 9"),
        ({"replica_count": "2"}, "r = all-reduce(p), replica_groups={{0,3}}, to_apply=add", "names device"),
        ({"replica_count": "1048576"}, "r = all-reduce(p), to_apply=add", "more than 1,048,576"),
    ],
)
def test_devices_that_do_not_exist_are_refused(header, line, cause):
    module = scheduled("p = f32[] parameter(0)", "k = after-all()", line, devices=2)
    module.attrs |= header
    with pytest.raises(hlotool.HloError, match=cause):
        hlotool.estimate(module)


def test_transfers_together_and_the_range_stay_below_the_peak():
    big = "f32[4096,4096]"
    start = f"({big}, {big}) collective-permute-start(p), source_target_pairs={{{{0,0}}}}"
    lines = [f"s{i} = {start}" for i in range(4)] + [
        f"d{i} = {big} collective-permute-done(s{i})" for i in range(4)
    ]
    estimate = hlotool.estimate(scheduled(f"p = {big} parameter(0)", *lines), chip="v5e")
    assert estimate.hbm_bytes == 8 * 4 * 4096**2
    assert estimate.step_seconds_range[0] >= estimate.hbm_bytes / estimate.machine.chip.hbm_bandwidth


def test_an_op_and_a_transfer_beside_it_share_hbm():
    small, big = "f32[4096,4096]", "f32[12288,4096]"
    module = scheduled(
        f"p = {big} parameter(0)",
        f"q = {small} parameter(1)",
        f"s = ({big}, {big}) collective-permute-start(p), source_target_pairs={{{{0,0}}}}",
        "n = negate(q)",
        f"d = {big} collective-permute-done(s)",
    )
    estimate = hlotool.estimate(module, chip="v5e")
    assert estimate.step_seconds >= 0.999 * estimate.hbm_bytes / estimate.machine.hbm_rate


def test_each_replica_is_partitioned_alike():
    module = hlotool.parse(f"""HloModule m, replica_count=2, num_partitions=2
    ENTRY e {{
      p = {A} parameter(0), sharding={{devices=[2,1]<=[2]}}
      q = {A} parameter(1), sharding={{replicated}}
      ROOT d = dot(p, q), {CONTRACT}
    }}""")
    estimate = hlotool.estimate(module)
    assert (estimate.devices, estimate.matmul_flops) == (4, DOT_FLOPS // 2)


@pytest.mark.parametrize("is_scheduled", [True, False])
@pytest.mark.parametrize(
    "op",
    [
        "f32[] cholesky(s)",
        "(f32[], s32[]) topk(s), k=1",
        f"{A} ragged-dot(p, p, s), {CONTRACT}, lhs_ragged_dims={{0}}",
        f"{A} ragged-dot(p, p, p), {CONTRACT}",
    ],
)
def test_an_op_that_its_rule_cannot_read_is_an_error_and_never_free(op, is_scheduled):
    module = scheduled(f"p = {A} parameter(0)", "s = f32[] parameter(1)", f"odd = {op}", "t = tuple(odd)")
    module.is_scheduled = is_scheduled
    with pytest.raises(hlotool.HloError, match=r"odd.*can't be costed"):
        hlotool.estimate(module)


@pytest.mark.parametrize("op", [f"{A} novelty(p)", "token[] novelty()", "() novelty(p)"])
def test_an_unknown_opcode_is_listed_even_with_no_result(op):
    (item,) = hlotool.estimate(scheduled(f"p = {A} parameter(0)", f"n = {op}")).unmodelled
    assert "no rule for the opcode novelty" in item.reason
