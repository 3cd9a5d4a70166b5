"""Transfers that compute waits for."""

from __future__ import annotations

from collections.abc import Iterator

from hlotool.analysis.asynchronous import done_of
from hlotool.costmodel.cost import Transfer
from hlotool.costmodel.estimate import OpEstimate
from hlotool.hlo import Instruction
from hlotool.machine.flags import OVERLAP_BETWEEN_SLICES, asynchronous_flag
from hlotool.tools.findings.slicing import VIEWS
from hlotool.tools.findings.step import Flaw, Step
from hlotool.units import brief_bytes, brief_flops

_VERBS = {
    "all-gather": "gathers",
    "all-reduce": "reduces",
    "reduce-scatter": "reduces and scatters",
    "collective-permute": "sends",
}
_WHOLLY = 0.99
_MOSTLY = 0.75
_SMALL_BYTES = 1 << 15  # below this a collective takes no less time
_MOST_STEPS = 4

_BESIDE_A_MATMUL = {
    "all-gather": "Overlap it with the matmul that it feeds: hlotool opt --passes decompose-collectives, or "
    "--xla_tpu_all_gather_collective_matmul_mode=post_spmd_conservative.",
    "reduce-scatter": "Overlap it with the matmul that feeds it: hlotool opt --passes decompose-collectives, "
    "or --xla_tpu_reduce_scatter_collective_matmul_mode=post_spmd_conservative.",
}
_SPLIT_THE_BATCH = (
    "Give it independent work to hide behind: split the batch (hlotool opt --passes over-decompose), or "
    "move less, in a narrower type or over fewer devices."
)
_START_SOONER = (
    "Start it sooner or finish it later (hlotool opt --passes {}), or move less, in a narrower type."
)
_NETWORK_BOUND = (
    "The network is busy for longer than the step computes, so no schedule hides it all: use a larger "
    "batch a device, a narrower type, or shard over fewer devices."
)


def collectives(step: Step) -> Iterator[Flaw]:
    transfers = [
        (op, op.cost.transfer) for op in step.estimate.ops if op.cost.transfer and op.cost.transfer.is_network
    ]
    advisor = _Advisor(step, transfers)
    for op, transfer in transfers:
        if op.exposed_seconds and (gain := step.claim_each_run(op, op.exposed_seconds / op.runs)):
            matmul = advisor.matmul_beside(op, transfer)
            title = _title(op, transfer, matmul)
            yield Flaw(
                "exposed-collective", op.instruction, title, advisor.remedy(op, transfer, matmul), gain
            )


def _title(op: OpEstimate, transfer: Transfer, matmul: OpEstimate | None) -> str:
    share = op.exposed_seconds / (op.runs * transfer.seconds)
    between = " between slices" if transfer.resource == "dcn" else ""
    title = (
        f"{op.name} {_VERBS.get(transfer.kind, 'exchanges')} {brief_bytes(transfer.size_bytes)}{between}, "
        f"{'wholly' if share >= _WHOLLY else f'{share:.0%}'} exposed"
    )
    if matmul:
        order = "before" if transfer.kind == "all-gather" else "after"
        title += f", {order} the {brief_flops(matmul.cost.matmul_flops)} of {matmul.name}"
    return title


class _Advisor:
    def __init__(self, step: Step, transfers: list[tuple[OpEstimate, Transfer]]) -> None:
        self._machine = step.machine
        self._is_compiled = step.estimate.stage == "compiled"
        self._matmuls = {op.instruction: op for op in step.ops if op.cost.tiles}
        drivers = {(t.kind, t.driver) for op, t in transfers if op.cost.phase and t.driver != "blocking"}
        # One that is asynchronous shows that the flag for its kind is set already.
        self._allowed = {kind for kind, _ in drivers} | set(step.machine.switches.drivers)
        offloads = any(driver == "sparsecore" for _, driver in drivers)
        self._driver = "sparsecore" if offloads else step.machine.chip.default_driver
        computing = sum(op.runs * op.cost.core_seconds for op in step.estimate.ops)
        self._is_network_bound = step.estimate.exposed_collective_seconds > 2 * computing

    def matmul_beside(self, op: OpEstimate, transfer: Transfer) -> OpEstimate | None:
        """The matmul that an all-gather feeds, or that feeds a reduce-scatter."""
        if transfer.kind not in _BESIDE_A_MATMUL:
            return None
        forwards = transfer.kind == "all-gather"
        frontier = [(done_of(op.instruction) or op.instruction) if forwards else op.instruction]
        for _ in range(_MOST_STEPS):
            nearby: list[Instruction] = [n for i in frontier for n in (i.users if forwards else i.operands)]
            if found := [self._matmuls[n] for n in nearby if n in self._matmuls]:
                return max(found, key=lambda matmul: matmul.cost.matmul_flops)
            frontier = [n for n in nearby if n.opcode in VIEWS - {"tuple"} or n.opcode == "convert"]
        return None

    def remedy(self, op: OpEstimate, transfer: Transfer, matmul: OpEstimate | None) -> str:
        if transfer.resource == "dcn":
            return f"Only reduce gradients between slices, in bf16, and set {OVERLAP_BETWEEN_SLICES}."
        if self._machine.collectives == "blocking":
            return "Collectives were modelled as blocking: try another --collectives."
        if transfer.size_bytes < _SMALL_BYTES:
            unsure = "" if self._is_compiled else " The compiler may do so itself: check a compiled dump."
            return f"It is so small that its time is all latency: have fewer, or send several as one.{unsure}"
        flag = asynchronous_flag(transfer.kind, self._driver, self._machine.chip)
        if transfer.kind not in self._allowed and flag:
            ours = "--passes decompose-collectives" if matmul else "(over-decompose and schedule)"
            return f"Every {transfer.kind} here blocks. Set {flag}, or try hlotool opt {ours}."
        if matmul and op.exposed_seconds > _MOSTLY * op.runs * transfer.seconds:
            return _BESIDE_A_MATMUL[transfer.kind]
        if self._is_network_bound:
            return _NETWORK_BOUND
        if transfer.kind.endswith("all-to-all"):
            return _SPLIT_THE_BATCH
        return _START_SOONER.format("schedule" if self._is_compiled else "fusion,schedule")


def host_transfers(step: Step) -> Iterator[Flaw]:
    for op in step.ops:
        transfer = op.cost.transfer
        if transfer and transfer.resource == "pcie" and op.exposed_seconds:
            yield Flaw(
                "exposed-offload",
                op.instruction,
                f"Compute waits while {op.name} moves {brief_bytes(transfer.size_bytes)} to or from the host",
                "Offload fewer arrays: keep the rest in HBM, or recompute them.",
                step.claim_each_run(op, op.exposed_seconds / op.runs),
            )
