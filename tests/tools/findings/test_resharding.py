import pytest

import hlotool
from tests.fixtures.findings import (
    RING,
    SUM,
    estimate,
    of_kind,
)


def all_reduce_then_slice(offset):
    return f"""x = f32[4096,4096] parameter(0)
        given = u32[] parameter(1)
        id = u32[] partition-id()
        rows = u32[] constant(1024)
        zero = u32[] constant(0)
        mine = u32[] multiply(id, rows)
        total = f32[4096,4096] all-reduce(x), {RING}, to_apply=sum
        part = f32[1024,4096] dynamic-slice(total, {offset}, zero), dynamic_slice_sizes={{1024,4096}}"""


def test_an_all_reduce_of_which_each_keeps_a_part_gains_half():
    result = estimate(all_reduce_then_slice("mine"), devices=4, before=SUM)
    (sliced,), (exposed,) = of_kind(result, "sliced-all-reduce"), of_kind(result, "exposed-collective")
    assert sliced.instruction_names == ("total", "part")
    assert sliced.gain_seconds == pytest.approx(result.exposed_collective_seconds / 2)
    assert sliced.gain_seconds + exposed.gain_seconds <= result.exposed_collective_seconds


@pytest.mark.parametrize(
    "body",
    [
        all_reduce_then_slice("given"),
        all_reduce_then_slice("mine") + "\n both = (f32[1024,4096], f32[4096,4096]) tuple(part, total)",
    ],
    ids=["the same part everywhere", "also needed whole"],
)
def test_an_all_reduce_that_is_needed_is_left_alone(body):
    assert of_kind(estimate(body, devices=4, before=SUM), "sliced-all-reduce") == []


@pytest.mark.parametrize(("along", "phrase"), [(0, "custom_partitioning"), (1, "Shard an axis that the fft")])
def test_an_fft_is_gathered_for_its_axis_or_for_want_of_a_rule(along, phrase):
    shard = ("256,1024", "1024,256")[along]
    body = f"""x = c64[{shard}] parameter(0)
        id = u32[] partition-id()
        whole = c64[1024,1024] all-gather(x), {RING}, dimensions={{{along}}}
        y = c64[1024,1024] fft(whole), fft_type=FFT, fft_length={{1024}}
        part = c64[{shard}] dynamic-slice(y, id, id), dynamic_slice_sizes={{{shard}}}"""
    result = estimate(body, devices=4)
    (finding,) = of_kind(result, "whole-gather")
    fft = next(op for op in result.ops if op.name == "y")
    assert phrase in finding.remedy
    assert finding.gain_seconds == pytest.approx(result.step_seconds - fft.seconds / 4)


def test_a_sort_runs_along_the_sharded_axis_under_another_shape(faults):
    result = hlotool.estimate(hlotool.load(faults / "surprise_all_gather.hlo"), chip="v5e")
    assert "runs along the sharded axis" in hlotool.findings(result)[0].title


def test_a_custom_call_is_blamed_though_its_result_is_used_whole():
    body = f"""x = bf16[1024,4096] parameter(0)
        whole = bf16[4096,4096] all-gather(x), {RING}, dimensions={{0}}
        y = bf16[4096,4096] custom-call(whole), custom_call_target="rows"
        z = bf16[4096,4096] negate(y)"""
    assert "rows has no partitioning rule" in hlotool.findings(estimate(body, devices=4))[0].title
