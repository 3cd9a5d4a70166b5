"""Which devices take part in a collective: replica groups in all their forms, and permute pairs."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import pairwise

from hlotool.hlo import opcodes
from hlotool.hlo.instruction import Instruction
from hlotool.hlo.limits import MAX_DEVICES

Groups = tuple[tuple[int, ...], ...]

_IOTA = r"\[([\d,]+)\](?:T\(([\d,]+)\))?"
_IOTA_GROUPS = re.compile(rf"\[(\d+),(\d+)\]<={_IOTA}")
_MESH_GROUPS = re.compile(r"(?:mesh|maximal_mesh)\[(.*?)\](?:,device_ids=\((.*)\))?\{(.*)\}")
_MESH_AXIS = re.compile(r"""['"]?([^'"=,]+)['"]?=(\d+)""")
_AXIS_REFERENCE = re.compile(r"""['"]?([^'":,]+)['"]?(?::\((\d+)\)(\d+))?""")
_LISTED_GROUPS = re.compile(r"\{(?:\{[\d,]*\},?)*\}")
_SEND_PAIRS = re.compile(r'_xla_send_recv_source_target_pairs="?(\{[\d{}, ]*\})')


def replica_groups(collective: Instruction) -> Groups:
    """The groups as written. Empty means one group of all; see `device_groups` for what the ids count."""
    return _decoded(collective, "replica_groups")


def source_target_pairs(permute: Instruction) -> Groups:
    pairs = _decoded(permute, "source_target_pairs")
    if any(len(pair) != 2 for pair in pairs):
        raise permute.error("each of source_target_pairs must hold two devices")
    return pairs


def send_pairs(send: Instruction) -> Groups:
    """Who sends to whom in a send or a recv. Empty where the dump doesn't say."""
    listed = _SEND_PAIRS.search(send.attr("frontend_attributes") or "")
    try:
        pairs = parse_groups(listed.group(1)) if listed else ()
    except ValueError:
        return ()
    return pairs if all(len(pair) == 2 for pair in pairs) else ()


def means_all_devices(collective: Instruction) -> bool:
    """Whether it is among all devices, in a module whose header doesn't count them."""
    module = collective.computation.module
    is_permute = opcodes.synchronous(collective.opcode) == "collective-permute"
    return module.replica_count * module.num_partitions == 1 and not (
        is_permute or replica_groups(collective)
    )


def device_groups(collective: Instruction) -> Groups:
    """The groups (for a permute, the pairs) as device numbers: replica * partitions + partition.

    The ids written on a collective count replicas, partitions or devices, depending on its
    opcode, `channel_id` and `use_global_device_ids`.
    """
    module = collective.computation.module
    kind = opcodes.synchronous(collective.opcode)
    is_permute = kind == "collective-permute"
    groups = source_target_pairs(collective) if is_permute else replica_groups(collective)
    if is_permute and not groups:
        return ()
    if collective.attr("channel_id") is None:
        counts = "replicas"
    elif collective.flag("use_global_device_ids"):
        counts = "devices"
    elif kind in opcodes.HAS_GLOBAL_IDS:
        counts = "replicas, with all their partitions"
    else:
        counts = "partitions"
    replicas, partitions = module.replica_count, module.num_partitions
    if replicas * partitions > MAX_DEVICES:
        raise collective.error(
            f"its module has more than {MAX_DEVICES:,} devices", "Correct the HloModule line."
        )
    if groups and (counts == "devices" or 1 in (replicas, partitions)):
        one_of_each = replicas * partitions == 1
        if one_of_each or counts == "devices" or counts == ("partitions" if replicas == 1 else "replicas"):
            return groups
    return _as_devices(groups, counts, replicas, partitions)


@lru_cache(maxsize=256)
def _as_devices(groups: Groups, counts: str, replicas: int, partitions: int) -> Groups:
    if counts == "devices":
        return (tuple(range(replicas * partitions)),)
    if counts == "partitions":
        groups = groups or (tuple(range(partitions)),)
        return tuple(tuple(r * partitions + p for p in group) for r in range(replicas) for group in groups)
    if replicas == 1 and any(any(group) for group in groups):
        return groups  # hand-written modules put partition ids here; there is no replica 1
    groups = groups or (tuple(range(replicas)),)
    if counts == "replicas":
        return tuple(tuple(r * partitions + p for r in group) for p in range(partitions) for group in groups)
    return tuple(tuple(r * partitions + p for r in group for p in range(partitions)) for group in groups)


