"""Takes candidates through the user's code and the workers, and saves each as it finishes."""

from __future__ import annotations

import hashlib
import re
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hlotool.hlo.errors import HloError
from hlotool.tools.plan.command import given_tokens
from hlotool.tools.plan.goal import Goal
from hlotool.tools.plan.journal import Journal, Record
from hlotool.tools.plan.lowering import CommandTracer, StepTracer, toolchain
from hlotool.tools.plan.progress import Reporter
from hlotool.tools.plan.pruning import Bound, Pruner
from hlotool.tools.plan.results import Figures, Trial
from hlotool.tools.plan.space import Candidate
from hlotool.tools.plan.timing import Job
from hlotool.tools.plan.workers import DaskCluster, LocalWorkers
from hlotool.units import bytes_apart, seconds_text
from hlotool.xla.environment import child_environment
from hlotool.xla.planning.reads import still_hold
from hlotool.xla.planning.source import Traced
from hlotool.xla.worker import ChildError

_HEARTBEAT_SECONDS = 30
_OUT_OF_HBM = re.compile(r"RESOURCE_EXHAUSTED.*?\bhbm\b", re.IGNORECASE | re.DOTALL)
_HBM_USED = re.compile(r"Used (\S+) of (\S+) hbm")


@dataclass(kw_only=True)
class Search:
    tracer: StepTracer | CommandTracer
    workers: LocalWorkers | DaskCluster
    journal: Journal
    goal: Goal
    pruner: Pruner | None
    """None for an exhaustive search."""
    reporter: Reporter
    options: Mapping[str, Any]
    """The model's, but for the chip and topology."""
    tokens: str | float | None
    partitioner: str
    jobs: int
    dumps: Path | None
    before_tracing: Callable[[], None]

    def __post_init__(self) -> None:
        self._threads = ThreadPoolExecutor(self.jobs)
        self._toolchain = sorted(toolchain().items())
        self._environment = child_environment()
        self._by_program: dict[object, Trial] = {}

    def close(self) -> None:
        self.tracer.close()
        self._threads.shutdown(cancel_futures=True)

    def run(self, candidates: Sequence[Candidate], stage: str, timeout: float | None) -> list[Trial]:
        trials = {n: trial for n, c in enumerate(candidates) if (trial := self._saved(c, stage))}
        for number, trial in trials.items():
            trials[number] = self._learnt(candidates[number], stage, trial)
        self.reporter.resume([(candidates[n], trial) for n, trial in trials.items()], len(candidates))
        # What a bound ruled out is asked again at the end, in case the bound has failed since.
        while waiting := {n: c for n, c in enumerate(candidates) if self._is_open(c, trials.get(n))}:
            self.reporter.done -= len(waiting.keys() & trials.keys())
            self.before_tracing()
            for number, trial in self._finish(waiting, stage, timeout):
                trials[number] = self._learnt(candidates[number], stage, trial)
                self.reporter.finished(candidates[number], trials[number])
        return [trials[number] for number in range(len(candidates))]

    def _is_open(self, candidate: Candidate, trial: Trial | None) -> bool:
        if trial is None or trial.status != "skipped" or not trial.least_seconds:
            return trial is None
        bound = self._bound(candidate, "partitioned")
        return not (bound and bound.is_beaten(trial.tokens, trial.least_seconds))

    def _learnt(self, candidate: Candidate, stage: str, trial: Trial) -> Trial:
        if tokens := self._given_tokens(candidate):
            trial = replace(trial, tokens=tokens, counted=f"--tokens {self.tokens}")
        if pruner := self._pruner(stage):
            pruner.learn(candidate, trial)
        return trial

    def _given_tokens(self, candidate: Candidate) -> float | None:
        machine = self.goal.machine(candidate)
        return None if self.tokens is None else given_tokens(self.tokens, candidate, machine)

    def _pruner(self, stage: str) -> Pruner | None:
        return self.pruner if stage == "partitioned" else None

    def _bound(self, candidate: Candidate, stage: str) -> Bound | None:
        """A loop may be given fewer trips than the program has."""
        pruner = None if self.options.get("trip_counts") else self._pruner(stage)
        return pruner.bound(candidate, self._given_tokens(candidate)) if pruner else None

    def _finish(
        self, candidates: dict[int, Candidate], stage: str, timeout: float | None
    ) -> Iterator[tuple[int, Trial]]:
        """Each candidate is traced here, then timed by a worker. No more start than cores are free."""
        waiting, started, pruner = deque(candidates), time.monotonic(), self._pruner(stage)
        running: dict[Future[Any], tuple[int, Traced | None]] = {}
        while waiting or running:
            busy = sum(traced is None or self.workers.takes_local_cores for _, traced in running.values())
            if waiting and busy < self.jobs:
                number = waiting.popleft()
                if smaller := pruner and pruner.outgrown(candidates[number]):
                    yield number, Trial(status="skipped", reason=f"it doesn't fit even with {smaller}")
                else:
                    running[self._trace(candidates[number], stage, timeout)] = number, None
                continue
            done = wait(running, _HEARTBEAT_SECONDS, FIRST_COMPLETED).done
            if not done:
                self.reporter.waiting(len(running), time.monotonic() - started)
            for future in done:
                number, traced = running.pop(future)
                candidate = candidates[number]
                trial = _failure(future, timeout)
                if trial is None and traced is None:
                    traced = future.result()
                    if (trial := self._known(candidate, stage, traced)) is None:
                        running[self._time(candidate, stage, traced, timeout)] = number, traced
                        continue
                elif trial is None:
                    trial = self._timed(candidate, stage, *future.result())
                yield number, self._save(candidate, stage, trial, traced)

    def _trace(self, candidate: Candidate, stage: str, timeout: float | None) -> Future[Traced]:
        machine, bound = self.goal.machine(candidate), self._bound(candidate, stage)
        return self._threads.submit(self.tracer.trace, candidate, machine, bound, timeout)

    def _time(self, candidate: Candidate, stage: str, traced: Traced, timeout: float | None) -> Future[Any]:
        assert traced.program is not None
        options, wants_text = self._options(candidate), self.dumps is not None
        job = Job(candidate, traced.program, stage, options, wants_text, self.partitioner, traced.axis_names)
        return self.workers.submit(job, timeout)

    def _options(self, candidate: Candidate) -> dict[str, Any]:
        machine = self.goal.machine(candidate)
        return {**self.options, "chip": machine.chip, "topology": machine.topology, "slices": machine.slices}

    def _timed(self, candidate: Candidate, stage: str, figures: Figures, text: str | None) -> Trial:
        digest = None
        if text is not None and (path := self._dump_path(candidate, stage)):
            try:
                path.write_bytes(text.encode("utf-8", "surrogateescape"))
                digest = _file_digest(path)
            except OSError as error:
                self.reporter.log(f"note: can't write {path}: {error.strerror}")
        if not figures.step_seconds:
            return Trial(status="failed", reason="the step does no work: it must return what it computes")
        return Trial(status="timed", figures=figures, dump_digest=digest)

    def _saved(self, candidate: Candidate, stage: str) -> Trial | None:
        """A saved trial, if neither the code nor anything that it read has changed."""
        for record in self._records(candidate, stage):
            if record.code == self.tracer.fingerprint(candidate) and still_hold(
                record.reads, self._environment
            ):
                return record.trial
        return None

    def _known(self, candidate: Candidate, stage: str, traced: Traced) -> Trial | None:
        """What needs no timing. An edit, or a choice, needn't change the program."""
        if traced.refusal is not None:
            return Trial(status="refused", reason=traced.refusal)
        if traced.program is None:
            reason = f"can't win: its matmuls and collectives alone take {seconds_text(traced.least_seconds)}"
            return Trial(status="skipped", reason=reason)
        usable = self.goal.machine(candidate).usable_hbm_bytes
        if self._pruner(stage) and traced.argument_bytes > usable:
            need = "{} of HBM, and it has {}".format(*bytes_apart(traced.argument_bytes, usable))
            return Trial(status="too-large", reason=f"its arguments alone need {need}")
        same = (r.trial for r in self._records(candidate, stage) if r.digest == traced.digest)
        return next(
            same, None if self.dumps else self._by_program.get(_program_key(candidate, stage, traced))
        )

    def _records(self, candidate: Candidate, stage: str) -> list[Record]:
        path = self._dump_path(candidate, stage)
        records = self.journal.find(self._key(candidate, stage))
        if self.pruner is None and stage == "partitioned":
            records = [r for r in records if r.trial.figures or r.trial.status == "refused"]
        if path is None:
            return records
        there = _file_digest(path)
        return [r for r in records if not r.trial.figures or (there and r.trial.dump_digest == there)]

    def _save(self, candidate: Candidate, stage: str, trial: Trial, traced: Traced | None) -> Trial:
        """Failures aren't saved. They may be the computer's, and the next search tries them again."""
        if traced is None or trial.status in ("failed", "timed-out"):
            return trial
        if trial.figures:
            self._by_program[_program_key(candidate, stage, traced)] = trial
            assumptions = tuple(dict.fromkeys(trial.figures.assumptions + traced.notes))
            trial = replace(trial, figures=replace(trial.figures, assumptions=assumptions))
        trial = replace(trial, tokens=traced.tokens, counted=traced.counted)
        trial = replace(trial, argument_bytes=traced.argument_bytes, least_seconds=traced.least_seconds)
        code = self.tracer.fingerprint(candidate)
        self.journal.add(Record(self._key(candidate, stage), trial, code, traced.reads, traced.digest))
        return trial

    def _key(self, candidate: Candidate, stage: str) -> str:
        """It is the same whichever other machines are searched."""
        maker = self.partitioner if stage == "partitioned" else "tpu"
        settings = sorted(self._options(candidate).items()), self._toolchain
        return hashlib.sha256(
            repr((settings, stage, maker, replace(candidate, machine=""))).encode()
        ).hexdigest()

    def _dump_path(self, candidate: Candidate, stage: str) -> Path | None:
        return self.dumps / dump_name(candidate, stage) if self.dumps else None


def _program_key(candidate: Candidate, stage: str, traced: Traced) -> object:
    return candidate.machine, *candidate.mesh.items(), stage, traced.digest


def dump_name(candidate: Candidate, stage: str) -> str:
    name = re.sub(r"[^\w=.]+", "-", str(candidate), flags=re.ASCII).strip("-")
    if len(name) > 200:
        name = f"{name[:180]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    return f"{name}.{stage}.hlo"


def _file_digest(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


def _failure(future: Future[Any], timeout: float | None) -> Trial | None:
    try:
        future.result()
    except HloError as error:
        if isinstance(error, ChildError) and error.timed_out:
            return Trial(status="timed-out", reason=f"stopped after {timeout:g} s")
        if _OUT_OF_HBM.search(error.message):
            used = _HBM_USED.search(error.message)
            need = f": it needs {used[1]} of {used[2]}" if used else ""
            return Trial(status="too-large", reason=f"the TPU compiler ran out of HBM{need}")
        return Trial(status="failed", reason=error.message.partition("\n")[0].removeprefix("XLA "))
    except Exception as error:  # a cluster has its own ways to lose a job
        return Trial(status="failed", reason=f"{type(error).__name__}: {error}")
    return None
