"""Reads a module from whatever form it is held in."""

from __future__ import annotations

import os

from hlotool import hlo
from hlotool.hlo.sources import has_stale_frames
from hlotool.inputs.choice import Dump
from hlotool.inputs.reading import read_content, read_path


def parse(text: str | bytes, *, module: str | int | None = None) -> hlo.Module:
    """Read a module from HLO text, a log or paste that holds some, StableHLO, or a proto's bytes.

    Of several modules the largest is taken, unless `module` gives a name or a number (from 1).
    The result's `notes` say what was taken. Bad input raises `HloError`; the verifier is not run.
    """
    return module_of(read_content(text, _choice(module)))


def load(path: str | os.PathLike[str], *, module: str | int | None = None) -> hlo.Module:
    """Read a module from a file in any form that `parse` takes, a dump folder, or "-" for standard input.

    From a folder the final stage of the module with the most work is taken, unless `module` gives a name,
    the number in the files' names, a stage, or "NAME:STAGE".
    """
    loaded = module_of(read_path(path, _choice(module)))
    if path != "-":
        loaded.loaded_as = typed_words(path, module)
    return loaded


def typed_words(path: str | os.PathLike[str], module: str | int | None) -> tuple[str, ...]:
    typed = f"./{path}" if os.fspath(path).startswith("-") else os.fspath(path)
    return (typed, *(() if module is None else ("--module", str(module))))


def module_of(dump: Dump) -> hlo.Module:
    module = hlo.parse(dump.text, dump.source)
    module.hints.update(dump.hints)
    module.notes.extend(dump.notes)
    if "frames" in dump.hints or has_stale_frames(dump.text, module.source_tables):
        module.hints["frames"] = "stale"
        module.notes.append(
            "Source lines are left out: the dump's table of stack frames doesn't match its ops, as happens "
            "with JAX 0.8.2. Dump it with a later JAX to get them."
        )
    return module


def _choice(module: str | int | None) -> str | None:
    return None if module is None else str(module)
