"""What the passes did, as text: a few lines a pass, or everything."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from hlotool.units import seconds_text

if TYPE_CHECKING:
    from hlotool.rewrite.base import Remark
    from hlotool.rewrite.manager import PassReport
    from hlotool.tools.opt import Optimization

_PARTICULARS = re.compile(r"%[\w.-]+|\d[\d.,e+-]*(?: [num]?s\b| [KMG]i?B\b)?")
_MOST_KINDS = 6


def optimization_text(optimization: Optimization, *, full: bool = False) -> str:
    """Unless `full`, remarks that differ only in names and numbers are shown once, with their count."""
    lines = [line for report in optimization.passes for line in _pass(report, full)]
    if optimization.seconds:
        lines.append(f"Modelled step on {optimization.machine}: {_change(*optimization.seconds)}")
    if (written := optimization.seconds_as_written) and written != optimization.seconds:
        lines.append(f"As written, from input to output: {_change(*written)}")
    lines += [f"note: {note}" for note in optimization.notes]
    remarks = [remarks for report in optimization.passes for remarks in (report.changes, report.refusals)]
    if not full and any(len(_by_kind(each)[:_MOST_KINDS]) < len(each) for each in remarks):
        lines.append("--explain lists every change and every candidate that was left alone.")
    return "\n".join(lines)


def _pass(report: PassReport, full: bool) -> Iterator[str]:
    outcome = "changed the module" if report.changed else "no change"
    if report.redone_by_xla and report.changed:
        outcome = "no gain on a TPU, since XLA redoes it"
    elif report.seconds_once_compiled:
        outcome = f"{_change(*report.seconds_once_compiled)}, modelled once fused and scheduled"
    if report.seconds and report.timed_as_written:
        outcome += f"; {_change(*report.seconds)}, modelled as written"
    yield f"{report.name}: {outcome}"
    for mark, remarks in (("changed", report.changes), ("left", report.refusals)):
        kinds = [[remark] for remark in remarks] if full else _by_kind(remarks)
        shown = kinds if full else kinds[:_MOST_KINDS]
        yield from (f"  {mark} {_remark(alike)}" for alike in shown)
        if rest := sum(map(len, kinds[len(shown) :])):
            yield f"  {mark} {rest} more"


def _by_kind(remarks: Sequence[Remark]) -> list[list[Remark]]:
    """The largest gains first, and then the commonest."""
    kinds: dict[str, list[Remark]] = {}
    for remark in sorted(remarks, key=lambda remark: -(remark.gain_seconds or 0)):
        kinds.setdefault(_PARTICULARS.sub("", remark.text), []).append(remark)
    return sorted(kinds.values(), key=lambda alike: (-(alike[0].gain_seconds or 0), -len(alike)))


def _remark(alike: Sequence[Remark]) -> str:
    first = alike[0]
    gain = first.gain_seconds
    effect = f" ({'saves' if gain > 0 else 'costs'} {seconds_text(abs(gain))} a run)" if gain else ""
    others = f", and {len(alike) - 1} more like it" if len(alike) > 1 else ""
    return f"%{first.instruction}: {first.text.rstrip('.')}{effect}{others}"


def _change(before: float, after: float) -> str:
    ratio = f" ({before / after:.2f}x)" if after else ""
    return f"{seconds_text(before)} -> {seconds_text(after)}{ratio}"
