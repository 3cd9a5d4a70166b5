"""An uncompiled `ragged-dot`. Measured times are from openxla/tokamax's autotuning caches (Apache-2.0)."""

import pytest

import hlotool

MODES = {
    "forward": ("{g},{k},{n}", "{m},{n}", "rhs_contracting_dims={1}, rhs_group_dims={0}"),
    "input gradient": ("{g},{n},{k}", "{m},{n}", "rhs_contracting_dims={2}, rhs_group_dims={0}"),
    "weight gradient": ("{m},{n}", "{g},{k},{n}", "rhs_contracting_dims={0}"),
}


def estimate(mode, m, k, n, g, chip="7x", extra=""):
    rhs, result = (dims.format(m=m, k=k, n=n, g=g) for dims in MODES[mode][:2])
    summed = 0 if mode == "weight gradient" else 1
    module = hlotool.parse(f"""HloModule m
    ENTRY e {{
      a = bf16[{m},{k}] parameter(0)  b = bf16[{rhs}] parameter(1)  g = s32[{g}] parameter(2)
      c = bf16[{result}] ragged-dot(a, b, g), lhs_contracting_dims={{{summed}}}, lhs_ragged_dims={{0}},
        {MODES[mode][2]}{extra}
    }}""")
    return hlotool.estimate(module, chip=chip)


@pytest.mark.parametrize(
    ("chip", "mode", "sizes", "milliseconds"),
    [
        ("7x", "forward", (131072, 1024, 7168, 256), 7.329),
        ("7x", "forward", (524288, 4096, 1536, 128), 10.706),
        ("7x", "input gradient", (262144, 1536, 4096, 128), 8.243),
        ("7x", "weight gradient", (131072, 4096, 1536, 128), 8.104),
        ("v5e", "forward", (131072, 4096, 1536, 128), 15.786),
        ("v5e", "forward", (8, 4096, 4096, 8), 0.366),
        ("v5p", "input gradient", (262144, 1536, 4096, 128), 15.63),
    ],
)
def test_measured_times(chip, mode, sizes, milliseconds):
    assert estimate(mode, *sizes, chip).step_seconds * 1e3 == pytest.approx(milliseconds, rel=0.3)


@pytest.mark.parametrize("mode", MODES)
def test_more_groups_cost_their_matrices_and_no_more_flops(mode):
    m, k, n = 131072, 4096, 1536
    few, many = estimate(mode, m, k, n, 8), estimate(mode, m, k, n, 128)
    assert few.matmul_flops == many.matmul_flops == 2 * m * k * n
    assert any("ragged_dot is taken" in sentence for sentence in many.assumptions)
    assert few.step_seconds < many.step_seconds < 2 * few.step_seconds
    arrays = 2 * (m * k + m * n + 128 * k * n)
    assert arrays <= many.hbm_bytes < 5 * arrays


def test_a_group_without_rows_is_not_read():
    assert estimate("forward", 8, 4096, 4096, 128).hbm_bytes == pytest.approx(8 * 2 * 4096**2, rel=0.05)


def test_the_programs_own_tiling_sets_the_rows_that_run_twice():
    def mxu_seconds(extra):
        return sum(op.cost.mxu_seconds for op in estimate("forward", 4096, 1024, 1024, 9, extra=extra).ops)

    tiled = mxu_seconds(', frontend_attributes={ragged_dot_tiling="128,1024,1024"}')
    assert tiled / mxu_seconds("") == pytest.approx((4096 + 8 * 128) / (4096 + 8 * 512))


ROUTED = """HloModule m, num_partitions=4
ENTRY e {
  x = bf16[1024,512] parameter(0)  room = bf16[4096,512] parameter(1)  w = bf16[4,512,512] parameter(2)
  sizes = s32[4] parameter(3)  t = s32[4] parameter(4)
  got = bf16[4096,512] ragged-all-to-all(x, room, t, t, t, t), replica_groups={{0,1,2,3}}, channel_id=1
  y = bf16[4096,512] negate(got)
  ROOT z = bf16[4096,512] ragged-dot(y, w, sizes), lhs_contracting_dims={1}, rhs_contracting_dims={1},
    lhs_ragged_dims={0}, rhs_group_dims={0}
}"""


@pytest.mark.parametrize(
    ("options", "rows", "tiles"),
    [
        ({}, 1024, 2 + 3),
        ({"group_imbalance": 2}, 2048, 4 + 3),
        ({"values": {"sizes": [512, 0, 1024, 0]}}, 1536, 3),
        ({"values": {"group_sizes": 1024}}, 4096, 8),
    ],
)
def test_only_the_rows_that_routing_fills_are_multiplied(options, rows, tiles):
    found = hlotool.estimate(hlotool.parse(ROUTED), chip="v5e", **options)
    assert found.matmul_flops == pytest.approx(2 * rows * 512 * 512)
    rate = found.machine.peak_flops * found.machine.chip.mxu_efficiency
    assert sum(op.cost.mxu_seconds for op in found.ops) == pytest.approx(2 * tiles * 512**3 / rate)
