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
