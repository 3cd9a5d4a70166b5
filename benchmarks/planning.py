"""How fast `hlotool plan` is, what it chooses, and how well it agrees with the TPU compiler.

Prints the figures of docs/benchmarks.md. With libtpu, `speed` also times a compile.
"""

import argparse
import dataclasses
import functools
import itertools
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import hlotool
from hlotool.machine.machine import resolve_machine
from hlotool.tools.plan.lowering import Processes, StepTracer, hlo_text
from hlotool.xla.environment import has_libtpu
from hlotool.xla.script.capture import find_script

SAMPLES = Path(__file__).resolve().parent.parent / "samples"
TRANSFORMER = SAMPLES / "planned_transformer.py"
ONE_SIZE = {axis: [1] for axis in ("data", "pipeline", "fsdp", "expert", "context", "tensor")}
V5P_64 = {"chip": "v5p", "topology": "4x4x4"}


def search(axes, model="8b", sequence=4096, batch=128, **options):
    """The sample, with all axes but `axes` left at 1."""
    choices = {"model": [model], "sequence": [sequence], "batch": [batch], "recompute": ["layer"]}
    return hlotool.plan(TRANSFORMER, axes=ONE_SIZE | axes, choices=choices, exhaustive=True, **options)


def name(entry):
    return entry.candidate.name(entry.candidate.choices)


