import re
from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

import pytest

from hlotool import HloError
from hlotool.machine.machine import resolve_machine
from hlotool.report.frontier import frontier_plot
from hlotool.report.parts import render
from hlotool.report.plan import plan_text
from hlotool.tools.plan.goal import Goal, machines_for
from hlotool.tools.plan.notes import notes
from hlotool.tools.plan.ranking import rank, rankings
from hlotool.tools.plan.results import Figures, Plan, Trial
from hlotool.tools.plan.rounds import compile_best
from hlotool.tools.plan.search import _failure
from hlotool.tools.plan.space import Candidate

MACHINE = resolve_machine(None, chip="v5e", topology="2x2")  # 16 GiB
GOAL = Goal({"": MACHINE})


def trial(mxu, *, tokens=100, waits=None, gib=1, flops=1, stage="partitioned", replicated=0, **more):
    """Its own error is a fifteenth, so two differ by 9.4% or so, whatever they share."""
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
        errors={"shared": step / 3, f"own {step}": step / 15},
        replicated_arrays=replicated,
    )
    return Trial(status="timed", tokens=tokens, figures=figures, **more)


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


def served(**goal):
    """Batch 8 is quick and dear, 32 is beaten by 16 on both, 64 is slow and cheap, and 128 doesn't fit."""
    steps = {8: (0.010, 1), 16: (0.012, 2), 32: (0.030, 4), 64: (0.032, 8), 128: (0.040, 40)}
    candidates = [Candidate({}, {"batch": batch}) for batch in steps]
    trials = [trial(seconds, tokens=batch, gib=gib) for batch, (seconds, gib) in steps.items()]
    goal = Goal({"": MACHINE}, **goal)
    return next(rankings(candidates, *rank(candidates, trials, {}, goal), goal))


def test_the_best_throughput_keeps_to_the_limit_and_the_largest_batch_need_not():
    found = served(max_latency={"": 0.031})
    assert (found.best.tokens, found.largest.tokens, found.larger_may_fit) == (16, 64, False)
    assert [entry.tokens for entry in found.frontier] == [8, 16, 64]
    assert found.point(found.best) == pytest.approx((0.012, 4 * 1.2 / 3600 * 0.012 / 16 * 1e6))
    assert (served().best.tokens, served(rank_by="latency").best.tokens) == (64, 8)
    assert served(max_latency={"": 0.001}).best is None


def test_the_plot_puts_each_point_by_its_logarithms():
    rows = [
        line.partition("|")[2] for line in render(frontier_plot(served(), str)).splitlines() if "|" in line
    ]
    where = {mark: (y, x) for y, row in enumerate(rows) for x, mark in enumerate(row) if mark != " "}
    # Of 55 columns for 10 to 32 ms, and 9 rows for 1.25 to 0.5 ms a token.
    assert where == {"A": (0, 0), "B": (5, 9), ".": (3, 52), "C": (9, 55)}


def test_a_larger_slice_wins_on_speed_and_a_smaller_on_price():
    machines = machines_for(["v5e"], ["2x2", "2x4"], {})
    candidates = [Candidate({}, machine=name) for name in machines]
    for order, chips in ("speed", 8), ("price", 4):
        ranked, _ = rank(candidates, [trial(1), trial(0.6)], {}, Goal(machines, order, {"v5e": 0.9}))
        assert ranked[0].machine.chips == chips
    assert ranked[0].dollars_per_million_tokens == pytest.approx(4 * 0.9 / 3600 / 100 * 1e6)


def test_a_winner_with_unmodelled_work_is_marked_wherever_it_is_named():
    opaque = replace(trial(1), figures=replace(trial(1).figures, unmodelled=("kernel: it has no cost",)))
    ranked, dropped = ranking(opaque, trial(2))
    found = tuple(rankings(numbered(ranked), ranked, dropped, GOAL))
    told = tuple(notes(ranked, dropped, GOAL))
    text = plan_text(
        Plan(
            machine=MACHINE,
            machines=(MACHINE,),
            ranked=tuple(ranked),
            dropped=(),
            fixed_choices={},
            notes=told,
            rankings=found,
        ),
        frontier=True,
    )
    assert text.count("n=0") == text.count("n=0 (incomplete)") == 3
    assert re.search(r"Best complete +a=4 n=1\n", text)
    assert "kernel: it has no cost" in " ".join(text.split())
