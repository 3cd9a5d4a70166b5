"""What the steps of the pass hand to each other: a site that was found, and a plan for it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from hlotool.hlo import Instruction
from hlotool.passes.decompose.axes import Axis


class Refusal(Exception):
    """Why a collective is left alone, in words for the user."""


@dataclass(frozen=True, eq=False)
class Site:
    """Collectives, and the work beside them that a ring would do a block at a time."""

    collectives: tuple[Instruction, ...]
    """One reduction, one all-gather, or the all-gathers of both operands of a matmul."""
    axis: Axis
    """The work, operands first, with the dimension along which devices hold its blocks."""
    outputs: tuple[Instruction, ...]
    """The values that the ring must deliver whole. An all-gather is one if something else reads it."""
    blocks: int

    @property
    def gathers(self) -> bool:
        return self.collectives[0].opcode == "all-gather"

    @cached_property
    def dots(self) -> list[Instruction]:
        return [node for node in self.axis if node.opcode == "dot"]

    @cached_property
    def inputs(self) -> list[Instruction]:
        """What the work reads, but for gathered values."""
        read = dict.fromkeys(operand for node in self.axis for operand in node.operands)
        return [value for value in read if value not in self.axis and value not in self.collectives]

    def dimension(self, value: Instruction) -> int | None:
        """Where the axis lies in an output or an all-gather; None if the blocks are to be added."""
        return self.axis[value].result if value in self.axis else value.ints("dimensions")[0]


@dataclass(frozen=True, eq=False)
class BlockSplit:
    """Each block goes round the ring whole, or as two halves in opposite directions. A whole is half 0."""

    directions: tuple[int, ...] = (1,)
    axis: Axis | None = None
    """None to cut along the site's own axis."""
    dimension: int | None = None
    """Where `axis` lies in the collective's operand."""

    @property
    def count(self) -> int:
        return len(self.directions)

    @property
    def go_both_ways(self) -> bool:
        return -1 in self.directions

    def dimension_in(self, site: Site, value: Instruction) -> int | None:
        if self.axis is None:
            return site.dimension(value)
        return self.axis[value].result if value in self.axis else self.dimension


@dataclass(frozen=True, eq=False)
class RingPlan:
    site: Site
    split: BlockSplit
    rolled: bool
    wire_dtype: str
    """The type in which blocks travel."""
    replicated: frozenset[Instruction] = frozenset()
    """The matmuls after a gather on which devices agree to the bit, and must go on doing so."""

    def parts(self, output: Instruction) -> int:
        """A sum whose halves cover different elements is kept as one array for each."""
        apart = self.site.dimension(output) is None and self.split.dimension_in(self.site, output) is not None
        return self.split.count if apart else 1

    def kept_terms(self, output: Instruction) -> int:
        """How many terms of each part are kept, to be added in one order on all devices. 0 if none."""
        if output not in self.replicated or self.site.dimension(output) is not None:
            return 0
        terms = self.site.blocks * self.split.count // self.parts(output)
        return terms if terms > 2 else 0  # a + b is b + a
