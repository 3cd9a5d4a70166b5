"""The modelled gain of `over-decompose` on a tensor-parallel training step, and the time that it takes.

    python benchmarks/overdecomposition.py [DATA]

The step is samples/ffn_tensor_parallel.py at full size: four feed-forward layers in bf16, 16,384
tokens, 4,096 by 16,384, on v6e 2x2. The baseline is the same module, fused and scheduled. With
DATA, the pass is also timed on the `after_spmd` modules of its production steps.
"""

import dataclasses
import sys
import time
from pathlib import Path

import hlotool
from hlotool.machine.chip import load_chip
from hlotool.passes.cleanup import to_dataflow
from hlotool.passes.overdecompose import OverDecompose
from hlotool.rewrite.manager import run_pass
from hlotool.tools.analyze.modelling import cost_model

SAMPLE = Path(__file__).parent.parent / "samples/dumps/ffn_tensor_parallel.partitioned.hlo.xz"
TARGET = 1.15


def gains(label, chip):
    module, machine = hlotool.load(SAMPLE), {"chip": chip, "topology": "2x2"}

    def estimate(*passes, force=False):
        rewritten = hlotool.optimize(module, passes, force=force, **machine) if passes else module
        compiled = hlotool.optimize(rewritten, ["fusion", "schedule"], **machine)
        return hlotool.estimate(compiled, **machine)

    baseline = estimate()
    rows = {"fused and scheduled": baseline}
    rows |= {f"{k} chunks": estimate(OverDecompose(chunks=k), force=True) for k in (2, 3, 4, 8)}
    rows["picked by the cost model"] = picked = estimate(OverDecompose())
    print(
        f"\n{label} (modelled, not measured)\n{'':26}{'step':>10}{'exposed':>12}{'peak HBM':>12}{'gain':>8}"
    )
    for name, row in rows.items():
        print(
            f"{name:26}{row.step_seconds * 1e3:7.2f} ms{row.exposed_collective_seconds * 1e3:9.2f} ms"
            f"{row.peak_hbm_bytes / 2**30:8.2f} GiB{baseline.step_seconds / row.step_seconds:7.2f}x"
        )
    return baseline.step_seconds / picked.step_seconds


def cpu_seconds(work):
    start = time.process_time()
    result = work()
    return time.process_time() - start, result


def speed(path):
    """The folder's name starts with the machine, as in v6e-8_llama3.1-8b."""
    chip, size = path.parent.name.partition("_")[0].split("-")
    machine = {"chip": chip, "topology": size if "x" in size else None}
    module = hlotool.load(path)
    hlotool.estimate(module, **machine)  # so that neither side pays for imports or for reading kernels
    analyze, _ = cpu_seconds(lambda: hlotool.estimate(hlotool.load(path), **machine))
    cost = cost_model(module, **machine)
    own, (_, report) = cpu_seconds(
        lambda: run_pass(module, OverDecompose(), hlotool.PassContext(cost), to_dataflow)
    )
    print(f"{path.parent.name:32}{analyze:7.2f} s{own:7.2f} s{own / analyze:7.1f}x{len(report.changes):9}")


def main():
    chip = load_chip("v6e")
    found = [
        gains("v6e 2x2", chip),
        gains("v6e 2x2, permutes twice as costly", dataclasses.replace(chip, permute_slowdown=2)),
    ]
    print(f"\nAt least {TARGET}x in both: {'yes' if min(found) >= TARGET else 'no'}")
    if len(sys.argv) > 1:
        print(f"\n{'CPU time':32}{'analyze':>9}{'pass':>9}{'ratio':>8}{'regions':>9}")
        for path in sorted(Path(sys.argv[1]).glob("data/steps/*/after_spmd*")):
            speed(path)


if __name__ == "__main__":
    main()
