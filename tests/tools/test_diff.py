import itertools
import re

import pytest

import hlotool
from tests.fixtures.steps import DOT, at, estimated, training_step, with_transfer_around_the_loop

ARRAY = "f32[1024,1024]"


def diff(before, after, **options):
    result = hlotool.diff(hlotool.parse(before), hlotool.parse(after), **{"chip": "v6e"} | options)
    assert_adds_up(result)
    return result


def assert_adds_up(result):
    step = result.after.step_seconds
    assert sum(c.delta_seconds for c in result.changes) == pytest.approx(
        result.delta_seconds, abs=1e-6 * step
    )
    for side in ("before", "after"):
        listed = [op.name for change in result.changes for op in getattr(change, side)]
        assert len(listed) == len(set(listed))


def summary(result):
    return {
        (
            change.kind,
            " ".join(sorted(op.name for op in change.before)),
            " ".join(sorted(op.name for op in change.after)),
        )
        for change in result.changes
    }


def renamed(text):
    """Hands the names round, so that each one means something else."""
    found = list(dict.fromkeys(re.findall(r"%[\w.\-]+", text)))
    new = dict(zip(found, found[1:] + found[:1], strict=True))
    return re.sub(r"%[\w.\-]+", lambda match: new[match.group()], text)


def without_metadata(text):
    return re.sub(r", metadata=\{[^}]*\}", "", text)


def program(*lines, fused=""):
    body = "\n  ".join([f"%x = {ARRAY} parameter(0)", *lines])
    return f"HloModule m, is_scheduled=true\n\n{fused}\n\nENTRY %main {{\n  {body}\n}}\n"


@pytest.mark.parametrize("name", ["mlp", "transformer_fsdp", "mixture_of_experts"])
def test_a_renamed_dump_shows_no_change(samples, name):
    module = hlotool.load(samples / f"dumps/{name}.compiled.hlo.xz")
    result = diff(str(module), renamed(str(module)))
    assert result.changes == ()
    assert result.unchanged_ops >= len(result.before.ops)


def test_a_renamed_dump_that_hlotool_schedules_shows_no_change(samples):
    text = str(hlotool.load(samples / "dumps/mlp.partitioned.hlo.xz"))
    assert diff(text, renamed(text)).changes == ()


@pytest.mark.parametrize(
    "edit",
    [
        without_metadata,
        lambda text: text.replace("source_line=", "source_line=1"),
        lambda text: text.replace("/home/me/", "/ci/"),
        lambda text: text.replace("/mlp/", "/feed_forward/").replace("channel_id=1", "channel_id=7"),
    ],
)
def test_moved_lines_and_other_labels_are_no_change(edit):
    assert diff(training_step(), renamed(edit(training_step()))).changes == ()


def test_reordering_changes_at_most_what_is_prefetched():
    ops = [f"%{op} = {ARRAY} {op}(%x)" for op in ("tanh", "negate", "cosine")]
    root = f"ROOT %all = ({ARRAY}, {ARRAY}, {ARRAY}) tuple(%tanh, %negate, %cosine)"
    for order in itertools.permutations(ops):
        for change in diff(program(*ops, root), renamed(program(*order, root))).changes:
            assert change.kind == "retimed"
            assert change.details[0].endswith("because of what runs around it")


def test_of_twin_ops_the_source_tells_which_is_new():
    def chain(*lines):
        inputs = ["x", *(f"d{line}" for line in lines)]
        dots = [
            f"%{b} = {ARRAY} dot(%{a}, %x), {DOT}, {at('dot_general', b[1:])}"
            for a, b in itertools.pairwise(inputs)
        ]
        return program(*dots)

    result = diff(chain(1, 2, 4), chain(1, 2, 3, 4))
    assert summary(result) == {("added", "", "d3")}
    assert result.changes[0].source.line == 3
    assert summary(diff(chain(1, 2, 3, 4), chain(1, 2, 4))) == {("removed", "d3", "")}


@pytest.mark.parametrize("strip", [str, without_metadata])
@pytest.mark.parametrize(
    ("change", "detail"),
    [({"dtype": "bf16"}, "reads f32 -> bf16"), ({"side": 2048}, "makes f32[1024,1024] -> f32[2048,2048]")],
)
def test_another_type_or_size_changes_each_op_in_place(strip, change, detail):
    result = diff(strip(training_step()), strip(training_step(**change)))
    assert summary(result) == {
        ("changed", name, name) for name in ("embed", "again", "grad", "reduced", "update")
    }
    assert all(detail in change.details for change in result.changes)


