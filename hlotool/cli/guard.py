"""No output replaces an input. Files are compared by identity, so links and other spellings count."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hlotool.hlo.errors import HloError

# Parameters that name a file, a folder or standard input.
_DUMPS = ("dump", "before", "after", "profile", "baseline")
# Options that name a folder to write into, and the names of what they write there.
_OUTPUT_FOLDERS = {"dump_to": "[0-9][0-9]*-*.hlo", "dumps": "*.*.hlo"}


def keep_inputs(parameters: Mapping[str, Any], *, in_place: bool = False) -> None:
    """Raises if a command would write over what it reads. `in_place` lets -o replace a lone module."""
    output = parameters.get("output")
    for name, what in (("save", "the saved search"), ("fit", "the fitted chip")):
        if output and parameters.get(name) and os.path.realpath(output) == os.path.realpath(parameters[name]):
            raise _refusal("-o", output, what)
    for flag, path in _outputs(parameters):
        if (identity := _identity(path)) is None or not path.is_file():
            continue
        # What a script or a pass imports isn't known until it runs, and no result is Python.
        if path.resolve().suffix == ".py":
            raise _refusal(flag, path, "the input's Python code")
        may_be_rewritten = in_place and flag == "-o" and _identity(parameters["dump"]) == identity
        if may_be_rewritten and _is_one_module(path):
            continue
        if any(_identity(given) == identity for given in _inputs(parameters)):
            raise _refusal(flag, path, "the input")


def _refusal(flag: str, path: Path, what: str) -> HloError:
    return HloError(f"the result would replace {what}", source=str(path), hint=f"Give {flag} another path.")


def _outputs(parameters: Mapping[str, Any]) -> Iterator[tuple[str, Path]]:
    for flag, name in (("-o", "output"), ("--save", "save"), ("--fit", "fit")):
        if (path := parameters.get(name)) and str(path) != "-":
            yield flag, path
    for name, pattern in _OUTPUT_FOLDERS.items():
        if folder := parameters.get(name):
            with contextlib.suppress(OSError):  # writing will say what is wrong
                yield from ((f"--{name.replace('_', '-')}", path) for path in folder.glob(pattern))


def _inputs(parameters: Mapping[str, Any]) -> Iterator[str | Path]:
    from hlotool.inputs.folder import files_of_dump

    for dump in filter(None, map(parameters.get, _DUMPS)):
        yield dump
        yield from files_of_dump(Path(dump))
    yield from filter(None, map(parameters.get, ("script", "chip")))
    chips = parameters.get("chips") or ()
    yield from map(str.strip, chips.split(",") if isinstance(chips, str) else chips)
    for argument in parameters.get("args", ()):
        yield from (argument, argument.partition("=")[2])
    for home in re.findall(r"\s*([^,]+):", ",".join(parameters.get("passes", ()))):
        yield from (home, home.replace(".", "/") + ".py")


def _identity(path: str | Path) -> tuple[int, int] | None:
    try:
        status = os.fstat(sys.stdin.fileno()) if path == "-" and sys.stdin else Path(path).stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def _is_one_module(path: Path) -> bool:
    from hlotool.inputs.reading import read_path

    with contextlib.suppress(HloError):
        return not read_path(path).is_excerpt
    return False
