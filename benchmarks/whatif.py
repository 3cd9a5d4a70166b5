"""Findings and what-ifs on real steps, and the advice beside recompiling: `whatif.py DATA [PART...]`.

The parts are `findings`, `steps` and `recompile`. The last needs libtpu.
"""

import json
import re
import sys
import time
from pathlib import Path

import hlotool
from hlotool.xla.environment import has_libtpu

SAMPLES = Path(__file__).resolve().parent.parent / "samples"
NO_CHANGE = 0.005

# A sample, its machine, and each row of `whatif` with the options that compile it for real.
RECOMPILED = [
    (
        "ffn_sequence_parallel",
        {"chip": "v5p", "topology": "2x2x1"},
        {"48 MiB": {"vmem_limit": "48MiB"}, "SparseCore offload": {"collectives": "sparsecore"}},
    ),
    (
        "ffn_sequence_parallel",
        {"chip": "7x", "topology": "2x2x1"},
        {"48 MiB": {"vmem_limit": "48MiB"}, "fused, no offload": {"collectives": "fused"}},
    ),
    ("mlp", {"chip": "7x", "topology": "2x2x1"}, {"fused, no offload": {"collectives": "fused"}}),
]


def steps(shared, pattern="*"):
    for path in sorted(shared.glob(f"data/steps/{pattern}/case.json")):
        case = json.loads(path.read_text())
        limits = (flag.split("=")[1] + "KiB" for flag in case["xla_flags"] if "scoped_vmem_limit_kib" in flag)
        machine = {key: case[key] for key in ("chip", "topology", "slices")} | {
            "vmem_limit": next(limits, None)
        }
        yield path.parent.name, hlotool.load(path.parent / "module.hlo.xz"), machine


def findings(shared):
    print("| step | findings | their gain | first | CPU time |\n|---|---|---|---|---|")
    for name, module, machine in steps(shared):
        estimate = hlotool.estimate(module, **machine)
        estimate.peak_hbm_bytes  # noqa: B018 - every report works this out, with or without findings
        start = time.process_time()
        found = hlotool.findings(estimate)
        seconds = time.process_time() - start
        gain = sum(finding.gain_seconds for finding in found) / estimate.step_seconds
        first = found[0].kind if found else "-"
        print(f"| {name} | {len(found)} | {gain:.0%} | {first} | {seconds:.2f} s |", flush=True)


def offload_and_vmem(shared):
    columns = ["fused, no offload", "blocking", "32 MiB (default)", "48 MiB"]
    print(f"| step | baseline | {' | '.join(columns)} |\n|---|---|{'---|' * len(columns)}")
    for name, module, machine in steps(shared, "7x-*"):
        result = hlotool.whatif(module, axes="vmem,collectives", **machine)
        rows = {row.name: row for row in result.alternatives}
        cells = [
            f"{own_change(rows[column]):+.1%}{'' if rows[column].fits else ', no fit'}" for column in columns
        ]
        print(f"| {name} | {result.baseline.step_seconds:.1f} s | {' | '.join(cells)} |", flush=True)


def own_change(row):
    return row.change if row.like_for_like_change is None else row.like_for_like_change


def compiled(sample, **options):
    text = hlotool.dump_script(
        SAMPLES / f"{sample}.py", ["full"], stage="compiled", log=lambda _: None, **options
    )
    return hlotool.parse(text)


def compilers_cycles(estimate):
    """XLA's own estimate for its fusions, times their runs. It has none for collectives."""
    found = (
        (op, re.search(r'"estimated_cycles":"(\d+)"', op.instruction.attr("backend_config") or ""))
        for op in estimate.ops
    )
    return sum(op.runs * int(cycles.group(1)) for op, cycles in found if cycles and op.cost.matmul_flops)


def direction(change):
    return (change > NO_CHANGE) - (change < -NO_CHANGE)


def recompile(_):
    print(
        "| sample | option | whatif | recompiled | XLA's matmul cycles | agrees |\n|---|---|---|---|---|---|"
    )
    for sample, machine, variants in RECOMPILED:
        module = compiled(sample, **machine)
        base = hlotool.estimate(module, **machine)
        rows = {
            row.name: row for row in hlotool.whatif(module, axes="vmem,collectives", **machine).alternatives
        }
        for name, options in variants.items():
            # As compiled: the limit is given, but the collectives are timed as the compiler left them.
            again = hlotool.estimate(
                compiled(sample, **machine, **options), **machine, vmem_limit=options.get("vmem_limit")
            )
            advised, found = own_change(rows[name]), again.step_seconds / base.step_seconds - 1
            cycles = (
                f"{compilers_cycles(again) / compilers_cycles(base) - 1:+.1%}"
                if "vmem_limit" in options
                else "-"
            )
            agrees = "yes" if direction(advised) == direction(found) else "no"
            cells = f"{sample}, {machine['chip']}", name, f"{advised:+.1%}", f"{found:+.1%}", cycles, agrees
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parts = {"findings": findings, "steps": offload_and_vmem, "recompile": recompile}
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= parts.keys():
        sys.exit(__doc__)
    if "recompile" in (sys.argv[2:] or parts) and not has_libtpu():
        sys.exit("`recompile` needs libtpu, which is not installed. `findings` and `steps` run without.")
    for part in sys.argv[2:] or parts:
        parts[part](Path(sys.argv[1]))
        print()
