"""What the passes gain over the predicted compiler with its best flags. Every figure is modelled.

`rings` sets `opt`'s result for a plain sharded matmul beside the hand-written rings of the same shapes.
`steps` runs the decompositions on the tensor-, expert- and context-parallel steps, a served model
and a layer of experts.
"""

import argparse
import json
import re
import runpy
import time
from collections import Counter
from functools import partial
from pathlib import Path

import experts
from prediction import cache_partitions

import hlotool
from hlotool.compiler.partitioning import partitioned
from hlotool.machine.flag_text import read_flags
from hlotool.machine.flags import flags_for_collectives, safe_driver
from hlotool.passes.choosing import choose_passes
from hlotool.passes.registry import DEFAULT_PIPELINE
from hlotool.report.optimization import optimization_text
from hlotool.tools.opt import Optimization
from hlotool.tools.opt.trials import Trials
from hlotool.units import seconds_text

# Each ring's chip, and the plain program that was measured beside it.
RINGS = {
    "book_ring_gather_v5e": ("v5e", "book_gather_matmul_v5e"),
    "nb_ring_scatter_two_way_2x4_v6e": ("v6e", "nb_matmul_all_reduce_2x4_v6e"),
    "nb_ring_scatter_two_way_4x2_v6e": ("v6e", None),
    "nb_ring_scatter_deep_2x4_v6e": ("v6e", None),
}
SERVED = {
    "prefill, flash kernel": {"batch": 4, "prompt": 2048, "attn": "flash"},
    "prefill, one sequence": {"batch": 1, "prompt": 2048, "attn": "flash"},
    "prefill, ragged kernel": {"batch": 4, "prompt": 2048, "attn": "ragged"},
    "decode, paged kernel": {"batch": 256, "attn": "paged"},
}


def plain_scatter(ring):
    """The matmul and reduce-scatter that a ring on 8 devices stands for."""
    (lhs, rhs), result = (each.shape for each in ring.entry.parameters), ring.entry.root.shape
    size = rhs.dims[1] // result.dims[1]
    return hlotool.parse(f"""HloModule plain, num_partitions=8
        sum {{ a = bf16[] parameter(0) b = bf16[] parameter(1) ROOT c = bf16[] add(a, b) }}
        ENTRY main_spmd {{
          x = {lhs} parameter(0)
          w = {rhs} parameter(1)
          y = bf16[{lhs.dims[0]},{rhs.dims[1]}] dot(x, w),
            lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
          ROOT z = {result} reduce-scatter(y), dimensions={{1}}, replica_groups=[{8 // size},{size}]<=[8],
            channel_id=1, use_global_device_ids=true, to_apply=sum
        }}""")


def rings(data, only, explain):
    for name, (chip, measured) in RINGS.items():
        if not re.search(only, name):
            continue
        options = {"chip": chip, "topology": "2x4"}
        ring = hlotool.load(data / f"programs/{name}.hlo.xz")
        print(f"{name}: {seconds_text(hlotool.estimate(ring, **options).step_seconds)}")
        plain = {"its reduce-scatter": plain_scatter(ring)} if "scatter" in name else {}
        plain |= {measured: hlotool.load(data / f"programs/{measured}.hlo.xz")} if measured else {}
        for title, module in plain.items():
            result = hlotool.run_passes(module, **options)
            print(f"  {title}: {' -> '.join(map(seconds_text, result.seconds))}")
            if explain:
                print(optimization_text(result))


def programs(data):
    """Each one's name, a function that makes it, and the flags that it was run with."""
    for case in json.loads((data / "recipes/cases.json").read_text()):
        if re.search("tensor|expert|context", case["parallelism"]):
            yield (
                case["name"],
                partial(hlotool.load, data / f"recipes/{case['name']}.hlo.xz"),
                case["xla_flags"],
            )
    for name, options in SERVED.items():
        yield f"8B on v6e 2x4, {name}", partial(served, data, options), []
    for name, backward in (("forward", False), ("with gradients", True)):
        yield f"experts on v5p 2x2x2, {name}", partial(experts.dump, backward=backward), []


def served(data, options):
    dump = runpy.run_path(str(data / "faults/trials/serve.py"))["dump"]
    return hlotool.parse(dump("v6e", "2x4", 8, **options))


def best_flags(module, given):
    """The given flags, or those with every collective asynchronous that safely can be."""
    plain = hlotool.estimate(module, flags=given)
    chip, choices = plain.machine.chip, [(plain, read_flags(given))]
    if driver := safe_driver(chip):
        flags = read_flags(given) | flags_for_collectives(driver, chip)
        choices.append((hlotool.estimate(module, flags=flags), flags))
    return min(estimate.step_seconds for estimate, _ in choices), [flags for _, flags in choices]


def decomposed(module, **options):
    """The default pipeline, without the passes that XLA redoes."""
    trials = Trials(module, False, options)
    pipeline = trials.in_best_order(choose_passes(DEFAULT_PIPELINE))
    outcome = trials.run([chosen for chosen in pipeline if not chosen.redone_by_xla], reuse=True)
    return Optimization(outcome.module, outcome.reports)


def exposed(estimate):
    kinds = Counter()
    for op in estimate.ops:
        if (transfer := op.cost.transfer) and transfer.is_network:
            kinds[f"{transfer.kind} of {transfer.group_size}"] += op.exposed_seconds / estimate.step_seconds
    return f"{kinds.total():.1%} (" + ", ".join(f"{k} {share:.1%}" for k, share in kinds.most_common(2)) + ")"


def steps(data, only, explain):
    for name, make, given in programs(data):
        if not re.search(only, name):
            continue
        module = partitioned(make())[0]
        started = time.process_time()
        before, choices = best_flags(module, given)
        result = decomposed(module, flags=choices[-1])
        after = min(
            (hlotool.estimate(each, flags=flags) for each in (result.module, module) for flags in choices),
            key=lambda estimate: estimate.step_seconds,
        )
        print(
            f"{name:<40}{seconds_text(before):>9} ->{seconds_text(after.step_seconds):>9}"
            f"{before / after.step_seconds:>6.2f}x  exposed {exposed(after)}"
            f"{'' if after.fits_hbm else ', does not fit'}, {time.process_time() - started:.0f} s of CPU",
            flush=True,
        )
        if explain:
            print(optimization_text(result))
            for op in sorted(after.ops, key=lambda op: -op.exposed_seconds)[:8]:
                print(f"  exposed {seconds_text(op.exposed_seconds)}: {str(op.instruction)[:160]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path, metavar="DATA", help="the folder that holds data/")
    parser.add_argument("table", choices=("rings", "steps"))
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases whose names match")
    parser.add_argument("--cache", type=Path, metavar="DIR", help="keep partitioned modules here")
    parser.add_argument("--explain", action="store_true", help="print the passes' report too")
    arguments = parser.parse_args()
    if arguments.cache:
        cache_partitions(arguments.cache)
    table = rings if arguments.table == "rings" else steps
    table(arguments.shared / "data", arguments.only, arguments.explain)


if __name__ == "__main__":
    main()