def test_a_longer_loop_costs_its_extra_trips():
    result = diff(training_step(trips=8), training_step(trips=12))
    grad = next(change for change in result.changes if change.after[0].name == "grad")
    assert (grad.kind, grad.details) == ("retimed", ("runs 8 -> 12",))
    assert grad.delta_seconds == pytest.approx(4 * grad.before[0].seconds)


@pytest.mark.parametrize("strip", [str, without_metadata])
def test_ops_that_were_fused_are_one_change(strip):
    ops = [
        f"%d = {ARRAY} dot(%x, %x), {DOT}, {at('dot_general', 1)}",
        f"%t = {ARRAY} tanh(%d), {at('tanh', 2)}",
        f"ROOT %n = {ARRAY} negate(%t), {at('neg', 3)}",
    ]
    inner = "\n  ".join([f"%x = {ARRAY} parameter(0)", *ops]).replace("%x", "%p")
    fused = program(f"ROOT %f = {ARRAY} fusion(%x), kind=kOutput, calls=%g", fused=f"%g {{\n  {inner}\n}}")
    result = diff(strip(program(*ops)), strip(fused))
    assert summary(result) == {("regrouped", "d n t", "f")}
    assert result.delta_seconds < 0
    assert summary(diff(strip(fused), strip(program(*ops)))) == {("regrouped", "f", "d n t")}


def test_a_matmul_that_was_cut_in_two_is_one_change():
    half = "f32[512,1024]"
    whole = program(f"ROOT %d = {ARRAY} dot(%x, %x), {DOT}, {at('dot_general', 1)}")
    pieces = [
        f"%h = {half} parameter(1)",
        *(f"%d{n} = {half} dot(%h, %x), {DOT}, {at('dot_general', 1)}" for n in "01"),
    ]
    assert summary(diff(whole, program(*pieces))) == {("regrouped", "d", "d0 d1")}


def test_a_transfer_that_slows_a_loop_is_accounted_for():
    result = diff(training_step(), with_transfer_around_the_loop(training_step()), chip="7x")
    assert ("added", "", "sync") in summary(result)


def test_different_stages_match_their_matmuls_and_say_so(samples):
    before, after = (
        hlotool.load(samples / f"dumps/mlp.{stage}.hlo.xz") for stage in ("partitioned", "compiled")
    )
    result = hlotool.diff(before, after)
    assert_adds_up(result)
    matmuls = [change for change in result.changes if change.family == "matmul"]
    assert matmuls and all(change.before and change.after for change in matmuls)
    assert "different stages" in result.notes[0]


def test_a_dump_that_names_no_chip_takes_the_other_one():
    before, after = hlotool.parse(training_step()), hlotool.parse(training_step())
    after.hints["chip"] = "v5e"
    result = hlotool.diff(before, after)
    assert (result.before.chip, result.changes) == ("v5e", ())


def test_estimates_on_different_chips_are_compared_as_they_are():
    result = hlotool.diff(estimated(training_step(), chip="v5e"), estimated(training_step(), chip="v6e"))
    assert_adds_up(result)
    assert {change.kind for change in result.changes} == {"retimed"}
    assert "machines differ" in result.notes[0]


def test_a_trip_count_goes_to_the_dump_that_has_the_loop():
    before, after = training_step(), training_step().replace("%layers", "%scan")
    assert diff(before, after, trip_counts={"layers": 3, "scan": 3}).changes == ()
    with pytest.raises(hlotool.HloError, match="no loop named typo"):
        diff(before, after, trip_counts={"typo": 3})


def test_an_op_that_changes_both_its_size_and_its_runs_is_still_matched():
    after = training_step(trips=7, side=512).replace("dot(%again, %h)", "dot(%h, %again)")
    assert {change.kind for change in diff(training_step(), after).changes} == {"changed", "retimed"}


def test_hiding_a_collective_is_credited_to_the_collective(samples):
    module = hlotool.load(samples / "dumps/ffn_sequence_parallel.partitioned.hlo.xz")
    result = hlotool.diff(module, hlotool.optimize(module, ["decompose-collectives"]))
    waits = sum(
        delta for family, delta in result.by_family.items() if family not in ("matmul", "vector op", "copy")
    )
    assert waits == pytest.approx(
        result.after.exposed_collective_seconds - result.before.exposed_collective_seconds
    )
    assert sum(result.by_family.values()) == pytest.approx(result.delta_seconds)


def test_a_gain_from_our_own_schedule_is_said_not_to_reach_a_tpu(samples):
    before = hlotool.load(samples / "dumps/mlp.partitioned.hlo.xz")
    after = hlotool.optimize(before, ["fusion", "schedule"])

    def warns(*sides):
        return any("XLA would redo it" in note for note in hlotool.diff(*sides).notes)

    assert (warns(before, after), warns(before, before), warns(after, after)) == (True, False, False)
