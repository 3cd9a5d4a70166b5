"""A chip's figures, read from a data file. docs/chips.md describes the format and each field."""

from __future__ import annotations

import math
import os
import tomllib
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any

from hlotool.hlo.errors import HloError

CHIP_NAMES = ("v2", "v3", "v4", "v5e", "v5p", "v6e", "7x")
CHIP_FOLDER = Path(__file__).parent / "chips"
FORMAT = 1

_ALIASES = {"tpu7x": "7x", "v7x": "7x", "v7": "7x", "ironwood": "7x", "trillium": "v6e", "v5litepod": "v5e"}


@dataclass(frozen=True, kw_only=True)
class Chip:
    """In bytes, seconds and their ratios, for a whole chip unless a name says otherwise."""

    name: str

    cores: int
    megacore: bool
    clock_hz: float
    mxu_side: int
    peak_bf16_flops: float
    int8_speedup: float
    int4_speedup: float
    fp8_speedup: float
    vpu_alus: int
    vpu_bf16_speedup: float
    vpu_transcendental_cycles: float
    vpu_software_math: bool

    core_vmem_bytes: int
    default_vmem_limit_bytes: int
    cmem_bandwidth: float
    hbm_bytes: int
    hbm_bandwidth: float
    pcie_bandwidth: float

    torus_dimensions: int
    wraparound_length: int
    pod_chips: int
    link_bandwidth: float
    hop_seconds: float
    die_to_die_bandwidth: float
    dcn_bandwidth: float
    dcn_seconds: float

    sparsecores: int
    sparsecore_collectives: bool
    default_driver: str
    asynchronous_by_default: tuple[str, ...]
    dollars_per_hour: float

    mxu_efficiency: float
    hbm_efficiency: float
    hbm_write_efficiency: float
    pcie_efficiency: float
    vector_efficiency: float
    kernel_vector_efficiency: float
    overlap_loss: float
    vector_overlap_loss: float
    kernel_overlap_loss: float
    op_seconds: float
    tile_seconds: float
    kernel_step_seconds: float
    strided_piece_seconds: float
    gather_row_seconds: float
    scatter_piece_seconds: float
    sparsecore_row_seconds: float
    sparsecore_hbm_share: float
    sparsecore_launch_seconds: float
    collective_launch_seconds: float
    link_efficiency: float
    tensorcore_link_efficiency: float
    permute_slowdown: float

    step_error: float
    measured: tuple[str, ...]


_TYPES = {field.name: str(field.type) for field in fields(Chip)}
_MAY_BE_ZERO = (
    "_seconds",
    "cmem_bandwidth",
    "die_to_die_bandwidth",
    "dollars_per_hour",
    "overlap_loss",
    "sparsecores",
    "step_error",
    "wraparound_length",
)
_FRACTIONS = ("_efficiency", "_share", "overlap_loss")


def load_chip(chip: str | os.PathLike[str] | Chip) -> Chip:
    """A built-in chip by name, or a user's own from a file."""
    if isinstance(chip, Chip):
        return chip
    name = os.fspath(chip).lower()
    name = _ALIASES.get(name, name)
    if name in CHIP_NAMES:
        return _built_in(name)
    if not os.path.isfile(chip):  # noqa: PTH113 - unlike Path's, it doesn't raise on an overlong name
        raise HloError(
            f"unknown chip {os.fspath(chip)[:200]!r}",
            hint=f"Choose one of {', '.join(CHIP_NAMES)}, or give the path of a chip file.",
        )
    return _chip(Path(chip))


@cache
def _built_in(name: str) -> Chip:
    return _chip(CHIP_FOLDER / f"{name}.toml")


def _chip(path: Path) -> Chip:
    figures = _figures(path) | {"name": _read(path).get("name", path.stem)}
    if missing := [name for name in _TYPES if name not in figures]:
        raise HloError(
            f"the chip file lacks {', '.join(missing[:5])}",
            hint='Add them, or start from a built-in chip with a line such as base = "v6e".',
            source=str(path),
        )
    if figures["default_vmem_limit_bytes"] > figures["core_vmem_bytes"]:
        figures["default_vmem_limit_bytes"] = figures["core_vmem_bytes"]
    return Chip(**figures)


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise HloError(
            f"the chip file can't be read: {error}", hint="A chip file is TOML in UTF-8.", source=str(path)
        ) from None


def _figures(path: Path) -> dict[str, Any]:
    entries = _read(path)
    if entries.pop("format", None) != FORMAT:
        raise HloError(
            f"this version of hlotool reads chip files of format {FORMAT}",
            hint=f"Start the file with format = {FORMAT}. If it is newer than that, upgrade hlotool.",
            source=str(path),
        )
    base = entries.pop("base", None if path.stem == "common" and path.parent == CHIP_FOLDER else "common")
    if base not in (*CHIP_NAMES, "common", None):
        raise HloError(f"base must be one of {', '.join(CHIP_NAMES)}, not {base!r}", source=str(path))
    figures = _figures(CHIP_FOLDER / f"{base}.toml") if base else {}
    if path.parent != CHIP_FOLDER:
        # Measurements of the base say nothing of a chip that differs from it.
        common = _figures(CHIP_FOLDER / "common.toml")
        figures |= {"measured": common["measured"], "step_error": common["step_error"]}
    for name, entry in entries.items():
        value = entry.get("value") if isinstance(entry, dict) else entry
        if name not in _TYPES:
            raise HloError(f"{name} is not a figure of a chip", hint="See docs/chips.md.", source=str(path))
        if problem := _problem(name, value):
            raise HloError(f"{name} must be {problem}, not {value!r}", source=str(path))
        convert = {"int": int, "tuple[str, ...]": tuple}.get(_TYPES[name])
        figures[name] = convert(value) if convert else value
    return figures


def _problem(name: str, value: Any) -> str | None:
    kind = _TYPES[name]
    if name == "default_driver":
        return None if value in ("fused", "sparsecore") else '"fused" or "sparsecore"'
    if kind == "str":
        return None if isinstance(value, str) else "a string"
    if kind == "bool":
        return None if isinstance(value, bool) else "true or false"
    if kind.startswith("tuple"):
        return (
            None if isinstance(value, list) and all(isinstance(v, str) for v in value) else "a list of names"
        )
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        return "a number"
    if value < 0 or (value == 0 and not name.endswith(_MAY_BE_ZERO)):
        return "above zero"
    if kind == "int" and value != int(value):
        return "a whole number"
    return "at most 1" if name.endswith(_FRACTIONS) and value > 1 else None
