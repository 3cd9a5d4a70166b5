import pytest

import hlotool
from hlotool.hlo.verifier import verify
from tests.fixtures.texts import module_of

GIB = 2**30
OVERLAP = "xla_enable_async_all_gather=true"
WIDE = "bf16[65536,8192]"  # 1 GiB


def backward(layers):
    """Each layer makes a wide array, which its step reads, and its weight's gradient too."""
    lines = [
        "x0 = bf16[65536,128] parameter(0)",
        "shard = bf16[32,8192] parameter(1)",
        "w = bf16[128,8192] all-gather(shard), dimensions={0}, channel_id=1, replica_groups={{0,1,2,3}}, "
        "use_global_device_ids=true",
    ]
    for n in range(layers):
        lines += [
            f"h{n} = {WIDE} dot(x{n}, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}",
            f"g{n} = bf16[128,8192] dot(x{n}, h{n}), lhs_contracting_dims={{0}}, rhs_contracting_dims={{0}}",
            f"x{n + 1} = bf16[65536,128] dot(h{n}, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{1}}",
        ]
    shapes, names = ", bf16[128,8192]" * layers, "".join(f", g{n}" for n in range(layers))
    lines.append(f"ROOT t = (bf16[65536,128]{shapes}) tuple(x{layers}{names})")
    return module_of("\n".join(lines), devices=4)


def estimate(layers, flags):
    result = hlotool.estimate(backward(layers), chip="v6e", topology="2x2", flags=flags)
    verify(result.module)
    return result


def test_gradients_wait_until_the_end_where_there_is_room():
    assert estimate(6, OVERLAP).peak_hbm_bytes == pytest.approx(6 * GIB, rel=0.05)


def test_with_nothing_asynchronous_the_order_is_lean():
    assert estimate(6, "xla_enable_async_all_gather=false").peak_hbm_bytes < 1.2 * GIB


@pytest.mark.parametrize("percent", [20, 50, 95])
def test_it_takes_what_the_limit_allows_and_still_fits(percent):
    result = estimate(40, f"{OVERLAP} xla_tpu_scheduler_percent_shared_memory_limit={percent}")
    limit = result.usable_hbm_bytes * percent / 100
    assert limit - 2 * GIB < result.peak_hbm_bytes <= limit
    assert result.fit == "fits"
    assert result.peak_hbm_bytes_range[0] < 2 * GIB
    assert not any(".remat" in op.name for op in result.ops)
