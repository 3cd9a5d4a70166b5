"""Takes candidates through the user's function and the workers, and saves each as it finishes."""

from __future__ import annotations

import hashlib
import re
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hlotool.hlo.errors import HloError
from hlotool.machine.machine import Machine
from hlotool.tools.plan.journal import Journal, Record
from hlotool.tools.plan.lowering import StepTracer, toolchain
from hlotool.tools.plan.results import Figures, Trial
from hlotool.tools.plan.space import Candidate
from hlotool.tools.plan.timing import Job
from hlotool.tools.plan.workers import DaskCluster, LocalWorkers
from hlotool.xla.planning.source import Label, Traced
from hlotool.xla.worker import ChildError

_HEARTBEAT_SECONDS = 30
_OUT_OF_HBM = re.compile(r"RESOURCE_EXHAUSTED.*?\bhbm\b", re.IGNORECASE | re.DOTALL)
_HBM_USED = re.compile(r"Used (\S+) of (\S+) hbm")


@dataclass
class Search:
    tracer: StepTracer
    workers: LocalWorkers | DaskCluster
    journal: Journal
    machine: Machine
    machine_options: dict[str, Any]
    partitioner: str
    jobs: int
    dumps: Path | None
    fixed_choices: dict[str, Label]
    log: Callable[[str], None]

    def __post_init__(self) -> None:
        self._threads = ThreadPoolExecutor(self.jobs)
        self._code = self.tracer.fingerprint
        self._settings = repr((self.machine_options, sorted(toolchain().items())))

    def close(self) -> None:
        self.tracer.close()
        self._threads.shutdown(cancel_futures=True)

    def run(self, candidates: Sequence[Candidate], stage: str, timeout: float | None) -> list[Trial]:
        trials = {n: trial for n, c in enumerate(candidates) if (trial := self._saved(c, stage))}
        if trials:
            self.log(f"{len(trials)} of {len(candidates)} were saved by an earlier search")
        waiting = {n: candidate for n, candidate in enumerate(candidates) if n not in trials}
        for number, trial in self._finish(waiting, stage, timeout):
            trials[number] = trial
            name = candidates[number].name(self.fixed_choices)
            self.log(f"[{len(trials)}/{len(candidates)}] {name}: {_outcome(trial)}")
        return [trials[number] for number in range(len(candidates))]

    def _finish(
        self, candidates: dict[int, Candidate], stage: str, timeout: float | None
    ) -> Iterator[tuple[int, Trial]]:
        """Each candidate is traced here, then timed by a worker. No more start than cores are free."""
        waiting, started = deque(candidates), time.monotonic()
        running: dict[Future[Any], tuple[int, Traced | None]] = {}
        while waiting or running:
            busy = sum(traced is None or self.workers.takes_local_cores for _, traced in running.values())
            for _ in range(min(len(waiting), self.jobs - busy)):
                number = waiting.popleft()
                running[self._trace(candidates[number], timeout)] = number, None
            done = wait(running, _HEARTBEAT_SECONDS, FIRST_COMPLETED).done
            if not done:
                self.log(f"  {len(running)} under way, {time.monotonic() - started:.0f} s so far")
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

    def _trace(self, candidate: Candidate, timeout: float | None) -> Future[Traced]:
        placed = candidate.placed_on(self.machine)
        return self._threads.submit(self.tracer.trace, placed, candidate.mesh, candidate.choices, timeout)

    def _time(self, candidate: Candidate, stage: str, traced: Traced, timeout: float | None) -> Future[Any]:
        assert traced.program is not None
        job = Job(
            candidate, traced.program, stage, self.machine_options, self.dumps is not None, self.partitioner
        )
        return self.workers.submit(job, timeout)

    def _timed(self, candidate: Candidate, stage: str, figures: Figures, text: str | None) -> Trial:
        digest = None
        if text is not None and (path := self._dump_path(candidate, stage)):
            try:
                path.write_bytes(text.encode("utf-8", "surrogateescape"))
                digest = _file_digest(path)
            except OSError as error:
                self.log(f"note: can't write {path}: {error.strerror}")
        if not figures.step_seconds:
            return Trial(status="failed", reason="the step does no work: it must return what it computes")
        return Trial(status="timed", figures=figures, dump_digest=digest)

    def _saved(self, candidate: Candidate, stage: str) -> Trial | None:
        """A saved trial, if neither the code nor anything that it read has changed."""
        for record in self._records(candidate, stage):
            if record.code == self._code and self.tracer.unchanged(record.reads):
                return record.trial
        return None

    def _known(self, candidate: Candidate, stage: str, traced: Traced) -> Trial | None:
        """A refusal, or the saved trial of the same program: an edit needn't change every candidate."""
        if traced.refusal is not None:
            return Trial(status="refused", reason=traced.refusal)
        return next((r.trial for r in self._records(candidate, stage) if r.digest == traced.digest), None)

    def _records(self, candidate: Candidate, stage: str) -> list[Record]:
        path = self._dump_path(candidate, stage)
        records = self.journal.find(self._key(candidate, stage))
        if path is None:
            return records
        there = _file_digest(path)
        return [r for r in records if not r.trial.figures or (there and r.trial.dump_digest == there)]

    def _save(self, candidate: Candidate, stage: str, trial: Trial, traced: Traced | None) -> Trial:
        """Failures aren't saved. They may be the computer's, and the next search tries them again."""
        if traced is None or trial.status in ("failed", "timed-out"):
            return trial
        if trial.figures:
            assumptions = tuple(dict.fromkeys(trial.figures.assumptions + traced.notes))
            trial = replace(trial, figures=replace(trial.figures, assumptions=assumptions))
        trial = replace(trial, tokens=traced.tokens)
        self.journal.add(Record(self._key(candidate, stage), trial, self._code, traced.reads, traced.digest))
        return trial

    def _key(self, candidate: Candidate, stage: str) -> str:
        maker = self.partitioner if stage == "partitioned" else "tpu"
        return hashlib.sha256(f"{self._settings} {stage} {maker} {candidate!r}".encode()).hexdigest()

    def _dump_path(self, candidate: Candidate, stage: str) -> Path | None:
        return self.dumps / dump_name(candidate, stage) if self.dumps else None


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


def _outcome(trial: Trial) -> str:
    if trial.figures is None:
        return f"{trial.status.replace('-', ' ')}: {trial.reason}"
    rate, memory = trial.tokens / trial.figures.step_seconds, trial.figures.peak_hbm_bytes / 2**30
    return f"{rate:,.0f} tokens/s in {memory:.3g} GiB"
