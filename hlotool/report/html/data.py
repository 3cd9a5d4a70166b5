"""What the page's scripts read. scripts/data.js unpacks it.

Instructions are known by their index in `nodes`, and repeated text by its index in `texts`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from hlotool import __version__
from hlotool.costmodel.estimate import Estimate
from hlotool.hlo import Instruction, opcodes
from hlotool.hlo.sources import op_name
from hlotool.report.text import LANE_TITLES, RESOURCE_TITLES, printable
from hlotool.tools.analyze.breakdowns import totals
from hlotool.tools.analyze.breakdowns.blocks import kernel_blocks
from hlotool.tools.analyze.breakdowns.drawing import Sheet, sheets
from hlotool.tools.analyze.breakdowns.roofline import roofline
from hlotool.tools.findings import Finding

_LONGEST_TEXT = 400
_BUFFER_KINDS = ("argument", "output", "constant", "temporary")
_Json = dict[str, Any]


def page_data(estimate: Estimate, findings: Sequence[Finding]) -> _Json:
    page = _Page(estimate)
    ops = totals.placed_ops(estimate)
    return {
        "summary": _summary(estimate),
        "places": RESOURCE_TITLES,
        "laneTitles": LANE_TITLES,
        "findings": [page.finding(finding) for finding in findings],
        "ops": [page.op(placed) for placed in ops],
        "sheets": page.sheets(),
        "phases": [page.total(total) for total in totals.by_phase(ops)],
        "layers": [page.total(total) for total in totals.by_layer(ops)],
        "sources": [page.total(total) for total in totals.by_source(ops)],
        "roofline": page.roofline(),
        "memory": page.memory(),
        "kernels": page.kernels(),
        "nodes": page.nodes(),
        "texts": [printable(_shortened(text)) for text in page.texts],
    }


def _summary(estimate: Estimate) -> _Json:
    machine = estimate.machine
    return {
        "version": __version__,
        "module": printable(_shortened(estimate.module.name)),
        "machine": printable(str(machine)),
        "chipIsAssumed": machine.chip_is_assumed,
        "devices": estimate.devices,
        "stage": estimate.stage,
        "collectives": machine.collectives,
        "vmemLimit": machine.vmem_limit,
        "seconds": estimate.step_seconds,
        "range": estimate.step_seconds_range,
        "utilisation": estimate.utilisation,
        "matmulFlops": estimate.matmul_flops,
        "exposedSeconds": estimate.exposed_collective_seconds,
        "hbmBytes": estimate.hbm_bytes,
        "peakBytes": estimate.peak_hbm_bytes,
        "capacity": machine.usable_hbm_bytes,
        "fits": estimate.fits_hbm,
        "breakdown": list(estimate.breakdown.items()),
        "assumptions": [printable(text) for text in estimate.assumptions],
        "unmodelled": [[printable(item.name), printable(item.reason)] for item in estimate.unmodelled],
    }


class _Page:
    def __init__(self, estimate: Estimate) -> None:
        self._estimate = estimate
        scheduled = (i for c in estimate.module.control_computations() for i in c.instructions)
        self._nodes = {instruction: index for index, instruction in enumerate(scheduled)}
        self._named = {instruction.name: index for instruction, index in self._nodes.items()}
        self.texts: dict[str, int] = {}

    def _text(self, text: str) -> int:
        return self.texts.setdefault(text, len(self.texts))

    def nodes(self) -> list[list[object]]:
        return [
            [
                printable(_shortened(node.name)),
                self._text(node.opcode),
                self._text(str(node.shape)),
                [self._nodes[operand] for operand in dict.fromkeys(node.operands)],
            ]
            for node in self._nodes
        ]

    def op(self, placed: totals.PlacedOp) -> list[object]:
        op, cost = placed.op, placed.op.cost
        times = (op.seconds, op.step_seconds, op.exposed_seconds)
        units = (cost.mxu_seconds, cost.vpu_seconds, cost.hbm_seconds)
        transfer = cost.transfer
        return [
            self._nodes[op.instruction],
            op.runs,
            op.resource,
            placed.scope.phase,
            self._text(totals.source_text(op) or ""),
            self._text(op_name(op.instruction)),
            self._text(_contents(op.instruction)),
            *map(_short, (*times, *units, cost.matmul_flops, cost.vector_flops, cost.hbm_bytes)),
            cost.tiles and asdict(cost.tiles),
            transfer and [transfer.kind, transfer.driver, transfer.group_size, round(transfer.size_bytes)],
        ]

    def kernels(self) -> list[list[object]]:
        found = kernel_blocks(self._estimate)
        return [[self._nodes[call], asdict(found[call])] for call in found if call in self._nodes]

    def finding(self, finding: Finding) -> _Json:
        return {
            "title": printable(finding.title),
            "remedy": printable(finding.remedy),
            "source": printable(str(finding.source or "")),
            "seconds": finding.gain_seconds,
            "bytes": finding.gain_bytes,
            "nodes": [self._named[name] for name in finding.instruction_names if name in self._named],
        }

    def total(self, total: totals.Total) -> _Json:
        runs, each = total.repetition
        return {
            "label": printable(_shortened(total.label)),
            "seconds": _short(total.seconds),
            "phases": {phase: _short(seconds) for phase, seconds in total.phase_seconds.items() if seconds},
            "runs": runs,
            "each": _short(each),
            "nodes": [] if total.children else [self._nodes[placed.op.instruction] for placed in total.ops],
            "children": [self.total(child) for child in total.children],
        }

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
                    "label": printable(_shortened(nest.label)),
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

    def memory(self) -> _Json:
        memory = self._estimate.memory
        return {
            "peakNode": self._nodes.get(memory.peak_instruction),
            "kinds": [[kind, memory.bytes_of(kind)] for kind in _BUFFER_KINDS],
            "buffers": [
                [
                    self._nodes.get(buffer.instruction),
                    self._text(buffer.instruction.name),
                    self._text(op_name(buffer.instruction)),
                    self._text(buffer.shape.bare),
                    buffer.kind,
                    buffer.bytes,
                    buffer.bytes - buffer.unpadded_bytes,
                ]
                for buffer in memory.buffers
            ],
        }


def _contents(instruction: Instruction) -> str:
    """What a fusion or an asynchronous op holds, such as "convolution, 2 add"."""
    if instruction.opcode not in ("fusion", "async-start"):
        return instruction.string("custom_call_target")
    inner = (i.opcode for c in instruction.computation.module.callees_first(instruction.callees) for i in c)
    counts = Counter(opcode for opcode in inner if opcode not in opcodes.FREE)
    return ", ".join(f"{count} {opcode}" if count > 1 else opcode for opcode, count in counts.items())


def _short(value: float) -> float:
    return float(f"{value:.7g}")


def _shortened(text: str) -> str:
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]}...{text[-half:]}"
