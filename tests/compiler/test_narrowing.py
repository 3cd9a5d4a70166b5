import pytest

import hlotool
from tests.fixtures.texts import module_of

GROUP = "channel_id=1, use_global_device_ids=true, replica_groups={{0,1,2,3,4,5,6,7}}, to_apply=sum"


@pytest.mark.parametrize("chip", ["v6e", "7x"])
@pytest.mark.parametrize(
    ("collective", "rows"), [("all-reduce(own)", 4096), ("reduce-scatter(own), dimensions={0}", 512)]
)
@pytest.mark.parametrize(
    ("before", "parts", "after", "width"),
    [("bf16", 1, "bf16", 2), ("bf16", 2, "bf16", 4), ("bf16", 1, "f32", 4), ("f32", 1, "bf16", 4)],
)
def test_a_sum_with_bf16_on_both_sides_is_sent_as_bf16(chip, collective, rows, before, parts, after, width):
    module = module_of(
        f"""x = {before}[{parts},4096,4096] parameter(0)
        wide = f32[{parts},4096,4096] convert(x)
        own = f32[4096,4096] reduce(wide, f32[] constant(0)), dimensions={{0}}, to_apply=sum
        total = f32[{rows},4096] {collective}, {GROUP}
        ROOT result = {after}[{rows},4096] convert(total)""",
        devices=8,
    )
    transfers = [op.cost.transfer for op in hlotool.estimate(module, chip=chip).ops if op.cost.transfer]
    assert [each.size_bytes for each in transfers if each.is_network] == [4096 * 4096 * width]
