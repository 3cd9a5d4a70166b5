import pytest

import hlotool
from hlotool.machine.flags import vmem_limits
from tests.fixtures.findings import (
    estimate,
    matmul,
    of_kind,
)


def test_a_kernel_fits_under_the_limit_that_is_advised(faults):
    module = hlotool.load(faults / "scoped_vmem_oom.pre.hlo")
    (finding,) = of_kind(hlotool.estimate(module, chip="v5e"), "out-of-vmem")
    assert finding.gain_bytes == 48 << 20
    assert "--xla_tpu_scoped_vmem_limit_kib=98304" in finding.remedy
    assert hlotool.findings(hlotool.estimate(module, chip="v5e", vmem_limit="98304KiB")) == []
    (finding,) = of_kind(hlotool.estimate(module, chip="v4"), "out-of-vmem")
    assert "v4 has only 16 MiB" in finding.remedy


def test_short_of_vmem_gains_what_the_advised_limit_does():
    body = matmul(16384, 8192, 8192)
    tight = estimate(body, chip="v6e", vmem_limit="4MiB")
    (finding,) = of_kind(tight, "short-of-vmem")
    roomy = estimate(body, chip="v6e", vmem_limit="98304KiB")
    assert "=98304" in finding.remedy
    assert finding.gain_seconds == pytest.approx(tight.step_seconds - roomy.step_seconds, rel=0.01)
    assert hlotool.findings(roomy) == []


def test_no_limit_is_advised_that_the_chip_lacks():
    chips = [
        hlotool.estimate(hlotool.parse("x = f32[] parameter(0)"), chip=c).machine.chip for c in ("v4", "7x")
    ]
    assert [[limit >> 20 for limit in vmem_limits(chip)] for chip in chips] == [[16], [32, 48, 60]]


def test_out_of_hbm_suggests_donation_where_that_is_enough():
    (finding,) = of_kind(
        estimate("x = bf16[81920,65536] parameter(0)\n y = bf16[81920,65536] negate(x)"), "out-of-hbm"
    )
    assert finding.gain_bytes == (20 - 15.75) * 2**30
    assert "donate_argnums" in finding.remedy
