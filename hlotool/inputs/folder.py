"""Picks one file from an --xla_dump_to folder, and reads the machine from the files beside it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from hlotool.hlo.errors import HloError
from hlotool.inputs import machine, raw
from hlotool.inputs.choice import Candidate, Dump, listing, matching
from hlotool.inputs.work import by_work

MAX_DEPTH = 4

_DUMP_FILE = re.compile(
    r"(?P<prefix>(?:\d+\.)?module_(?P<number>\d{1,18})\.(?P<name>.+?)(?:\.cl_\d+)?)\."
    r"(?P<stage>(?P<step>\d{4,9})\.(?!\d+\.|cl_\d).+\.(?:after|before)_.+?"
    r"|(?:sm_[\d.]+a?_gpu_|\w+_gpu_|gpu_|cpu_)?(?:before|after)_\w+)"
    r"\.(?P<form>txt|hlo|hlo\.pb|pb|hlo\.pbtxt|pbtxt)(?:\.gz|\.xz|\.bz2)?"
)
_WRITTEN_BY_XLA = re.compile(r"module_\d+\.|\.xplane\.pb|\.trace\.json")
# In the compiler's order. The dumps of single passes, and stages that we don't know, follow the first.
_STAGES = [
    "before_optimizations",
    "",
    "after_optimizations_before_buffer_assignment",
    "after_optimizations_after_buffer_assignment",
    "after_optimizations",
    "after_codegen",
]
# Later files overrule earlier ones: a compiler option is in the environment but not among the flags.
_FLAG_FILES = ("flagfile", "tpu_comp_env.txt")
_OPTION_NAMES = {"chip": "chip", "topology": "topology", "slices": "slices", "vmem_limit": "VMEM limit"}

ReadFile = Callable[[Path], Dump]


@dataclass(frozen=True, slots=True)
class _DumpFile:
    path: Path
    parts: re.Match[str]

    @property
    def stage(self) -> str:
        return self.parts["stage"]

    @property
    def is_text(self) -> bool:
        return self.parts["form"] in ("txt", "hlo")

    @property
    def lateness(self) -> tuple[int, int, bool]:
        """Orders a module's files. At the same stage text wins, since it needs no conversion."""
        ranks = (rank for rank, stage in enumerate(_STAGES) if stage and self.stage.endswith(stage))
        return next(ranks, 1), int(self.parts["step"] or 0), self.is_text


def files_under(folder: Path) -> Iterator[list[Path]]:
    """The files of a folder, then those of its subfolders, a level at a time."""
    level = [folder]
    for _ in range(MAX_DEPTH + 1):
        entries = [entry for each in level for entry in _entries(each, required=each is folder)]
        yield sorted(Path(entry.path) for entry in entries if entry.is_file())
        level = [Path(entry.path) for entry in entries if entry.is_dir(follow_symlinks=False)]


def files_of_dump(path: Path) -> list[Path]:
    """What XLA or the profiler wrote in a folder, or beside one file of a dump folder."""
    if _DUMP_FILE.fullmatch(path.name):
        path = path.parent
    if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a path that is too long)
        return []
    files = [file for level in files_under(path) for file in level]
    written = [file for file in files if _WRITTEN_BY_XLA.search(str(file.relative_to(path)))]
    return written if _modules(files) else written + holding_hlo(files)


def holding_hlo(files: list[Path]) -> list[Path]:
    return [file for file in files if b"HloModule " in raw.peek(file)]


def read_dump_folder(files: list[Path], folder: Path, choice: str | None, read: ReadFile) -> Dump | None:
    """The final stage of the module with the most work, or of `choice`. None if XLA wrote no such file."""
    modules = _modules(files)
    if not modules:
        return None
    name, stage = _split_choice(choice or "", modules)
    everything = [_candidate(stages, stages[-1], read) for stages in modules]
    files_of = {id(each): stages for stages, each in zip(modules, everything, strict=True)}
    named = [files_of[id(each)] for each in matching(everything, name, str(folder))]
    offered = [(stages, file) for stages in named if (file := _at_stage(stages, stage))]
    if not offered:
        stages = ", ".join(dict.fromkeys(file.stage for file in max(named, key=len)[-12:]))
        hint = f"Give --module a stage, or part of one, from: {stages}."
        raise HloError(f"there is no stage {stage!r} here", source=str(folder), hint=hint)
    ranked = by_work(
        [_candidate(stages, file, read) for stages, file in offered],
        [_earliest(stages).path for stages, _ in offered],
    )
    chosen = max(ranked, key=lambda each: each.size)
    dump = chosen.read()
    dump.notes.insert(0, _what_was_taken(chosen, ranked, choice))
    return dump


