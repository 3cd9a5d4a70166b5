import itertools

import pytest

import hlotool
from hlotool.analysis.origins import Origins
from hlotool.analysis.scopes import Scopes, scope_path
from hlotool.report.terminal import estimate_text
from hlotool.tools.analyze.breakdowns import totals
from hlotool.tools.analyze.breakdowns.buffers import placed_buffers
from hlotool.tools.analyze.breakdowns.drawing import sheets
from hlotool.tools.analyze.breakdowns.lines import Line, by_line, read_sources
from hlotool.tools.analyze.breakdowns.model_parts import by_part
from hlotool.tools.analyze.breakdowns.roofline import roofline
from tests.fixtures.steps import (
    MATMUL_FLOPS,
    at,
    estimated,
    training_step,
    unrolled_step,
    with_transfer_around_the_loop,
)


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
    lines = by_line(totals.placed_ops(estimated(training_step())))
    assert names(lines["/home/me/model.py", 20].own) == {"again", "grad"}


@pytest.mark.parametrize("view", [totals.by_phase, totals.by_layer, totals.repeated_ops])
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


def phases_of(text):
    return {placed.op.name: placed.scope.phase for placed in totals.placed_ops(estimated(text))}


def test_a_loop_that_lost_its_name_gives_its_copies_the_phase_and_line_of_its_work():
    text = training_step().replace(f", {at('transpose(jvp(net))/while', 15)}", "")
    text = text.replace("  %one =", "  %copied = f32[1024,1024] copy(%reduced)\n  %one =")
    ops = totals.placed_ops(estimated(text.replace("tuple(%next, %reduced)", "tuple(%next, %copied)")))
    [copied] = [placed for placed in ops if placed.op.name == "copied"]
    assert (copied.scope.path, copied.scope.phase) == (("net", "loop", "copy"), "backward")
    assert str(copied.source) == "model.py:21"


def test_what_the_model_reads_is_forward_though_jax_took_it_out_of_the_jvp():
    assert phases_of(training_step().replace("jvp(net)/embed", "table"))["embed"] == "forward"


def test_what_lies_between_two_backward_ops_is_backward():
    named = at("transpose(jvp(net))/while/body/checkpoint/psum", 21)
    text = training_step().replace(named, at("psum", 21))
    text = text.replace("  %one =", f"  %last.1 = f32[1024,1024] negate(%reduced), {named}\n  %one =")
    assert phases_of(text.replace("tuple(%next, %reduced)", "tuple(%next, %last.1)"))["reduced"] == "backward"


@pytest.mark.parametrize("stack", ["jit(step)/transpose(jvp(net))/while/body/rematted_computation/", ""])
def test_a_kernel_is_recomputation_only_if_the_forward_pass_ran_it(stack):
    def kernel(name, operands, stack):
        call = (
            f'custom-call({operands}), custom_call_target="mine", metadata={{op_name="{stack}/pallas_call"}}'
        )
        return f"  %{name} = f32[1024,1024] {call}\n"

    inner = kernel("second", "%h", f"{stack}fwd") + kernel("dq", "%h, %second", f"{stack}dq")
    text = training_step().replace("  %one =", f"{inner}  %one =")
    module = hlotool.parse(
        text.replace("  %zero =", kernel("first", "%x", "jit(step)/jvp()/fwd") + "  %zero =")
    )
    found = {each.name: Scopes(module).phase(each) for each in module.find("custom-call")}
    assert found == {"first": "forward", "second": "recomputation", "dq": "backward"}


def test_numbered_layers_are_one_row_of_the_tree_of_the_ops_and_of_the_terminal():
    estimate = estimated(unrolled_step(14))
    ops, each = totals.placed_ops(estimate), {op.name: op.seconds for op in estimate.ops}
    layers = totals.by_layer(ops)[0]
    assert (layers.label, layers.repetition) == (
        "layer_*",
        (14, pytest.approx(each["up.0"] + each["query.0"])),
    )
    assert names(totals.repeated_ops(ops)[0]) == {f"up.{n}" for n in range(14)}
    rows = [line.split() for line in estimate_text(estimate).splitlines() if "model.py:12" in line]
    assert [(row[1], row[4], row[-1]) for row in rows] == [("+13", "14", "layer_*/experts")]


@pytest.mark.parametrize(
    ("scope", "part"),
    [
        ("MoeBlock_0/mlp", "experts"),
        ("SelfAttention/RMSNorm_1", "attention"),
        ("rotary_embedding", "attention"),
        ("token_embedder", "embedding"),
        ("FeedForward", "MLP"),
        ("logits_dense", "output and loss"),
        ("mlpack/european", "not named"),
    ],
)
def test_a_part_of_the_model_is_told_by_whole_words(scope, part):
    estimate = estimated(training_step(layer=scope).replace("/embed/", "/first/"))
    parts = by_part(totals.placed_ops(estimate), Origins(estimate.module))
    assert next(total.label for total in parts if "grad" in names(total)) == part


def test_a_loop_s_carry_has_the_line_that_computed_it_and_an_argument_its_name():
    estimate = estimated(training_step())
    found = [each for alike in placed_buffers(estimate, Origins(estimate.module)) for each in alike]
    carries = [each for each in found if each.buffer.instruction.name == "layers" and each.buffer.shape.rank]
    assert [each.maker.name for each in carries] == ["grad"]
    assert [each.argument for each in found if each.buffer.kind == "argument"] == ["x"]


@pytest.mark.parametrize(
    ("named", "function", "is_read"),
    [
        ("/elsewhere/project/net/model.py", "Net.layer", True),
        ("C:\\work\\net\\model.py", "<lambda>", True),
        ("/elsewhere/net/model.py", "renamed", False),
        ("/venv/site-packages/flax/net/model.py", "layer", False),
        ("../private.py", "layer", False),
        ("{tmp}/private.py", "layer", False),
        ("link.py", "layer", False),
        ("notes.txt", "layer", False),
        ("a\0b.py", "layer", False),
    ],
)
def test_only_python_files_inside_the_folder_that_agree_with_the_dump_are_read(
    tmp_path, named, function, is_read
):
    folder, named = tmp_path / "project", named.format(tmp=tmp_path)
    (folder / "net").mkdir(parents=True)
    for path in (folder / "net/model.py", folder / "notes.txt", tmp_path / "private.py"):
        path.write_bytes("\ufeffdef layer():\r\n  pass  # \u00e9\r\n".encode())
    (folder / "link.py").symlink_to(tmp_path / "private.py")
    texts = read_sources({(named, 2): Line(function)}, [folder])
    assert texts == ({named: ["def layer():", "  pass  # \u00e9"]} if is_read else {})
    assert read_sources({(named, 3): Line(function)}, [folder]) == {}
