"""Keeps on a partitioned module's arguments how they were sharded, which newer partitioners drop.

It is the only record of which devices hold the same data.
"""

from __future__ import annotations

import math
import re

_PARAMETER = re.compile(r" parameter\((\d+)\)(, sharding=\{(?:[^{}]|\{[^{}]*\})*\})?")
_NAMED = re.compile(
    r", sharding=\{mesh\[((?:'\w+'=\d+,?)*)\], (?:replicated|\[((?:\{[\w', ]*\}(?:, )?)*)\])\}"
)


def with_argument_shardings(after: str, before: str) -> str:
    """Both are XLA's texts, whose entries come last."""
    given = dict(_PARAMETER.findall(before, before.rfind("\nENTRY ")))
    entry = after.rfind("\nENTRY ")

    def annotated(parameter: re.Match[str]) -> str:
        return parameter[0] + ("" if parameter[2] else _by_device(given.get(parameter[1], "")))

    return after[:entry] + _PARAMETER.sub(annotated, after[entry:])


def _by_device(sharding: str) -> str:
    """In the form that every jaxlib reads. Empty for a tuple, a part of an axis or a reordered mesh."""
    if "mesh[" not in sharding:
        return sharding
    if not (named := _NAMED.fullmatch(sharding)):
        return ""
    mesh = {name: int(size) for name, size in re.findall(r"'([^']*)'=(\d+)", named[1])}
    splits = [re.findall(r"'(\w+)'", axes) for axes in re.findall(r"\{(.*?)\}", named[2] or "")]
    tiles = [math.prod(mesh[axis] for axis in axes) for axes in splits]
    if math.prod(tiles) == 1:
        return ", sharding={replicated}"
    used = [axis for axes in splits for axis in axes]
    order = [list(mesh).index(axis) for axis in dict.fromkeys([*used, *mesh])]
    copies = math.prod(mesh.values()) // math.prod(tiles)
    devices = f"<={list(mesh.values())}T({','.join(map(str, order))})".replace(" ", "")
    if copies == 1:
        return f", sharding={{devices=[{','.join(map(str, tiles))}]{devices}}}"
    return f", sharding={{devices=[{','.join(map(str, [*tiles, copies]))}]{devices} last_tile_dim_replicate}}"
