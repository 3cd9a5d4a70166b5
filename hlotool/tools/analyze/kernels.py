"""A module's Pallas kernels with their blocks, and how they are read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Unpack

import numpy as np

from hlotool.analysis.arguments import contents_of
from hlotool.costmodel.kernels import KernelCounter, KernelOptions, KernelWork
from hlotool.costmodel.kernels.call import Call
from hlotool.costmodel.kernels.masks import Blocking, Mask
from hlotool.costmodel.kernels.splash import attention_blocks
from hlotool.hlo import HloError, Instruction, Module
from hlotool.hlo.kernel import Kernel
from hlotool.machine.options import ModelOptions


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


def kernel_options(options: Mapping[str, Any]) -> KernelOptions:
    known = {f.name: options[f.name] for f in fields(KernelOptions) if f.name in options}
    values = {str(name): _integers(name, given) for name, given in (options.get("values") or {}).items()}
    known["values"] = values
    return KernelOptions(**known)


def _integers(name: str, given: Any) -> tuple[int, ...]:
    array = np.asarray(given)
    if array.dtype.kind not in "iub" or not array.size:
        raise HloError(f"the value of {name} must be an integer or an array of them, not {given!r:.60}")
    return tuple(map(int, array.ravel().tolist()))


def read_kernel(body: str) -> Kernel:
    """Most modules have no kernel, and needn't load the reader."""
    from hlotool.xla import kernels

    return kernels.read_kernel(body)
