"""How fast `hlotool plan` is, what it chooses, and how well it agrees with the TPU compiler.

Prints the figures of docs/benchmarks.md. `speed` and `agreement` need libtpu, for the comparison only.
"""

import argparse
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
from hlotool.tools.plan.search import dump_name
from hlotool.xla.environment import has_libtpu
from hlotool.xla.script.capture import find_script

NO_RINGS_FLAG = "xla_jf_spmd_threshold_for_windowed_einsum_mib=1000000"
SAMPLES = Path(__file__).resolve().parent.parent / "samples"
TRANSFORMER = SAMPLES / "planned_transformer.py"
ONE_SIZE = {axis: [1] for axis in ("data", "pipeline", "fsdp", "expert", "context", "tensor")}
V5P_64 = {"chip": "v5p", "topology": "4x4x4"}


def search(axes, model="8b", sequence=4096, batch=128, **options):
    """The sample, with all axes but `axes` left at 1."""
    choices = {"model": [model], "sequence": [sequence], "batch": [batch], "recompute": ["layer"]}
    return hlotool.plan(TRANSFORMER, axes=ONE_SIZE | axes, choices=choices, **options)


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


def automatic(mesh, rings=True):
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
    step = sgd_step(loss, (up, down))
    if not rings:
        flag, _, value = NO_RINGS_FLAG.partition("=")
        options = {"out_shardings": ((up.sharding, down.sharding), None), "donate_argnums": 0}
        step = jax.jit(step, compiler_options={flag: int(value)}, **options)
    return step, ((up, down), x), x.shape[0]


def agreement(arguments):
    sys.path.append(str(SAMPLES))
    for rings in (True, False):
        compare(
            "400M feed-forward partitioned by XLA, v5e 4x4" + ("" if rings else ", without XLA's rings"),
            functools.partial(
                hlotool.plan, functools.partial(automatic, rings=rings), chip="v5e", topology="4x4"
            ),
            {"data": [1, 2], "fsdp": None, "tensor": [1, 2, 4, 8]},
            arguments.cache / ("automatic" if rings else "no-rings"),
        )
    compare(
        "1B under shard_map, v5p 2x2x4",
        functools.partial(search, model="1b", sequence=2048, batch=32, chip="v5p", topology="2x2x4"),
        {"fsdp": None, "tensor": [1, 4], "context": [1, 2], "pipeline": [1, 2]},
        arguments.cache / "manual",
    )


def compare(title, run, axes, cache):
    entries = run(axes=axes, dumps=cache).ranked
    paths = [cache / dump_name(entry.candidate, "compiled") for entry in entries]
    for entry, path in zip(entries, paths, strict=True):
        if not path.exists():
            print(f"Compiling {name(entry)}", file=sys.stderr)
            run(axes={axis: [size] for axis, size in entry.candidate.mesh.items()}, dumps=cache, compile=1)
    theirs = [hlotool.estimate(hlotool.load(path)).step_seconds for path in paths]
    truer = {name(entry): entry for entry in run(axes=axes, partitioner="tpu").ranked}
    planned = {
        "cpu": [entry.figures.step_seconds for entry in entries],
        "tpu": [truer[name(entry)].figures.step_seconds for entry in entries],
    }
    rows = [
        [name(entry), *(f"{seconds * 1e3:.1f} ms" for seconds in times)]
        for entry, *times in zip(entries, *planned.values(), theirs, strict=True)
    ]
    table([title, "Planned", "`--partitioner tpu`", "Compiled"], rows)
    for partitioner, ours in planned.items():
        tau, regret = kendall_tau(ours, theirs), theirs[ours.index(min(ours))] / min(theirs) - 1
        verdict(f"{partitioner}: Kendall's tau is {tau:.2f}, at least 0.8", len(entries) == 8 and tau >= 0.8)
        verdict(f"{partitioner}: the first choice is {regret:.1%} behind the best, within 5%", regret <= 0.05)


def main():
    sections = {section.__name__: section for section in (speed, behaviour, agreement)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", nargs="?", help="not used: this benchmark makes its own inputs")
    parser.add_argument("--only", choices=sections, action="append", help="run just this section")
    parser.add_argument("--cache", type=Path, help="keep compiled modules here; empty it if a sample changes")
    arguments = parser.parse_args()
    if set(arguments.only or sections) != {"behaviour"} and not has_libtpu():
        sys.exit(
            "`speed` and `agreement` need libtpu, which is not installed. `--only behaviour` runs without."
        )
    with tempfile.TemporaryDirectory() as folder:
        arguments.cache = arguments.cache or Path(folder)
        for title in arguments.only or sections:
            print(f"## {title.capitalize()}\n", flush=True)
            sections[title](arguments)


if __name__ == "__main__":
    main()
