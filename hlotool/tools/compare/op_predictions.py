"""The model's time for each op of a profile: from the whole module, or from the op's own text."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, partial
from typing import Any

from hlotool import hlo
from hlotool.costmodel.kernels.work import KERNEL_TARGET
from hlotool.costmodel.tensorcore import TensorCore
from hlotool.hlo import HloError, Instruction, Module, opcodes
from hlotool.inputs.events import Counts
from hlotool.inputs.measured import MeasuredOp, MeasuredProgram
from hlotool.machine.chip import Chip
from hlotool.machine.machine import resolve_machine
from hlotool.tools.analyze import estimate
from hlotool.tools.analyze.modelling import cost_model
from hlotool.tools.compare.bodiless import fusion_work, kernel_flops

_NAMES = re.compile(r"%[\w.\-]+|channel_id=\d+")
_LAYOUTS_AND_SPACES = re.compile(r"\{[^{}]*\}|/\*.*?\*/|\s")

_NO_BODY = "the profile doesn't hold the body; give the dump"
_NO_COUNTS = "a kernel with no body, FLOPs or bytes in the profile; give the dump"
_FROM_COUNTS = "A fusion whose body the profile lacks is timed from its shapes, FLOPs and bytes."
_KERNEL_FROM_COUNTS = (
    "A kernel whose body the profile lacks is timed as a bf16 matmul of its recorded FLOPs, or of its shapes."
)
_NOT_IN_MODULE = "not in the module"
_OTHER_SHAPE = "has another shape in the module"
_NOT_WHOLE = "the profile doesn't hold the whole instruction; give the dump"


@dataclass(frozen=True, slots=True)
class Prediction:
    seconds: float | None = None
    resource: str | None = None
    reason: str | None = None
    seconds_on: Callable[[Chip], float] | None = None
    """Its time with other constants. None if the prediction is too rough to fit them to."""


@dataclass(slots=True)
class Estimator:
    """Runs the estimates on one machine, and gathers what they assumed."""

    machine: dict[str, Any]
    chip: str | None = None
    assumptions: dict[str, None] = field(default_factory=dict)

    def run(self, module: Module, **options: Any) -> tuple[float, Callable[[str], Prediction]]:
        """The step time, and the prediction for an instruction's name."""
        result = estimate(module, as_is=True, **self.machine, **options)
        self.chip = result.chip
        self.assumptions |= dict.fromkeys(result.assumptions)
        model = cache(lambda: cost_model(module, **self.machine))
        model_on = lru_cache(maxsize=1)(lambda chip: model().on(chip))

        def seconds_on(instruction: Instruction, chip: Chip) -> float:
            return model_on(chip).op(instruction).seconds

        known = {
            op.name: Prediction(op.seconds, op.resource, None, partial(seconds_on, op.instruction))
            for op in result.ops
        }
        known |= {gap.name: Prediction(reason=gap.reason) for gap in result.unmodelled}
        # The estimate leaves out what it takes to be free.
        return result.step_seconds, lambda name: known.get(name, Prediction(0.0))


def from_module(
    module: Module, program: MeasuredProgram, estimator: Estimator
) -> tuple[float, Callable[[MeasuredOp], Prediction]]:
    shapes = {instruction.name: str(instruction.shape) for instruction in module.instructions()}
    if not any(op.name in shapes for op in program.ops):
        raise HloError(
            f"the module {module.name} has none of the ops of the profile's {program.name}",
            source=module.source,
            hint="Give the profiled run's compiled module: compiled.as_text(), or its dump folder.",
        )
    step_seconds, by_name = estimator.run(module)

    def predict(op: MeasuredOp) -> Prediction:
        if op.name not in shapes:
            return Prediction(reason=_NOT_IN_MODULE)
        # Names like fusion.3 recur in every program, so a wrong dump would otherwise go unnoticed.
        recorded = _LAYOUTS_AND_SPACES.sub("", op.text.partition(" = ")[2])
        if recorded and not recorded.startswith(_LAYOUTS_AND_SPACES.sub("", shapes[op.name])):
            return Prediction(reason=_OTHER_SHAPE)
        return by_name(op.name)

    return step_seconds, predict


def kind_of(op: MeasuredOp) -> object:
    """Layers repeat the same op under other names."""
    return _NAMES.sub("", op.text) or op.name, op.counts


def from_own_text(estimator: Estimator) -> Callable[[MeasuredOp], Prediction]:
    known: dict[object, Prediction] = {}

    def predict(op: MeasuredOp) -> Prediction:
        if (kind := kind_of(op)) not in known:
            known[kind] = _predict_alone(op, estimator)
        return known[kind]

    return predict


def _predict_alone(op: MeasuredOp, estimator: Estimator) -> Prediction:
    try:
        module = hlo.parse(op.text)
        module.is_scheduled = True
        instruction = module.entry.root
        if instruction.opcode in opcodes.REDUCES and instruction.operands:
            _add_reducer(instruction)
            estimator.assumptions["A reduction whose body the profile lacks is taken to add."] = None
        elif instruction.opcode == "fusion":
            return _predict_fusion(instruction, op.counts, estimator)
        elif any(instruction.attr(name) for name in instruction.callee_attributes):
            return Prediction(reason=_NO_BODY)
        hlo.verify(module)
    except HloError:
        return Prediction(reason=_NOT_WHOLE)
    if instruction.mentions(KERNEL_TARGET) and not instruction.attr("backend_config"):
        return _predict_kernel(instruction, op.counts, estimator)
    return estimator.run(module)[1](instruction.name)


def _predict_fusion(fusion: Instruction, counts: Counts, estimator: Estimator) -> Prediction:
    if not (work := fusion_work(fusion, counts)):
        return Prediction(reason=_NO_BODY)
    estimator.assumptions[_FROM_COUNTS] = None
    machine = resolve_machine(1, **estimator.machine)
    cost = TensorCore(machine).cost(work)

    def seconds_on(chip: Chip) -> float:
        return TensorCore(replace(machine, chip=chip)).cost(work).seconds

    # A fusion that counts no FLOPs only moves data about, at a cost that its counts don't show.
    return Prediction(cost.seconds, cost.resource, None, seconds_on if counts.flops else None)


def _predict_kernel(call: Instruction, counts: Counts, estimator: Estimator) -> Prediction:
    flops = counts.flops or kernel_flops(call)
    if not flops and not counts.bytes_accessed:
        return Prediction(reason=_NO_COUNTS)
    estimator.assumptions[_KERNEL_FROM_COUNTS] = None
    given = {"flops": flops} | ({"hbm_bytes": counts.bytes_accessed} if counts.bytes_accessed else {})
    predict = estimator.run(call.computation.module, custom_calls={call.name: given})[1]
    return replace(predict(call.name), seconds_on=None)


def _add_reducer(reduction: Instruction) -> None:
    reducer = reduction.computation.module.add_computation("add")
    builder = hlo.Builder(reducer)
    scalar = hlo.Shape(reduction.operands[0].shape.dtype)
    reducer.root = builder.op("add", builder.parameter(scalar), builder.parameter(scalar))
    reduction.attrs["to_apply"] = f"%{reducer.name}"
