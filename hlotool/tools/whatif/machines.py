"""The same program on other chips, under other VMEM limits, and with other engines driving collectives."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from hlotool.costmodel.estimate import Estimate
from hlotool.hlo import HloError
from hlotool.machine.chip import Chip, chip_names
from hlotool.machine.flags import asynchronous_flag, collective_flags, vmem_flag, vmem_limits
from hlotool.tools.analyze.fit import over_vmem_limit
from hlotool.tools.analyze.modelling import cost_model
from hlotool.tools.opt import optimize
from hlotool.tools.whatif.result import Alternative, refusal
from hlotool.tools.whatif.study import Study
from hlotool.units import brief_bytes

_WITH_FLAGS = "a new compile with its flags"
_MODES = {
    "sparsecore": "SparseCore offload",
    "fused": "fused, no offload",
    "blocking": "blocking",
    "coprocessor": "co-processor",
}


def chips(study: Study, candidates: Sequence[Chip]) -> Iterator[Alternative]:
    for chip in candidates:
        if chip == study.machine.chip:
            continue
        study.progress(f"chip {chip.name}")
        try:
            result = _on_chip(study, chip)
        except HloError as error:
            yield refusal("chips", chip.name, error.message)
            continue
        machine, notes = result.machine, []
        if machine.slices > study.machine.slices:
            notes.append("too large for a pod")
        if "step" not in chip.measured:
            notes.append("unmeasured chip")
        yield study.row(
            "chips",
            str(machine),
            result,
            retimed=study.is_compiled,
            flags=()
            if machine.vmem_limit == chip.default_vmem_limit_bytes
            else (vmem_flag(machine.vmem_limit),),
            needs=f"a new compile for {machine}",
            notes=tuple(notes),
        )


def _on_chip(study: Study, chip: Chip) -> Estimate:
    """As many devices as before, in the most compact topology, and with the VMEM that kernels need."""
    result = study.estimate(chip=chip, topology=None, collectives="as-compiled")
    needed = max((op.cost.vmem_bytes for op, _ in over_vmem_limit(result)), default=0)
    enough = next((limit for limit in vmem_limits(chip) if limit >= needed), 0)
    if needed and enough > result.machine.vmem_limit:
        return study.estimate(chip=chip, topology=None, collectives="as-compiled", vmem_limit=enough)
    return result


def vmem(study: Study) -> Iterator[Alternative]:
    chip = study.machine.chip
    limits = [limit for limit in vmem_limits(chip) if limit != study.machine.vmem_limit]
    if not limits:
        reason = f"the default already gives ops all {brief_bytes(chip.core_vmem_bytes)} that {chip.name} has"
        yield refusal("vmem", "a higher limit", reason)
    for limit in limits:
        study.progress(f"VMEM limit {brief_bytes(limit)}")
        yield study.row(
            "vmem",
            brief_bytes(limit) + (" (default)" if limit == chip.default_vmem_limit_bytes else ""),
            study.estimate(vmem_limit=limit),
            retimed=study.is_compiled,
            flags=(vmem_flag(limit),),
            needs=_WITH_FLAGS,
        )


def collectives(study: Study) -> Iterator[Alternative]:
    kinds = {
        op.cost.transfer.kind for op in study.base.ops if op.cost.transfer and op.cost.transfer.is_network
    }
    if not kinds:
        yield refusal("collectives", "any", "the step has no collectives")
        return
    control = None
    if study.is_compiled and study.machine.collectives == "as-compiled":
        study.progress("collectives as compiled, scheduled again")
        control = study.estimate(optimize(study.module, "schedule(like_xla=true)", **study.options))
    for mode, name in _MODES.items():
        if mode == study.machine.collectives:
            continue
        try:
            cost_model(study.module, **(study.options | {"collectives": mode}))
        except HloError as error:
            yield refusal("collectives", name, error.message)
            continue
        study.progress(f"collectives {mode}")
        flags = collective_flags(mode, study.machine.chip)
        exchange = asynchronous_flag("all-to-all", mode, study.machine.chip)
        if flags and exchange and mode != "blocking" and "all-to-all" in kinds:
            flags += (exchange,)
        unsafe = mode == "fused" and not study.machine.chip.fuses_safely
        caveat = (
            (f"the newest libtpu allows it only on {chip_names(lambda c: c.fuses_safely)}",) if unsafe else ()
        )
        yield study.row(
            "collectives",
            name,
            study.estimate(collectives=mode),
            control=control,
            retimed=study.is_compiled,
            ranked=bool(flags) and not unsafe,
            flags=flags,
            needs=_WITH_FLAGS if flags else "a compiler that can do it",
            notes=caveat if flags else ("no flag asks for it",),
        )
