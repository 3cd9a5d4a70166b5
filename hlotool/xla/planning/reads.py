"""The files and environment variables that the user's code read, to tell when a saved result is stale."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import sys
import sysconfig
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

Reads = dict[str, str]
"""A stamp for each path, and for each `$NAME`."""

_INSTALLED = ("site-packages", "dist-packages")
_PRIVATE_VARIABLES = ("TMPDIR", "JAX_NUM_CPU_DEVICES")  # each search sets its own


def still_hold(reads: Reads, environment: Mapping[str, str]) -> bool:
    return all(_stamp(name, environment) == stamp for name, stamp in reads.items())


def watch_reads() -> Reads:
    """Fills, for the rest of this process, the dictionary that it returns."""
    reads: Reads = {}
    environment = dict(os.environ)
    ours = Path(__file__).parents[2]
    ignored = (f"{ours}{os.sep}", f"{tempfile.gettempdir()}{os.sep}", "/proc/", "/sys/", "/dev/")
    library = sysconfig.get_path("stdlib")

    def note(name: str) -> None:
        if name not in reads:
            reads[name] = _stamp(name, environment)

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event != "open" or isinstance(args[0], int) or args[2] & (os.O_WRONLY | os.O_RDWR):
            return
        path = _source_of(Path(os.fsdecode(args[0])).absolute())
        if any(part in _INSTALLED for part in path.parts):
            # An upgrade rewrites all of a package, so its top file stands for the rest.
            if path.parent.name in _INSTALLED or path.parent.parent.name in _INSTALLED:
                note(str(path))
        elif not str(path).startswith((*ignored, library)):
            note(str(path))

    def read_variable(self: Any, name: str) -> Any:
        if self is os.environ and name not in _PRIVATE_VARIABLES:
            note(f"${name}")
        return original(self, name)

    original = type(os.environ).__getitem__
    setattr(type(os.environ), "__getitem__", read_variable)  # noqa: B010
    sys.addaudithook(audit)
    return reads


def _source_of(path: Path) -> Path:
    try:
        return Path(importlib.util.source_from_cache(str(path)))
    except ValueError:
        return path


def _stamp(name: str, environment: Mapping[str, str]) -> str:
    if name.startswith("$"):
        # Values may be secrets, and stamps are saved.
        return hashlib.sha256(repr(environment.get(name[1:])).encode()).hexdigest()[:8]
    try:
        status = Path(name).stat()
    except (OSError, ValueError):
        return "missing"
    return f"{status.st_size}:{status.st_mtime_ns}"
