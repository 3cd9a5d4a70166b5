import pytest

import hlotool


@pytest.mark.parametrize(
    ("op", "passes"),
    [
        ("topk(x), k=8", 8),
        ('custom-call(x), custom_call_target="TopK"', 8),
        ('custom-call(x), custom_call_target="PartialReduce"', 1),
    ],
)
def test_a_few_largest_take_passes_and_not_a_sort(op, passes):
    module = hlotool.parse(f"""HloModule m, is_scheduled=true
        ENTRY e {{
          x = f32[256,32768] parameter(0)
          ROOT top = (f32[256,8], s32[256,8]) {op}
        }}""")
    assert hlotool.estimate(module, chip="v5e").vector_flops == passes * 256 * 32768
