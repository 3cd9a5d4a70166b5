from concurrent.futures import Future
from types import SimpleNamespace

from hlotool import HloError
from hlotool.machine.machine import resolve_machine
from hlotool.tools.plan.goal import Goal
from hlotool.tools.plan.notes import notes
from hlotool.tools.plan.ranking import rank
from hlotool.tools.plan.results import Figures, Trial
from hlotool.tools.plan.rounds import compile_best
from hlotool.tools.plan.search import _failure
from hlotool.tools.plan.space import Candidate

MACHINE = resolve_machine(None, chip="v5e", topology="2x2")  # 16 GiB
GOAL = Goal({"": MACHINE})


def trial(mxu, *, tokens=100, waits=None, gib=1, flops=1, stage="partitioned", replicated=0):
    """With a range of 10% either way."""
    step = mxu + sum((waits or {}).values())
    figures = Figures(
        stage=stage,
        step_seconds=step,
        step_seconds_range=(step / 1.1, step * 1.1),
        peak_hbm_bytes=gib << 30,
        peak_hbm_bytes_range=(int(gib / 1.1 * 2**30), int(gib * 1.1 * 2**30)),
        matmul_flops=flops * tokens,
        breakdown={"mxu": mxu, "ici": step - mxu},
        waits=waits or {},
        replicated_arrays=replicated,
    )
    return Trial(status="timed", tokens=tokens, figures=figures)


def numbered(trials):
    return [Candidate({"a": 4}, {"n": n}) for n in range(len(trials))]


def ranking(*trials, compiled=None):
    return rank(numbered(trials), trials, compiled or {}, GOAL)


def order(entries):
    return [entry.candidate.choices["n"] for entry in entries]


def test_a_longer_step_wins_if_it_does_more():
    ranked, _ = ranking(trial(1), trial(1.5, tokens=200))
    assert order(ranked) == [1, 0]
    assert ranked[1].tokens_per_second == 100


def test_each_loser_has_its_largest_causes():
    ranked, _ = ranking(
        trial(1, waits={"all-gathers on fsdp": 1}),
        trial(1.1, waits={"all-gathers on fsdp": 1.1, "all-reduces on tensor": 0.9}),
        trial(3, flops=3, waits={"all-gathers on fsdp": 2}, replicated=2),
    )
    assert [entry.reason for entry in ranked] == [
        "",
        "+50% waiting, most for all-reduces on tensor",
        "+100% matmuls: 3.00x the FLOPs a token, +50% waiting, most for all-gathers on fsdp; "
        "XLA replicates 2 arrays to reshard: add sharding constraints",
    ]


def test_ties_are_those_within_the_error():
    ranked, _ = ranking(trial(1), trial(1.08), trial(1.16), trial(2))
    assert [entry.tied_with for entry in ranked] == [(2,), (1, 3), (2,), ()]


def test_what_does_not_fit_is_dropped_and_a_near_miss_is_noted():
    ranked, dropped = ranking(trial(2), trial(1, gib=17), trial(0.5, gib=40))
    assert (order(ranked), order(dropped)) == ([0], [1, 2])
    assert dropped[0].reason == "needs 17.0 GiB of HBM, and has 15.8 GiB"
    assert any(note.startswith("a=4 n=1 would be better") for note in notes(ranked, dropped, GOAL))


def test_compiling_reorders_the_best_and_replaces_one_that_is_too_large():
    trials = [trial(1), trial(2), trial(3), trial(4), trial(5)]
    outcomes = [
        Trial(status="too-large", reason="no room"),
        trial(9, stage="compiled"),
        Trial(status="timed-out", reason="stopped after 1 s"),
        trial(6, stage="compiled"),
    ]

    class Search:
        goal, reporter = GOAL, SimpleNamespace(log=print)

        def run(self, candidates, stage, timeout):
            return [outcomes[candidate.choices["n"]] for candidate in candidates]

    compiled = compile_best(Search(), numbered(trials), trials, 3, None)
    ranked, dropped = ranking(*trials, compiled=compiled)
    assert (order(ranked), order(dropped)) == ([3, 1, 2, 4], [0])
    assert ranked[2].reason.endswith("not compiled: stopped after 1 s")
    assert ranked[3].reason.startswith("+25% ")  # against the best's estimate at the same stage


def test_the_compilers_refusal_for_want_of_hbm_is_not_a_failure():
    future = Future()
    future.set_exception(
        HloError(
            "compiling f for v5e failed: JaxRuntimeError: RESOURCE_EXHAUSTED: XLA:TPU compile permanent error. "
            "Ran out of memory in memory space hbm. Used 32.00G of 15.75G hbm. Exceeded hbm capacity by 16.25G."
        )
    )
    assert _failure(future, None) == Trial(
        status="too-large", reason="the TPU compiler ran out of HBM: it needs 32.00G of 15.75G"
    )
