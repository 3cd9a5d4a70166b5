"""What a sharding search needs of JAX: the user's step for a mesh, and its HLO, both from child processes."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import cloudpickle

from hlotool.hlo.errors import HloError
from hlotool.machine.machine import Machine
from hlotool.tools.dump import program_text, target_of
from hlotool.xla.environment import child_environment
from hlotool.xla.planning.reads import Reads, still_hold
from hlotool.xla.planning.source import Label, Menu, Source, Traced, is_plain
from hlotool.xla.program import Program
from hlotool.xla.script.capture import read_script
from hlotool.xla.stages import partitioned_text_in_worker
from hlotool.xla.worker import Worker, WorkerPool

_REPLICATED = "Involuntary full rematerialization"
_TRACING = "hlotool.xla.planning.tracing"
_FLAG_VARIABLES = ("JAX_", "XLA_", "LIBTPU_", "TPU_LIBRARY_PATH")


class StepTracer:
    """Calls the user's `build` in child processes. Threads may share it."""

    def __init__(
        self,
        build: str | os.PathLike[str] | Callable[..., Any],
        args: Sequence[str],
        choices: Mapping[str, Mapping[Label, Any]],
        machine: Machine,
        temporary: str,
    ) -> None:
        objects = {
            name: found
            for name, values in choices.items()
            if (found := {k: v for k, v in values.items() if not (is_plain(v) and k == v)})
        }
        pickled = _pickled(objects) if objects else b""
        if callable(build):
            self._source = Source(None, _pickled(build), (), pickled)
        else:
            self._source = Source(str(Path(build).absolute()), read_script(Path(build)), tuple(args), pickled)
        self._target = target_of(machine)
        self._environment = child_environment(machine.devices)
        self._children = WorkerPool(lambda: Worker(machine.devices, {"TMPDIR": temporary}))

    @property
    def fingerprint(self) -> str:
        """Of the code itself. What it reads when it runs is in each `Traced`."""
        return hashlib.sha256(repr((self._source, str(Path.cwd()))).encode()).hexdigest()

    def unchanged(self, reads: Reads) -> bool:
        return still_hold(reads, self._environment)

    def menu(self, timeout: float | None) -> Menu:
        menu: Menu = self._children.call(
            f"{_TRACING}:describe", self._source, self._target, doing="loading the script", timeout=timeout
        )
        return menu

    def trace(
        self, machine: Machine, mesh: Mapping[str, int], labels: Mapping[str, Label], timeout: float | None
    ) -> Traced:
        arguments = (self._source, self._target, mesh, machine.mesh, labels)
        traced: Traced = self._children.call(
            f"{_TRACING}:trace", *arguments, doing="building the step", timeout=timeout
        )
        return traced

    def close(self) -> None:
        self._children.close()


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
