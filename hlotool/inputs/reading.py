"""From a path, text or bytes to one module's HLO text. The content decides the form, never the name."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from hlotool.hlo.errors import HloError
from hlotool.inputs import converted, folder, raw
from hlotool.inputs.choice import Candidate, Dump, choose, listing
from hlotool.inputs.protos import modules_in_proto
from hlotool.inputs.text import modules_in_text
from hlotool.inputs.work import by_work


def read_path(path: str | os.PathLike[str], choice: str | None = None) -> Dump:
    if path == "":
        raise HloError("the path is empty", hint=raw.FORMS_HINT)
    if path != "-" and os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a path that is too long)
        return _read_folder(Path(path), choice)
    source = raw.source_name(path)
    dump = _take(_modules_in_bytes(raw.read_bytes(path), source), choice, source)
    folder.add_machine(dump, Path(path))
    return dump


def read_content(content: str | bytes, choice: str | None = None) -> Dump:
    raw.refuse_oversize(len(content), None)
    if isinstance(content, str):
        return _take(modules_in_text(content, None), choice, None)
    return _take(_modules_in_bytes(raw.unpack(bytes(content), None), None), choice, None)


def _modules_in_bytes(data: bytes, source: str | None) -> list[Candidate]:
    if data.startswith(raw.MLIR_BYTECODE):
        return [Candidate("unnamed", len(data), partial(converted.from_stablehlo, data, source))]
    if raw.is_binary(data):
        return modules_in_proto(data, source)
    return modules_in_text(raw.decode(data, source), source)


def _take(found: list[Candidate], choice: str | None, source: str | None) -> Dump:
    found = [replace(candidate, number=number) for number, candidate in enumerate(found, 1)]
    chosen = choose(found, choice, source)
    dump = chosen.read()
    dump.is_excerpt |= len(found) > 1
    if len(found) > 1 and choice:
        dump.notes.insert(0, f"Took module {chosen.label} of {len(found)}.")
    elif len(found) > 1:
        taken = f"Took the largest of {len(found)} modules: {listing(found, most=3)}."
        dump.notes.insert(0, f"{taken} --module NAME or NUMBER chooses another.")
    return dump


def _read_folder(path: Path, choice: str | None) -> Dump:
    for files in folder.files_under(path):
        if dump := folder.read_dump_folder(files, path, choice, read_path):
            return dump
        if profiles := [file for file in files if ".xplane.pb" in file.name]:
            dump = read_path(profiles[-1], choice)
            dump.notes.insert(0, f"Took the profile {profiles[-1].relative_to(path)}.")
            return dump
        if texts := folder.holding_hlo(files):
            found = [Candidate(file.name, file.stat().st_size, partial(read_path, file)) for file in texts]
            return _take(by_work(found, texts), choice, str(path))
    hint = (
        "Run the program with XLA_FLAGS=--xla_dump_to=FOLDER, with the compilation cache off, and give that."
    )
    raise HloError("this folder holds no HLO dump", source=str(path), hint=hint)
