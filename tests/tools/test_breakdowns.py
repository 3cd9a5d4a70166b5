import itertools

import pytest

import hlotool
from hlotool.tools.analyze.breakdowns import totals
from hlotool.tools.analyze.breakdowns.drawing import sheets
from hlotool.tools.analyze.breakdowns.roofline import roofline
from hlotool.tools.analyze.breakdowns.scopes import scope_path
from tests.fixtures.steps import MATMUL_FLOPS, estimated, training_step, with_transfer_around_the_loop


def names(total):
    return {placed.op.name for placed in total.ops}


@pytest.mark.parametrize(
    ("stack", "path"),
    [
        ("jit(f)/jit(main)/jvp(Net)/mlp/dot_general", "Net mlp dot_general"),
        ("jit(f)/transpose(jvp(Net))/while/body/closed_call/checkpoint/mlp/mul", "Net loop mlp mul"),
        ("jit(f)/transpose(jvp(a/b))/rematted_computation/mul", "a b mul"),
        ("jit(f)/jvp()/while/body/while/body/add", "loop loop add"),
        (
            "jit(f)/attention/attention.query/shard_map/vmap(jit(splash))/pallas_call",
            "attention query splash pallas_call",
        ),
        ("jit(f)/transpose", "transpose"),
    ],
)
def test_a_scope_is_the_same_in_every_phase(stack, path):
    assert scope_path(stack) == tuple(path.split())


def test_phases_follow_the_name_stack_and_unnamed_ops_follow_their_loop():
    phases = totals.by_phase(totals.placed_ops(estimated(training_step())))
    assert {total.label: names(total) for total in phases} == {
        "forward": {"embed"},
        "backward": {"grad", "reduced", "next", "more"},
        "recomputation": {"again"},
        "other": {"update"},
    }


def test_a_program_without_a_gradient_is_all_forward():
    text = training_step().replace("transpose(jvp(net))", "net").replace("jvp(net)", "net")
    phases = totals.by_phase(totals.placed_ops(estimated(text.replace("rematted_computation/", ""))))
    assert [total.label for total in phases] == ["forward"]


def test_scanned_layers_are_one_row_with_the_time_of_a_layer():
    estimate = estimated(training_step(trips=80))
    each = {op.name: op.seconds for op in estimate.ops}
    net = totals.by_layer(totals.placed_ops(estimate))[0]
    loop = net.children[0]
    mlp = next(child for child in loop.children if child.label == "mlp / dot_general")
    assert (net.label, loop.label, names(mlp)) == ("net", "loop", {"again", "grad"})
    assert mlp.repetition == (80, pytest.approx(each["again"] + each["grad"]))


def test_source_lines_gather_their_ops():
    lines = {t.label: names(t) for t in totals.by_source(totals.placed_ops(estimated(training_step())))}
    assert lines["/home/me/model.py:20"] == {"again", "grad"}
    assert lines[totals.NO_SOURCE] == {"next", "more"}


@pytest.mark.parametrize("view", [totals.by_phase, totals.by_layer, totals.by_source])
def test_each_view_adds_up_to_the_step(view, samples):
    overlapped = estimated(
        with_transfer_around_the_loop(training_step()), collectives="as-compiled", chip="7x"
    )
    sample = hlotool.estimate(hlotool.load(samples / "dumps/transformer_fsdp.compiled.hlo.xz"))
    for estimate in (overlapped, sample):
        parts = view(totals.placed_ops(estimate))
        assert sum(part.seconds for part in parts) == pytest.approx(estimate.step_seconds, rel=1e-7)


def test_the_roofline_has_the_published_limits_and_each_op_at_its_rate():
    estimate = estimated(training_step(dtype="bf16"))
    found = roofline(estimate)
    assert found.ceilings["bf16"] == pytest.approx(918e12, rel=0.01)
    point = next(point for point in found.points if "embed" in [op.name for op in point.ops])
    embed = next(op for op in point.ops if op.name == "embed")
    assert point.flops_per_second == pytest.approx(MATMUL_FLOPS / embed.seconds, rel=0.01)
    assert point.flops_per_byte == pytest.approx(MATMUL_FLOPS / embed.cost.hbm_bytes, rel=0.01)
    assert found.hbm_bytes_per_second == pytest.approx(1640e9, rel=0.01)


def test_a_loop_is_drawn_below_a_transfer_that_spans_it():
    step = sheets(estimated(with_transfer_around_the_loop(training_step()), chip="7x"))[-1]
    assert step.nests[-1].first_rows["ici"] == 1
    assert step.rows["ici"] == 2


def test_rows_never_overlap_and_the_hbm_curve_keeps_the_peak(samples):
    estimate = hlotool.estimate(hlotool.load(samples / "dumps/transformer_fsdp.compiled.hlo.xz"))
    laid_out = sheets(estimate)
    for sheet in laid_out:
        bars = sorted(sheet.bars, key=lambda bar: (bar.span.lane, bar.row, bar.span.start))
        for a, b in itertools.pairwise(bars):
            if (a.span.lane, a.row) == (b.span.lane, b.row):
                assert a.span.start + a.span.seconds <= b.span.start + 1e-12
        assert [time for time, _ in sheet.hbm] == sorted(time for time, _ in sheet.hbm)
    assert max(size for _, size in laid_out[-1].hbm) == estimate.peak_hbm_bytes
