"""The candidates: each way to divide the devices among the axes, with each combination of the choices."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from hlotool.hlo.errors import HloError
from hlotool.machine.machine import Machine
from hlotool.machine.placement import places
from hlotool.xla.planning.source import Label, Menu

_MOST_CANDIDATES = 20_000


@dataclass(frozen=True)
class Candidate:
    mesh: dict[str, int]
    """Every axis and its size, outermost first, as for `jax.make_mesh`."""
    choices: dict[str, Label] = field(default_factory=dict)
    across_slices: dict[str, int] = field(default_factory=dict)
    """The axes that cross slices, and over how many each does."""
    on_chip: str | None = None
    """Where a chip has two devices, the axis along which they are neighbours."""
    machine: str = ""
    """Its name, where several are searched."""

    @property
    def axes_used(self) -> int:
        return sum(size > 1 for size in self.mesh.values())

    def __str__(self) -> str:
        return self.name()

    def name(self, hidden: Container[str] = ()) -> str:
        """`hidden` are choices to leave out."""
        words = [f"{axis}={size}{self._mark(axis)}" for axis, size in self.mesh.items() if size > 1]
        words += [f"{name}={label}" for name, label in self.choices.items() if name not in hidden]
        return ": ".join(filter(None, [self.machine, " ".join(words)])) or (
            "one device" if self.mesh else "as given"
        )

    def _mark(self, axis: str) -> str:
        if self.axes_used == 1:
            return ""
        mark = "(dcn)" if axis in self.across_slices else ""
        return f"{mark}(chip)" if axis == self.on_chip else mark

    def placed_on(self, machine: Machine) -> Machine:
        within = tuple(size // self.across_slices.get(axis, 1) for axis, size in self.mesh.items())
        return replace(machine, mesh=within or None)


def offered(
    menu: Menu, axes: Mapping[str, tuple[int, ...] | None], choices: Mapping[str, Iterable[Label]]
) -> tuple[dict[str, tuple[int, ...] | None], dict[str, tuple[Label, ...]]]:
    """The script's axes and choices, with the caller's in place of those of the same name."""
    if menu.axes and (unknown := [name for name in axes if name not in menu.axes]):
        raise HloError(f"the script has no axis {unknown[0]!r}", hint=f"Its axes: {', '.join(menu.axes)}.")
    if not (sizes := menu.axes | dict(axes)):
        raise HloError(
            "no mesh axes are named", hint='Write AXES = ["fsdp", "tensor"] in the script, or pass `axes=`.'
        )
    labels = menu.choices | {
        name: _matched(values, menu.choices.get(name, ())) for name, values in choices.items()
    }
    if menu.keywords is not None and (unknown := [name for name in labels if name not in menu.keywords]):
        known = ", ".join(menu.keywords) or "only the mesh"
        raise HloError(f"`build` has no argument {unknown[0]!r}", hint=f"It takes {known}.")
    if missing := [name for name in menu.required if name not in labels]:
        raise HloError(
            f"`build` needs {missing[0]!r}, and no choice gives it", hint="List its values in CHOICES."
        )
    return sizes, labels


def _matched(given: Iterable[Label], listed: tuple[Label, ...]) -> tuple[Label, ...]:
    """A command line can't tell the name "8" from the number, but the script's own list can."""
    by_text = {str(label): label for label in listed}
    return tuple(dict.fromkeys(by_text.get(str(label), label) for label in given))


def candidates(
    machines: Mapping[str, Machine],
    axes: Mapping[str, tuple[int, ...] | None],
    choices: Mapping[str, tuple[Label, ...]],
    max_axes: int | None,
    *,
    vary_order: bool = True,
) -> list[Candidate]:
    """The simplest layouts come first, so that a search that is cut short has tried them.

    Numbers rise, so that a batch is tried before the larger ones that it may rule out.
    """
    found = []
    for name, machine in machines.items():
        for layout in _layouts(machine, axes, max_axes, vary_order):
            for labels in itertools.product(*map(_rising, choices.values())):
                found.append(replace(layout, machine=name, choices=dict(zip(choices, labels, strict=True))))
                if len(found) > _MOST_CANDIDATES:
                    raise HloError(
                        f"there are more than {_MOST_CANDIDATES:,} candidates",
                        hint="List fewer choices, or the sizes that each axis may have, or give --max-axes.",
                    )
    return sorted(found, key=lambda candidate: candidate.axes_used)


def _rising(labels: tuple[Any, ...]) -> Iterable[Label]:
    return sorted(labels) if all(isinstance(label, int | float) for label in labels) else labels


def _layouts(
    machine: Machine, axes: Mapping[str, tuple[int, ...] | None], max_axes: int | None, vary_order: bool
) -> Iterator[Candidate]:
    """A command that is given no axes lays itself out."""
    if not axes:
        yield Candidate({})
        return
    is_possible = False
    for sizes in _divisions(machine.devices, list(axes.values()), max_axes or len(axes)):
        mesh = dict(zip(axes, sizes, strict=True))
        for layout in _orders(mesh, machine) if vary_order else [Candidate(mesh)]:
            is_possible = True
            yield layout
    if not is_possible:
        raise HloError(
            f"the sizes allowed for {', '.join(axes)} can't be laid out on the {machine.devices} devices "
            f"of {machine}",
            hint="The sizes must multiply to the number of devices. Allow more sizes, or more --max-axes.",
        )


def _divisions(devices: int, allowed: list[tuple[int, ...] | None], most: int) -> Iterator[tuple[int, ...]]:
    """The sizes that multiply to `devices`, of which at most `most` are above 1."""
    if not allowed:
        if devices == 1:
            yield ()
        return
    for size in allowed[0] or range(devices, 0, -1):
        if devices % size == 0 and (size == 1 or most > 0):
            for rest in _divisions(devices // size, allowed[1:], most - (size > 1)):
                yield (size, *rest)


def _orders(sizes: dict[str, int], machine: Machine) -> list[Candidate]:
    """An order of the axes for each way to give out the slowest link and the fastest.

    Of orders that give them out alike, the nearest to the user's is kept.
    """
    used = [axis for axis, size in sizes.items() if size > 1]
    matters = machine.slices > 1 or machine.devices_per_chip > 1
    found: dict[object, Candidate] = {}
    for order in itertools.permutations(used) if matters else [tuple(used)]:
        moved = iter(order)
        mesh = {(name := next(moved) if axis in used else axis): sizes[name] for axis in sizes}
        if (across := _across_slices(mesh, machine.slices)) is not None:
            layout = Candidate(mesh, across_slices=across)
            on_chip = _on_chip(layout, machine)
            found.setdefault((frozenset(across.items()), on_chip), replace(layout, on_chip=on_chip))
    return list(found.values())


def _across_slices(mesh: dict[str, int], slices: int) -> dict[str, int] | None:
    """Slices are the outermost factor of the devices' numbers. None if they would cut an axis unevenly."""
    across = {}
    for axis, size in mesh.items():
        if size > 1 and slices > 1:
            if slices % size and size % slices:
                return None
            across[axis] = min(size, slices)
            slices //= across[axis]
    return across


def _on_chip(layout: Candidate, machine: Machine) -> str | None:
    if machine.devices_per_chip == 1:
        return None
    placed = layout.placed_on(machine)
    where, sizes = places(placed), placed.mesh or ()
    partner = next(number for number, place in enumerate(where) if number and place[:-1] == where[0][:-1])
    return next(
        axis
        for index, axis in enumerate(layout.mesh)
        if partner // math.prod(sizes[index + 1 :]) % sizes[index]
    )
