"""Splits the work around collectives along the batch, so that one chunk computes while another waits.

    compute   [ layer 1 ]          [ layer 2 ]              [1a][1b][2a][2b]
    network              [ sum 1  ]           [ sum 2  ]        [1a][1b][2a][2b]

`rules` says what is legal, `regions` finds the batch, `profit` picks the number of chunks,
and `rewrite` and `stagger` edit the module.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from hlotool.analysis.divergence import ANSWERED_ELSEWHERE, Divergence
from hlotool.hlo import HloError, Module, opcodes
from hlotool.passes.cleanup.traffic import shrink_collectives
from hlotool.passes.overdecompose.flow import Dataflow
from hlotool.passes.overdecompose.profit import ChunkChoice, ChunkChooser
from hlotool.passes.overdecompose.regions import find_regions
from hlotool.passes.overdecompose.remarks import report
from hlotool.passes.overdecompose.rewrite import rewrite
from hlotool.rewrite.base import Pass, PassContext

__all__ = ["OverDecompose"]


@dataclass(frozen=True)
class OverDecompose(Pass):
    """Splits the batch into staggered chunks, so that one computes while another communicates."""

    name: ClassVar[str] = "over-decompose"
    needs_dataflow: ClassVar[bool] = True

    chunks: int | None = None
    """Into how many chunks to split. By default the cost model picks, for each computation."""

    def __post_init__(self) -> None:
        if self.chunks is not None and (not isinstance(self.chunks, int) or self.chunks < 2):
            raise HloError(
                f"over-decompose can't split work into {self.chunks!r} chunks",
                hint="Give a whole number of 2 or more, or leave it out for the cost model to pick.",
            )

    def run(self, module: Module, context: PassContext) -> None:
        shrink_collectives(module)  # XLA would, but can't once barriers stand between the chunks
        fixed = Divergence(module).answered_elsewhere
        # Loop bodies come first, so that the code around a loop is judged with the loop as it will be.
        for computation in reversed(module.control_computations()):
            collectives = computation.find(*opcodes.COLLECTIVE)
            if not collectives or computation in fixed:
                for collective in collectives:
                    context.declined(collective, ANSWERED_ELSEWHERE)
                continue
            flow = Dataflow(computation)
            choice = self._choose(flow, context)
            is_taken = bool(choice.regions) and (choice.pays or context.force)
            report(flow, choice, context, is_taken=is_taken)
            if is_taken:
                chunkings = {
                    op: chunking for region in choice.regions for op, chunking in region.chunkings.items()
                }
                rewrite(flow, chunkings, choice.chunks)

    def _choose(self, flow: Dataflow, context: PassContext) -> ChunkChoice:
        if self.chunks and context.force:
            regions = find_regions(flow, self.chunks)
            return ChunkChoice(self.chunks, found=regions, regions=regions)
        chooser = ChunkChooser(flow, context)
        return chooser.within_the_step(chooser.attempt(self.chunks) if self.chunks else chooser.best())
