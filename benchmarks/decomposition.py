"""What `decompose-collectives` gains, as modelled, and how long it takes.

python benchmarks/decomposition.py DATA
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import time
from collections.abc import Iterator
from pathlib import Path

import hlotool
from hlotool import PassContext
from hlotool.hlo import Module
from hlotool.machine.chip import load_chip
from hlotool.passes.cleanup import to_dataflow
from hlotool.passes.decompose import DecomposeCollectives
from hlotool.tools.analyze.modelling import cost_model

SAMPLE = Path(__file__).parent.parent / "samples/dumps/ffn_sequence_parallel.partitioned.hlo.xz"
BASELINE = ["cleanup", "fusion", "schedule"]
VARIANTS = {
    "chosen by the cost model": (DecomposeCollectives(), False),
    **{
        f"forced: {words}, {form}": (DecomposeCollectives(direction=direction, form=form), True)
        for direction, words in (("one", "one way"), ("both", "both ways"))
        for form in ("unrolled", "rolled")
    },
}


def feed_forward_table() -> Iterator[str]:
    module = hlotool.load(SAMPLE)
    yield "Sequence-parallel feed-forward layer on v5p 2x2x1. All figures are modelled.\n"
    yield "| permutes | ring | step, ms | exposed, ms | hidden | speed-up |\n|---|---|---|---|---|---|"
    for slowdown in (1, 2):
        machine = {
            "chip": dataclasses.replace(load_chip("v5p"), permute_slowdown=slowdown),
            "topology": "2x2x1",
        }
        before = hlotool.estimate(hlotool.optimize(module, BASELINE, **machine), **machine)
        rows = {"none: fused and scheduled": before}
        for name, (decompose, force) in VARIANTS.items():
            rings = hlotool.optimize(module, [decompose], force=force, **machine)
            rows[name] = hlotool.estimate(
                hlotool.optimize(rings, ["fusion", "schedule"], **machine), **machine
            )
        for name, after in rows.items():
            exposed = after.exposed_collective_seconds
            yield (
                f"| {slowdown}x | {name} | {after.step_seconds * 1e3:.2f} | {exposed * 1e3:.2f} "
                f"| {1 - exposed / before.exposed_collective_seconds:.0%} "
                f"| {before.step_seconds / after.step_seconds:.2f}x |"
            )


def steps_table(shared: Path) -> Iterator[str]:
    yield "Real training steps, in CPU seconds. `analyze` is loading and estimating, without start-up.\n"
    yield "| step | analyze | pass | ratio | rings that pay | rings if forced |\n|---|---|---|---|---|---|"
    for path in sorted(shared.glob("data/steps/*/after_spmd.hlo.xz")):
        case = json.loads((path.parent / "case.json").read_text())
        machine = {"chip": case["chip"], "topology": case["topology"]}
        started = time.process_time()
        module = hlotool.load(path)
        hlotool.estimate(module, **machine)
        analyze = time.process_time() - started
        to_dataflow(module)
        (seconds, paying), (_, forced) = (_run(module.copy(), machine, force) for force in (False, True))
        times = f"{analyze:.2f} | {seconds:.2f} | {seconds / analyze:.1f}"
        yield f"| {path.parent.name} | {times} | {paying} | {forced} |"


def _run(module: Module, machine: dict[str, str], force: bool) -> tuple[float, int]:
    context = PassContext(cost_model(module, **machine), force=force)
    started = time.process_time()
    DecomposeCollectives().run(module, context)
    return time.process_time() - started, len(context.changes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path, nargs="?", help="without it, the real steps are left out")
    shared = parser.parse_args().shared
    print(*feed_forward_table(), sep="\n")
    if shared:
        print("", *steps_table(shared), sep="\n")


if __name__ == "__main__":
    main()
