"""What a script jits, from a child process. Imports no JAX."""

from __future__ import annotations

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


def capture(
    script: Path,
    arguments: Sequence[str],
    target: Target,
    *,
    choice: str | None = None,
    on_output: Callable[[str], None] | None = None,
    timeout: float | None = None,
) -> Capture:
    """The computation that `choice` names or numbers, or else the one with the most arithmetic."""
    captured: Capture = run_in_child(
        "hlotool.xla.script.runner:run_script",
        script,
        read_script(script),
        list(arguments),
        target,
        choice,
        doing=f"running {script}",
        devices=target.devices,
        on_output=on_output,
        timeout=timeout,
        environment={"TF_CPP_MIN_LOG_LEVEL": "2"},  # keeps XLA's warnings out of the script's output
    )
    return captured


def requested_devices(script: Path) -> int | None:
    """The number of CPU devices that the script asks JAX for, as scripts written on a laptop do."""
    match = _DEVICE_REQUEST.search(read_script(script).decode(errors="replace"))
    return (int(match[1]) or None) if match else None


def read_script(script: Path) -> bytes:
    try:
        return script.read_bytes()
    except OSError as error:
        raise HloError(
            f"can't read the script: {error.strerror}",
            source=str(script),
            hint="Give the Python file that runs your JAX program.",
        ) from error
