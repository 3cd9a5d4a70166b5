"""Tile sizes for the costliest matmuls and kernels."""

from __future__ import annotations

from collections.abc import Iterator

from hlotool.costmodel.estimate import OpEstimate
from hlotool.machine.machine import Machine
from hlotool.tools.analyze.fit import VmemLimits
from hlotool.tools.analyze.kernels import CountedKernel, counted_kernels
from hlotool.tools.analyze.matmuls import is_matmul, work_of
from hlotool.tools.whatif.kernel_tiles import Tile, Tiling, attention_tiling
from hlotool.tools.whatif.matmul_tiles import matmul_tiling, tiling_as_kernel
from hlotool.tools.whatif.result import TileAdvice
from hlotool.tools.whatif.study import Study

_MOST_KERNELS = 6
_MOST_MATMULS = 2
_LEAST_SHARE = 0.02
_WORTH_RETILING = 0.05  # of the kernel's time
_AS_GOOD = 0.01


def tiles(study: Study) -> Iterator[TileAdvice]:
    study.progress("tiles")
    machine, limits = study.machine, VmemLimits(study.base)
    kernels = _costliest([op for op in study.base.ops if op.cost.is_kernel and op.cost.matmul_flops], study)
    counted = counted_kernels(study.base.module, **study.options) if kernels else {}
    for ops in kernels[:_MOST_KERNELS]:
        if (kernel := counted.get(ops[0].instruction)) and (tiling := tiling_of(kernel)):
            yield _for_kernel(ops, tiling, machine, limits.of(ops[0]))
    for ops in _costliest(list(filter(is_matmul, study.base.ops)), study)[:_MOST_MATMULS]:
        yield from _for_matmul(ops, machine)


def _costliest(ops: list[OpEstimate], study: Study) -> list[list[OpEstimate]]:
    """Those that cost the same, together."""
    alike: dict[object, list[OpEstimate]] = {}
    for op in ops:
        alike.setdefault((op.cost.matmul_flops, op.cost.mxu_seconds, op.cost.vmem_bytes), []).append(op)
    seconds = {key: sum(op.step_seconds for op in group) for key, group in alike.items()}
    least = _LEAST_SHARE * study.base.step_seconds
    return [alike[key] for key in sorted(alike, key=lambda key: -seconds[key]) if seconds[key] >= least]


def tiling_of(kernel: CountedKernel) -> Tiling | None:
    if kernel.work.source != "body" or kernel.work.unmodelled or not kernel.work.matmuls:
        return None
    return attention_tiling(kernel) or matmul_tiling(kernel)


def suggestion(tiling: Tiling, machine: Machine, limit: int, *, must_shrink: bool) -> tuple[Tile, float]:
    """With the share of the kernel's time that it saves."""
    best = fastest(tiling, machine, limit, must_shrink=must_shrink) or tiling.present
    gain = 1 - tiling.seconds(best, machine) / tiling.seconds(tiling.present, machine)
    return (best, gain) if gain >= _WORTH_RETILING or must_shrink else (tiling.present, 0.0)


def _for_kernel(ops: list[OpEstimate], tiling: Tiling, machine: Machine, limit: int) -> TileAdvice:
    best, gain = suggestion(tiling, machine, limit, must_shrink=ops[0].cost.vmem_bytes > limit)
    return TileAdvice(
        instruction_names=tuple(op.name for op in ops),
        kind=tiling.kind,
        sizes=_named(tiling, tiling.sizes),
        present=_named(tiling, tiling.present),
        suggested=_named(tiling, best),
        vmem_bytes=tiling.vmem_bytes(best),
        gain_seconds=max(gain, 0.0) * sum(op.step_seconds for op in ops),
    )


def _for_matmul(ops: list[OpEstimate], machine: Machine) -> Iterator[TileAdvice]:
    """XLA takes no tiles from its user, so these are for whoever writes the matmul as a kernel."""
    work, theirs = work_of(ops[0]), ops[0].cost.tiles
    if not work.matmuls:
        return
    tiling = tiling_as_kernel(work.matmuls[0])
    if best := fastest(tiling, machine, machine.vmem_limit):
        yield TileAdvice(
            instruction_names=tuple(op.name for op in ops),
            kind="matmul",
            sizes=_named(tiling, tiling.sizes),
            present=_named(tiling, (theirs.m, theirs.k, theirs.n))
            if theirs and theirs.from_compiler
            else None,
            suggested=_named(tiling, best),
            vmem_bytes=tiling.vmem_bytes(best),
        )


def fastest(tiling: Tiling, machine: Machine, limit: int, *, must_shrink: bool = False) -> Tile | None:
    """Of those as good as the fastest that fits, the smallest: it leaves most room for spills."""
    sizes = {tile: tiling.vmem_bytes(tile) for tile in tiling.candidates(must_shrink=must_shrink)}
    seconds = {tile: tiling.seconds(tile, machine) for tile, size in sizes.items() if size <= limit}
    bar = min(seconds.values(), default=0) * (1 + _AS_GOOD)
    good = (tile for tile in sorted(seconds) if seconds[tile] <= bar)
    return min(good, key=sizes.__getitem__, default=None)


def _named(tiling: Tiling, tile: Tile) -> dict[str, int]:
    return dict(zip(tiling.axes, tile, strict=True))
