"""Runs one pass on a copy of a module, checks what it made, and keeps what it said."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hlotool.hlo import HloError, Module, verify
from hlotool.hlo.gc_pause import gc_paused
from hlotool.passes.choosing import failure, name_of
from hlotool.passes.cleanup import to_dataflow
from hlotool.rewrite.base import Pass, PassContext, Remark

if TYPE_CHECKING:
    from hlotool.costmodel.model import CostModel


@dataclass(frozen=True)
class PassReport:
    """What one pass did, and why it left each other candidate alone."""

    name: str
    changed: bool
    changes: tuple[Remark, ...]
    refusals: tuple[Remark, ...]
    seconds: tuple[float, float] | None = None
    """The modelled step before and after, where the pass changed something."""
    timed_as_written: bool = True
    """False for a rewrite of dataflow, whose gain shows only once the module is fused and scheduled."""


def run_pass(
    module: Module,
    chosen: Pass,
    cost: Callable[[], CostModel],
    *,
    force: bool = False,
    dump: Callable[[str], None] | None = None,
) -> tuple[Module, PassReport]:
    """`module` is never edited, and is returned itself if the pass changed nothing.

    `dump` gets the text of the result before it is verified, so that a faulty one can be read.
    """
    name, context = name_of(chosen), PassContext(cost, force=force)
    with gc_paused():
        result = module.copy()
        if chosen.needs_dataflow:
            preliminaries = PassContext(cost)
            to_dataflow(result, preliminaries)
            context.refusals += preliminaries.refusals
            _check(result, module, f"the clean-up before {name}")
        before = str(result)
    try:
        returned: object = chosen.run(result, context)  # type: ignore[func-returns-value]
    except Exception as error:
        raise failure(f"the pass {name} failed", error) from error
    result = returned if isinstance(returned, Module) else result
    with gc_paused():
        try:
            after = str(result)
        except HloError as error:
            raise _blamed(f"the pass {name}", error) from error
        changed = after != before
        if dump:
            dump(after if changed else str(module))
        if changed:
            _check(result, module, f"the pass {name}")
    report = PassReport(
        name,
        changed,
        tuple(context.changes),
        tuple(context.refusals),
        timed_as_written=not chosen.needs_dataflow,
    )
    return (result if changed else module), report


def _check(result: Module, original: Module, culprit: str) -> None:
    try:
        verify(result)
    except HloError as error:
        raise _blamed(culprit, error) from error
    declared = result.attrs.get("entry_computation_layout")
    is_stale = declared and declared == original.attrs.get("entry_computation_layout")
    if is_stale and _signature(result) != _signature(original):
        raise HloError(
            f"{culprit} changed the module's parameters or result, to {_signature(result)[:200]}",
            hint="Keep their shapes, or update the module's entry_computation_layout.",
        )


def _signature(module: Module) -> str:
    parameters = ", ".join(parameter.shape.bare for parameter in module.entry.parameters)
    return f"({parameters}) -> {module.entry.root.shape.bare}"


def _blamed(culprit: str, error: HloError) -> HloError:
    return HloError(
        f"{culprit} left an invalid module: {error.message}",
        hint="The module was valid before it. --dump-to (dump_to=) keeps the text after each pass.",
    )
