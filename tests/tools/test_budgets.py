import json

import pytest

import hlotool

STEP = """HloModule m, is_scheduled=true, num_partitions=4
ENTRY e {
  x = bf16[1024,4096] parameter(0)
  w = bf16[4096,4096] parameter(1)
  g = bf16[4096,4096] all-gather(x), channel_id=1, replica_groups={{0,1,2,3}}, dimensions={0},
    use_global_device_ids=true
  ROOT d = bf16[4096,4096] dot(g, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}"""
OPAQUE = STEP.replace("ROOT d", 'k = f32[8] custom-call(x), custom_call_target="mine"\n  ROOT d')


@pytest.fixture(scope="module")
def result():
    return hlotool.estimate(hlotool.parse(STEP), chip="v6e")


@pytest.mark.parametrize(
    ("option", "attribute", "words"),
    [
        ("max_step_time", "step_seconds", "step time is"),
        ("max_peak_memory", "peak_hbm_bytes", "peak memory is"),
        ("max_exposed_communication", "exposed_collective_seconds", "exposed communication is"),
    ],
)
def test_each_limit_is_the_estimates_own_figure(hlo_budget, result, option, attribute, words):
    figure = getattr(result, attribute)
    hlo_budget(STEP, chip="v6e", **{option: figure})
    with pytest.raises(pytest.fail.Exception, match=words):
        hlo_budget(STEP, chip="v6e", **{option: figure * 0.99})


def test_a_share_of_the_step(hlo_budget, result):
    percent = 100 * result.exposed_collective_seconds / result.step_seconds
    hlo_budget(STEP, chip="v6e", max_exposed_communication=f"{percent + 1:.1f}%")
    with pytest.raises(pytest.fail.Exception):
        hlo_budget(STEP, chip="v6e", max_exposed_communication=f"{percent - 1:.1f}%")


def test_a_budget_of_nothing_is_refused(hlo_budget):
    with pytest.raises(hlotool.HloError, match="no budget"):
        hlo_budget(STEP, chip="v6e")


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        ("--max-step-time 1s --max-peak-memory 1GiB --require-collective all-gather", 0, "within budget"),
        ("--max-step-time 1us", 1, "over the budget of 1 us"),
        ("--max-peak-memory 100MiB", 1, "peak memory is 104 MiB"),  # x, w, g and d: 8 + 3 * 32
        ("--max-exposed-communication 0", 1, "exposed communication"),
        ("--forbid-collective all-to-all,all-gather", 1, "all-gather is forbidden, but there is g"),
        ("--require-collective reduce-scatter", 1, "collectives present: all-gather"),
        ("--min-mfu 1%", 0, "within budget"),
        ("--min-mfu 99%", 1, "under the budget of 99%"),
        ("--min-mfu 40", 2, "not a budget"),
        ("--max-step-time 3", 2, "not a budget"),
        ("--max-peak-memory 3ms", 2, "not a budget"),
        ("--forbid-collective allgather", 2, "not a collective"),
    ],
)
def test_flags(cli, flags, status, words):
    run = cli("analyze", "-", "--chip", "v6e", "--format", "json", *flags.split(), stdin=STEP)
    assert (run.exit_code, words in run.stderr) == (status, True), run.stderr
    assert status == 2 or json.loads(run.stdout)["schema"] == 1


def test_a_time_that_leaves_work_out_does_not_pass(cli):
    flags = ["analyze", "-", "--chip", "v6e", "--max-step-time", "1s"]
    refused = cli(*flags, stdin=OPAQUE)
    assert (refused.exit_code, "The first is k" in refused.stderr) == (1, True)
    assert cli(*flags, "--allow-unmodelled", stdin=OPAQUE).exit_code == 0


def check(text, **options):
    return hlotool.check_budget(hlotool.parse(text), **{"chip": "v6e"} | options)


