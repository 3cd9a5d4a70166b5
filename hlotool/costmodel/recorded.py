"""What a compiled module gives away about the machine that it was compiled for."""

from __future__ import annotations

import re
from typing import Any

from hlotool.hlo import Module

_SCOPED = re.compile(
    r'"(used_)?scoped_memory_configs":\[\{"memory_space":"?1"?,"offset":"?\d+"?,"size":"?(\d{1,12})'
)
_SLICE_LIST = re.compile(r'_xla_megascale_target="\{([\d,:]{1,4000})\}x')
_LEAST_LIMIT = 1 << 20


def vmem_figures(module: Module) -> tuple[int | None, int]:
    """The scoped VMEM limit if its fusions state it, and the most that a matmul says it uses.

    The compiler gives simple fusions only a part of the limit, so the limit is the largest stated.
    """
    limit = used = 0
    for computation in module.control_computations():
        for fusion in computation.find("fusion"):
            for is_use, size in _SCOPED.findall(fusion.attr("backend_config") or ""):
                if not is_use:
                    limit = max(limit, int(size))
                elif fusion.mentions("convolution_algorithm_config"):
                    used = max(used, int(size))
    return limit if limit >= _LEAST_LIMIT else None, used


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


def used_vmem_bytes(config: dict[str, Any], key: str = "used_scoped_memory_configs") -> int:
    """The scoped VMEM that a backend config says that its op uses, or under another key, may use."""
    entries = config.get(key)
    sizes = [
        int(entry["size"])
        for entry in (entries if isinstance(entries, list) else ())
        if isinstance(entry, dict)
        and str(entry.get("memory_space")) == "1"
        and str(entry.get("size")).isdecimal()
    ]
    return max(sizes, default=0)
