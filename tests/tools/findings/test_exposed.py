import runpy

import pytest

import hlotool
from tests.fixtures.findings import (
    RING,
    SUM,
    estimate,
    flags_in,
    matmul,
    of_kind,
)
from tests.fixtures.texts import module_of


def test_waiting_for_the_host():
    result = estimate(
        "x = f32[4096,4096]{1,0:T(8,128)S(5)} parameter(0)\n y = f32[4096,4096]{1,0:T(8,128)} copy(x)"
    )
    (finding,) = hlotool.findings(result)
    assert (finding.kind, finding.gain_seconds) == ("exposed-offload", pytest.approx(result.step_seconds))


def summed_beside_a_matmul(summed):
    return hlotool.parse(f"""HloModule m, num_partitions=4
        {SUM.replace("f32", "bf16")}
        ENTRY main {{
        {matmul(4096, 4096, 4096)}
        g = bf16[4096,4096] parameter(2)
        total = bf16[4096,4096] all-reduce({summed}), {RING}, to_apply=sum
        both = (bf16[4096,4096], bf16[4096,4096]) tuple(total, y) }}""")


@pytest.mark.parametrize(
    ("chip", "some"),
    [
        ("v5e", {"--xla_enable_async_all_reduce=true"}),
        ("v6e", {"--xla_sc_disjoint_spmem=false", "--2a886c8_chip_config_name=megachip_tccontrol"}),
    ],
)
def test_flags_come_with_their_companions_and_gain_what_is_promised(chip, some):
    module = summed_beside_a_matmul("g")
    before = hlotool.estimate(module, chip=chip)
    finding = next(filter(flags_in, of_kind(before, "exposed-collective")))
    assert some <= set(flags_in(finding))
    assert not any(flag.endswith("fuse_all_reduce=false") for flag in flags_in(finding))  # the default
    after = hlotool.estimate(module, chip=chip, flags=flags_in(finding))
    assert finding.gain_seconds == pytest.approx(before.step_seconds - after.step_seconds)
    assert not any(map(flags_in, of_kind(after, "exposed-collective")))


def test_a_flag_that_is_set_is_left_out():
    result = hlotool.estimate(summed_beside_a_matmul("g"), chip="v5e", flags="xla_enable_async_all_reduce=1")
    finding = next(filter(flags_in, of_kind(result, "exposed-collective")))
    assert flags_in(finding) == ["--xla_tpu_enable_async_collective_fusion_fuse_all_reduce=true"]


@pytest.mark.parametrize("chip", ["v4", "v5e", "7x"])
def test_no_flag_or_pass_is_advised_where_there_is_nothing_to_overlap(chip):
    body = f"x = f32[4096,4096] parameter(0)\n total = f32[4096,4096] all-reduce(x), {RING}, to_apply=sum"
    result = estimate(body, devices=4, before=SUM, chip=chip)
    (finding,) = hlotool.findings(result)
    assert "bf16" in finding.remedy and "opt" not in finding.command
    assert finding.gain_seconds == pytest.approx(result.step_seconds / 2)


def test_a_pass_gains_what_opt_reports(faults):
    module = hlotool.load(faults / "exposed_all_gather.hlo")
    result = hlotool.estimate(module, chip="v5e")
    (finding,) = hlotool.findings(result)
    after = hlotool.estimate(hlotool.optimize(module, "decompose-collectives", chip="v5e"), chip="v5e")
    assert "decompose-collectives" in finding.remedy
    assert finding.gain_seconds == pytest.approx(result.step_seconds - after.step_seconds, rel=0.02)


def test_decoding_gains_what_free_links_do_and_not_its_waits(faults):
    """Weights are fetched during the waits, so most of their time can't be gained."""
    serve = runpy.run_path(str(faults / "trials/serve.py"))
    module = hlotool.parse(
        serve["dump"]("v6e", "2x4", 8, model="70b", batch=64, ctx=1536, wdt="bfloat16", layers=6)
    )
    result = hlotool.estimate(module)
    free = hlotool.estimate(module, chip=faults / "trials/free_links.toml", topology="2x4")
    promised = sum(finding.gain_seconds for finding in of_kind(result, "exposed-collective"))
    assert promised == pytest.approx(result.step_seconds - free.step_seconds, rel=0.25)
    assert promised < 0.75 * result.exposed_collective_seconds


def test_the_flag_that_widens_an_offload_is_advised():
    body = f"""x = bf16[8192,8192] parameter(0)
        shard = bf16[2048,8192] parameter(1)
        whole = bf16[8192,8192] all-gather(shard), dimensions={{0}}, {RING}
        square = bf16[8192,8192] dot(x, x), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
        ROOT both = bf16[8192,8192] add(square, whole)"""
    offload = "--xla_tpu_enable_sparse_core_collective_offload"
    result = hlotool.estimate(module_of(body, devices=4), chip="v6e", flags=f"{offload}_all_gather=true")
    finding = next(filter(flags_in, of_kind(result, "exposed-collective")))
    assert f"{offload}_2d_all_gather=true" in flags_in(finding)
    assert finding.gain_seconds > 0
