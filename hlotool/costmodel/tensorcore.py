"""The time of counted work on a device's TensorCores: a fusion or a single instruction."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from hlotool.costmodel import layouts, pipeline
from hlotool.costmodel.cost import FREE, OpCost
from hlotool.costmodel.mxu import extent, mxu_seconds
from hlotool.costmodel.pipeline import Stream, StreamedMatmul, TiledRun, overlapped
from hlotool.costmodel.vpu import VectorWork, vector_seconds
from hlotool.costmodel.work import Access, Work
from hlotool.hlo import Shape
from hlotool.machine.machine import Machine

_REGISTER_BYTES = layouts.SUBLANES * layouts.LANES * 4
_SCALAR_CYCLES = 30
_SCALAR_BYTES = 1024  # a scalar is padded to a row of lanes or two


class TensorCore:
    def __init__(self, machine: Machine, *, keeps_placement: bool = True) -> None:
        """Without `keeps_placement`, values that the compiler put in VMEM stay there only if they fit."""
        self._machine = machine
        self._chip = chip = machine.chip
        self._keeps_placement = keeps_placement
        # A core loads three registers a cycle and stores one, so two is typical of a stream.
        self._vmem_rate = 2 * _REGISTER_BYTES * chip.clock_hz * machine.compute_cores
        self._hbm_write_rate = machine.hbm_rate * chip.hbm_write_efficiency
        self._rates = {
            layouts.HBM: machine.hbm_rate,
            layouts.CMEM: chip.cmem_bandwidth or machine.hbm_rate,
            layouts.HOST: chip.pcie_bandwidth * chip.pcie_efficiency / machine.devices_per_chip,
        }

    def space(self, shape: Shape) -> int:
        """The memory that a value is in on this machine, which may not be the one compiled for."""
        space = shape.memory_space
        if space == layouts.VMEM and not self._keeps_placement:
            return space if shape.size_bytes <= self._machine.spare_vmem_bytes else layouts.HBM
        return layouts.HBM if space == layouts.CMEM and not self._chip.cmem_bandwidth else space

    def rate(self, space: int) -> float:
        return self._rates.get(space, self._vmem_rate)

    def cost(self, work: Work, window: dict[str, Any] | None = None) -> OpCost:
        """`window` is the compiler's choice of tiles, where it is to be followed."""
        if not work.accesses:
            return OpCost(unmodelled=work.unmodelled) if work.unmodelled else FREE
        if work.matmuls and work.matmuls[0].flops:
            return self._matmul(work, window)
        chip, vector = self._chip, VectorWork()
        for part in work.vector.values():
            vector.add(part)
        stream = self._stream(work.accesses, vector)
        memory = stream.memory_seconds + work.strided_pieces * chip.strided_piece_seconds
        if all(access.shape.element_count <= 1 for access in work.accesses) and vector.ops < _SCALAR_BYTES:
            seconds = _SCALAR_CYCLES / chip.clock_hz  # the scalar unit's work starts no pipeline
        else:
            moving = pipeline.held_up(memory, stream.vector_seconds, chip.dma_overlap_loss)
            seconds = self._fixed_seconds(work) + overlapped(stream.vector_seconds, moving, chip.overlap_loss)
        return OpCost(
            seconds,
            "hbm" if memory > stream.vector_seconds and stream.staged_bytes else "vpu",
            vector_flops=vector.flops,
            hbm_bytes=self._hbm_bytes(work.accesses),
            vmem_bytes=2 * _REGISTER_BYTES * len(work.accesses),
            vpu_seconds=stream.vector_seconds,
            hbm_seconds=min(self._hbm_bytes(work.accesses) / self._machine.hbm_rate, seconds),
            unmodelled=work.unmodelled,
        )

    def _fixed_seconds(self, work: Work) -> float:
        """Half is the wait for the first fetch, and half for the last write. Within VMEM there is neither."""
        staged = (a for a in work.accesses if a.shape.dims and self.space(a.shape) in self._rates)
        waits = len({access.side == "out" for access in staged})
        return self._chip.op_seconds * waits / 2 or min(
            self._chip.op_seconds, _SCALAR_CYCLES / self._chip.clock_hz
        )

    def _matmul(self, work: Work, window: dict[str, Any] | None) -> OpCost:
        machine, chip, main = self._machine, self._chip, work.matmuls[0]
        lhs, rhs = ([access for access in work.accesses if access.side == side] for side in ("lhs", "rhs"))
        rest = [access for access in work.accesses if access.side not in ("lhs", "rhs")]
        batch, k = max(math.ceil(main.batch), 1), max(math.ceil(main.k), 1)
        streamed = StreamedMatmul(
            batch,
            main.m,
            main.n,
            k,
            self._stream(lhs, work.vector.get("lhs"), main.reads[0]),
            self._stream(rhs, work.vector.get("rhs"), main.reads[1]),
            self._stream(rest, work.vector.get("")),
            sum(mxu_seconds(matmul, machine) for matmul in work.matmuls),
            2 * 4 * batch * main.m * main.n / self._vmem_rate,
            chip.mxu_side,
            machine.compute_cores,
            chip.tile_seconds,
            chip.overlap_loss,
            chip.vector_overlap_loss,
            chip.dma_overlap_loss,
        )
        run = _recorded_run(streamed, work, window) or pipeline.fastest_run(streamed, machine.vmem_limit)
        reads = [(lhs, run.lhs_reads * main.reads[0]), (rhs, run.rhs_reads * main.reads[1]), (rest, 1)]
        staging = sum(matmul.staging_bytes for matmul in work.matmuls)
        hbm_bytes = staging + sum(self._hbm_bytes(accesses) * times for accesses, times in reads)
        seconds = self._fixed_seconds(work) + run.seconds + staging / machine.hbm_rate
        loads = {"mxu": streamed.mxu_seconds, "hbm": run.memory_seconds, "vpu": run.vector_seconds}
        return OpCost(
            seconds,
            max(loads, key=loads.__getitem__),
            matmul_flops=sum(matmul.flops for matmul in work.matmuls),
            vector_flops=sum(part.flops for part in work.vector.values()),
            hbm_bytes=hbm_bytes,
            vmem_bytes=pipeline.least_vmem_bytes(streamed),
            tiles=run.tiles,
            mxu_seconds=streamed.mxu_seconds,
            vpu_seconds=run.vector_seconds,
            hbm_seconds=hbm_bytes / machine.hbm_rate,
            unmodelled=work.unmodelled,
        )

    def _stream(self, accesses: Sequence[Access], vector: VectorWork | None, times: float = 1) -> Stream:
        staged = memory = resident = 0.0
        for access in accesses:
            space = self.space(access.shape)
            if space in self._rates:
                staged += access.size
                is_hbm_write = space == layouts.HBM and access.side == "out"
                memory += access.size / (self._hbm_write_rate if is_hbm_write else self._rates[space])
            else:
                resident += access.size
        computing = vector_seconds(vector, self._machine, self._chip.vector_efficiency) if vector else 0.0
        return Stream(times * staged, times * memory, times * max(computing, resident / self._vmem_rate))

    def _hbm_bytes(self, accesses: Sequence[Access]) -> float:
        return sum(access.size for access in accesses if self.space(access.shape) == layouts.HBM)


