"""Excerpts and remembered costs must give what timing the whole gives."""

import pytest

import hlotool
from hlotool.costmodel.remembering import RememberingModel
from hlotool.passes import OverDecompose
from hlotool.tools.analyze.modelling import cost_model
from tests.fixtures.texts import MATMUL, module_of
from tests.rewrite import programs

ARRAY, SUM = "f32[4096,4096]", "replica_groups={{0,1,2,3}}, use_global_device_ids=true, to_apply=sum"


def layers(count):
    """A forward stack, then a backward one that reads its activations and returns a gradient for each."""
    lines = [f"x0 = {ARRAY} parameter(0)"]
    for n in range(count):
        lines += [
            f"w{n} = {ARRAY} parameter({n + 1})",
            f"d{n} = {ARRAY} dot(x{n}, w{n}), {MATMUL}",
            f"r{n} = {ARRAY} all-reduce(d{n}), channel_id={n + 1}, {SUM}",
            f"x{n + 1} = {ARRAY} tanh(r{n})",
        ]
    lines.append(f"g{count} = {ARRAY} negate(x{count})")
    for n in reversed(range(count)):
        lines += [
            f"dw{n} = {ARRAY} dot(x{n}, g{n + 1}), lhs_contracting_dims={{0}}, rhs_contracting_dims={{0}}",
            f"g{n} = {ARRAY} dot(g{n + 1}, w{n}), lhs_contracting_dims={{1}}, rhs_contracting_dims={{1}}",
        ]
    results = ", ".join(["g0", *(f"dw{n}" for n in range(count))])
    return module_of("\n".join([*lines, f"ROOT t = tuple({results})"]), devices=4)


def context_for(module):
    return hlotool.PassContext(cost_model(module, chip="v5p", collectives="sparsecore"))


def test_excerpts_time_a_stack_of_layers_and_its_rewrite():
    module = layers(16)
    context = context_for(module)
    rehearsal, whole = context.rehearsal(module.entry), context.seconds_once_compiled(module.entry)
    assert len(rehearsal.excerpt.find("dot")) == 3 * 4
    assert rehearsal.seconds() == pytest.approx(whole, rel=0.02)
    OverDecompose(chunks=2).run(module, context)
    (change,) = context.changes
    assert change.gain_seconds == pytest.approx(whole - context.seconds_once_compiled(module.entry), rel=0.1)


def test_a_few_layers_are_timed_whole():
    module = layers(3)
    assert context_for(module).rehearsal(module.entry).excerpt is None


def test_a_trial_leaves_out_deep_loops():
    parts = programs.loop_parts("l0", "@y = f32[4,8] tanh(@x)")
    for n in range(1, 6):
        parts += programs.loop_parts(f"l{n}", programs.run_loop(f"l{n - 1}", "@x", "@w", "@y"))
    module, seen = programs.module_of(programs.ARGUMENTS + programs.run_loop("l5", "x", "w", "y"), parts), []
    context_for(module).rehearsal(module.entry).seconds(lambda copy: seen.extend(copy.module.find("while")))
    assert (len(seen), len(module.find("while"))) == (2, 6)


@pytest.mark.parametrize("name", ["transformer_fsdp", "mixture_of_experts", "convnet"])
def test_remembered_costs_are_the_model_s(samples, name):
    module = hlotool.load(samples / f"dumps/{name}.compiled.hlo.xz")
    plain = cost_model(module)
    remembering = RememberingModel(plain)
    ops = [op for each in module.control_computations() for op in each if op.opcode not in ("while", "call")]
    assert [remembering.op(op) for op in ops] == [plain.op(op) for op in ops]
