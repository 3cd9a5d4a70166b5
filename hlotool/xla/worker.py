"""Runs functions in child processes, because XLA answers bad input by aborting, crashing or hanging.

    text = run_in_child("hlotool.xla.convert:proto_to_text", data, doing="reading the proto")

Naming the function by a string lets the parent stay free of JAX. Arguments and results are pickled.

This stands on `subprocess` because the pools that were tried don't fit. Those built on multiprocessing's
spawn (pebble 5.2) run the user's script again, and fail if it has no `__main__` guard. loky 3.7 takes three
processes and 0.59 s of CPU for one call, against 0.09 s, and changes the start method of the script in it.
"""

from __future__ import annotations

import contextlib
import json
import math
import multiprocessing
import os
import pickle
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Mapping
from typing import IO, Any

from hlotool.hlo.errors import HloError
from hlotool.xla.environment import child_environment
from hlotool.xla.forked import Forked
from hlotool.xla.serving import GREETING, kill_group, receive, send

CAN_FORK = sys.platform == "linux"

_TICK_SECONDS = 0.01
_IDLE_TICK_SECONDS = 0.5  # with nothing to watch or relay: a reply, or the pipe's end, wakes the caller
_LONGEST_CAUSE = 1500
_LOG_LINES = 2000
_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from hlotool.xla.serving import serve; serve(sys.argv[2:])"
)
_FATAL_LOG_LINE = re.compile(r"^F\d{4} [^\]]*\] *(.*)|^(.*(?:Check failed|LLVM ERROR|Fatal).*)", re.MULTILINE)


class ChildError(HloError):
    """The child raised, crashed or ran out of time. `log` is the end of what it printed."""

    log = ""
    timed_out = False


def run_in_child(
    function: str | Callable[..., Any],
    *args: Any,
    devices: int = 1,
    environment: Mapping[str, str] | None = None,
    on_output: Callable[[str], None] | None = None,
    **options: Any,
) -> Any:
    """Return `function(*args)`, computed by a new `Worker`. `options` are those of `Worker.call`."""
    with contextlib.closing(Worker(devices, environment, on_output)) as worker:
        return worker.call(function, *args, **options)


class Worker:
    """A Python process with `devices` CPU devices, and `environment` on top of `child_environment`.

    `on_output` gets each line that it prints, on either stream. It imports `preload` while it waits.
    With a `parent`, which must have started no JAX backend, it is a fork of that one. Close it first.
    """

    def __init__(
        self,
        devices: int = 1,
        environment: Mapping[str, str] | None = None,
        on_output: Callable[[str], None] | None = None,
        preload: tuple[str, ...] = (),
        parent: Worker | None = None,
    ) -> None:
        self._process: subprocess.Popen[bytes] | Forked
        if parent and parent.is_alive:
            self._process = Forked(parent._ask, environment or {})
        else:
            self._process = _start(child_environment(devices) | dict(environment or {}), preload)
        self._forks = threading.Lock()
        self._on_output = on_output
        self._log: deque[str] = deque(maxlen=_LOG_LINES)
        self._unrelayed: deque[str] = deque(maxlen=None if on_output else 0)
        self._replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._logger = threading.Thread(target=self._read_output, args=(self._process.stderr,), daemon=True)
        self._logger.start()
        threading.Thread(target=self._read_replies, args=(self._process.stdout,), daemon=True).start()

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(
        self,
        function: str | Callable[..., Any],
        *args: Any,
        doing: str,
        timeout: float | None = 600,
        until: Callable[[], Any] | None = None,
        hint: str | None = None,
    ) -> Any:
        """Return `function(*args)`. An HloError is raised as it was, and any other failure as a ChildError.

        function: "package.module:name", or a function defined at the top of an importable module.
        doing:    completes "XLA crashed while ...", in errors, which also carry `hint`.
        until:    asked while we wait. Its first value other than None is the result, even if the child has
                  failed by then.

        Only a worker that returned, or raised an HloError, is left alive.
        """
        assert self._process.stdin
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        outcome, early = None, None
        value: Any = None
        tick = _TICK_SECONDS if until or self._on_output else _IDLE_TICK_SECONDS
        until = until or (lambda: None)
        try:
            with contextlib.suppress(OSError):  # it has died, and will be asked why
                send(self._process.stdin, pickle.dumps((function, args)))
            while outcome is None and early is None and self.is_alive and time.monotonic() < deadline:
                with contextlib.suppress(queue.Empty):
                    if reply := self._replies.get(timeout=tick):
                        outcome, value = pickle.loads(reply)
                    tick = _TICK_SECONDS
                self._relay()
                early = until()
            timed_out = outcome is None and self.is_alive
        finally:
            if outcome not in ("returned", "refused"):
                self.close()
        if early is not None or (early := until()) is not None:
            return early
        if outcome == "returned":
            return value
        if outcome == "refused":
            raise value
        if outcome == "raised":
            error = ChildError(f"{doing} failed: {_shorten(value)}", hint=hint)
        elif timed_out:
            error = ChildError(f"XLA was still {doing} after {timeout:g} s, and was stopped", hint=hint)
        else:
            error = ChildError(f"XLA crashed while {doing}: {self._cause_of_death()}", hint=hint)
        error.log, error.timed_out = "\n".join(self._log.copy()), timed_out
        raise error

    def kill(self) -> None:
        """From any thread. A call that is under way fails."""
        kill_group(self._process.pid)

    def close(self) -> None:
        assert self._process.stdin
        if not self._process.stdin.closed:
            self.kill()
            self._process.wait()
            with contextlib.suppress(OSError):
                self._process.stdin.close()
            self._logger.join(1)  # a daemon that the user's script started may hold the pipe for good
            self._relay()

    def _ask(self, function: str, *args: Any) -> Any:
        """For its forks, from any thread."""
        with self._forks:
            if not self.is_alive:
                raise HloError("the process that starts the workers has ended")
            return self.call(function, *args, doing="starting a worker")

    def _read_output(self, pipe: IO[bytes]) -> None:
        with pipe:
            for data in pipe:
                lines = data.decode(errors="replace").splitlines()
                self._log += lines
                self._unrelayed += lines

    def _read_replies(self, pipe: IO[bytes]) -> None:
        with pipe:
            for line in pipe:  # a sitecustomize may print before the child takes the stream over
                if line.endswith(GREETING):
                    receive(pipe, self._replies)
        self._replies.put(b"")

    def _relay(self) -> None:
        for _ in range(len(self._unrelayed)):
            assert self._on_output
            self._on_output(self._unrelayed.popleft())

    def _cause_of_death(self) -> str:
        status, log = self._process.wait(), "\n".join(self._log.copy())
        if fatal := _FATAL_LOG_LINE.search(log):
            return _shorten(fatal[1] or fatal[2] or "a failed check")
        if status >= 0:
            return _shorten(f"exit status {status}. {log[-300:]}")
        name = signal.strsignal(-status) or f"signal {-status}"
        return f"{name} (out of memory?)" if -status == signal.SIGKILL else name