def _recorded_run(streamed: StreamedMatmul, work: Work, window: dict[str, Any] | None) -> TiledRun | None:
    if not window or not work.main or work.main.opcode != "convolution":
        return None
    lhs_letters, _, out_letters = work.matmuls[0].letters
    lhs = _window_dims(work.main.operands[0].shape, window.get("input_window_bounds"))
    out = _window_dims(work.main.shape, window.get("output_window_bounds"))
    if not lhs or not out:
        return None
    batch, m, n = (extent(out, out_letters, letter) for letter in "bmn")
    whole_k = extent(work.main.operands[0].shape.dims, lhs_letters, "k")
    k = max(streamed.k * extent(lhs, lhs_letters, "k") // whole_k, 1)
    sizes = min(batch, streamed.batch), min(m, streamed.m), min(n, streamed.n), k
    return pipeline.run_with(streamed, *sizes, from_compiler=True)


def _window_dims(shape: Shape, bounds: Any) -> list[int] | None:
    """The compiler lists a window from major to minor, with the last two counted in registers."""
    if (
        not isinstance(bounds, list)
        or len(bounds) != shape.rank
        or not all(str(b).isdecimal() for b in bounds)
    ):
        return None
    units = [layouts.LANES, layouts.SUBLANES, *[1] * shape.rank]
    dims = list(shape.dims)
    for dimension, bound, unit in zip(shape.minor_to_major, reversed(bounds), units, strict=False):
        dims[dimension] = min(max(int(bound), 1) * unit, shape.dims[dimension])
    return dims
