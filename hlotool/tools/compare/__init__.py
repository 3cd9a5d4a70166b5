"""Sets the times that a real profile measured beside the model's, op by op."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Unpack

from hlotool.hlo import HloError, Module, opcodes
from hlotool.inputs.choice import Option, choose, listing
from hlotool.inputs.events import Profile
from hlotool.inputs.loading import load, module_of
from hlotool.inputs.measured import MeasuredOp, MeasuredProgram, measure
from hlotool.inputs.profiles import read_profile
from hlotool.inputs.protos import modules_in_proto
from hlotool.machine.chip import load_chip, save_chip
from hlotool.machine.options import MachineOptions, takes
from hlotool.tools.compare.calibration import calibrate
from hlotool.tools.compare.op_predictions import Estimator, Prediction, from_module, from_own_text
from hlotool.tools.compare.result import ComparedOp, Comparison

_WAITS = "asynchronous: the profile times the wait, not the transfer"


@takes(MachineOptions)
def compare(
    profile: str | os.PathLike[str],
    dump: Module | str | os.PathLike[str] | None = None,
    *,
    module: str | int | None = None,
    fit: str | os.PathLike[str] | None = None,
    **options: Unpack[MachineOptions],
) -> Comparison:
    """Compare a profile (.xplane.pb, .trace.json.gz or their folder) with the model.

    `dump` is the compiled module, or its path, where the profile doesn't hold it. `module` chooses
    among the profile's programs; the default is the dump's, else the one that took longest. `fit` is
    where to write a chip file with the constants that the profile shows.
    """
    if options.get("collectives") not in (None, "as-compiled"):
        raise HloError("a profile is compared with the program as it ran", hint="Leave out --collectives.")
    recorded = read_profile(profile)
    choice = None if module is None else str(module)
    given = dump if dump is None or isinstance(dump, Module) else _load_dump(dump, recorded, choice)
    named = options.get("chip") or recorded.chip or (given.hints.get("chip") if given else None)
    chip = load_chip(named) if named else None
    megacore = bool(chip and chip.megacore) if recorded.megacore is None else recorded.megacore
    programs = measure(recorded, megacore=megacore)
    if choice is None and given and any(program.name == given.name for program in programs):
        choice = given.name
    program, notes = _choose_program(programs, choice, recorded)
    if chip is None and fit is not None:
        raise HloError("the profile doesn't name its chip, so there is none to fit", hint="Give --chip.")
    if chip is None:
        notes.append("The profile doesn't name its chip: give it with --chip.")

    estimator = Estimator({**options, "chip": chip}, chip.name if chip else None)
    if compiled := given or _embedded_module(recorded, program):
        step_seconds, predict = from_module(compiled, program, estimator)
    else:
        step_seconds, predict = None, from_own_text(estimator)
        notes.append("The profile holds no module, so each op was timed alone, from its own text.")
    predicted = [(op, Prediction(reason=_WAITS) if _waits(op) else predict(op)) for op in program.ops]
    ops, calibration = [_compared(*pair) for pair in predicted], None
    if chip and fit is not None:
        calibration = calibrate(chip, predicted, has_bodies=compiled is not None)
        source = f"fitted to {calibration.kinds_of_op} kinds of op in a profile of {program.name}"
        save_chip(calibration.chip, Path(fit), dict.fromkeys(calibration.constants, source))
    return Comparison(
        program=program.name,
        chip=estimator.chip,
        runs=program.runs,
        measured_step_seconds=program.seconds,
        predicted_step_seconds=step_seconds,
        ops=tuple(sorted(ops, key=lambda op: -op.total_seconds)),
        notes=tuple(notes),
        assumptions=tuple(estimator.assumptions),
        calibration=calibration,
    )


def _load_dump(path: str | os.PathLike[str], profile: Profile, choice: str | None) -> Module:
    if path != "-" and os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a path that is too long)
        # A dump folder holds every program, and its largest may not be the one that took longest.
        program, _ = _choose_program(measure(profile, megacore=False), choice, profile)
        with contextlib.suppress(HloError):
            return load(path, module=program.name)
    return load(path)


def _choose_program(
    programs: list[MeasuredProgram], choice: str | None, profile: Profile
) -> tuple[MeasuredProgram, list[str]]:
    """The program, and the notes on how it was found."""
    if not programs:
        hint = "Record it again, with the profiler's default options."
        raise HloError("this profile has only loops and calls", source=profile.source, hint=hint)
    options = [
        Option(program.name, round(program.runs * program.op_seconds * 1e12), number=number)
        for number, program in enumerate(programs, 1)
    ]
    chosen = choose(options, choice, profile.source)
    notes = list(profile.notes)
    if len(programs) > 1:
        notes.append(
            f"Took program {chosen.label}; --module chooses another. By time: {listing(options, 4)}."
        )
    return programs[chosen.number - 1], notes


def _embedded_module(profile: Profile, program: MeasuredProgram) -> Module | None:
    proto = profile.hlo_protos.get(program.label)
    return module_of(modules_in_proto(proto, profile.source)[0].read()) if proto else None


def _waits(op: MeasuredOp) -> bool:
    """The ends of a collective that is fused with compute are fusions, known only by their names."""
    words = op.opcode, op.name.partition(".")[0]
    tests = opcodes.is_async_start, opcodes.is_async_update, opcodes.is_async_done
    return any(test(word) for test in tests for word in words)


def _compared(op: MeasuredOp, prediction: Prediction) -> ComparedOp:
    return ComparedOp(
        op.name, op.opcode, op.runs, op.seconds, prediction.seconds, prediction.resource, prediction.reason
    )
