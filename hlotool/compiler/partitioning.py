"""Makes one device's program of a module with global shapes.

Evidence: this is XLA's own partitioner, as built for the CPU. The TPU's has other options, and makes
windowed einsums.
"""

from __future__ import annotations

import re

from hlotool.compiler.names import restore_names, tagged_text
from hlotool.hlo import Instruction, Module, parse, stages
from hlotool.hlo.sources import op_name

# JAX's own collectives. Inside a shard_map, names don't always say that they are.
_ONLY_BY_HAND = re.compile(r"(?:^|/)(?:all_gather|all_to_all|ppermute|psum|reduce_scatter)\w*$")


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


def by_cpu_partitioner(module: Module) -> bool:
    """XLA's own dumps don't say, but by then the TPU compiler has given the arguments tiles."""
    if "partitioner" in module.hints:
        return module.hints["partitioner"] == "cpu"
    return "_spmd" in module.entry.name and "T(" not in module.attrs.get("entry_computation_layout", "T(")


def by_the_user(instruction: Instruction) -> bool:
    """Whether it was written for one device, or may have been: the partitioner leaves that as it is."""
    name = op_name(instruction)
    return not name or "shard_map" in name or _ONLY_BY_HAND.search(name) is not None
