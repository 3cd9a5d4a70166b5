"""Whether the gains of our passes survive the TPU compiler, and how they compare with its own.

    python benchmarks/survival.py [--accept] [--keep DIR] [SAMPLE[:CHIP]...]

Each sample is compiled by libtpu at full size: plain, with each of XLA's own ways to overlap switched on,
and through `hlotool.jit`. What comes out is timed by `hlotool.estimate`, so every figure is modelled.
A compile is stopped once XLA has fused, scheduled and placed the module, which is a twentieth of its time.

With --accept, every sample is instead compiled to the end at its small size, with both decompositions forced.
"""

import argparse
import importlib
import json
import os
import sys
import tempfile
from pathlib import Path

import hlotool
from hlotool.machine.chip import load_chip
from hlotool.machine.flags import COLLECTIVE_FLAGS
from hlotool.xla.environment import has_libtpu, protect_process
from hlotool.xla.target import Target
from hlotool.xla.worker import run_in_child

SAMPLES = Path(__file__).resolve().parent.parent / "samples"
TARGETS = {
    "v5p": Target(load_chip("v5p"), (2, 2, 1), 1, 4),
    "v6e": Target(load_chip("v6e"), (2, 2), 1, 4),
    "7x": Target(load_chip("7x"), (2, 2, 1), 1, 8),
}
COMPARED = ["ffn_sequence_parallel", "ffn_tensor_parallel", "transformer_tensor_parallel"]

# The partitioner's older form, windowed einsum, doesn't fire on these samples even with a threshold of 0.
COLLECTIVE_MATMUL = {
    "xla_tpu_all_gather_collective_matmul_mode": "post_spmd",
    "xla_tpu_reduce_scatter_collective_matmul_mode": "post_spmd",
}
# hlotool.jit may switch SparseCore offload on, so XLA gets it too.
XLAS_OWN = {
    "Collective matmul": COLLECTIVE_MATMUL,
    "SparseCore": COLLECTIVE_FLAGS["sparsecore"],
    "Both": COLLECTIVE_FLAGS["sparsecore"] | COLLECTIVE_MATMUL,
}


def machine(target):
    return {"chip": target.chip, "topology": "x".join(map(str, target.topology))}


def optimized_text(program, target, flags):
    with tempfile.TemporaryDirectory() as folder:

        def dumped():
            # XLA writes the buffer assignment next, so by then the module's file is whole.
            if list(Path(folder).glob("*.after_optimizations-buffer-assignment.txt")):
                return next(Path(folder).glob("*.after_optimizations.txt")).read_text()
            return None

        options = program.compiler_options | flags | {"xla_dump_to": folder, "xla_dump_hlo_as_text": True}
        call = ("hlotool.xla.compiler:compile_for_tpu", program, options, target)
        return run_in_child(*call, doing=f"compiling {program.name}", until=dumped, timeout=None)


def compare(name, target, keep):
    from hlotool.xla.lowering import lower_function

    function, arguments = importlib.import_module(name).build("full", target.devices)

    def milliseconds(label, jitted, flags):
        kept = keep and keep / f"{name}.{target.chip}.{label.replace(' ', '-')}.hlo"
        if kept and kept.exists() and label != "ours":
            text = kept.read_text()
        else:
            text = optimized_text(lower_function(jitted, arguments, {}, target), target, flags)
        if kept:
            kept.write_text(text)
        return 1e3 * hlotool.estimate(hlotool.parse(text), **machine(target)).step_seconds

    reports = []
    ours = milliseconds("ours", hlotool.jit(function, on_rewrite=reports.append, **machine(target)), {})
    plain = milliseconds("plain", function, {})
    theirs = {label: milliseconds(label, function, flags) for label, flags in XLAS_OWN.items()}
    best = min(plain, *theirs.values())
    fired = ", ".join(report.name for report in reports[0].passes if report.changed) or "none"
    verdict = "LOSES" if ours > best * 1.005 else "level" if ours > best * 0.995 else "ahead"
    times = " | ".join(f"{time:.2f}" for time in (plain, *theirs.values(), ours))
    print(f"| `{name}` | {target.chip} | {times} | {best / ours:.2f}x, {verdict} | {fired} |", flush=True)


def accept(name, targets):
    """One rewritten program for four devices goes to each chip's compiler."""
    from hlotool.xla.compiler import compile_for_tpu
    from hlotool.xla.lowering import lower_function

    function, arguments = importlib.import_module(name).build("small", 4)
    reports, refusals = [], 0
    options = {"collectives": "as-compiled", **machine(TARGETS["v6e"])}
    forced = hlotool.jit(function, force=True, on_rewrite=reports.append, **options)
    program = lower_function(forced, arguments, {}, TARGETS["v6e"])
    changes = sum(len(report.changes) for report in reports[0].passes)
    for target in targets:
        try:
            compile_for_tpu(program, program.compiler_options, target)
            print(f"{name} on {target.chip}: accepted, with {changes} rewrites", flush=True)
        except RuntimeError as error:
            print(f"{name} on {target.chip}: REFUSED: {error}", flush=True)
            refusals += 1
    return refusals


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="SAMPLE[:CHIP]")
    parser.add_argument("--accept", action="store_true")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the modules here, and reuse XLA's own")
    options = parser.parse_args()
    if not has_libtpu():
        sys.exit("This benchmark needs libtpu, the TPU compiler, which is not installed.")
    if options.keep:
        options.keep.mkdir(parents=True, exist_ok=True)
    os.environ["JAX_NUM_CPU_DEVICES"] = "8"
    protect_process()
    sys.path.insert(0, str(SAMPLES))
    every = list(json.loads((SAMPLES / "manifest.json").read_text())["samples"])
    asked = [case.partition(":") for case in options.cases or (every if options.accept else COMPARED)]
    cases = [(name, [TARGETS[chip]] if chip else list(TARGETS.values())) for name, _, chip in asked]
    if options.accept:
        sys.exit(sum(accept(*case) for case in cases) > 0)
    print("Modelled milliseconds a step\n")
    print(f"| Sample | Chip | Plain | {' | '.join(XLAS_OWN)} | Ours | Against XLA's best | Passes |")
    print("|---" * (6 + len(XLAS_OWN)) + "|", flush=True)
    for name, targets in cases:
        for target in targets:
            compare(name, target, options.keep)


if __name__ == "__main__":
    main()
