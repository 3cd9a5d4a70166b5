"""Whether a rewrite kept a module's results, found by running both on CPU devices."""

from __future__ import annotations

from hlotool.hlo import HloError, Module, parse, verify
from hlotool.hlo.stages import device_count, needs_partitioning
from hlotool.tools.verify.obstacles import obstacle
from hlotool.tools.verify.verdict import Equivalence
from hlotool.xla.partition import partition
from hlotool.xla.worker import run_in_child

__all__ = ["Equivalence", "check_equivalence"]


def check_equivalence(
    before: Module | str,
    after: Module | str,
    *,
    seed: int = 0,
    tolerance: float | None = None,
    timeout: float | None = 300,
) -> Equivalence:
    """Runs both under XLA, with different random data on each device, and compares their results.

    The answer's `status` is "equal", "different" or "not verified", and only "equal" is true. XLA runs in a
    child process, so if it crashes, or is still running after `timeout` seconds, that is "not verified".
    `tolerance` is the relative error to allow a rewrite that approximates on purpose.
    """
    if tolerance is not None and not 0 < tolerance < 1:
        raise HloError(f"tolerance={tolerance} is not between 0 and 1", hint="It is a relative error.")
    if seed < 0:
        raise HloError(f"seed={seed} is negative")
    modules = [parse(module) if isinstance(module, str) else module for module in (before, after)]
    for module in modules:
        verify(module)
    try:
        first, second = (_per_device(module, timeout) for module in modules)
        if reason := obstacle(first) or obstacle(second):
            return Equivalence("not verified", reason)
        verdict: Equivalence = run_in_child(
            "hlotool.tools.verify.compare:compare",
            first,
            second,
            seed,
            tolerance,
            doing="running the modules",
            devices=max(device_count(first), device_count(second)),
            timeout=timeout,
        )
    except HloError as error:
        return Equivalence("not verified", error.message)
    return verdict


def _per_device(module: Module, timeout: float | None) -> Module:
    if not needs_partitioning(module):
        return module
    partitioned = parse(partition(str(module), device_count(module), timeout=timeout), module.source)
    partitioned.hints["partitioner"] = "cpu"
    return partitioned
