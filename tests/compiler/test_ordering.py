import random

import networkx as nx
import pytest

import hlotool


def shuffled(module, seed):
    """Through its text, as a user would give it."""
    rng = random.Random(seed)
    for computation in module.computations:
        rank = {instruction: rng.random() for instruction in computation.instructions}
        computation.reorder(nx.lexicographical_topological_sort(computation.graph, key=rank.get))
    return hlotool.parse(str(module))


def figures(module, **options):
    estimate = hlotool.estimate(module, **options)
    return estimate.peak_hbm_bytes, estimate.step_seconds, [op.name for op in estimate.ops]


@pytest.mark.parametrize("sample", ["mixture_of_experts", "pipeline", "convnet", "ffn_tensor_parallel"])
def test_the_order_of_the_text_changes_nothing(samples, sample):
    module = hlotool.load(samples / f"dumps/{sample}.partitioned.hlo.xz")
    machine = hlotool.estimate(module).machine
    options = {"chip": machine.chip, "topology": machine.topology}
    expected = figures(module, **options)
    assert [figures(shuffled(module, seed), **options) for seed in range(2)] == [expected] * 2


def test_the_reordered_experts_need_what_the_sample_does(samples, faults):
    sample = hlotool.estimate(hlotool.load(samples / "dumps/mixture_of_experts.partitioned.hlo.xz"))
    reordered = hlotool.estimate(hlotool.load(faults / "trials/moe_reordered.hlo"))
    assert reordered.peak_hbm_bytes == sample.peak_hbm_bytes