def negated(gibibytes):
    """Twice that, for the argument and the result. A v6e has 32 GiB."""
    shape = f"f32[{gibibytes * 1024},262144]"
    return f"HloModule m, is_scheduled=true\nENTRY e {{\np = {shape} parameter(0)\nn = {shape} negate(p)\n}}"


def test_a_step_that_does_not_fit_is_reported_and_fails_when_asked(cli, hlo_budget):
    with pytest.warns(UserWarning, match="doesn't fit: it needs 34 GiB"):
        hlo_budget(negated(17), chip="v6e", max_step_time="1s")
    with pytest.raises(pytest.fail.Exception, match="doesn't fit"):
        hlo_budget(negated(17), chip="v6e", require_fit=True)
    for flag, status in (("--max-step-time=1s", 0), ("--require-fit", 1)):
        run = cli("analyze", "-", "--chip", "v6e", flag, stdin=negated(17))
        assert (run.exit_code, "doesn't fit" in run.stderr) == (status, True)
    assert str(check(negated(15), require_fit=True)) == "within budget"


def test_a_kernel_that_overflows_vmem_does_not_fit(samples):
    module = hlotool.load(samples / "dumps/pallas_matmul.partitioned.hlo.xz")
    assert hlotool.check_budget(module, require_fit=True)
    assert "of VMEM" in hlotool.check_budget(module, require_fit=True, vmem_limit="256KiB").breaches[0]


SCATTER = """HloModule m, num_partitions=16
add { a = f32[] parameter(0) b = f32[] parameter(1) ROOT s = f32[] add(a, b) }
ENTRY main_spmd {
  x = f32[4096,4096] parameter(0)
  ROOT reduce-scatter.1 = f32[256,4096] reduce-scatter(x), channel_id=1, replica_groups=[1,16]<=[16],
    dimensions={0}, use_global_device_ids=true, to_apply=add
}"""


def test_a_reduce_scatter_that_the_report_lists_is_there_however_it_runs():
    whole = check(SCATTER, topology="4x4", require_collectives="reduce-scatter")
    assert whole.estimate.ops[0].name.startswith("reduce-scatter")
    assert whole and "run as all-reduces" in whole.warnings[0]
    assert len(check(SCATTER, topology="4x4", forbid_collectives="all-reduce,reduce-scatter").breaches) == 2
    plain = check(
        SCATTER, topology="2x8", require_collectives="reduce-scatter", forbid_collectives="all-reduce"
    )
    assert str(plain) == "within budget"


@pytest.mark.parametrize("others", [{}, {"max_step_time": "1s"}])
def test_an_unknown_keyword_is_named(hlo_budget, others):
    with pytest.raises(TypeError, match=r"unknown keyword 'max_memory'\. Did you mean 'max_peak_memory'"):
        hlo_budget(STEP, max_memory="1GiB", **others)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_slowdown": "5%"}, "need each other"),
        ({"baseline": "old.json", "max_step_time": 1}, "need each other"),
        ({"baseline": "old.json", "max_slowdown": 5}, "not a share"),
        ({"baseline": "nowhere.json", "max_slowdown": 0.05}, "no such baseline"),
        ({"max_step_time": [1]}, "not a budget"),
    ],
)
def test_bad_limits(options, words):
    with pytest.raises(hlotool.HloError, match=words):
        check(STEP, **options)


def test_the_least_mfu_leaves_recomputation_out(result):
    mfu = 2 * 4096**3 / 918e12 / result.step_seconds
    assert check(STEP, min_mfu=0.99 * mfu)
    assert not check(STEP, min_mfu=1.01 * mfu)
    again = 'rhs_contracting_dims={0}, metadata={op_name="jit(f)/transpose(jvp())/checkpoint/rematted_computation/d"}'
    assert not check(STEP.replace("rhs_contracting_dims={0}", again), min_mfu=0.5 * mfu)
    assert "leave out" in check(OPAQUE, min_mfu=0.01).breaches[0]
