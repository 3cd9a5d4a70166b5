"""What a script jits, from a child process. Imports no JAX."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from hlotool.hlo.errors import HloError
from hlotool.xla.program import Program
from hlotool.xla.target import Target
from hlotool.xla.worker import run_in_child

_DEVICE_REQUEST = re.compile(
    r"^[^#\n]*(?:host_platform_device_count|jax_num_cpu_devices)\W{1,8}(\d{1,5})\b",
    re.IGNORECASE | re.MULTILINE,
)


@dataclass(frozen=True)
class Capture:
    program: Program
    notes: tuple[str, ...]  # what the user should know about how it was got


@dataclass(frozen=True)
class Script:
    """What `python` is given to run: a file, or with -m a module."""

    name: str
    text: bytes | None
    """None for a module. A file is read once, so that an edit can't split a search."""

    def __str__(self) -> str:
        return self.name

    @property
    def words(self) -> list[str]:
        """As on Python's command line."""
        return ["-m", self.name] if self.text is None else [self.name]


def find_script(name: str | os.PathLike[str], *, as_module: bool = False) -> Script:
    name = os.fspath(name)
    if not as_module:
        return Script(name, read_script(Path(name)))
    if name.endswith(".py") or not all(re.fullmatch(r"[\w-]+", part) for part in name.split(".")):
        raise HloError(
            f"{name!r} is not a module's name", hint="Write -m package.module, or give a file without -m."
        )
    return Script(name, None)


def capture(
    script: Script,
    arguments: Sequence[str],
    target: Target,
    *,
    choice: str | None = None,
    on_output: Callable[[str], None] | None = None,
    timeout: float | None = None,
    may_restart: bool = False,
) -> Capture | Target:
    """The computation that `choice` names or numbers, or else the one with the most arithmetic.

    With `may_restart`, a script that asks JAX for another slice is stopped, and that slice is returned.
    """
    captured: Capture | Target = run_in_child(
        "hlotool.xla.script.runner:run_script",
        script,
        list(arguments),
        target,
        choice,
        may_restart,
        doing=f"running {script}",
        devices=target.devices,
        on_output=on_output,
        timeout=timeout,
        environment={"TF_CPP_MIN_LOG_LEVEL": "2"},  # keeps XLA's warnings out of the script's output
    )
    return captured


def requested_devices(script: Script) -> int | None:
    """The number of CPU devices that the script asks JAX for, as scripts written on a laptop do."""
    match = _DEVICE_REQUEST.search((script.text or b"").decode(errors="replace"))
    return (int(match[1]) or None) if match else None


def read_script(script: Path) -> bytes:
    try:
        return script.read_bytes()
    except OSError as error:
        raise HloError(
            f"can't read the script: {error.strerror}",
            source=str(script),
            hint="Give the Python file that runs your JAX program, or -m and a module's name.",
        ) from error
