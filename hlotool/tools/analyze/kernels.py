"""A module's Pallas kernels with their blocks, for advice on tiles."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Unpack

from hlotool.analysis.arguments import contents_of
from hlotool.costmodel.kernels import KernelCounter, KernelOptions, KernelWork
from hlotool.costmodel.kernels.call import Call
from hlotool.costmodel.kernels.masks import Blocking, Mask
from hlotool.costmodel.kernels.splash import attention_blocks
from hlotool.hlo import Instruction, Module
from hlotool.machine.options import ModelOptions
from hlotool.tools.analyze.modelling import kernel_options, read_kernel


@dataclass(frozen=True)
class CountedKernel:
    call: Call
    work: KernelWork
    attention: tuple[Blocking, Mask, bool] | None
    """For Splash or flash attention: its blocks, its mask, and whether it holds keys while queries go by."""
    known: KernelOptions


def counted_kernels(module: Module, **options: Unpack[ModelOptions]) -> dict[Instruction, CountedKernel]:
    """Those whose body could be read and counted."""
    known = kernel_options(options)
    counted = KernelCounter(read_kernel, known, contents_of(module, known.values)).count(module)
    works, window = {i: work for i, (_, work) in counted.items()}, known.attention_window
    calls = {
        i: call for i, (call, work) in counted.items() if isinstance(call, Call) and work.source == "body"
    }
    return {
        instruction: CountedKernel(
            call,
            works[instruction],
            attention_blocks(call, calls.values(), window) or _flash_blocks(call),
            known,
        )
        for instruction, call in calls.items()
    }


def _flash_blocks(call: Call) -> tuple[Blocking, Mask, bool] | None:
    """JAX's flash attention has no tables. It takes queries and keys first, and is causal or full."""
    kernel = call.kernel
    shapes = [array.dims for array in call.arrays[:2]] + [block.dims for block in kernel.buffers[:2]]
    if not kernel.name.startswith("_flash_attention") or [len(dims) for dims in shapes] != [4] * 4:
        return None
    mask = Mask() if kernel.mask_hints.ordered else Mask(right=None)
    return Blocking(*(dims[2] for dims in shapes)), mask, "dkv" in kernel.name
