"""What an input says about the machine, spelled as the command line's options are."""

from __future__ import annotations

import re

from hlotool.inputs import extent
from hlotool.machine.chip import chip_of_device_kind, find_chip, load_chip
from hlotool.machine.flag_text import to_hint
from hlotool.machine.flags import VMEM_LIMIT_FLAG, changes_a_default
from hlotool.machine.machine import DEFAULT_CHIP

_HINT_KEYS = (
    "chip",
    "topology",
    "slices",
    "mesh",
    "vmem_limit",
    "partitioner",
    "scheduler",
    "frames",
    "flags",
    "values",
    "collectives",
    "least_hbm_bytes",
)
_HINT_COMMENT = re.compile(r"// hlotool:(.*)")


def hints_in_comment(text: str, module_start: int) -> dict[str, str]:
    """Read `// hlotool: chip=v6e ...` from the line before or after the module's first, or the text's."""
    line = extent.line_start(text, module_start)
    start = extent.line_start(text, max(line - 1, 0))
    if extent.skip_comments(text, 0, module_start) == module_start:
        start = 0
    end = extent.line_end(text, extent.line_end(text, module_start) + 1)
    comment = _HINT_COMMENT.search(text, start, end)
    pairs = re.findall(r"(\w+)=(\S+)", comment[1]) if comment else []
    return {key: value for key, value in pairs if key in _HINT_KEYS}


def hints_in_target_arguments(text: str) -> dict[str, str]:
    """Read the chip, topology and slices from a dump folder's `target_arguments.txt`."""
    one_slice = text.rpartition("tpu_topology_args")[2]
    version = re.search(r"\bversion: TPU_VERSION_(\w+)", one_slice)
    variant = re.search(r'\bvariant: "(\w*)"', one_slice)
    spelt = " ".join(word[1] for word in (version, variant) if word).strip()
    chip = find_chip(lambda known: spelt in known.libtpu_versions)
    if chip is None:
        return {}
    hints = {"chip": chip.name}
    per_host, hosts = _bounds(one_slice, "chips_per_host_bounds"), _bounds(one_slice, "host_bounds")
    if per_host and hosts:
        sides = [chips * count for chips, count in zip(per_host, hosts, strict=True)]
        hints["topology"] = "x".join(map(str, sides[: chip.torus_dimensions]))
    if (slices := len(re.findall(r"\bslice_info \{", text))) > 1:
        hints["slices"] = str(slices)
    return hints


def hints_in_flags(texts: list[str], chip: str | None) -> dict[str, str]:
    """Read a flag file and `tpu_comp_env.txt`. They list every flag, so only those that matter are kept."""
    pairs = re.findall(r"^(?:--)?(\w+)(?:: |=)['\"]?([\w-]+)", "\n".join(texts), re.MULTILINE)
    spec = load_chip(chip or DEFAULT_CHIP)
    flags = {name: value for name, value in dict(pairs).items() if changes_a_default(name, value, spec)}
    limit = flags.pop(VMEM_LIMIT_FLAG, "")
    hints = {"vmem_limit": f"{limit}KiB"} if re.fullmatch(r"[1-9]\d*", limit) else {}
    return hints | ({"flags": to_hint(flags)} if flags else {})


def chip_of_device_type(device_type: str) -> str | None:
    chip = chip_of_device_kind(device_type)
    return chip.name if chip else None


def _bounds(text: str, field: str) -> list[int] | None:
    block = re.search(rf"\b{field} \{{([^}}]*)\}}", text)
    if block is None:
        return None
    sides = dict(re.findall(r"\b([xyz]): (\d{1,6})", block[1]))
    return [int(sides.get(axis, 1)) for axis in "xyz"]
