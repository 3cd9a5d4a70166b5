"""What fusion gains, and how close hlotool's fusion and schedule come to the TPU compiler's.

    python benchmarks/fusion.py DATA

Every time and byte count is modelled, but for the measured step times in DATA/data/steps.
"""

from __future__ import annotations

import argparse
import json
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import hlotool
from hlotool.costmodel.layouts import CMEM, VMEM
from hlotool.hlo import Module
from hlotool.passes.cleanup.bitcasts import keeps_bytes
from hlotool.passes.cleanup.unfuse import remove_prefetches
from hlotool.rewrite.replacing import replace_each

SAMPLES = Path(__file__).parent.parent / "samples"


@dataclass(frozen=True)
class Case:
    name: str
    partitioned: Path
    compiled: Path
    options: dict[str, Any]
    measured: float | None = None


def samples() -> Iterator[Case]:
    for name in json.loads((SAMPLES / "manifest.json").read_text())["samples"]:
        paths = [SAMPLES / "dumps" / f"{name}.{stage}.hlo.xz" for stage in ("partitioned", "compiled")]
        if all(path.exists() for path in paths):
            yield Case(name, paths[0], paths[1], {})


def steps(shared: Path) -> Iterator[Case]:
    for path in sorted(shared.glob("data/steps/*/after_spmd.hlo.xz")):
        case = json.loads((path.parent / "case.json").read_text())
        limits = [flag.partition("=")[2] + "KiB" for flag in case["xla_flags"] if "scoped_vmem_limit" in flag]
        options = {"chip": case["chip"], "topology": case["topology"], "vmem_limit": next(iter(limits), None)}
        measured = case.get("measured_step_seconds")
        yield Case(path.parent.name, path, path.with_name("module.hlo.xz"), options, measured)


def fusions_only(compiled: Module) -> Module:
    """The compiler's fusions under the conditions of ours: every value in HBM, and the model's tiles."""
    module = compiled.copy()
    remove_prefetches(module)
    for computation in module.computations:
        replace_each(computation, lambda i: i.operands[0] if _only_moves(i) else None)
    for fusion in module.find("fusion"):
        if fusion.mentions("window_config"):
            config = fusion.backend_config
            config.pop("window_config", None)
            fusion.attrs["backend_config"] = json.dumps(config)
    return hlotool.parse(re.sub(rf"S\(({VMEM}|{CMEM})\)", "", str(module)))


def _only_moves(copy: hlotool.Instruction) -> bool:
    return copy.opcode == "copy" and copy.operands[0].shape != copy.shape and keeps_bytes(copy)


def fusion_row(case: Case) -> str:
    module, compiled = hlotool.load(case.partitioned), hlotool.load(case.compiled)
    plain = hlotool.estimate(hlotool.optimize(module, "cleanup"), as_is=True, **case.options)
    after = hlotool.optimize(module, "fusion", **case.options)
    fused = hlotool.estimate(after, as_is=True, **case.options)
    ours = hlotool.estimate(module, **case.options)
    twin = hlotool.estimate(compiled, **case.options)
    # With no VMEM beyond the scoped limit, neither side can hold an operand there.
    chip = replace(ours.machine.chip, core_vmem_bytes=ours.machine.vmem_limit)
    bare = [hlotool.estimate(m, **(case.options | {"chip": chip})) for m in (after, fusions_only(compiled))]
    busy = [each.step_seconds - each.exposed_collective_seconds for each in (plain, fused)]
    ratios = [
        plain.step_seconds / fused.step_seconds,
        busy[0] / busy[1],
        bare[0].hbm_bytes / bare[1].hbm_bytes,
        hlotool.estimate(after, **case.options).hbm_bytes / twin.hbm_bytes,
        ours.step_seconds / twin.step_seconds,
    ]
    measured = f"{ours.step_seconds / case.measured:.2f}" if case.measured else ""
    return f"| {case.name} | {' | '.join(f'{ratio:.2f}' for ratio in ratios)} | {measured} |"


def pipeline_row(case: Case) -> str:
    """Processor time, loading included, so that other work on the machine matters less."""
    started = time.process_time()
    before = hlotool.estimate(hlotool.load(case.partitioned), **case.options).step_seconds
    analyzed = time.process_time()
    text = str(hlotool.run_passes(hlotool.load(case.partitioned), **case.options).module)
    finished = time.process_time()
    after = hlotool.estimate(hlotool.parse(text), **case.options).step_seconds
    analyze, opt = analyzed - started, finished - analyzed
    cells = f"{before / after:.3f} | {analyze:.2f} s | {opt:.2f} s | {opt / analyze:.1f}"
    return f"| {case.name} | {cells} | {'yes' if _xla_parses(text) else 'NO'} |"


def _xla_parses(text: str) -> bool:
    from jaxlib import _hlo  # the parser alone, which loads no backend

    try:
        _hlo.hlo_module_from_text(text)
    except RuntimeError:
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path, metavar="DATA")
    cases = [*samples(), *steps(parser.parse_args().shared)]
    print("| case | speed-up | of compute | traffic, like for like | traffic | time | time / measured |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for case in cases:
        print(fusion_row(case), flush=True)
    print("\n| case | default pipeline's speed-up | analyze | opt | opt / analyze | XLA parses it |")
    print("|---|--:|--:|--:|--:|---|")
    for case in cases:
        print(pipeline_row(case), flush=True)


if __name__ == "__main__":
    main()
