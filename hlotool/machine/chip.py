"""A chip's figures, read from a data file. docs/chips.md describes the format and each field."""

from __future__ import annotations

import json
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any

from hlotool.hlo.errors import HloError
from hlotool.machine.figures import problem_with

CHIP_FOLDER = Path(__file__).parent / "chips"
CHIP_NAMES = tuple(
    sorted({path.stem for path in CHIP_FOLDER.glob("*.toml")} - {"common"}, key=lambda name: name.lstrip("v"))
)
FORMAT = 1
_ACCELERATOR = re.compile(r"\s*(\w+)[-:]([0-9]{1,9}(?:x[0-9]{1,9})*)\s*")

Rings = tuple[tuple[str, tuple[int, ...]], ...]
"""Topologies, each with its devices' numbers in the order of a ring."""


@dataclass(frozen=True, kw_only=True)
class Chip:
    """In bytes, seconds and their ratios, for a whole chip unless a name says otherwise."""

    name: str
    base: str
    """The built-in chip that this is or was made from, if any."""
    aliases: tuple[str, ...]
    device_kinds: tuple[str, ...]
    libtpu_name: str
    libtpu_versions: tuple[str, ...]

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
    cmem_bytes: int
    cmem_bandwidth: float
    hbm_bytes: int
    reserved_hbm_bytes: int
    hbm_bandwidth: float
    pcie_bandwidth: float

    torus_dimensions: int
    wraparound_length: int
    pod_chips: int
    slice_shapes: tuple[str, ...]
    largest_cube_slice_chips: int
    assumed_network: str
    link_bandwidth: float
    hop_seconds: float
    die_to_die_bandwidth: float
    dcn_bandwidth: float
    dcn_seconds: float
    rings: Rings
    one_axis_rings: Rings
    placed_by_number: bool
    cores_first_from_jax: str

    sparsecores: int
    sparsecore_collectives: bool
    fuses_safely: bool
    default_driver: str
    asynchronous_by_default: tuple[str, ...]
    offload_flags: tuple[str, ...]
    dollars_per_hour: float

    mxu_efficiency: float
    hbm_efficiency: float
    hbm_write_efficiency: float
    pcie_efficiency: float
    vector_efficiency: float
    kernel_vector_efficiency: float
    overlap_loss: float
    vector_overlap_loss: float
    dma_overlap_loss: float
    kernel_overlap_loss: float
    op_seconds: float
    tile_seconds: float
    kernel_step_seconds: float
    kernel_mxu_efficiency: float
    kernel_lone_vector_efficiency: float
    mxu_latency_cycles: float
    mxu_f32_cycles: float
    dma_seconds: float
    dma_issue_cycles: float
    strided_piece_seconds: float
    gather_row_seconds: float
    gather_piece_seconds: float
    scatter_row_seconds: float
    scatter_piece_seconds: float
    sparsecore_row_seconds: float
    sparsecore_hbm_share: float
    sparsecore_launch_seconds: float
    collective_launch_seconds: float
    link_efficiency: float
    tensorcore_link_efficiency: float
    one_ring_speedup: float
    permute_launch_seconds: float
    permute_slowdown: float

    step_error: float
    measured: tuple[str, ...]

    def __str__(self) -> str:
        return self.name


_TYPES = {field.name: str(field.type) for field in fields(Chip)}
_EVIDENCE = ("measured", "step_error")
_IDENTITY = ("name", "base", "aliases")
_LABELS = (*_IDENTITY, "dollars_per_hour")


def load_chip(chip: str | os.PathLike[str] | Chip) -> Chip:
    """A built-in chip by name, or a user's own from a file."""
    if isinstance(chip, Chip):
        return chip
    name = os.fspath(chip).lower()
    if name in CHIP_NAMES:
        return _built_in(name)
    if found := find_chip(lambda known: name in known.aliases):
        return found
    if os.path.isfile(chip):  # noqa: PTH113 - unlike Path's, it doesn't raise on an overlong name
        return _chip(_figures(Path(chip)), Path(chip))
    accelerator = _ACCELERATOR.fullmatch(name)
    if found := chip_of_device_kind(accelerator[1] if accelerator else name):
        return found
    raise HloError(
        f"unknown chip {os.fspath(chip)[:200]!r}",
        hint=f"Choose one of {', '.join(CHIP_NAMES)}, a slice such as v6e-256, or the path of a chip file.",
    )


def slice_named(chip: str | os.PathLike[str] | Chip | None) -> str | None:
    """The topology in v5e:2x4, or the chips of an accelerator type, which counts cores: v5p-128 has 64."""
    accelerator = _ACCELERATOR.fullmatch(chip.lower()) if isinstance(chip, str) else None
    if not accelerator or not (found := chip_of_device_kind(accelerator[1])):
        return None
    if "x" in accelerator[2]:
        return accelerator[2]
    chips, spare = divmod(int(accelerator[2]), found.cores)
    if spare or not chips:
        raise HloError(
            f"there is no {chip}: the number counts cores, and a {found} chip has {found.cores}",
            hint=f"Try {accelerator[1]}-{4 * found.cores}, or --chip {found} with --topology.",
        )
    return str(chips)


