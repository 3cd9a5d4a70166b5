"""What is skipped could not have been the best, by any order."""

import itertools
import random
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

import hlotool
from hlotool.tools.plan.goal import ORDERS, Goal, machines_for
from hlotool.tools.plan.pruning import Pruner
from hlotool.tools.plan.ranking import rank, rankings
from hlotool.tools.plan.results import Trial
from hlotool.tools.plan.rounds import climb
from hlotool.tools.plan.space import Candidate, candidates
from hlotool.xla.planning.outline import outline_of
from tests.tools.plan.test_ranking import trial

MACHINES = machines_for(["v5e", "v6e"], ["2x2", "2x4"], {})


def answers(tried, trials, goal):
    found = rankings(tried, *rank(tried, trials, {}, goal), goal)
    return [[entry and entry.candidate for entry in (r.best, r.largest, *r.frontier)] for r in found]


@pytest.mark.parametrize("order", ORDERS)
def test_no_answer_changes_in_random_searches(order):
    skipped = 0
    for seed in range(5):
        chance = random.Random(seed)
        goal = Goal(MACHINES, order, each=("phase",), max_latency={"": chance.uniform(1, 20)})
        tried, truth, found, pruner = [], [], [], Pruner(goal)
        for machine, way, phase in itertools.product(MACHINES, "abc", "xy"):
            gib = chance.randint(1, 12)
            for batch in (1, 2, 4, 8):
                tried.append(Candidate({}, {"way": way, "phase": phase, "batch": batch}, machine=machine))
                seconds = chance.uniform(1, 5) * (1 + batch / 2)
                timed = trial(seconds, tokens=batch, gib=gib * batch, argument_bytes=batch)
                least = seconds * chance.uniform(0.5, 1)
                truth.append(timed)
                if pruner.outgrown(tried[-1]) or pruner.bound(tried[-1], None).is_beaten(batch, least):
                    timed, skipped = Trial(status="skipped"), skipped + 1
                pruner.learn(tried[-1], timed)
                found.append(timed)
        assert answers(tried, found, goal) == answers(tried, truth, goal)
    assert skipped > 100


def test_a_choice_that_saves_memory_as_it_grows_is_no_batch():
    pruner = Pruner(Goal(MACHINES))
    ways = [Candidate({}, {"microbatches": n}, machine=next(iter(MACHINES))) for n in (1, 2, 4)]
    pruner.learn(ways[0], trial(1, tokens=1, gib=80, argument_bytes=1))
    pruner.learn(ways[1], trial(1, tokens=2, gib=40, argument_bytes=1))
    assert pruner.outgrown(ways[2]) is None


def test_the_outline_leaves_out_what_xla_could_drop_merge_or_hoist():
    def step(x, w):
        x @ w.T  # dead
        body = lambda y, _: (y @ w + y @ w + w @ w, None)  # noqa: E731
        return jax.lax.scan(body, x, length=10)[0]

    square = jnp.ones((8, 8), jnp.bfloat16)
    assert outline_of(jax.make_jaxpr(step)(square, square), 4).flops == {16: (10 + 1) * 2 * 8**3 / 4}


def test_a_pruned_search_has_the_exhaustive_winner(monkeypatch, tmp_path):
    monkeypatch.setattr("hlotool.tools.plan.pruning.ROWS", 1)

    def build(mesh, repeats):
        def step(x, w):
            for _ in range(repeats):
                x = jnp.tanh(x @ jax.lax.all_gather(w, "fsdp", tiled=True))
            return x

        specs = jax.P(("data", "fsdp")), jax.P("fsdp")
        shardings = (jax.NamedSharding(mesh, spec) for spec in specs)
        arguments = [jax.ShapeDtypeStruct((8192, 8192), jnp.bfloat16, sharding=s) for s in shardings]
        return jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=specs[0]), arguments, 8192

    options = {
        "axes": ["fsdp", "data"],
        "choices": {"repeats": [1, 4]},
        "save": tmp_path / "saved",
        "jobs": 1,
    }
    pruned, whole = (hlotool.plan(build, chip="v5litepod-4", exhaustive=e, **options) for e in (False, True))
    assert pruned.best.candidate == whole.best.candidate != whole.ranked[1].candidate
    assert str(whole.best.candidate) == "data=4 repeats=1"  # not the first to be tried
    assert (len(whole.ranked), {entry.status for entry in pruned.dropped}) == (6, {"skipped"})


def test_a_quick_search_climbs_past_a_dip_and_leaves_most_untried():
    machine = machines_for(["v5p"], ["4x4x4"], {})
    every, tried = candidates(machine, dict.fromkeys("abcde"), {"way": ("x", "y")}, None), []

    def timed(candidate):
        tried.append(candidate)
        mesh, penalty = candidate.mesh, {1: 1, 2: 2, 4: 0}.get(candidate.mesh["b"], 3)
        return trial(
            1 + penalty + abs(mesh["c"] - 2) / 2 + mesh["d"] * mesh["e"] - (candidate.choices["way"] == "y")
        )

    search = SimpleNamespace(
        goal=Goal(machine), run=lambda some, *_: [timed(candidate) for candidate in some]
    )
    ranked, _ = rank(every, climb(search, every, None), {}, search.goal)
    assert str(ranked[0].candidate) == "a=8 b=4 c=2 way=y"
    assert len(tried) < len(every) / 3
