"""A comparison of a profile with the model, as text or JSON."""

from __future__ import annotations

from hlotool.report.parts import (
    figure_column,
    label_column,
    render,
    titled_table,
)
from hlotool.report.text import printable
from hlotool.tools.compare.result import Calibration, ComparedOp, Comparison
from hlotool.units import seconds_text

_LONGEST_NAME = 40
_WIDE_ENOUGH = 200


def comparison_text(comparison: Comparison, *, top: int | None = None) -> str:
    """`top` limits the table to the costliest ops."""
    sections = [
        _summary(comparison),
        _table(comparison, top),
        _section(
            "No prediction", [f"{share:6.1%}  {why}" for why, share in comparison.uncovered_shares.items()]
        ),
        _calibration(comparison.calibration),
        _section("Notes", [*comparison.notes]),
        _section("Assumed", [*comparison.assumptions]),
    ]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in sections if lines) + "\n"


def _summary(comparison: Comparison) -> list[str]:
    runs = "1 run" if comparison.runs == 1 else f"{comparison.runs:,} runs"
    lines = [f"{comparison.program} on {comparison.chip or 'an unknown chip'}: medians of {runs}, per device"]
    if comparison.measured_step_seconds is not None:
        step = f"Step: measured {seconds_text(comparison.measured_step_seconds, 4)}"
        if comparison.predicted_step_seconds is not None:
            step += f", predicted {seconds_text(comparison.predicted_step_seconds, 4)}"
        lines.append(step)
    if (error := comparison.time_weighted_error) is None:
        lines.append("Ops: none could be predicted")
    else:
        lines.append(
            f"Ops: time-weighted error {error:.1%}, over {comparison.covered_share:.1%} of their time"
        )
    return lines


def _calibration(fitted: Calibration | None) -> list[str]:
    if fitted is None:
        return []
    lines = [f"{name}: {old:.3g} -> {new:.3g}" for name, (old, new) in fitted.constants.items()]
    lines = lines or ["Nothing was changed: no fit does better on the ops that it leaves out."]
    lines += [
        f"Error on ops left out: {fitted.error_before:.1%} before, {fitted.error_after:.1%} after.",
        f"Left as they were, since this profile doesn't show them to differ: {', '.join(fitted.not_shown)}.",
        "Give the file to --chip.",
    ]
    return _section(f"Fitted to {fitted.kinds_of_op} kinds of op", lines)


def _table(comparison: Comparison, top: int | None) -> list[str]:
    shown, whole = comparison.ops[:top], comparison.op_seconds or 1.0
    figures = map(figure_column, ("runs", "share", "measured", "predicted", "error"))
    table = titled_table(label_column("op"), *figures, label_column("on"))
    for op in shown:
        table.add_row(*map(printable, _row(op, whole)))
    lines = render([table], width=_WIDE_ENOUGH).splitlines()
    if rest := len(comparison.ops) - len(shown):
        lines.append(f"and {rest:,} more; --top 0 lists all")
    return lines


def _row(op: ComparedOp, whole_seconds: float) -> tuple[str, ...]:
    return (
        op.name if len(op.name) <= _LONGEST_NAME else f"...{op.name[3 - _LONGEST_NAME :]}",
        f"{op.runs:,}",
        f"{op.total_seconds / whole_seconds:.1%}",
        seconds_text(op.measured_seconds, 4),
        "-" if op.predicted_seconds is None else seconds_text(op.predicted_seconds, 4),
        "-" if op.error is None else f"{op.error:+.0%}",
        op.resource or "",
    )


def _section(title: str, lines: list[str]) -> list[str]:
    return [f"{title}:", *(f"  {line}" for line in lines)] if lines else []
