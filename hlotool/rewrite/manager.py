"""Runs one pass on a copy of a module, checks what it made, and keeps what it said."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from hlotool.hlo import HloError, Module, verify
from hlotool.hlo.gc_pause import gc_paused, gc_seldom
from hlotool.hlo.spelling import check_attributes_are_text, check_spelling
from hlotool.rewrite.base import Pass, PassContext, Remark, name_of

_PACKAGE = str(Path(__file__).parent.parent)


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
    seconds_once_compiled: tuple[float, float] | None = None
    """The same after the predicted compiler, which is the gain that would reach a TPU."""
    redone_by_xla: bool = False


@gc_seldom()
def run_pass(
    module: Module,
    chosen: Pass,
    context: PassContext,
    to_dataflow: Callable[[Module, PassContext], None],
    *,
    dump: Callable[[str], None] | None = None,
) -> tuple[Module, PassReport]:
    """`module` is never edited, and is returned itself if the pass changed nothing.

    `context` must be fresh. `to_dataflow` runs first for a pass that `needs_dataflow`.
    `dump` gets the text of the result before it is verified, so that a faulty one can be read.
    """
    name = name_of(chosen)
    with gc_paused():
        result = module.copy()
        if chosen.needs_dataflow:
            preliminaries = context.quiet()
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
            check_attributes_are_text(result)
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
        redone_by_xla=chosen.redone_by_xla,
    )
    return (result if changed else module), report


def failure(what: str, error: Exception) -> HloError:
    """An exception from a pass's code, placed at the last line that isn't hlotool's or a library's."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if not f.filename.startswith((_PACKAGE, "<frozen", sys.prefix, sys.base_prefix))]
    source, line = (own[-1].filename, own[-1].lineno) if own else (None, None)
    if isinstance(error, HloError):
        place = (source, line, None) if own else (error.source, error.line, error.column)
        return HloError(
            f"{what}: {error.message}", hint=error.hint, source=place[0], line=place[1], column=place[2]
        )
    return HloError(f"{what}: {type(error).__name__}: {error}", source=source, line=line)


def _check(result: Module, original: Module, culprit: str) -> None:
    try:
        check_spelling(result, original)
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
