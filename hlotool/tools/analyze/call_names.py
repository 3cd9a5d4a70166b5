"""The names by which `custom_calls` may know a call: the input's own, and those that a report prints."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from hlotool.compiler.names import original_names
from hlotool.costmodel.custom_calls import BOOKKEEPING
from hlotool.costmodel.estimate import Estimate
from hlotool.hlo import HloError, Instruction, Module
from hlotool.tools.analyze.breakdowns.totals import placed_ops

_CUSTOM_CALLS = ("custom-call", "custom-call-start", "custom-call-done")
_Cost = TypeVar("_Cost")


def custom_call_names(module: Module) -> set[str]:
    """Each one's name, with or without its number, and its target."""
    return {name for call in module.find(*_CUSTOM_CALLS) for name in _names_of(call)}


def by_input_names(
    module: Module, given: Mapping[str, _Cost], report: Callable[[], Estimate]
) -> dict[str, _Cost]:
    """`given`, with each name that only `report` has replaced by those of the calls that it stands for."""
    known = custom_call_names(module) if given else set()
    costs = {name.lstrip("%"): cost for name, cost in given.items()}
    if not (others := [name for name in costs if name not in known]):
        return costs
    name_of, printed = original_names(module), list(_printed(report()))
    for name in others:
        cost = costs.pop(name)
        if not (calls := [call for whole, call in printed if _stands_for(name, whole)]):
            targets = dict.fromkeys(call.string("custom_call_target") for call in module.find(*_CUSTOM_CALLS))
            listed = ", ".join(list(targets)[:12]) or "none"
            raise HloError(f"no custom call has the name or target {name}", hint=f"Its targets: {listed}.")
        costs = dict.fromkeys(map(name_of, calls), cost) | costs
    return costs


def _names_of(call: Instruction) -> set[str]:
    return {call.name, call.name.rstrip("0123456789").rstrip("."), call.string("custom_call_target")}


def _printed(report: Estimate) -> Iterator[tuple[str, Instruction]]:
    """A call is shown as a copy of itself, as the op that holds it, and by the end of its scope."""
    placed = {each.op.instruction: each.scope.brief for each in placed_ops(report)}
    left_out = {item.name for item in report.unmodelled}
    for op in report.module.instructions():
        if op.opcode != "while" and (op in placed or op.name in left_out):
            inside = report.module.callees_first(op.callees) if op.callees else ()
            for call in (op, *(each for callee in inside for each in callee)):
                if call.opcode in _CUSTOM_CALLS and call.string("custom_call_target") not in BOOKKEEPING:
                    scope = placed.get(op, "")
                    names = {op.name, scope, scope.rpartition("/")[2], *_names_of(call)}
                    yield from ((name, call) for name in names if name)


def _stands_for(name: str, whole: str) -> bool:
    """A table leaves out the middle of a long name."""
    start, gap, end = name.partition("\u2026")
    return whole.startswith(start) and whole.endswith(end) if start and gap else name == whole
