"""The child's side of planning a command: runs the script as `dump` does, once in each process.

A worker may first do the script's leading imports, so that its forks needn't.
"""

from __future__ import annotations

import ast
import functools
import importlib.util
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jax._src import xla_bridge

from hlotool.hlo.errors import HloError
from hlotool.xla.lowering import mesh_of
from hlotool.xla.planning.arguments import tokens_of
from hlotool.xla.planning.reads import watch_reads
from hlotool.xla.planning.source import Traced
from hlotool.xla.planning.tracing import REFUSALS, one_line, traced_step
from hlotool.xla.script.capture import Script
from hlotool.xla.script.disguise import disguise_devices
from hlotool.xla.script.runner import enter_script, prepare_stand_in, run_recorded
from hlotool.xla.target import Target

# A statement with none of these does no more than import and name things.
_ACTIONS = (ast.Call, ast.Attribute, ast.Subscript, ast.FunctionDef, ast.ClassDef, ast.While)
_KEY_BYTES = 1024  # a function that takes no more makes the weights from a random key


@functools.cache
def _prepared() -> Any:
    return *prepare_stand_in(), watch_reads()


def run(
    script: Script,
    args: Sequence[str],
    target: Target,
    module: str | None,
    seen: Sequence[str],
    written: Path,
) -> Traced:
    """`seen` names what an earlier candidate jitted. `written` lists the files that such runs have made."""
    recorder, guard, reads = _prepared()
    recorder.expected, guard.shared_files = list(seen), written
    disguise_devices(target)
    try:
        chosen, program = run_recorded(script, args, target, module, recorder, guard)
    except HloError as error:
        if isinstance(error.__cause__, REFUSALS):
            return Traced(dict(reads), refusal=one_line(error.__cause__) or error.message)
        raise
    tokens, counted = tokens_of(chosen.computation)
    if guard.ending and not tokens and chosen.rank[1] <= _KEY_BYTES:
        raise HloError(f"only {chosen.name} was jitted, which takes no data. {guard.ending}")
    mesh = mesh_of(chosen.computation)
    return traced_step(
        *(chosen.computation, program, reads, guard.notes, tokens),
        counted=counted,
        jitted=tuple(recording.name for recording in recorder.recordings),
        axis_names=tuple(map(str, mesh.axis_names)) if mesh else (),
    )


def import_ahead(script: Script, most: int | None) -> int | None:
    """Runs the script's leading imports, `most` at most. None if forks can go on from here as if afresh.

    Or else, how many came before the one that failed, read the arguments, or started JAX or a thread.
    """
    _prepared()
    sys.argv = arguments = _WatchedArguments()
    enter_script(script, [])
    threads = threading.active_count()

    def is_spoiled() -> bool:
        return (
            arguments.were_read or xla_bridge.backends_are_initialized() or threading.active_count() > threads
        )

    done = 0
    try:
        source, package = _source(script)
        for statement in ast.parse(source).body[:most]:
            if is_spoiled() or any(isinstance(node, _ACTIONS) for node in ast.walk(statement)):
                break
            exec(compile(ast.Module([statement], []), script.name, "exec"), {"__package__": package})
            done += not is_spoiled()
    except (Exception, SystemExit):
        return done
    return done if is_spoiled() else None


def _source(script: Script) -> tuple[str | bytes, str | None]:
    if script.text is not None:
        return script.text, None
    spec: Any = importlib.util.find_spec(script.name)
    if spec.submodule_search_locations is not None:
        spec = importlib.util.find_spec(f"{script.name}.__main__")
    return spec.loader.get_source(spec.name), spec.parent


class _WatchedArguments(list[str]):
    """`sys.argv`, which notes any look past the program's name."""

    were_read = False

    def __getitem__(self, index: Any) -> Any:
        self.were_read |= index != 0
        return super().__getitem__(index)

    def __iter__(self) -> Any:
        self.were_read = True
        return super().__iter__()

    def __contains__(self, word: object) -> bool:
        return word in list(iter(self))

    def __len__(self) -> int:
        self.were_read = True
        return super().__len__()
