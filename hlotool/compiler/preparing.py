"""Makes of any module what the TPU would run, so that it can be timed."""

from __future__ import annotations

from hlotool.compiler.imitation import imitate_compiler, imitate_precision
from hlotool.compiler.names import restore_names, tagged_text
from hlotool.compiler.whole_reductions import reduce_whole_arrays
from hlotool.costmodel.model import CostModel
from hlotool.hlo import Module, opcodes, parse, stages
from hlotool.hlo.gc_pause import gc_paused
from hlotool.passes.schedule import Schedule
from hlotool.rewrite.base import PassContext


def prepare(module: Module, cost: CostModel, *, as_is: bool = False) -> tuple[Module, list[str]]:
    """The module to time, and sentences on what was done to it. The argument is left as it is."""
    ready, notes = partitioned(module)
    mode = cost.machine.collectives
    compiles = not as_is and not ready.is_scheduled
    is_ours = not as_is and ready.is_scheduled and "scheduler" in ready.hints
    if not compiles and not is_ours and mode == "as-compiled":
        return ready, notes
    with gc_paused():
        ready = ready.copy() if ready is module else ready
        context = PassContext(cost).quiet()
        if compiles:
            notes.append(
                "The module isn't compiled, so hlotool fused and scheduled it as the TPU compiler would. "
                "The compiler's peak HBM can be far higher or lower. --as-is times it as written."
            )
            notes += imitate_compiler(ready, context)
        elif is_ours:  # the compiler has yet to choose its types, as it had for the module that it came from
            notes += imitate_precision(ready) + reduce_whole_arrays(ready, cost.machine)
            if not ready.find("fusion") and ready.find(*opcodes.ELEMENTWISE):
                notes.append(
                    "The module was scheduled but never fused, so each op goes through HBM by itself."
                )
        if not compiles and mode != "as-compiled":
            notes.append(f"The module was scheduled again, for {mode} collectives.")
            Schedule(like_xla=True).run(ready, context)
    return ready, notes


def partitioned(module: Module) -> tuple[Module, list[str]]:
    """The module itself if it is one device's program already."""
    if not stages.needs_partitioning(module):
        return module, []
    from hlotool.xla.partition import partition

    devices = module.num_partitions if module.num_partitions > 1 else stages.device_count(module)
    result = parse(partition(tagged_text(module), devices), f"{module.source or module.name} (partitioned)")
    restore_names(result, module)
    if module.num_partitions > 1 and module.replica_count > 1:  # XLA partitioned one replica
        result.attrs["replica_count"] = str(module.replica_count)
    result.hints = {**module.hints, "partitioner": "cpu"}
    result.notes = list(module.notes)
    return result, [
        f"The module had global shapes, so it was first partitioned for {devices} devices by XLA's CPU "
        "partitioner, whose choices can differ from the TPU's."
    ]
