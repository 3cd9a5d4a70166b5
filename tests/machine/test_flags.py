import pytest

import hlotool
from hlotool.machine.chip import CHIP_NAMES, load_chip
from hlotool.machine.flags import asynchronous_flag, collective_flags
from hlotool.machine.machine import resolve_machine
from tests.fixtures.texts import MATMUL, module_of

KINDS = ("all-gather", "reduce-scatter", "all-reduce")
OFFLOAD = "xla_tpu_enable_sparse_core_collective_offload"
FUSE = "xla_tpu_enable_async_collective_fusion"


def drivers(chip, flags=None):
    machine = resolve_machine(4, chip=chip, flags=flags)
    return [machine.driver_of(kind) if machine.overlaps(kind) else None for kind in KINDS]


def gather_beside_a_matmul():
    return module_of(
        f"""w = bf16[2048,8192] parameter(0)
        x = bf16[8192,8192] parameter(1)
        all = bf16[8192,8192] all-gather(w), dimensions={{0}}, channel_id=1, use_global_device_ids=true,
            replica_groups={{{{0,1,2,3}}}}
        y = bf16[8192,8192] dot(x, x), {MATMUL}
        ROOT z = bf16[8192,8192] dot(y, all), {MATMUL}""",
        devices=4,
    )


@pytest.mark.parametrize(
    ("chip", "flags", "expected"),
    [
        ("v6e", None, [None, None, None]),
        ("v5e", None, ["fused", None, None]),
        ("7x", None, ["sparsecore"] * 3),
        ("v6e", "xla_enable_async_all_gather=true", ["fused", None, None]),
        ("v6e", "xla_enable_async_all_gather=auto", [None, None, None]),
        ("v6e", f"--xla_enable_async_all_gather --{FUSE}=false", [None, None, None]),
        ("v5e", f"{FUSE}_fuse_all_gather=DISABLED", [None, None, None]),
        ("v5e", f"{FUSE}_fuse_reduce_scatter=true", ["fused", None, None]),
        (
            "v6e",
            f"--xla_enable_async_all_gather=True --{OFFLOAD}_all_reduce=1",
            ["fused", None, "sparsecore"],
        ),
        ("7x", f"{OFFLOAD}_all_reduce=false", ["sparsecore", "sparsecore", None]),
        ("v5e", f"{OFFLOAD}_all_reduce=true", ["fused", None, None]),
    ],
)
def test_each_kind_has_its_own_driver(chip, flags, expected):
    assert drivers(chip, flags) == expected


@pytest.mark.parametrize("chip", CHIP_NAMES)
@pytest.mark.parametrize("kind", [*KINDS, "all-to-all"])
def test_advised_flags_do_what_they_are_advised_for(chip, kind):
    spec = load_chip(chip)
    if advice := asynchronous_flag(kind, spec.default_driver, spec):
        machine = resolve_machine(1, chip=chip, flags=advice)
        assert machine.overlaps(kind)
        assert not machine.assumptions


@pytest.mark.parametrize(("chip", "mode"), [("v5p", "sparsecore"), ("v5e", "fused"), ("7x", "blocking")])
def test_a_mode_is_short_for_its_flags(chip, mode):
    flags = collective_flags(mode, load_chip(chip))
    assert drivers(chip, flags) == [None if mode == "blocking" else mode] * 3
    by_flags, by_mode = (
        hlotool.estimate(gather_beside_a_matmul(), chip=chip, **given).step_seconds
        for given in ({"flags": flags}, {"collectives": mode})
    )
    assert by_flags == by_mode
    for kind in ("all-to-all", "ragged-all-to-all", "collective-permute"):
        assert resolve_machine(4, chip=chip, flags=flags).overlaps(kind) == (mode != "blocking")


def test_settings_are_read_in_their_units():
    flags = {
        "xla_tpu_scoped_vmem_limit_kib": 98304,
        "xla_jf_spmd_threshold_for_windowed_einsum_mib": 8,
        "xla_tpu_scheduler_percent_shared_memory_limit": 150,
        "xla_tpu_spmd_rng_bit_generator_unsafe": True,
    }
    machine = resolve_machine(1, chip="v6e", flags=flags)
    switches = machine.switches
    assert (machine.vmem_limit, switches.windowed_einsum_bytes) == (96 << 20, 8 << 20)
    assert (switches.scheduler_memory_share, switches.unsafe_rng) == (1.5, True)
    assert resolve_machine(1, chip="v6e", flags=flags, vmem_limit="64MiB").vmem_limit == 64 << 20


@pytest.mark.parametrize(
    ("chip", "flags", "said"),
    [
        ("v6e", "--xla_a=1 --xla_enable_async_all_gather=true --b=2", "no modelled effect: xla_a, b."),
        ("v5e", f"{FUSE}_fuse_reduce_scatter=true", "without xla_enable_async_reduce_scatter_fusion=true"),
        ("v6e", f"{OFFLOAD}_all_reduce=true", "may also need --xla_tpu_use_tc_device_shape_on_sc=true"),
        ("v5e", f"{OFFLOAD}_all_reduce=true", "v5e can't offload"),
    ],
)
def test_a_flag_that_does_less_than_it_seems_is_reported(chip, flags, said):
    (sentence,) = resolve_machine(1, chip=chip, flags=flags).assumptions
    assert said in sentence


@pytest.mark.parametrize(
    ("flag", "said"),
    [
        ("xla_enable_async_all_gather=maybe", "takes true or false, not 'maybe'"),
        ("xla_tpu_scoped_vmem_limit_kib=96MiB", "takes a whole number"),
        ("xla_tpu_scoped_vmem_limit_kib=96", "'96KiB' is not a VMEM limit"),
        ("overlap", "is not NAME=VALUE"),
    ],
)
def test_a_bad_flag_is_refused(cli, flag, said):
    result = cli("analyze", "-", "--flag", flag, stdin=str(gather_beside_a_matmul()))
    assert result.exit_code == 2
    assert said in " ".join(result.stderr.split())


def test_a_dumps_flags_count_until_the_user_overrules_them():
    plain = gather_beside_a_matmul()
    blocking = hlotool.estimate(plain, chip="v6e")
    (gather,) = (op for op in blocking.ops if op.cost.transfer)
    assert blocking.exposed_collective_seconds == pytest.approx(gather.seconds)

    plain.hints = {"chip": "v6e", "vmem_limit": "65536KiB", "flags": "xla_enable_async_all_gather=true"}
    dump = hlotool.parse(str(plain))
    assert hlotool.estimate(dump).exposed_collective_seconds < gather.seconds
    assert hlotool.estimate(dump, chip="v5p").to_dict()["flags"] == {"xla_enable_async_all_gather": "true"}
    overruled = hlotool.estimate(
        dump, flags="--noxla_enable_async_all_gather --xla_tpu_scoped_vmem_limit_kib=32768"
    )
    assert overruled.step_seconds == blocking.step_seconds
