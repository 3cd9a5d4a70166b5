"""A pass and the report can't disagree."""

import pytest

import hlotool
from hlotool.passes import Fusion, Schedule


def asked_by_a_pass(module, later=(), **options):
    answers = []

    def ask(module, context):
        answers.append(context.seconds_once_compiled(module.entry))

    result = hlotool.optimize(module, [ask, *later], **options)
    return answers[0], result


@pytest.mark.parametrize("options", [{}, {"collectives": "blocking"}, {"chip": "v5e", "vmem_limit": "8MiB"}])
def test_a_pass_is_told_what_analyze_says(samples, options):
    module = hlotool.load(samples / "dumps/ffn_tensor_parallel.partitioned.hlo.xz")
    seconds, _ = asked_by_a_pass(module, **options)
    assert seconds == hlotool.estimate(module, **options).step_seconds


def test_later_passes_that_xla_redoes_do_not_change_the_answer(samples):
    module = hlotool.load(samples / "dumps/ffn_tensor_parallel.partitioned.hlo.xz")
    seconds, result = asked_by_a_pass(module, ["fusion", "schedule"])
    assert seconds == hlotool.estimate(module).step_seconds > hlotool.estimate(result).step_seconds


def test_a_pass_may_run_others_like_xla_in_a_context_of_its_own(samples):
    def compile_it(module, context):
        own = hlotool.PassContext(context.cost)
        Fusion(like_xla=True).run(module, own)
        Schedule(like_xla=True).run(module, own)

    module = hlotool.load(samples / "dumps/mlp.partitioned.hlo.xz")
    by_name = hlotool.optimize(module, "fusion(like_xla=true),schedule(like_xla=true)")
    assert (
        hlotool.estimate(hlotool.optimize(module, compile_it)).step_seconds
        == hlotool.estimate(by_name).step_seconds
    )
