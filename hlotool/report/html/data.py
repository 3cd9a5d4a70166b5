"""What the scripts of an estimate's page read. scripts/step/data.js unpacks it.

Instructions are known by their index in `nodes`, and what repeats by that in `texts`, `stacks` or `lines`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hlotool import __version__
from hlotool.analysis.collectives import collectives_in
from hlotool.costmodel.estimate import Estimate
from hlotool.hlo import Instruction, opcodes
from hlotool.hlo.sources import SourceLocation, call_stack, op_name
from hlotool.report.text import LANE_TITLES, PHASE_TITLES, RESOURCE_TITLES, run_text
from hlotool.tools.analyze.breakdowns import totals
from hlotool.tools.analyze.breakdowns.blocks import kernel_blocks
from hlotool.tools.analyze.breakdowns.buffers import PlacedBuffer, placed_buffers
from hlotool.tools.analyze.breakdowns.drawing import Sheet, sheets
from hlotool.tools.analyze.breakdowns.lines import Line, by_line, read_sources
from hlotool.tools.analyze.breakdowns.model_parts import UNNAMED, by_part
from hlotool.tools.analyze.breakdowns.roofline import roofline
from hlotool.tools.diff.identity import families
from hlotool.tools.findings import Finding

_LONGEST_TEXT = 400
_BUFFER_KINDS = ("argument", "output", "constant", "temporary")
_Json = dict[str, Any]


def page_data(estimate: Estimate, findings: Sequence[Finding], source_folders: Sequence[Path]) -> _Json:
    scopes = estimate.scopes
    ops, buffers = totals.placed_ops(estimate), placed_buffers(estimate, scopes.origins)
    lines = by_line(ops, (placed for alike in buffers for placed in alike))
    page, kinds = _Page(estimate, list(lines)), families(ops)
    files = read_sources(lines, source_folders)
    return {
        "summary": summary(estimate),
        "places": RESOURCE_TITLES,
        "laneTitles": LANE_TITLES,
        "phaseTitles": PHASE_TITLES,
        "findings": [page.finding(finding) for finding in findings],
        "ops": [[page.op(placed, kinds[placed]) for placed in row.ops] for row in totals.repeated_ops(ops)],
        "sheets": page.sheets(),
        "phases": [page.total(total) for total in totals.by_phase(ops)],
        "parts": [page.total(total) for total in by_part(ops, scopes.origins)],
        "unnamedPart": UNNAMED,
        "kinds": [page.total(total) for total in totals.grouped(ops, kinds.__getitem__)],
        "layers": [page.total(total) for total in totals.by_layer(ops)],
        "roofline": page.roofline(),
        "memory": page.memory(buffers),
        "kernels": page.kernels(),
        "nodes": page.nodes(),
        "lines": [page.line(*place, lines.get(place, Line())) for place in page.lines],
        "files": {_shortened(file): [row.expandtabs() for row in text] for file, text in files.items()},
        "stacks": list(page.stacks),
        "texts": list(map(_shortened, page.texts)),
    }


def summary(estimate: Estimate) -> _Json:
    machine = estimate.machine
    return {
        "version": __version__,
        "module": _shortened(estimate.module.name),
        "machine": str(machine),
        "chipIsAssumed": machine.chip_is_assumed,
        "devices": estimate.devices,
        "stage": estimate.stage,
        "collectives": machine.collectives,
        "vmemLimit": machine.vmem_limit,
        "seconds": estimate.step_seconds,
        "range": estimate.step_seconds_range,
        "utilisation": estimate.utilisation,
        "matmulFlops": estimate.matmul_flops,
        "mfu": estimate.mfu,
        "modelFlops": estimate.model_flops,
        "tokens": estimate.tokens,
        "tokensFrom": _shortened(estimate.tokens_from),
        "chipTokensPerSecond": estimate.tokens_per_second_per_chip,
        "dollarsPerMillion": estimate.dollars_per_million_tokens,
        "run": run_text(estimate),
        "exposedSeconds": estimate.exposed_collective_seconds,
        "hbmBytes": estimate.hbm_bytes,
        "peakBytes": estimate.peak_hbm_bytes,
        "capacity": machine.usable_hbm_bytes,
        "peakRange": estimate.peak_hbm_bytes_range,
        "fit": estimate.fit,
        "breakdown": list(estimate.breakdown.items()),
        "assumptions": estimate.assumptions,
        "unmodelled": [[item.name, item.reason] for item in estimate.unmodelled],
    }


class _Page:
    def __init__(self, estimate: Estimate, lines: list[tuple[str, int]]) -> None:
        self._estimate, self._origins = estimate, estimate.scopes.origins
        scheduled = (i for c in estimate.module.control_computations() for i in c.instructions)
        self._nodes = {instruction: index for index, instruction in enumerate(scheduled)}
        self._named = {instruction.name: index for instruction, index in self._nodes.items()}
        self.texts: dict[str, int] = {}
        self.lines = {place: index for index, place in enumerate(lines)}
        self.stacks: dict[tuple[int, ...], int] = {(): 0}
        self._pointed_at: set[str] = set()

    def _text(self, text: str) -> int:
        return self.texts.setdefault(text, len(self.texts))

    def _line(self, source: SourceLocation) -> int:
        return self.lines.setdefault((source.file, source.line), len(self.lines))

    def _stack(self, instruction: Instruction) -> int:
        return self.stacks.setdefault(tuple(map(self._line, call_stack(instruction))), len(self.stacks))

    def nodes(self) -> list[list[object]]:
        return [
            [
                _shortened(node.name),
                self._text(node.opcode),
                self._text(str(node.shape)),
                [self._nodes[operand] for operand in dict.fromkeys(node.operands)],
                self._stack(self._origins.described(node)) if self._is_sought(node) else 0,
            ]
            for node in self._nodes
        ]

    def _is_sought(self, node: Instruction) -> bool:
        """An op brings its own source, and most other instructions only pass values along."""
        return node.name in self._pointed_at or node.opcode in opcodes.CONTROL_FLOW

    def op(self, placed: totals.PlacedOp, kind: str) -> list[object]:
        op, cost = placed.op, placed.op.cost
        times = (op.seconds, op.step_seconds, op.exposed_seconds)
        units = (cost.mxu_seconds, cost.vpu_seconds, cost.hbm_seconds)
        words = (op.resource, placed.scope.phase, kind, placed.scope.brief, op_name(placed.described))
        transfer = cost.transfer
        return [
            self._nodes[op.instruction],
            op.runs,
            self._stack(placed.described),
            int(placed.described is not op.instruction),
            *map(self._text, (*words, _contents(op.instruction))),
            *map(_short, (*times, *units, cost.matmul_flops, cost.vector_flops, cost.hbm_bytes)),
            asdict(cost.tiles) if cost.tiles else 0,
            [transfer.kind, transfer.driver, transfer.group_size, round(transfer.size_bytes)]
            if transfer
            else 0,
        ]

    def kernels(self) -> list[list[object]]:
        found = kernel_blocks(self._estimate)
        return [[self._nodes[call], asdict(found[call])] for call in found if call in self._nodes]

    def finding(self, finding: Finding) -> _Json:
        self._pointed_at.update(finding.instruction_names)
        return finding.to_dict() | {
            "line": finding.source and self._line(finding.source),
            "nodes": [self._named[name] for name in finding.instruction_names if name in self._named],
        }

    def total(self, total: totals.Total) -> _Json:
        runs, each = total.repetition
        return {
            "label": _shortened(total.label),
            "seconds": _short(total.seconds),
            "phases": _phases(total),
            "runs": runs,
            "each": _short(each),
            "nodes": [] if total.children else [self._nodes[placed.op.instruction] for placed in total.ops],
            "children": [self.total(child) for child in total.children],
        }

    def line(self, file: str, number: int, line: Line) -> list[object]:
        seconds = (_short(line.own.seconds), _short(line.with_calls.seconds))
        return [self._text(file), number, line.function, *seconds, _phases(line.with_calls), line.peak_bytes]

    def sheets(self) -> list[_Json]:
        numbers = {sheet: index for index, sheet in enumerate(sheets(self._estimate))}
        return [self._sheet(sheet, numbers) for sheet in numbers]

    def _sheet(self, sheet: Sheet, numbers: dict[Sheet, int]) -> _Json:
        return {
            "seconds": sheet.seconds,
            "rows": sheet.rows,
            "busy": [[*key, _short(seconds)] for key, seconds in sheet.busy.items()],
            "hbm": sheet.hbm,
            "peak": sheet.peak_bytes,
            "bars": [
                [self._nodes[s.instruction], s.lane, bar.row, bar.resource, s.start, _short(s.seconds)]
                for bar in sheet.bars
                for s in [bar.span]
            ],
            "nests": [
                {
                    "node": self._nodes[nest.span.instruction],
                    "label": _shortened(nest.label),
                    "start": nest.span.start,
                    "seconds": nest.span.seconds,
                    "trips": nest.span.repeats,
                    "body": numbers[nest.body],
                    "firstRows": nest.first_rows,
                }
                for nest in sheet.nests
            ],
        }

    def roofline(self) -> _Json:
        found = roofline(self._estimate)
        return {
            "bandwidth": found.hbm_bytes_per_second,
            "ceilings": list(found.ceilings.items()),
            "points": [
                {
                    "intensity": point.flops_per_byte,
                    "rate": point.flops_per_second,
                    "seconds": _short(point.step_seconds),
                    "nodes": [self._nodes[op.instruction] for op in point.ops],
                }
                for point in found.points
            ],
        }

    def memory(self, buffers: list[list[PlacedBuffer]]) -> _Json:
        memory = self._estimate.memory
        return {
            "peakNode": self._nodes.get(memory.peak_instruction),
            "kinds": [[kind, memory.bytes_of(kind)] for kind in _BUFFER_KINDS],
            "buffers": [list(map(self._buffer, alike)) for alike in buffers],
        }

    def _buffer(self, placed: PlacedBuffer) -> list[object]:
        buffer = placed.buffer
        is_derived = placed.argument and buffer.kind != "argument"
        name = f"from {placed.name}" if is_derived else placed.name or buffer.instruction.name
        return [
            self._nodes.get(buffer.instruction),
            self._stack(placed.maker),
            *map(self._text, (name, buffer.shape.bare, buffer.kind)),
            buffer.bytes,
            buffer.bytes - buffer.unpadded_bytes,
        ]


def _phases(total: totals.Total) -> dict[str, float]:
    return {phase: _short(seconds) for phase, seconds in total.phase_seconds.items() if seconds}


def _contents(instruction: Instruction) -> str:
    """What a fusion or an asynchronous op holds, such as "convolution, 2 add"."""
    if instruction.opcode not in ("fusion", "async-start"):
        return instruction.string("custom_call_target")
    kinds = {collective.instruction: collective.kind for collective in collectives_in(instruction)}
    inner = (
        kinds.get(i, i.opcode)
        for c in instruction.computation.module.callees_first(instruction.callees)
        for i in c
    )
    counts = Counter(opcode for opcode in inner if opcode not in opcodes.FREE)
    return ", ".join(f"{count} {opcode}" if count > 1 else opcode for opcode, count in counts.items())


def _short(value: float) -> float:
    return float(f"{value:.7g}") or 0


def _shortened(text: str) -> str:
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]}...{text[-half:]}"
