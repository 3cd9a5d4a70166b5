"""`hlotool.plan`: tries a step in each layout of a machine's devices, and ranks them by throughput.

space lists the candidates; search has each traced, then timed (timing) by workers, and keeps the results in a
journal; ranking orders and explains them.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hlotool.hlo.errors import HloError
from hlotool.machine.machine import resolve_machine, topology_text
from hlotool.machine.options import MachineOptions, options_of, takes
from hlotool.tools.dump import PARTITIONERS
from hlotool.tools.plan.journal import Journal
from hlotool.tools.plan.lowering import StepTracer
from hlotool.tools.plan.ranking import notes, rank
from hlotool.tools.plan.results import Plan, Trial
from hlotool.tools.plan.search import Search
from hlotool.tools.plan.space import Candidate, candidates, offered
from hlotool.tools.plan.workers import DaskCluster, LocalWorkers
from hlotool.xla.environment import require_libtpu
from hlotool.xla.planning.source import read_axes, read_choices

TIMEOUT_SECONDS = 300.0
COMPILE_TIMEOUT_SECONDS = 3600.0
_MOST_DEFAULT_JOBS = 8  # each has two processes that hold JAX


@takes(MachineOptions, without=["mesh"])
def plan(
    build: str | os.PathLike[str] | Callable[..., Any],
    /,
    *,
    topology: str | Sequence[int],
    axes: Sequence[str] | Mapping[str, Sequence[int] | None] | None = None,
    choices: Mapping[str, Sequence[Any] | Mapping[str, Any]] | None = None,
    max_axes: int | None = None,
    args: Sequence[str] = (),
    partitioner: str = "cpu",
    compile: int = 0,
    jobs: int | None = None,
    dask: str | None = None,
    timeout: float | None = TIMEOUT_SECONDS,
    compile_timeout: float | None = COMPILE_TIMEOUT_SECONDS,
    save: str | os.PathLike[str] | None = None,
    fresh: bool = False,
    dumps: str | os.PathLike[str] | None = None,
    log: Callable[[str], None] | None = None,
    **options: Any,
) -> Plan:
    """Rank the layouts of `build(mesh, **choices) -> (step, arguments, tokens in a step)`.

    `build` is that function, or a script that has it beside AXES and CHOICES, which `axes` and `choices`
    then narrow. `log` gets progress, a line at a time. docs/planning.md explains the rest.
    """
    _check_counts(max_axes=(max_axes, 1), jobs=(jobs, 1), compile=(compile, 0))
    machine = resolve_machine(None, topology=topology, **options)
    if partitioner not in PARTITIONERS:
        raise HloError(f"unknown partitioner {partitioner!r}", hint="Give cpu or tpu.")
    if (compile or partitioner == "tpu") and dask is None:
        require_libtpu("compiling the best layouts" if compile else "the TPU's partitioner")
    options = {
        name: option.default for name, option in options_of(MachineOptions).items() if name != "mesh"
    } | options
    options |= {"chip": machine.chip, "topology": topology_text(machine.topology), "slices": machine.slices}
    given_axes, given_choices = read_axes(() if axes is None else axes), read_choices(choices or {})
    jobs, log = jobs or min(_cores(), _MOST_DEFAULT_JOBS), log or (lambda line: None)
    with contextlib.ExitStack() as stack:
        # What a stopped worker leaves behind goes when this folder does.
        temporary = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="hlotool-", ignore_cleanup_errors=True)
        )
        tracer = StepTracer(build, args, given_choices, machine, temporary)
        stack.callback(tracer.close)
        journal = Journal(None if save is None else Path(save), fresh=fresh)
        sizes, labels = offered(tracer.menu(timeout), given_axes, given_choices)
        fixed = {name: values[0] for name, values in labels.items() if len(values) == 1}
        tried = candidates(machine, sizes, labels, max_axes)
        workers = LocalWorkers(jobs, temporary) if dask is None else DaskCluster(dask, log)
        stack.callback(workers.close)
        search = Search(
            tracer, workers, journal, machine, options, partitioner, jobs, _folder(dumps), fixed, log
        )
        stack.callback(search.close)
        log(f"Trying {len(tried)} candidates on {machine} ({machine.devices} devices)")
        trials = search.run(tried, "partitioned", timeout)
        compiled = _compile_best(search, tried, trials, compile, compile_timeout)
    ranked, dropped = rank(tried, trials, compiled, machine)
    return Plan(
        machine=machine,
        ranked=tuple(ranked),
        dropped=tuple(dropped),
        fixed_choices=fixed,
        notes=tuple(notes(ranked, dropped, machine, partitioner)),
    )


def _compile_best(
    search: Search, tried: list[Candidate], trials: list[Trial], count: int, timeout: float | None
) -> dict[int, Trial]:
    """One that turns out too large makes room for the next."""
    compiled: dict[int, Trial] = {}
    while count:
        best = (
            tried.index(entry.candidate) for entry in rank(tried, trials, compiled, search.machine)[0][:count]
        )
        if not (wanted := [number for number in best if number not in compiled]):
            break
        search.log(f"Compiling {len(wanted)} with the TPU compiler")
        compiled |= zip(wanted, search.run([tried[n] for n in wanted], "compiled", timeout), strict=True)
    return compiled


def _check_counts(**counts: tuple[int | None, int]) -> None:
    for name, (count, least) in counts.items():
        if count is not None and (not isinstance(count, int) or count < least):
            raise HloError(f"{name} must be a whole number from {least} up, not {count!r}")


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _folder(name: str | os.PathLike[str] | None) -> Path | None:
    if name is None:
        return None
    try:
        Path(name).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise HloError(f"can't make the folder for dumps: {error.strerror}", source=str(name)) from error
    return Path(name)