def add_machine(dump: Dump, path: Path) -> None:
    """If `path` is a file of a dump folder, take what its neighbours say about the machine."""
    parts = _DUMP_FILE.fullmatch(path.name)
    if parts is None:
        return
    target, *flags = (
        _neighbour(path, f"{parts['prefix']}.{suffix}") for suffix in ("target_arguments.txt", *_FLAG_FILES)
    )
    hints = machine.hints_in_target_arguments(target)
    hints |= machine.hints_in_flags(flags, hints.get("chip"))
    if hints:
        found = ", ".join(
            f"{_OPTION_NAMES[key]} {value}" if key in _OPTION_NAMES else "the compiler's flags"
            for key, value in hints.items()
        )
        dump.notes.append(f"The dump folder gives {found}.")
    dump.hints = hints | dump.hints
    has_later_stage = path.with_name(f"{parts['prefix']}.after_codegen.txt").is_file()
    if parts["stage"].startswith("after_optimizations") and has_later_stage:
        dump.notes.append("This stage lacks the compiler's tile choices; after_codegen, beside it, has them.")


def _entries(folder: Path, *, required: bool) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return [entry for entry in entries if not entry.name.startswith(".")]
    except OSError as error:
        if not required:
            return []
        hint = "Give a folder that you have permission to read."
        raise HloError(f"can't read it: {error.strerror}", source=str(folder), hint=hint) from error


def _modules(files: list[Path]) -> list[list[_DumpFile]]:
    """Each module's files, from the earliest stage to the latest."""
    modules: dict[tuple[Path, str], list[_DumpFile]] = {}
    for path in files:
        if parts := _DUMP_FILE.fullmatch(path.name):
            modules.setdefault((path.parent, parts["prefix"]), []).append(_DumpFile(path, parts))
    return [sorted(stages, key=lambda file: file.lateness) for stages in modules.values()]


def _split_choice(choice: str, modules: list[list[_DumpFile]]) -> tuple[str, str]:
    """`MODULE:STAGE`, or either alone."""
    name, colon, stage = choice.partition(":")
    if colon or name.removeprefix("module_").isdecimal():
        return name, stage
    names_module = any(name in stages[0].parts["name"] for stages in modules)
    names_stage = any(name in file.stage for stages in modules for file in stages)
    return ("", name) if names_stage and not names_module else (name, "")


def _at_stage(stages: list[_DumpFile], stage: str) -> _DumpFile | None:
    found = [file for file in stages if file.stage == stage] or [
        file for file in stages if stage in file.stage
    ]
    return found[-1] if found else None


def _earliest(stages: list[_DumpFile]) -> _DumpFile:
    """The shortest to read, with its matmuls not yet hidden in library calls."""
    return next((file for file in stages if file.is_text), stages[0])


def _candidate(stages: list[_DumpFile], file: _DumpFile, read: ReadFile) -> Candidate:
    size = stages[-1].path.stat().st_size
    return Candidate(
        file.parts["name"], size, partial(read, file.path), file.stage, number=int(file.parts["number"])
    )


def _what_was_taken(chosen: Candidate, everything: list[Candidate], choice: str | None) -> str:
    if choice:
        return f"Took stage {chosen.stage} of module {chosen.label} from the folder."
    if len(everything) == 1:
        return f"Took {chosen.stage}, the final stage of the folder's module {chosen.label}."
    return (
        f"Took {chosen.stage}, the final stage of the one with the most work of the folder's "
        f"{len(everything)} modules: {listing(everything, most=3)}. "
        "--module NAME, NUMBER or NAME:STAGE chooses another."
    )


def _neighbour(path: Path, name: str) -> str:
    """The text of a file beside `path`. A missing or damaged one only means fewer hints."""
    for extension in ("", ".gz", ".xz"):
        neighbour = path.with_name(name + extension)
        try:
            if neighbour.is_file():
                return raw.decode(raw.read_bytes(neighbour), name)
        except (HloError, OSError):
            break
    return ""
