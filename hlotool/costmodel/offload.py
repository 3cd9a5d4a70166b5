"""Work that the TensorCore hands to another engine: DMA, the host link, or a SparseCore."""

from __future__ import annotations

from hlotool.costmodel import layouts
from hlotool.costmodel.cost import Transfer
from hlotool.costmodel.region import Region
from hlotool.costmodel.tensorcore import TensorCore
from hlotool.costmodel.work import Work
from hlotool.hlo import Instruction
from hlotool.machine.machine import Machine
from hlotool.machine.torus import FROM_HOST, TO_HOST

_COPIES = {"bitcast", "constant", "copy", "dynamic-slice", "dynamic-update-slice", "input", "slice", "tuple"}
_SPARSECORE_KINDS = ("scatter", "gather", "sort")


def is_copy(region: Region) -> bool:
    return all(node.opcode in _COPIES for node in region.nodes)


def is_on_sparsecore(instruction: Instruction) -> bool:
    return "sparsecore" in instruction.string("async_execution_thread")


def sparsecores_used(instruction: Instruction) -> int:
    config = instruction.backend_config
    for section, key in (("megachip_parallelism_config", "cores"), ("sparse_core_config", "core_ids")):
        cores = config[section].get(key) if isinstance(config.get(section), dict) else None
        if cores and isinstance(cores, list):
            return len(cores)
    return 1


def copy_transfer(work: Work, core: TensorCore, machine: Machine) -> Transfer | None:
    """A prefetch, an eviction or a copy to or from the host. None if it no longer leads anywhere."""
    sizes = [access.size for access in work.accesses if access.side == "out"]
    for access in work.accesses:
        if access.shape.memory_space == layouts.HOST:
            return host_transfer(sum(sizes), machine, to_host=access.side == "out")
    if any(core.space(access.shape) != access.shape.memory_space for access in work.accesses):
        return None  # its VMEM went to the scoped limit, so its users read HBM themselves
    hbm_bytes = sum(access.size for access in work.accesses if access.shape.memory_space == layouts.HBM)
    slowest = max((a.size / core.rate(a.shape.memory_space) for a in work.accesses), default=0)
    return Transfer("copy", "dma", max(hbm_bytes / machine.hbm_rate, slowest), sum(sizes), hbm_bytes)


def host_transfer(size: float, machine: Machine, *, to_host: bool) -> Transfer:
    chip = machine.chip
    seconds = chip.op_seconds + size * machine.devices_per_chip / (chip.pcie_bandwidth * chip.pcie_efficiency)
    return Transfer("copy", "pcie", seconds, size, size, TO_HOST if to_host else FROM_HOST)


def sparsecore_transfer(kind: str, hbm_bytes: float, rows: float, cores: int, machine: Machine) -> Transfer:
    """Bound by the rows that it can index or by HBM. The measured rates are those of all its cores."""
    chip, cores = machine.chip, min(cores, machine.sparsecores)
    busy = max(rows * chip.sparsecore_row_seconds, hbm_bytes / (machine.hbm_rate * chip.sparsecore_hbm_share))
    seconds = chip.sparsecore_launch_seconds + busy * machine.sparsecores / cores
    return Transfer(kind, "sparsecore", seconds, hbm_bytes, hbm_bytes, 0, "sparsecore", cores)


def sparsecore_work(work: Work, region: Region, cores: int, machine: Machine) -> Transfer:
    present = {node.opcode for node in region.nodes}
    kind = next((kind for kind in _SPARSECORE_KINDS if kind in present), "copy")
    rows = sum(part.indices for part in work.vector.values())
    return sparsecore_transfer(kind, sum(access.size for access in work.accesses), rows, cores, machine)