def table(header, rows):
    print("\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows]))
    print(flush=True)


def verdict(claim, holds):
    print(f"{claim}: {'holds' if holds else 'DOES NOT HOLD'}\n", flush=True)


def kendall_tau(ours, theirs):
    """Pairs in the same order less pairs in the opposite order, as a share of all."""
    products = [
        (a - b) * (x - y) for (a, x), (b, y) in itertools.combinations(zip(ours, theirs, strict=True), 2)
    ]
    return sum((product > 0) - (product < 0) for product in products) / len(products)


def timed(function):
    """Its result, the seconds on the clock, and the CPU seconds of this process and all below it."""

    def cpu():
        return sum(
            sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
        )

    clock, before = time.perf_counter(), cpu()
    return function(), time.perf_counter() - clock, cpu() - before


def speed(arguments):
    axes = {"fsdp": None, "tensor": [1, 2, 4, 8], "context": [1, 2, 4], "pipeline": [1, 2]}
    plan, *ours = timed(lambda: search(axes, **V5P_64))
    if not has_libtpu():
        print(f"{len(plan.ranked)} layouts ranked in {ours[0]:.1f} s, with {ours[1]:.1f} s of CPU\n")
        return
    machine = resolve_machine(None, **V5P_64)
    processes = Processes(tempfile.mkdtemp())
    tracer = StepTracer(find_script(TRANSFORMER), (), {}, [machine], processes)
    program = tracer.trace(plan.best.candidate, machine, None, None).program
    tracer.close()
    processes.close()
    options = V5P_64 | {"slices": 1, "mesh": None, "vmem_limit": None, "collectives": "as-compiled"}
    _, *theirs = timed(lambda: hlo_text(program, "compiled", options))
    rows = [
        [f"`hlotool.plan`: {len(plan.ranked)} layouts ranked", *(f"{s:.1f} s" for s in ours)],
        [f"The TPU compiler: one layout, {name(plan.best)}", *(f"{s:.1f} s" for s in theirs)],
    ]
    table([f"8B on v5p 4x4x4, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}", "Clock", "CPU"], rows)
    verdict(
        "At least 20 layouts take less time than one compile", len(plan.ranked) >= 20 and ours[0] < theirs[0]
    )


def sweep(title, axis, cases):
    """Prints the choice in each case, and whether `axis` grows along them."""
    plans = {label: run() for label, run in cases.items()}
    rows = [
        [label, name(plan.best), f"{plan.best.tokens_per_second:,.0f}", *runner_up(plan)]
        for label, plan in plans.items()
    ]
    table([title, "Choice", "tokens/s", "Next", "Why it loses"], rows)
    sizes = [plan.best.candidate.mesh[axis] for plan in plans.values()]
    verdict(f"The {axis} axis grows", sizes == sorted(sizes) and sizes[0] < sizes[-1])


def runner_up(plan):
    return (name(plan.ranked[1]), plan.ranked[1].reason) if len(plan.ranked) > 1 else ("", "")


def behaviour(arguments):
    axes = {"fsdp": None, "tensor": [1, 2, 4, 8]}
    cases = {b: lambda b=b: search(axes, sequence=512, batch=b, **V5P_64) for b in (1024, 256, 64, 16)}
    sweep("Sequences of 512 in a batch", "tensor", cases)

    axes = {"fsdp": None, "context": [1, 2, 4, 8, 16], "tensor": [1, 2, 4, 8]}
    cases = {
        s: lambda s=s: search(axes, sequence=s, batch=2**19 // s, max_axes=2, **V5P_64)
        for s in (4096, 16384, 65536)
    }
    sweep("Sequence length, at 512K tokens a step", "context", cases)

    plan = search({"data": [1, 2], "fsdp": None, "tensor": [1, 2]}, batch=256, slices=2, **V5P_64)
    rows = [[name(e), f"{e.tokens_per_second:,.0f}", e.reason] for e in plan.ranked]
    table(["Two slices of v5p 4x4x4", "tokens/s", "Why it loses"], rows)
    crossing = [list(entry.candidate.across_slices) for entry in plan.ranked]
    verdict(
        "Data crosses slices in the best, and tensor in the worst",
        crossing[0] == ["data"] and crossing[-1] == ["tensor"],
    )

    rows, landed = [], []
    for topology in ("2x2x2", "2x4x4", "4x4x4"):
        plan = search({"fsdp": None, "tensor": [2]}, chip="7x", topology=topology)
        rows.append([topology, name(plan.best), *runner_up(plan)])
        landed.append(plan.best.candidate.on_chip == "tensor")
    table(["7x, with a tensor axis of 2", "Choice", "Next", "Why it loses"], rows)
    verdict("It lands on the die-to-die link", all(landed))


def automatic(mesh):
    """Twelve scanned feed-forward layers, whose collectives are the partitioner's choice."""
    import jax
    from common import array, constrain, mean_square, sgd_step

    def layer(x, weights):
        hidden = constrain(mesh, x @ weights[0], ("data", "fsdp"), "tensor")
        return constrain(mesh, x + jax.nn.relu(hidden) @ weights[1], ("data", "fsdp")), None

    def loss(weights, x):
        return mean_square(jax.lax.scan(layer, x, weights)[0])

    x = array(mesh, (16384, 2048), "bfloat16", ("data", "fsdp"))
    up = array(mesh, (12, 2048, 8192), "bfloat16", None, "fsdp", "tensor")
    down = array(mesh, (12, 8192, 2048), "bfloat16", None, "tensor", "fsdp")
    return sgd_step(loss, (up, down)), ((up, down), x), x.shape[0]


# Milliseconds that hlotool 26650ed estimated for each layout, once libtpu 0.0.42.1 had compiled it.
AUTOMATIC = {
    "fsdp=16": 31.4,
    "fsdp=4 tensor=4": 37.0,
    "data=2 tensor=8": 40.6,
    "fsdp=2 tensor=8": 40.8,
    "data=2 fsdp=8": 42.0,
    "data=2 fsdp=2 tensor=4": 43.5,
    "data=2 fsdp=4 tensor=2": 44.1,
    "fsdp=8 tensor=2": 59.6,
}
WITHOUT_LOOPS = AUTOMATIC | {"fsdp=16": 49.4, "fsdp=4 tensor=4": 39.6, "fsdp=8 tensor=2": 33.0}
MANUAL = {
    "fsdp=16": 198.6,
    "fsdp=8 context=2": 217.2,
    "fsdp=4 tensor=4": 261.5,
    "fsdp=2 context=2 tensor=4": 279.7,
    "pipeline=2 fsdp=8": 291.7,
    "pipeline=2 fsdp=2 tensor=4": 347.2,
    "pipeline=2 context=2 tensor=4": 372.4,
    "pipeline=2 fsdp=4 context=2": 388.1,
}


def agreement(arguments):
    sys.path.append(str(SAMPLES))
    axes = {"data": [1, 2], "fsdp": None, "tensor": [1, 2, 4, 8]}
    run = functools.partial(hlotool.plan, automatic, axes=axes, topology="4x4")
    compare("400M feed-forward partitioned by XLA, v5e 4x4", run(chip="v5e"), AUTOMATIC)
    # With the link rate that the recorded times assume, only the prediction of the compiler differs.
    v5e = resolve_machine(None, chip="v5e").chip
    as_recorded = dataclasses.replace(v5e, tensorcore_link_efficiency=0.75, one_ring_speedup=1)
    compare("The same at the recorded link rate", run(chip=as_recorded), AUTOMATIC)
    no_loops = "xla_jf_spmd_threshold_for_windowed_einsum_mib=1000000"
    compare("And without windowed einsums", run(chip=as_recorded, flags=no_loops), WITHOUT_LOOPS)
    axes = {"fsdp": None, "tensor": [1, 4], "context": [1, 2], "pipeline": [1, 2]}
    plan = search(axes, model="1b", sequence=2048, batch=32, chip="v5p", topology="2x2x4")
    compare("1B under shard_map, v5p 2x2x4", plan, MANUAL)


def compare(title, plan, compiled):
    planned = {name(entry): entry.figures.step_seconds * 1e3 for entry in plan.ranked}
    rows = [[layout, f"{planned[layout]:.1f} ms", f"{real:.1f} ms"] for layout, real in compiled.items()]
    table([title, "Planned", "Compiled"], rows)
    tau = kendall_tau([planned[layout] for layout in compiled], compiled.values())
    regret = compiled[name(plan.best)] / min(compiled.values()) - 1
    verdict(f"Kendall's tau is {tau:.2f}, at least 0.75", tau >= 0.75)
    verdict(f"The first choice is {regret:.1%} behind the best, within 10%", regret <= 0.1)


def main():
    sections = {section.__name__: section for section in (speed, behaviour, agreement)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", nargs="?", help="not used: this benchmark makes its own inputs")
    parser.add_argument("--only", choices=sections, action="append", help="run just this section")
    arguments = parser.parse_args()
    for title in arguments.only or sections:
        print(f"## {title.capitalize()}\n", flush=True)
        sections[title](arguments)


if __name__ == "__main__":
    main()
