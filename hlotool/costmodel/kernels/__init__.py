"""The work of Pallas kernels, counted by running their scalar programs over their grids."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from hlotool.analysis.arguments import Contents, contents_of
from hlotool.analysis.run_time import RunTime
from hlotool.costmodel.kernels.call import Call, bind, plain_inputs
from hlotool.costmodel.kernels.counting import UncountableError, run
from hlotool.costmodel.kernels.fallback import declared_work, kernel_config, opaque_work
from hlotool.costmodel.kernels.grouped import grouped_inputs, recognise_grouped, routed_rows
from hlotool.costmodel.kernels.paged import paged_inputs, recognise_paged
from hlotool.costmodel.kernels.splash import attention_blocks, attention_inputs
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
    values: Mapping[str, Sequence[int]] = field(default_factory=dict, hash=False)
    """The contents of arguments and of kernels' tables, by name."""

    def __post_init__(self) -> None:
        if not 1 <= self.group_imbalance < math.inf:
            raise HloError(
                f"the group imbalance is largest over mean, so at least 1, not {self.group_imbalance}"
            )
        if self.attention_window is not None and self.attention_window < 1:
            raise HloError(f"the attention window must be at least 1, not {self.attention_window}")

    @property
    def sizes(self) -> Sequence[int] | None:
        return self.values.get("group_sizes", self.group_sizes)


_DEFAULTS = KernelOptions()
_WORTH_SAYING = 1.01


def is_kernel(instruction: Instruction) -> bool:
    return instruction.opcode == "custom-call" and instruction.string("custom_call_target") == KERNEL_TARGET


def kernel_works(
    module: Module, read: Callable[[str], Kernel], *, options: KernelOptions = _DEFAULTS
) -> dict[Instruction, KernelWork]:
    """One run of each kernel in a module. `read` is `hlotool.xla.kernels.read_kernel`."""
    counter = KernelCounter(read, options, contents_of(module, options.values))
    return {instruction: work for instruction, (_, work) in counter.count(module).items()}


def read_body(instruction: Instruction, read: Callable[[str], Kernel]) -> Kernel | str:
    """The kernel, or the reason why it can't be read."""
    body = kernel_config(instruction).get("body")
    if not body or not isinstance(body, str):
        return "the kernel has no body"
    try:
        return read(body)
    except HloError as error:
        return error.message


class KernelCounter:
    """Counts each distinct call once, in however many copies of a module."""

    def __init__(self, read: Callable[[str], Kernel], options: KernelOptions, contents: Contents) -> None:
        self._read, self._options, self._contents = read, options, contents
        self._counted: dict[object, KernelWork | str] = {}

    def count(self, module: Module) -> dict[Instruction, tuple[Call | str, KernelWork]]:
        """Each kernel's call and work on the busiest device. A backward kernel needs its forward one."""
        with gc_paused():
            run_time = RunTime(module, self._contents)
            bound = {i: self._bound(i, run_time) for i in module.find("custom-call") if is_kernel(i)}
            peers = [calls[0] for calls in bound.values() if not isinstance(calls, str)]
            return {i: self._busiest(i, calls, peers) for i, calls in bound.items()}

    def _bound(self, instruction: Instruction, run_time: RunTime) -> list[Call] | str:
        kernel = read_body(instruction, self._read)
        if isinstance(kernel, str):
            return kernel
        try:
            calls = bind(instruction, kernel, run_time)
        except UncountableError as error:
            return f"the kernel's work can't be counted: {error}"
        filled = routed_rows(calls[0], instruction, run_time.flow)
        return [replace(_with_given_tables(call, self._options.values), filled_rows=filled) for call in calls]

    def _busiest(
        self, instruction: Instruction, calls: list[Call] | str, peers: list[Call]
    ) -> tuple[Call | str, KernelWork]:
        if isinstance(calls, str):
            return calls, _best(instruction, calls, calls)
        works = [_best(instruction, call, self._work(call, peers)) for call in calls]
        call, work = max(zip(calls, works, strict=True), key=lambda pair: _load(pair[1]))
        mean = sum(each.matmul_flops for each in works) / len(works)
        if work.matmul_flops > _WORTH_SAYING * mean:
            said = (
                f"Devices differ in kernel {call.kernel.name}, and the busiest sets the step. Its FLOPs, "
                f"{work.matmul_flops / mean:.2f} times the mean, are the ones reported."
            )
            work = replace(work, assumptions=(*work.assumptions, said), imbalance=work.matmul_flops / mean)
        return call, work

    def _work(self, call: Call, peers: list[Call]) -> KernelWork | str:
        key = (
            call.kernel,
            call.arrays,
            call.grid,
            tuple(call.tables.items()),
            call.assumptions,
            call.filled_rows,
        )
        if key not in self._counted:
            self._counted[key] = _count(call, peers, self._options)
        return self._counted[key]


def _load(work: KernelWork) -> tuple[float, ...]:
    return sum(matmul.flops for matmul in work.matmuls), work.vector_ops, work.hbm_bytes


def names_taken(call: Call) -> set[str]:
    """The names in `values` that mean one of its tables."""
    roles = {"lengths": recognise_paged(call), "group_sizes": recognise_grouped(call)}
    return {role for role, found in roles.items() if found} | set(_table_names(call))


def _table_names(call: Call) -> dict[str, int]:
    tables = (n for n in range(call.inputs) if call.kernel.buffers[n].space == "smem")
    return {f"{call.kernel.name}:{number}": number for number in tables}


def _with_given_tables(call: Call, values: Mapping[str, Sequence[int]]) -> Call:
    for name, number in _table_names(call).items():
        if name in values:
            given, count = tuple(values[name]), math.prod(call.kernel.buffers[number].dims)
            if len(given) not in (1, count):
                raise HloError(f"the table {name} holds {count:,} integers, but {len(given):,} were given")
            tables = {**call.tables, number: given * (count // len(given))}
            call = replace(call, tables=tables, assumptions=(*call.assumptions, f"{name} is as given."))
    return call


def _count(call: Call, peers: Iterable[Call], options: KernelOptions) -> KernelWork | str:
    try:
        inputs = (
            attention_inputs(call, peers, options.attention_window)
            or grouped_inputs(call, options.group_imbalance, options.sizes)
            or paged_inputs(call, options.values.get("lengths"))
            or plain_inputs(call)
        )
        work = total(call, inputs, run(call.kernel, inputs.grid, call.inputs, inputs.tables))
        if attention := attention_blocks(call, peers, options.attention_window):
            work = replace(work, unmasked=attention[0].unmasked(attention[1]))
        return work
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
