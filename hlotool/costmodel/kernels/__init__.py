"""The work of Pallas kernels, counted by running their scalar programs over their grids."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from hlotool.analysis.values import ValueFlow
from hlotool.costmodel.kernels.call import Call, bind, plain_inputs
from hlotool.costmodel.kernels.counting import UncountableError, run
from hlotool.costmodel.kernels.fallback import declared_work, kernel_config, opaque_work
from hlotool.costmodel.kernels.grouped import grouped_inputs
from hlotool.costmodel.kernels.splash import attention_inputs
from hlotool.costmodel.kernels.totals import total, vmem_bytes
from hlotool.costmodel.kernels.work import KERNEL_TARGET, KernelWork
from hlotool.hlo import HloError, Instruction, Module
from hlotool.hlo.gc_pause import gc_paused
from hlotool.hlo.kernel import Kernel

__all__ = ["KernelOptions", "KernelWork", "is_kernel", "kernel_works"]


@dataclass(frozen=True, kw_only=True)
class KernelOptions:
    """What the user knows and the dump doesn't say."""

    group_imbalance: float = 1.0
    """The largest group of a grouped matmul over the mean one."""
    group_sizes: Sequence[int] | None = None
    """The rows in each group, instead."""
    attention_window: int | None = None
    """How many keys a query sees, itself included, where a stored mask is not causal."""

    def __post_init__(self) -> None:
        if not 1 <= self.group_imbalance < math.inf:
            raise HloError(
                f"the group imbalance is largest over mean, so at least 1, not {self.group_imbalance}"
            )
        if self.attention_window is not None and self.attention_window < 1:
            raise HloError(f"the attention window must be at least 1, not {self.attention_window}")


_DEFAULTS = KernelOptions()


def is_kernel(instruction: Instruction) -> bool:
    return instruction.opcode == "custom-call" and instruction.string("custom_call_target") == KERNEL_TARGET


def kernel_works(
    module: Module, read: Callable[[str], Kernel], *, options: KernelOptions = _DEFAULTS
) -> dict[Instruction, KernelWork]:
    """One run of each kernel in a module. `read` is `hlotool.xla.kernels.read_kernel`.

    They are counted together, since a backward kernel takes its mask from the forward one.
    """
    with gc_paused():
        return works_of(kernel_calls(module, read), options)


def kernel_calls(module: Module, read: Callable[[str], Kernel]) -> dict[Instruction, Call | str]:
    """Each kernel with the arrays that it is given, or the reason why it can't be read."""
    flow, calls = ValueFlow(module), filter(is_kernel, module.find("custom-call"))
    return {call: _bound(call, read, flow) for call in calls}


def works_of(calls: dict[Instruction, Call | str], options: KernelOptions) -> dict[Instruction, KernelWork]:
    distinct = {_key(call): call for call in calls.values() if isinstance(call, Call)}
    counted = {key: _count(call, distinct.values(), options) for key, call in distinct.items()}
    return {
        instruction: _best(instruction, call, call if isinstance(call, str) else counted[_key(call)])
        for instruction, call in calls.items()
    }


def _key(call: Call) -> object:
    return call.kernel, call.arrays, call.grid, tuple(call.tables.items())


def _bound(instruction: Instruction, read: Callable[[str], Kernel], flow: ValueFlow) -> Call | str:
    body = kernel_config(instruction).get("body")
    if not body or not isinstance(body, str):
        return "the kernel has no body"
    try:
        return bind(instruction, read(body), flow)
    except HloError as error:
        return error.message
    except UncountableError as error:
        return f"the kernel's work can't be counted: {error}"


def _count(call: Call, peers: Iterable[Call], options: KernelOptions) -> KernelWork | str:
    try:
        inputs = (
            attention_inputs(call, peers, options.attention_window)
            or grouped_inputs(call, options.group_imbalance, options.group_sizes)
            or plain_inputs(call)
        )
        return total(call, inputs, run(call.kernel, inputs.grid, call.inputs, inputs.tables))
    except UncountableError as error:
        return f"the kernel's work can't be counted: {error}"


def _best(instruction: Instruction, call: Call | str, counted: KernelWork | str) -> KernelWork:
    """A full count; else the author's estimate; else a partial count; else the sizes of the arrays."""
    if isinstance(counted, str):
        work = declared_work(instruction, counted) or opaque_work(instruction, counted)
    elif counted.unmodelled:
        work = declared_work(instruction, "the length of a loop in it depends on data") or counted
    else:
        return counted
    return (
        work if isinstance(call, str) else replace(work, vmem_bytes=vmem_bytes(call), core=call.kernel.core)
    )
