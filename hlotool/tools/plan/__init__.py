"""`hlotool.plan`: tries a step with each choice, layout and machine, and ranks them.

space lists the candidates; search has each traced (lowering), then timed (timing) by workers unless pruning
rules it out, and keeps the results in a journal; ranking orders them as the goal asks.
"""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hlotool.hlo.errors import HloError
from hlotool.machine.chip import Chip
from hlotool.machine.options import ModelOptions, machine_part, options_of, takes
from hlotool.machine.prices import read_prices
from hlotool.machine.throughput import read_tokens
from hlotool.tools.dump import PARTITIONERS
from hlotool.tools.plan.command import Command, flags_to_launch, given_tokens, is_command
from hlotool.tools.plan.goal import Goal, machines_for
from hlotool.tools.plan.journal import Journal
from hlotool.tools.plan.lowering import CommandTracer, Processes, StepTracer
from hlotool.tools.plan.notes import notes
from hlotool.tools.plan.progress import Reporter
from hlotool.tools.plan.pruning import Pruner
from hlotool.tools.plan.ranking import rank, rankings
from hlotool.tools.plan.results import Entry, Plan, Progress, Trial
from hlotool.tools.plan.rounds import climb, compile_best
from hlotool.tools.plan.search import Search
from hlotool.tools.plan.space import candidates, offered
from hlotool.tools.plan.typed import as_meant
from hlotool.tools.plan.workers import DaskCluster, LocalWorkers
from hlotool.xla.environment import require_libtpu
from hlotool.xla.planning.source import read_axes, read_choices
from hlotool.xla.script.capture import Script, find_script

TIMEOUT_SECONDS = 300.0
COMPILE_TIMEOUT_SECONDS = 3600.0
_MANY = 100
_MOST_DEFAULT_JOBS = 8  # each has two processes that hold JAX


