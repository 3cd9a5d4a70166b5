"""What a compiled module gives away about the machine that it was compiled for."""

from __future__ import annotations

import re
from collections import Counter

from hlotool.hlo import Module

_SCOPED = re.compile(
    r'"(used_)?scoped_memory_configs":\[\{"memory_space":"?1"?,"offset":"?\d+"?,"size":"?(\d{1,12})'
)
_SLICE_LIST = re.compile(r'_xla_megascale_target="\{([\d,:]{1,4000})\}x')
_FUSIONS_EXAMINED = 400


def vmem_figures(module: Module) -> tuple[int | None, int]:
    """The scoped VMEM limit if most fusions state it, and the most that any fusion says it uses."""
    limits: Counter[int] = Counter()
    used = 0
    fusions = [
        fusion for computation in module.control_computations() for fusion in computation.find("fusion")
    ]
    examined = fusions[:: len(fusions) // _FUSIONS_EXAMINED + 1]
    for fusion in examined:
        for is_use, size in _SCOPED.findall(fusion.attr("backend_config") or ""):
            if not is_use:
                limits[int(size)] += 1
            elif fusion.mentions("convolution_algorithm_config"):
                used = max(used, int(size))
    limit, count = limits.most_common(1)[0] if limits else (0, 0)
    return limit if 2 * count > len(examined) and limit >= 1 << 20 else None, used


def slice_count(module: Module) -> int | None:
    """The slices that its transfers between slices name."""
    counts = set()
    for send in module.find("send"):
        if listed := _SLICE_LIST.search(send.attr("frontend_attributes") or ""):
            ranges = ([int(n) for n in part.split(":") if n] for part in listed.group(1).split(","))
            counts.add(sum(ends[-1] - ends[0] + 1 for ends in ranges if ends))
        elif send.mentions("_xla_megascale_target"):
            counts.add(2)
    return max(counts | {2}) if counts else None
