"""The child's side of a capture: runs the script as `python SCRIPT` would, and picks one computation."""

from __future__ import annotations

import dataclasses
import os
import runpy
import sys
import threading
import traceback
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import jax
from jax._src import source_info_util

from hlotool.hlo.errors import HloError
from hlotool.xla.jit import function as rewriting
from hlotool.xla.lowering import program_of
from hlotool.xla.program import Program
from hlotool.xla.script.callbacks import make_opaque
from hlotool.xla.script.capture import Capture, Script
from hlotool.xla.script.checkpoints import skip_saves
from hlotool.xla.script.disguise import disguise_devices, disguise_settings
from hlotool.xla.script.placeholder import Placeholder
from hlotool.xla.script.recorder import Recorder, Recording, StopScript
from hlotool.xla.script.topologies import OtherSlice, Topologies
from hlotool.xla.target import Target

# Audit events that destroy a file, and which of their arguments names it.
_DESTROYERS = {"os.remove": 0, "os.rename": 1, "os.truncate": 0, "shutil.rmtree": 0}
_LISTED = 20


def run_script(
    script: Script, arguments: list[str], target: Target, choice: str | None, may_restart: bool
) -> Capture | Target:
    recorder, guard = prepare_stand_in()
    guard.topologies.may_restart = may_restart
    disguise_devices(target)
    try:
        _, program = run_recorded(script, arguments, target, choice, recorder, guard)
    except OtherSlice as other:
        asked: Target = other.args[0]
        return asked
    return Capture(program, tuple(guard.notes))


def run_recorded(
    script: Script,
    arguments: Sequence[str],
    target: Target,
    choice: str | None,
    recorder: Recorder,
    guard: ScriptGuard,
) -> tuple[Recording, Program]:
    guard.topologies.target = target
    try:
        run_as_module("__main__", script, arguments)
    except OtherSlice:
        raise
    except StopScript as stop:
        guard.end(f"Stopped the script: {stop}.")
    except SystemExit as exit_:
        if exit_.code:
            _explain_failure(exit_, script, guard, target)
    except Exception as error:
        _explain_failure(error, script, guard, target)
    finally:
        guard.active = False
    chosen = _choose(recorder.recordings, choice, script, guard)
    program = program_of(chosen.computation, keep_device_order=True)
    program = dataclasses.replace(
        program, compiler_options=program.compiler_options | chosen.compiler_options, values=chosen.values
    )
    return chosen, program


def prepare_stand_in() -> tuple[Recorder, ScriptGuard]:
    """From here on, JAX in this process computes nothing large. `disguise_devices` must follow."""
    source_info_util.register_exclusion("<string>")  # the line that started this process
    disguise_settings()
    recorder = Recorder()
    recorder.install()
    return recorder, ScriptGuard(recorder.recordings)


def enter_script(script: Script, arguments: Sequence[str]) -> None:
    sys.argv[:] = [script.name, *arguments]
    sys.path.insert(0, str(Path.cwd() if script.text is None else Path(script.name).resolve().parent))


def run_as_module(name: str, script: Script, arguments: Sequence[str]) -> dict[str, Any]:
    """Returns the script's globals."""
    path = Path(script.name).absolute()
    enter_script(script, arguments)
    exit_at_once, main = os._exit, (os.getpid(), threading.get_ident())

    def exit_script(status: int) -> NoReturn:
        """Scripts call os._exit to get past their loaders' threads. Those, and forks, need the real one."""
        if (os.getpid(), threading.get_ident()) == main:
            sys.exit(status)
        exit_at_once(status)

    os._exit = exit_script
    try:
        if script.text is None:
            return runpy.run_module(script.name, run_name=name, alter_sys=True)
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = str(path)
        exec(compile(script.text, path, "exec", dont_inherit=True), vars(module))
        return vars(module)
    finally:
        os._exit = exit_at_once