def groups_text(groups: Iterable[Iterable[int]]) -> str:
    """The plain form `{{0,1},{2,3}}`, which every version of XLA reads correctly."""
    return "{" + ",".join("{" + ",".join(map(str, group)) + "}" for group in groups) + "}"


def _decoded(instruction: Instruction, name: str) -> Groups:
    text = instruction.attr(name) or "{}"
    try:
        return parse_groups(text)
    except (ValueError, KeyError, IndexError, ZeroDivisionError) as error:
        raise instruction.error(f"{name}={text[:60]} can't be read: {error}") from None


@lru_cache(maxsize=1024)
def parse_groups(text: str) -> Groups:
    """Raises ValueError on anything malformed."""
    text = re.sub(r"\s+|/\*.*?\*/", "", text)
    if match := _IOTA_GROUPS.fullmatch(text):
        devices = _iota(match.group(3), match.group(4))
        if len(devices) != int(match.group(1)) * int(match.group(2)):
            raise ValueError("its two sides hold different numbers of devices")
        return _chunks(devices, int(match.group(2)))
    if match := _MESH_GROUPS.fullmatch(text):
        return _mesh_groups(*match.groups())
    if not _LISTED_GROUPS.fullmatch(text):
        raise ValueError("it is not a list, an iota or a mesh")
    groups = tuple(tuple(_ints(group)) for group in re.findall(r"\{([\d,]*)\}", text[1:-1]))
    if any(device >= MAX_DEVICES for group in groups for device in group):
        raise ValueError(f"it names more than {MAX_DEVICES:,} devices")
    return groups if any(groups) else ()


def transposed_iota(sizes: Sequence[int], order: Sequence[int]) -> list[int]:
    """`arange(n).reshape(sizes).transpose(order).ravel()`."""
    if sorted(order) != list(range(len(sizes))):
        raise ValueError("its transposition doesn't name each dimension once")
    if not 0 < math.prod(sizes) <= MAX_DEVICES:
        raise ValueError(f"it must name from 1 to {MAX_DEVICES:,} devices")
    values = [0]
    for dimension in order:
        stride = math.prod(sizes[dimension + 1 :])
        values = [value + i * stride for value in values for i in range(sizes[dimension])]
    return values


def _ints(text: str) -> list[int]:
    return [int(number) for number in text.split(",") if number]


def _iota(sizes_text: str, order_text: str | None) -> list[int]:
    sizes = _ints(sizes_text)
    return transposed_iota(sizes, _ints(order_text) if order_text else range(len(sizes)))


def _chunks(devices: Sequence[int], size: int) -> Groups:
    return tuple(tuple(devices[start : start + size]) for start in range(0, len(devices), size))


def _mesh_groups(axes_text: str, ids_text: str | None, chosen_text: str) -> Groups:
    axes = {name: int(size) for name, size in _MESH_AXIS.findall(axes_text)}
    # A reference `'x':(2)4` is the factor 4 of x that comes after a major factor of 2.
    chosen = [
        (name, int(before or 1), int(before or 1) * int(size or axes[name]))
        for name, before, size in _AXIS_REFERENCE.findall(chosen_text)
    ]
    factors: list[tuple[str, int, int]] = []
    for name, size in axes.items():
        cuts = sorted({1, size, *(cut for axis, *ends in chosen if axis == name for cut in ends)})
        factors += [(name, low, high) for low, high in pairwise(cuts)]
    inner = [factors.index(factor) for factor in chosen if factor[1] != factor[2]]
    outer = [index for index in range(len(factors)) if index not in inner]
    sizes = [high // low for _, low, high in factors]
    devices = transposed_iota(sizes, outer + inner)
    if ids_text:
        iota = re.fullmatch(_IOTA, ids_text)
        ids = _iota(*iota.groups()) if iota else _ints(ids_text)
        devices = [ids[position] for position in devices]
    return _chunks(devices, math.prod(sizes[index] for index in inner))