def _start(environment: Mapping[str, str], preload: tuple[str, ...]) -> subprocess.Popen[bytes]:
    path = json.dumps([str(entry) for entry in sys.path])
    # In a session of its own, Ctrl-C is ours alone to act on, and what it starts can be ended with it.
    return subprocess.Popen(
        [sys.executable, "-u", "-P", "-c", _BOOTSTRAP, path, *preload],
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )


class WorkerPool:
    """Workers that stay for many calls, from any number of threads, so that Python and JAX start once."""

    def __init__(self, start: Callable[[], Worker], *, reuse: bool = True) -> None:
        """Without `reuse`, each call has a new one."""
        self._start, self._reuse = start, reuse
        self._lock = threading.Lock()
        self._idle: list[Worker] = []
        self._busy: set[Worker] = set()
        self._closed = False

    def warm_up(self) -> None:
        with self._lock:
            if not (self._idle or self._busy):
                self._idle.append(self._start())

    def call(self, function: str, *args: Any, doing: str, timeout: float | None) -> Any:
        with self._lock:
            if self._closed:
                raise HloError(f"{doing} was cancelled")
            while self._idle and not self._idle[-1].is_alive:
                self._idle.pop().close()
            worker = self._idle.pop() if self._idle else self._start()
            self._busy.add(worker)
        try:
            return worker.call(function, *args, doing=doing, timeout=timeout)
        finally:
            with self._lock:
                self._busy.remove(worker)
                if self._closed or not self._reuse:
                    worker.close()
                else:
                    self._idle.append(worker)

    def close(self) -> None:
        """Also ends the calls that are under way."""
        with self._lock:
            self._closed = True
            for worker in self._busy:
                worker.kill()
            while self._idle:
                self._idle.pop().close()


def run_in_fork(function: Callable[[], Any], *, until: Callable[[], Any]) -> list[str]:
    """Runs `function` until it ends or `until` holds, and returns the lines of its standard error.

    A fork needn't import JAX again, which takes a second. Use it only on Linux, and in a worker that has
    started no JAX backend: threads, libtpu and other systems' libraries don't survive one.
    """

    def run() -> None:
        os.dup2(log.fileno(), 2)
        function()

    with tempfile.TemporaryFile("w+", errors="replace") as log:
        fork = multiprocessing.get_context("fork").Process(target=run)
        with warnings.catch_warnings(action="ignore"):  # of the worker's other thread, which only waits
            fork.start()
        while fork.is_alive() and not until():
            fork.join(_TICK_SECONDS)
        fork.kill()
        fork.join()
        log.seek(0)
        return log.read().splitlines()


def _shorten(text: str) -> str:
    text = text.strip()
    return text if len(text) <= _LONGEST_CAUSE else f"{text[:_LONGEST_CAUSE]} ..."