class ScriptGuard:
    """Notes where the run differs from a real one, and keeps made-up results out of the user's files."""

    def __init__(self, recordings: list[Recording]) -> None:
        self.active = True
        self.notes: list[str] = []
        self.ending = ""  # why the script didn't reach its end
        self.shared_files: Path | None = None  # lists what other runs of one search made: none of it is real
        self.topologies = Topologies(self.note)
        self._recordings = recordings
        self._read_after = 0  # how many recordings there were when a placeholder was last read
        self._new_files: list[str] = []
        Placeholder.on_read = self._on_read
        Placeholder.on_closure = self._on_closure
        jax.debug.print = jax.debug.callback = self._skip_callback
        make_opaque(lambda: self.note("Callbacks into Python are custom calls named python_callback here."))
        vars(rewriting)["RewrittenFunction"] = self._skip_passes
        skip_saves(lambda: self.note("Left out Orbax's saves, since the script's arrays aren't real."))
        sys.addaudithook(self._audit)

    @property
    def read_latest_results(self) -> bool:
        return 0 < self._read_after == len(self._recordings)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def end(self, text: str) -> None:
        self.ending = text
        self.note(text)

    def _on_read(self, value: Placeholder) -> None:
        # One that is gone again, such as tempfile's trial of its folder, can hold no results.
        if value.size > 1 and (file := next(filter(os.path.lexists, reversed(self._new_files)), None)):
            raise StopScript(f"it may have been saving results to {file}, and they aren't real")
        self._read_after = len(self._recordings)
        self.note("The script read arrays that were never computed, and saw zeros.")

    def _on_closure(self, value: Placeholder) -> None:
        self.note(
            "A jitted function closes over a large array, which was never computed: the dump has zeros "
            "behind an opt-barrier in its place. Pass it as an argument to avoid that."
        )

    def _skip_callback(self, *args: Any, **kwargs: Any) -> None:
        self.note("Left out jax.debug.print and jax.debug.callback.")

    def _skip_passes(self, function: Any, rewrite: Any, notices: Any, options: dict[str, Any]) -> Any:
        self.note("Took hlotool.jit for jax.jit: `hlotool opt` shows what its passes gain.")
        return rewriting.jitted(function, options)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if not (self.active and self._recordings):
            return
        if event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR) and not args[2] & os.O_APPEND:
            name = args[0]
        elif event in _DESTROYERS:
            name = args[_DESTROYERS[event]]
        else:
            return
        if isinstance(name, int) or (path := os.fsdecode(name)) in self._new_files:
            return
        if (sys.pycache_prefix or "__pycache__") in path:
            return
        entry = b"\0" + os.fsencode(Path(path).absolute()) + b"\0"
        is_there = Path(path).is_file() or Path(path).is_dir()
        if is_there and not (self.shared_files and entry in self.shared_files.read_bytes()):
            raise StopScript(f"it was about to replace {path}, and its results aren't real")
        if is_there or not Path(path).exists():
            self._new_files.append(path)
            if self.shared_files and event == "open":
                with self.shared_files.open("ab") as shared:
                    shared.write(entry)


def _explain_failure(error: BaseException, script: Script, guard: ScriptGuard, target: Target) -> None:
    """A script that trips over the zeros that it was given has still shown us its program."""
    frames = traceback.walk_tb(error.__traceback__)
    own = [line for frame, line in frames if frame.f_globals.get("__name__") == "__main__"]
    line = own[-1] if own else getattr(error, "lineno", None)
    if script.text is None and isinstance(error, ImportError) and not own:
        raise HloError(
            f"can't run {script}: {error}",
            hint="Install hlotool beside the module, or run it in the folder that has the module.",
        )
    if isinstance(error, HloError):  # ours, so it already says what to do
        raise HloError(error.message, hint=error.hint, source=str(script), line=line)
    cause = f"{type(error).__name__}: {str(error).strip()[:1000]}".removesuffix(": ")
    if guard.read_latest_results and not _raised_inside_jit(error):
        guard.end(f"The script then failed at line {line}: {cause.splitlines()[0]}")
        return
    hint = (
        f"It runs under {sys.executable}: install its packages there, or hlotool beside them."
        if isinstance(error, ModuleNotFoundError)
        else f"It ran with {target.devices} {target.chip} devices, which --topology and --chip change. "
        "Its own arguments go after `--`."
    )
    raise HloError(f"the script failed: {cause}", source=str(script), line=line, hint=hint) from error


def _raised_inside_jit(error: BaseException) -> bool:
    notes = getattr(error, "__notes__", [])
    frames = traceback.extract_tb(error.__traceback__)
    return any("JAX_TRACEBACK_FILTERING" in note for note in notes) or any(
        Path(frame.filename).name == "pjit.py" for frame in frames
    )


def _choose(recordings: list[Recording], choice: str | None, script: Script, guard: ScriptGuard) -> Recording:
    if not recordings:
        raise HloError(
            "the script called no jitted function",
            source=str(script),
            hint="Wrap the step in jax.jit and call it once. The script's arguments go after `--`.",
        )
    names = [recording.name for recording in recordings]
    listing = ", ".join(f"{n} {name}" for n, name in enumerate(names[:_LISTED], 1))
    listing += ", ..." if len(names) > _LISTED else ""
    matches = [n for n, name in enumerate(names, 1) if choice in (None, str(n), name, f"jit_{name}")]
    if not matches:
        raise HloError(
            f"the script jitted nothing called {choice!r}", source=str(script), hint=f"It jitted: {listing}."
        )
    # Of equals the last: a loop's first step may get arguments that aren't yet sharded like the rest's.
    best = max(matches, key=lambda n: (recordings[n - 1].rank, n))
    if len(matches) > 1:
        guard.note(f"Took {names[best - 1]} ({best}), the largest of: {listing}. --module takes another.")
    return recordings[best - 1]
