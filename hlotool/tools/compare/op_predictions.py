"""The model's time for each op of a profile: from the whole module, or from the op's own text."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from hlotool import hlo
from hlotool.hlo import HloError, Module, opcodes
from hlotool.inputs.measured import MeasuredOp, MeasuredProgram
from hlotool.tools.analyze import estimate

_NAMES = re.compile(r"%[\w.\-]+|channel_id=\d+")
_LAYOUTS_AND_SPACES = re.compile(r"\{[^{}]*\}|/\*.*?\*/|\s")

_NO_BODY = "the profile doesn't hold the body; give the dump"
_NOT_IN_MODULE = "not in the module"
_OTHER_SHAPE = "has another shape in the module"
_NOT_WHOLE = "the profile doesn't hold the whole instruction; give the dump"


@dataclass(frozen=True, slots=True)
class Prediction:
    seconds: float | None = None
    resource: str | None = None
    reason: str | None = None


@dataclass(slots=True)
class Estimator:
    """Runs the estimates on one machine, and gathers what they assumed."""

    machine: dict[str, Any]
    chip: str | None = None
    assumptions: dict[str, None] = field(default_factory=dict)

    def run(self, module: Module) -> tuple[float, Callable[[str], Prediction]]:
        """The step time, and the prediction for an instruction's name."""
        result = estimate(module, as_is=True, **self.machine)
        self.chip = result.chip
        self.assumptions |= dict.fromkeys(result.assumptions)
        known = {op.name: Prediction(op.seconds, op.resource) for op in result.ops}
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


def from_own_text(estimator: Estimator) -> Callable[[MeasuredOp], Prediction]:
    known: dict[str, Prediction] = {}

    def predict(op: MeasuredOp) -> Prediction:
        # Layers repeat the same op under other names.
        key = _NAMES.sub("", op.text)
        if key not in known:
            known[key] = _predict_alone(op, estimator)
        return known[key]

    return predict


def _predict_alone(op: MeasuredOp, estimator: Estimator) -> Prediction:
    try:
        module = hlo.parse(op.text)
        instruction = module.entry.root
        if instruction.opcode in opcodes.REDUCES and instruction.operands:
            _add_reducer(instruction)
            estimator.assumptions["A reduction whose body the profile lacks is taken to add."] = None
        elif _lacks_body(instruction):
            return Prediction(reason=_NO_BODY)
        module.is_scheduled = True
        hlo.verify(module)
    except HloError:
        return Prediction(reason=_NOT_WHOLE)
    return estimator.run(module)[1](instruction.name)


def _lacks_body(instruction: hlo.Instruction) -> bool:
    is_kernel = instruction.mentions("tpu_custom_call") and not instruction.attr("backend_config")
    return is_kernel or any(instruction.attr(name) for name in instruction.callee_attributes)


def _add_reducer(reduction: hlo.Instruction) -> None:
    reducer = reduction.computation.module.add_computation("add")
    builder = hlo.Builder(reducer)
    scalar = hlo.Shape(reduction.operands[0].shape.dtype)
    reducer.root = builder.op("add", builder.parameter(scalar), builder.parameter(scalar))
    reduction.attrs["to_apply"] = f"%{reducer.name}"
