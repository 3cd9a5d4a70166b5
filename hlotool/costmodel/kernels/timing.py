"""The time of a kernel's counted work.

The compiler schedules each stretch of code between branches by itself, so units overlap only inside one.
A step's DMAs overlap only that step, so one that brings a large block waits, however idle HBM was before.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from hlotool.costmodel.cost import OpCost
from hlotool.costmodel.kernels.work import KernelWork, Steps
from hlotool.costmodel.layouts import LANES, SUBLANES
from hlotool.costmodel.mxu import Matmul, mxu_seconds
from hlotool.costmodel.pipeline import overlapped
from hlotool.costmodel.vpu import VectorWork, vector_seconds
from hlotool.hlo.kernel import Work
from hlotool.machine.chip import Chip
from hlotool.machine.machine import Machine

_REGISTER = SUBLANES * LANES


@dataclass(frozen=True, slots=True)
class _Stretch:
    """All its runs, on one core that reaches its peak rates."""

    runs: float
    mxu_seconds: float
    vector_seconds: float
    f32_registers: float  # of the MXU's operands


class KernelTiming:
    """Works out once what no fitted constant changes, so that `seconds` is quick to ask of many chips."""

    def __init__(self, work: KernelWork, machine: Machine) -> None:
        self._work, self._machine = work, machine
        self._cores = machine.compute_cores if work.parallel else 1
        stretches = [_stretch(region, runs, machine) for region, runs in work.regions]
        self._stretches = stretches or [_from_totals(work, machine)]
        has_traffic = any(each.traffic for each in work.step_kinds)
        self._steps = work.step_kinds if has_traffic else (Steps(work.steps or 1, True, 1),)
        self._multiplying = sum(each.count for each in self._steps if each.multiplies)
        self._traffic = sum(each.count * each.traffic for each in self._steps)
        self._exposed_bytes = min(
            work.first_block_bytes + work.last_block_bytes + work.stalled_bytes, work.hbm_bytes
        )

    def seconds(self, chip: Chip) -> float:
        work, rate = self._work, self._machine.hbm_rate
        compute = work.dmas * chip.dma_issue_cycles / chip.clock_hz
        compute += sum(_stretch_seconds(stretch, chip) for stretch in self._stretches)
        memory = (work.hbm_bytes - self._exposed_bytes) / rate
        steady = 0.0
        for steps in self._steps:
            # Each of the cores takes its own steps, at its share of the bandwidth.
            each = steps.count / self._cores
            share = steps.multiplies / self._multiplying if self._multiplying else 1 / work.steps
            computing = each * (chip.kernel_step_seconds + share * compute)
            moving = steps.count * steps.traffic / self._traffic * memory
            steady += max(computing, moving and moving + each * chip.dma_seconds)
        remote = work.remote_bytes / (chip.link_bandwidth * chip.link_efficiency)
        waits = self._exposed_bytes / rate + work.stalls / self._cores * chip.dma_seconds
        return chip.op_seconds + waits + max(steady, remote)

    def stepping_seconds(self) -> float:
        """What it would save if a step had no fixed cost, which larger blocks spread over more work."""
        chip = self._machine.chip
        free = replace(chip, kernel_step_seconds=0, dma_seconds=0, mxu_latency_cycles=0)
        return self.seconds(chip) - self.seconds(free)

    def cost(self) -> OpCost:
        work, chip, cores = self._work, self._machine.chip, self._cores
        loads = {
            "mxu": sum(each.mxu_seconds for each in self._stretches) / chip.kernel_mxu_efficiency / cores,
            "hbm": work.hbm_bytes / self._machine.hbm_rate,
            "vpu": sum(_vector_time(each, chip) for each in self._stretches) / cores,
        }
        return OpCost(
            self.seconds(chip),
            max(loads, key=loads.__getitem__),
            matmul_flops=work.matmul_flops,
            vector_flops=work.vector_ops + work.transcendentals,
            hbm_bytes=work.hbm_bytes,
            vmem_bytes=work.vmem_bytes,
            mxu_seconds=loads["mxu"],
            vpu_seconds=loads["vpu"],
            hbm_seconds=loads["hbm"],
            is_kernel=True,
            imbalance=work.imbalance,
            unmasked=work.unmasked,
            assumptions=work.assumptions,
            unmodelled=work.unmodelled,
        )


def _stretch(work: Work, runs: float, machine: Machine) -> _Stretch:
    chip, mxu, f32 = machine.chip, 0.0, 0.0
    for p in work.matmuls:
        # Loading the array with weights takes as long as half its side in rows, and only rows hide it.
        rows = max(p.m, chip.mxu_side // 2)
        product = Matmul(p.count, rows, p.n, p.k, p.lhs_dtype, p.rhs_dtype, p.precision or "default")
        mxu += mxu_seconds(product, machine, may_swap=False) * chip.mxu_efficiency
        f32 += p.count * p.k * (p.m * (p.lhs_dtype == "f32") + p.n * (p.rhs_dtype == "f32"))
    # Most of what crosses lanes in a kernel is a reduction, which takes one cycle a register.
    crossing = work.cross_lane_elements / (_REGISTER * chip.clock_hz * machine.compute_cores)
    vector = max(vector_seconds(VectorWork(0, work.vector_ops, work.transcendentals), machine, 1), crossing)
    on_one_core = runs * machine.compute_cores
    return _Stretch(runs, mxu * on_one_core, vector * on_one_core, runs * f32 / _REGISTER)


def _from_totals(work: KernelWork, machine: Machine) -> _Stretch:
    """FLOPs of no known shape run as fast as XLA's matmuls."""
    chip, counts = machine.chip, (work.vector_ops, work.transcendentals, work.cross_lane_elements)
    whole = _stretch(Work(work.matmuls, *map(int, counts)), 1, machine)
    rate = chip.peak_bf16_flops / chip.cores * chip.mxu_efficiency / chip.kernel_mxu_efficiency
    return whole if work.matmuls else replace(whole, runs=0, mxu_seconds=work.matmul_flops / rate)


def _vector_time(stretch: _Stretch, chip: Chip) -> float:
    """With no matmul to fill the gaps, vector code waits for its own loads, results and stores."""
    efficiency = chip.kernel_vector_efficiency if stretch.mxu_seconds else chip.kernel_lone_vector_efficiency
    return stretch.vector_seconds / efficiency


def _stretch_seconds(stretch: _Stretch, chip: Chip) -> float:
    vector = _vector_time(stretch, chip)
    if not stretch.mxu_seconds:
        return vector
    cycles = stretch.runs * chip.mxu_latency_cycles + stretch.f32_registers * chip.mxu_f32_cycles
    mxu = stretch.mxu_seconds / chip.kernel_mxu_efficiency
    return float(overlapped(mxu, vector, chip.kernel_overlap_loss)) + cycles / chip.clock_hz
