"""What the TPU compiler does to a partitioned module, as far as that can be predicted cheaply.

For estimates only: some steps assume what a dump leaves out, so the result may not be the same program.
"""

from __future__ import annotations

from hlotool.compiler.narrowing import narrow_matmul_operands
from hlotool.compiler.offloading import offload_to_host
from hlotool.compiler.whole_reductions import reduce_whole_arrays
from hlotool.hlo import Module
from hlotool.passes.cleanup import clean_up, form_reduce_scatters
from hlotool.passes.cleanup.layouts import is_laid_out
from hlotool.passes.fusion import Fusion
from hlotool.passes.schedule import Schedule
from hlotool.rewrite.base import PassContext


def imitate_compiler(module: Module, context: PassContext) -> list[str]:
    """Returns a sentence for each thing that it assumed."""
    notes = []
    clean_up(module)
    if assumed := form_reduce_scatters(module, assume_tables=True):
        notes.append(
            f"The dump leaves out the offsets of the slices after {len(assumed)} all-reduces, such as "
            f"{assumed[0]}. They are assumed to be in device order, which makes each a reduce-scatter."
        )
    notes += reduce_whole_arrays(module, context.machine)
    notes += offload_to_host(module)
    Fusion(cleanup=False, like_xla=True).run(module, context)
    notes += imitate_precision(module)
    Schedule(like_xla=True).run(module, context)
    return notes


def imitate_precision(module: Module) -> list[str]:
    if is_laid_out(module) or not (count := narrow_matmul_operands(module)):
        return []
    return [
        f"{count} f32 arrays that only default-precision matmuls read are taken to be stored and sent as "
        "bf16, as the TPU compiler would."
    ]