@takes(ModelOptions)
def plan(
    build: str | os.PathLike[str] | Callable[..., Any],
    /,
    *,
    chips: Sequence[str | os.PathLike[str] | Chip] = (),
    topologies: Sequence[str | Sequence[int]] = (),
    axes: Sequence[str] | Mapping[str, Sequence[int] | None] | None = None,
    choices: Mapping[str, Sequence[Any] | Mapping[str, Any]] | None = None,
    max_axes: int | None = None,
    args: Sequence[str] = (),
    as_module: bool = False,
    module: str | None = None,
    tokens: str | float | None = None,
    run_tokens: str | float | None = None,
    rank_by: str = "speed",
    prices: Mapping[str, float] | None = None,
    each: Sequence[str] = (),
    max_latency: float | Mapping[str, float] | None = None,
    exhaustive: bool = False,
    quick: bool = False,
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
    progress: Callable[[Progress], None] | None = None,
    **options: Any,
) -> Plan:
    """Rank the ways to run a step. docs/planning.md explains the options.

    `build` is any script, with a `{name}` in `args` for each of `choices`. Or it is the function
    `build(mesh, **choices) -> (step, arguments, tokens in a step)`, or a script that has that beside AXES
    and CHOICES, which `axes` and `choices` then narrow. `log` gets progress, a line at a time,
    and `progress` gets the count done and the best so far in place of the line for each candidate.
    """
    _check_counts(max_axes=(max_axes, 1), jobs=(jobs, 1), compile=(compile, 0))
    if partitioner not in PARTITIONERS:
        raise HloError(f"unknown partitioner {partitioner!r}", hint="Give cpu or tpu.")
    if exhaustive and quick:
        raise HloError("a search is either exhaustive or quick")
    options = {name: option.default for name, option in options_of(ModelOptions).items()} | options
    chips, topologies = _several(options.pop("chip"), chips), _several(options.pop("topology"), topologies)
    machines = machines_for(chips or [None], topologies, machine_part(options))
    if (compile or partitioner == "tpu") and dask is None:
        require_libtpu("compiling the best layouts" if compile else "the TPU's partitioner")
    limits = {"": max_latency} if isinstance(max_latency, int | float) else max_latency or {}
    goal = Goal(
        machines,
        rank_by,
        read_prices(prices or {}, [machine.chip for machine in machines.values()]),
        tuple(dict.fromkeys(_several(None, each))),
        {str(value): seconds for value, seconds in limits.items()},
        None if run_tokens is None else read_tokens(run_tokens, "run"),
    )
    given_axes = read_axes(() if axes is None else as_meant(axes))
    given_choices = read_choices(as_meant(choices or {}))
    source = build if callable(build) else find_script(build, as_module=as_module)
    args, names, command = tuple(map(str, args)), [*given_axes, *given_choices], None
    if isinstance(source, Script) and is_command(source, [*args, module or ""], names, bool(given_axes)):
        given_choices = read_choices(as_meant(choices or {}, for_command=True))
        command = Command(source, args, given_choices, module)
        command.check(names)
    elif module is not None or options["mesh"] is not None:
        raise HloError(
            "--module and --mesh are for a command: `build` is given its mesh, and returns its step"
        )
    jobs, log = jobs or min(_cores(), _MOST_DEFAULT_JOBS), log or _ignore
    for name in command.unfilled(names) if command else ():
        log(f"note: no --choice or --axis is called {name}, so the script gets {{{name}}} as it stands")
    journal = Journal(None if save is None else Path(save), fresh=fresh)
    with contextlib.ExitStack() as stack:
        # What a stopped worker leaves behind goes when this folder does.
        temporary = tempfile.TemporaryDirectory(prefix="hlotool-", ignore_cleanup_errors=True)
        processes = stack.enter_context(contextlib.closing(Processes(stack.enter_context(temporary))))
        tracer: StepTracer | CommandTracer
        if command:
            tracer = CommandTracer(command, processes)
            stack.callback(tracer.end_importer)
            before_tracing = functools.cache(functools.partial(tracer.import_ahead, timeout))
            sizes, labels = given_axes, {name: tuple(values) for name, values in given_choices.items()}
        else:
            tracer = StepTracer(source, args, given_choices, list(machines.values()), processes)
            stack.callback(tracer.close)
            before_tracing = functools.cache(_ignore)
            sizes, labels = offered(tracer.menu(timeout), given_axes, given_choices)
        goal.check(labels)
        fixed = {name: values[0] for name, values in labels.items() if len(values) == 1}
        tried = candidates(machines, sizes, labels, max_axes, vary_order=not command)
        for candidate in tried if tokens is not None else ():
            given_tokens(tokens or 0, candidate, goal.machine(candidate))  # a bad formula is refused now
        workers = LocalWorkers(jobs, processes) if dask is None else DaskCluster(dask, log)
        stack.callback(workers.close)
        search = Search(
            tracer=tracer,
            workers=workers,
            journal=journal,
            goal=goal,
            pruner=None if exhaustive or dumps is not None else Pruner(goal, max(compile, 1)),
            reporter=Reporter(goal, fixed, log, progress),
            options=options,
            tokens=tokens,
            partitioner=partitioner,
            jobs=jobs,
            dumps=_folder(dumps),
            before_tracing=before_tracing,
        )
        stack.callback(search.close)
        where = ", ".join(f"{machine} ({machine.devices} devices)" for machine in machines.values())
        log(f"Trying {'some of ' if quick else ''}{len(tried)} candidates on {where}")
        if len(tried) > _MANY and not (quick or exhaustive):
            log("--quick would try only those near the best so far")
        trials = climb(search, tried, timeout) if quick else search.run(tried, "partitioned", timeout)
        _check_options_were_used(trials)
        compiled = compile_best(search, tried, trials, compile, compile_timeout)
    ranked, dropped = ([_launched(e, command) for e in part] for part in rank(tried, trials, compiled, goal))
    return Plan(
        machine=ranked[0].machine if ranked else next(iter(machines.values())),
        ranked=tuple(ranked),
        dropped=tuple(dropped),
        fixed_choices=fixed,
        notes=tuple(dict.fromkeys(notes(ranked, dropped, goal))),
        rankings=tuple(rankings(tried, ranked, dropped, goal)),
        rank_by=rank_by,
        each=goal.each,
        machines=tuple(machines.values()),
        is_command=command is not None,
    )


def _launched(entry: Entry, command: Command | None) -> Entry:
    flags = flags_to_launch(entry.machine)
    launch = f"{flags} {command.launch(entry.candidate)}" if command else flags and f"export {flags}"
    return replace(entry, launch=launch.lstrip())


def _check_options_were_used(trials: Sequence[Trial]) -> None:
    """A custom call or a loop may be in some candidates only. One that is in none is a mistake."""
    unused = [trial.figures.unused_options for trial in trials if trial.figures]
    for name, complaint in unused[0].items() if unused else ():
        if all(name in others for others in unused):
            raise HloError(complaint)


def _several(one: Any, several: Sequence[Any]) -> list[Any]:
    return ([] if one is None else [one]) + (several.split(",") if isinstance(several, str) else [*several])


def _ignore(*_: object) -> None:
    pass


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
