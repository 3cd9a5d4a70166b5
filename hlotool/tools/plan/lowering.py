"""What a search needs of JAX: the user's step for a candidate, and its HLO, both from child processes."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import cloudpickle

from hlotool.hlo.errors import HloError
from hlotool.machine.machine import Machine
from hlotool.tools.dump import program_text, target_of
from hlotool.tools.plan.command import Command
from hlotool.tools.plan.space import Candidate
from hlotool.xla.environment import child_environment
from hlotool.xla.planning.source import Label, Menu, Screen, Source, Traced, is_plain
from hlotool.xla.program import Program
from hlotool.xla.script.capture import Script
from hlotool.xla.stages import partitioned_text_in_worker
from hlotool.xla.worker import CAN_FORK, Worker, WorkerPool

_REPLICATED = "Involuntary full rematerialization"
_TRACING = "hlotool.xla.planning.tracing"
_RUNNING = "hlotool.xla.planning.running"
_PRELOADED = (
    _RUNNING,
    "hlotool.xla.compiler",
    "hlotool.compiler.stages",
    "hlotool.tools.plan.timing",
    "jaxlib.mlir.dialects.mhlo",  # or JAX would import it in each fork that partitions
)
_FLAG_VARIABLES = ("JAX_", "XLA_", "LIBTPU_", "TPU_LIBRARY_PATH")


class Processes:
    """Starts a search's workers: where it can, as forks of one that has imported JAX."""

    def __init__(self, temporary: str) -> None:
        self.temporary = Path(temporary)
        self._environment = {"TMPDIR": temporary}
        self._parent = Worker(environment=self._environment, preload=_PRELOADED) if CAN_FORK else None

    def start(self, parent: Worker | None = None) -> Worker:
        return Worker(environment=self._environment, parent=parent or self._parent)

    def close(self) -> None:
        if self._parent:
            self._parent.close()


class StepTracer:
    """Calls the user's `build` in child processes. Threads may share it."""

    def __init__(
        self,
        build: Script | Callable[..., Any],
        args: Sequence[str],
        choices: Mapping[str, Mapping[Label, Any]],
        machines: Sequence[Machine],
        processes: Processes,
    ) -> None:
        objects = {
            name: found
            for name, values in choices.items()
            if (found := {k: v for k, v in values.items() if not (is_plain(v) and k == v)})
        }
        pickled = _pickled(objects) if objects else b""
        if isinstance(build, Script):
            self._source = Source(str(Path(build.name).absolute()), build.text or b"", tuple(args), pickled)
        else:
            self._source = Source(None, _pickled(build), (), pickled)
        # A process stands in for one slice all its life.
        self._children = {target_of(machine): WorkerPool(processes.start) for machine in machines}

    def fingerprint(self, candidate: Candidate) -> str:
        """Of the code itself. What it reads when it runs is in each `Traced`."""
        return _fingerprint(self._source)

    def menu(self, timeout: float | None) -> Menu:
        target, children = next(iter(self._children.items()))
        menu: Menu = children.call(
            f"{_TRACING}:describe", self._source, target, doing="loading the script", timeout=timeout
        )
        return menu

    def trace(
        self, candidate: Candidate, machine: Machine, screen: Screen | None, timeout: float | None
    ) -> Traced:
        target, within = target_of(machine), candidate.placed_on(machine).mesh
        arguments = (self._source, target, candidate.mesh, within, candidate.choices, screen)
        traced: Traced = self._children[target].call(
            f"{_TRACING}:trace", *arguments, doing="building the step", timeout=timeout
        )
        return traced

    def close(self) -> None:
        for children in self._children.values():
            children.close()


class CommandTracer:
    """Runs the script in a new process for each candidate, since it may keep its arguments anywhere."""

    def __init__(self, command: Command, processes: Processes) -> None:
        self._command, self._processes = command, processes
        self._written = processes.temporary / "written"
        self._written.touch()
        self._jitted: tuple[str, ...] = ()
        self._importer: Worker | None = None
        self._children = WorkerPool(lambda: processes.start(self._importer), reuse=False)

    def fingerprint(self, candidate: Candidate) -> str:
        command = self._command
        return _fingerprint((command.script, command.arguments(candidate), command.function(candidate)))

    def import_ahead(self, timeout: float | None) -> None:
        """If one of the script's imports can't be shared, those before it are."""
        most = None
        while CAN_FORK and self._importer is None and most != 0:
            self._importer = worker = self._processes.start()
            try:
                harmless = worker.call(
                    f"{_RUNNING}:import_ahead", self._command.script, most, doing="importing", timeout=timeout
                )
            except HloError:  # each candidate will meet it too, and report it
                harmless = 0
            if harmless is not None:
                self.end_importer()
                most = harmless if most is None else 0

    def trace(
        self, candidate: Candidate, machine: Machine, screen: Screen | None, timeout: float | None
    ) -> Traced:
        """The script lowers its step by itself, so `screen` would save little."""
        command = self._command
        arguments = (command.arguments(candidate), target_of(machine), command.function(candidate))
        traced: Traced = self._children.call(
            f"{_RUNNING}:run",
            *(command.script, *arguments, self._jitted, self._written),
            doing="running the script",
            timeout=timeout,
        )
        self._jitted = max(self._jitted, traced.jitted, key=len)
        return traced

    def close(self) -> None:
        self._children.close()

    def end_importer(self) -> None:
        if self._importer:
            self._importer.close()
        self._importer = None


def _fingerprint(code: object) -> str:
    return hashlib.sha256(repr((code, str(Path.cwd()))).encode()).hexdigest()


def hlo_text(
    program: Program, stage: str, machine: Mapping[str, Any], partitioner: str = "cpu"
) -> tuple[str, int]:
    """The dump, and how many arrays the partitioner had to replicate in order to reshard them.

    The partitioned stage forks, so ask for it only in a worker.
    """
    log: list[str] = []
    partition = functools.partial(partitioned_text_in_worker, on_output=log.append)
    text = program_text(program, stage, machine, partitioner, partition)
    return text, "\n".join(log).count(_REPLICATED)


def toolchain() -> dict[str, str]:
    """All but the program and the machine that an estimate depends on."""
    package, digest = Path(__file__).parents[2], hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        digest.update(path.read_bytes())
    found = {name: value for name, value in child_environment().items() if name.startswith(_FLAG_VARIABLES)}
    for name in ("jax", "jaxlib", "libtpu"):
        found[name] = next((d.version for d in metadata.distributions(name=name)), "")
    return found | {"hlotool": digest.hexdigest()}


def _pickled(value: Any) -> bytes:
    try:
        pickled: bytes = cloudpickle.dumps(value)
    except Exception as error:
        raise HloError(
            f"`build` or a choice can't be sent to another process: {error}",
            hint="Have `build` make what it needs, or put it in a script and give the script's path.",
        ) from error
    return pickled