def find_chip(wanted: Callable[[Chip], bool]) -> Chip | None:
    """The first built-in chip that is wanted."""
    return next(filter(wanted, map(_built_in, CHIP_NAMES)), None)


def chip_names(wanted: Callable[[Chip], bool]) -> str:
    """For a message: the built-in chips that can do something."""
    return ", ".join(name for name in CHIP_NAMES if wanted(_built_in(name)))


def chip_of_device_kind(kind: str) -> Chip | None:
    """JAX and profiles spell a kind with or without "TPU", capitals and spaces."""

    def plain(text: str) -> str:
        return text.lower().replace("tpu", "").replace(" ", "")

    return find_chip(lambda chip: plain(kind) in map(plain, (chip.name, *chip.aliases, *chip.device_kinds)))


def save_chip(chip: Chip, path: Path, sources: Mapping[str, str]) -> None:
    """Writes what sets a chip apart from its base, and what has a source. It takes the file's name."""
    base = _built_in_figures(chip.base or "common")
    lines = [f"format = {FORMAT}", f"base = {_toml(chip.base or 'common')}"]
    for name, kind in _TYPES.items():
        value = getattr(chip, name)
        if name not in _IDENTITY and (value != base.get(name) or name in (*sources, *_EVIDENCE)):
            value = dict(value) if kind == "Rings" else value
            lines.append(
                f"{name} = {_toml({'value': value, 'source': sources[name]} if name in sources else value)}"
            )
    try:
        path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    except OSError as error:
        raise HloError(f"can't write the chip file: {error.strerror}", source=str(path)) from None


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{key} = {_toml(entry)}' for key, entry in value.items())} }}"
    return json.dumps(value, ensure_ascii=False)


@cache
def _built_in(name: str) -> Chip:
    return _chip(_built_in_figures(name), CHIP_FOLDER / f"{name}.toml")


@cache
def _built_in_figures(name: str) -> dict[str, Any]:
    is_common = name == "common"
    return _figures(CHIP_FOLDER / f"{name}.toml", is_common) | {"base": "" if is_common else name}


def _chip(figures: dict[str, Any], path: Path) -> Chip:
    if missing := [name for name in _TYPES if name not in figures]:
        raise HloError(
            f"the chip file lacks {', '.join(missing[:5])}",
            hint='Add them, or start from a built-in chip with a line such as base = "v6e".',
            source=str(path),
        )
    limit = min(figures["default_vmem_limit_bytes"], figures["core_vmem_bytes"])
    reserve = min(
        figures["reserved_hbm_bytes"], figures["hbm_bytes"] // 16
    )  # a file may shrink its base's HBM
    return Chip(**figures | {"default_vmem_limit_bytes": limit, "reserved_hbm_bytes": reserve})


def _read(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        return tomllib.loads(data.decode(json.detect_encoding(data)))
    except (OSError, ValueError) as error:
        raise HloError(
            f"the chip file can't be read: {error}", hint="A chip file is TOML.", source=str(path)
        ) from None


def _figures(path: Path, is_common: bool = False) -> dict[str, Any]:
    entries = _read(path)
    if entries.pop("format", None) != FORMAT:
        raise HloError(
            f"this version of hlotool reads chip files of format {FORMAT}",
            hint=f"Start the file with format = {FORMAT}, unquoted. If it is newer, upgrade hlotool.",
            source=str(path),
        )
    base = entries.pop("base", "common")
    if base not in (*CHIP_NAMES, "common"):
        raise HloError(f"base must be one of {', '.join(CHIP_NAMES)}, not {base!r}", source=str(path))
    own = {"name": path.stem, "aliases": ()} | {
        name: _value(name, entry, path) for name, entry in entries.items()
    }
    if is_common:
        return own
    inherited = _built_in_figures(base)
    if any(value != inherited.get(name) for name, value in own.items() if name not in _LABELS):
        # Measurements of the base say nothing of a chip that differs from it.
        inherited = inherited | {name: _built_in_figures("common")[name] for name in _EVIDENCE}
    return inherited | own


def _value(name: str, entry: Any, path: Path) -> Any:
    value = entry.get("value", entry) if isinstance(entry, dict) else entry
    if name not in _TYPES:
        raise HloError(f"{name} is not a figure of a chip", hint="See docs/chips.md.", source=str(path))
    if problem := problem_with(name, _TYPES[name], value):
        raise HloError(f"{name} must be {problem}, not {value!r}", source=str(path))
    if _TYPES[name] == "Rings":
        return tuple((topology, tuple(order)) for topology, order in value.items())
    convert = {"int": int, "tuple[str, ...]": tuple}.get(_TYPES[name])
    return convert(value) if convert else value
