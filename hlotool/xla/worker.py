"""Runs a function in a child process, because XLA answers bad input by aborting, crashing or hanging.

    text = run_in_child("hlotool.xla.convert:proto_to_text", data, doing="reading the proto")

Naming the function by a string lets the parent stay free of JAX. Arguments and results are pickled.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from hlotool.hlo.errors import HloError
from hlotool.xla.environment import child_environment

_POLL_SECONDS = 0.02
_LONGEST_CAUSE = 1500
_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from hlotool.xla.worker import _serve; _serve(sys.argv[2], int(sys.argv[3]))"
)
_FATAL_LOG_LINE = re.compile(r"^F\d{4} [^\]]*\] *(.*)|^(.*(?:Check failed|LLVM ERROR|Fatal).*)", re.MULTILINE)


class ChildError(HloError):
    """The child raised, crashed or ran out of time. `log` is the end of what it printed."""

    log = ""
    timed_out = False


def run_in_child(
    function: str | Callable[..., Any],
    *args: Any,
    doing: str,
    devices: int = 1,
    timeout: float | None = 600,
    until: Callable[[], Any] | None = None,
    hint: str | None = None,
    environment: Mapping[str, str] | None = None,
    on_output: Callable[[str], None] | None = None,
) -> Any:
    """Return `function(*args)`, computed by a new Python process with `devices` CPU devices.

    function:    "package.module:name", or a function defined at the top of an importable module.
    doing:       completes "XLA crashed while ...", in errors, which also carry `hint`.
    until:       polled in the parent. Its first value other than None stops the child and is the
                 result, even if the child has failed by then.
    environment: variables on top of `child_environment`.
    on_output:   gets each line that the child prints, on either stream. They are otherwise dropped.

    An HloError raised in the child is raised here as it was. Any other failure is a ChildError.
    """
    with tempfile.TemporaryDirectory(prefix="hlotool-") as name:
        folder = Path(name)
        (folder / "request").write_bytes(pickle.dumps((function, args)))
        child = Child(folder, child_environment(devices) | dict(environment or {}), on_output)
        try:
            early = child.wait(timeout, until)
        finally:
            child.stop()
        if early is not None:
            return early
        return child.result(doing, timeout, hint)


class Child:
    """The process, and the file that takes its output: a pipe could fill up and block it."""

    def __init__(
        self, folder: Path, environment: dict[str, str], on_output: Callable[[str], None] | None
    ) -> None:
        self.timed_out = False
        self._log = folder / "log"
        self._on_output = on_output
        self._relayed = 0
        path = json.dumps([str(entry) for entry in sys.path])
        command = [sys.executable, "-u", "-P", "-c", _BOOTSTRAP, path, str(folder), str(os.getpid())]
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def wait(self, timeout: float | None, until: Callable[[], Any] | None) -> Any:
        started = time.monotonic()
        while True:
            ended = self._process.poll() is not None
            self._relay(whole_lines_only=not ended)
            early = until() if until else None
            if early is not None or ended:
                return early
            if timeout is not None and time.monotonic() - started > timeout:
                self.timed_out = True
                return None
            time.sleep(_POLL_SECONDS)

    def result(self, doing: str, timeout: float | None, hint: str | None) -> Any:
        """Takes the reply, or says why there is none."""
        reply = self._log.with_name("reply")
        if reply.exists():
            outcome, value = pickle.loads(reply.read_bytes())
            reply.unlink()
            if outcome == "returned":
                return value
            if outcome == "refused":
                raise value
            error = ChildError(f"{doing} failed: {_shorten(value)}", hint=hint)
        elif self.timed_out:
            error = ChildError(f"XLA was still {doing} after {timeout:g} s, and was stopped", hint=hint)
        else:
            error = ChildError(f"XLA crashed while {doing}: {self.cause_of_death()}", hint=hint)
        error.log, error.timed_out = self.log_tail(), self.timed_out
        raise error

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()

    def log_tail(self, size: int = 200_000) -> str:
        with self._log.open("rb") as log:
            log.seek(max(0, self._log.stat().st_size - size))
            return log.read().decode(errors="replace")

    def cause_of_death(self) -> str:
        status = self._process.returncode
        if fatal := _FATAL_LOG_LINE.search(self.log_tail()):
            return _shorten(fatal[1] or fatal[2] or "a failed check")
        if status >= 0:
            return _shorten(f"exit status {status}. {self.log_tail(300)}")
        name = signal.strsignal(-status) or f"signal {-status}"
        return f"{name} (out of memory?)" if -status == signal.SIGKILL else name

    def _relay(self, *, whole_lines_only: bool) -> None:
        if self._on_output is None:
            return
        with self._log.open("rb") as log:
            log.seek(self._relayed)
            data = log.read()
        if whole_lines_only:
            data = data[: data.rfind(b"\n") + 1]
        self._relayed += len(data)
        for line in data.decode(errors="replace").splitlines():
            self._on_output(line)


def _shorten(text: str) -> str:
    text = text.strip()
    return text if len(text) <= _LONGEST_CAUSE else f"{text[:_LONGEST_CAUSE]} ..."


def _serve(name: str, parent: int) -> None:
    """The child's side."""
    folder = Path(name)
    _forbid_core_dumps()
    threading.Thread(target=exit_with, args=(parent,), daemon=True).start()
    answer(folder)
    os._exit(0)  # XLA's threads can take seconds to wind down, or never do


def answer(folder: Path) -> None:
    """Takes the request in `folder`, and leaves its reply there."""
    try:
        request = (folder / "request").read_bytes()
        (folder / "request").unlink()
        function, args = pickle.loads(request)
        if isinstance(function, str):
            module, _, attribute = function.partition(":")
            function = getattr(importlib.import_module(module), attribute)
        reply = pickle.dumps(("returned", function(*args)))
    except HloError as error:
        reply = pickle.dumps(("refused", error))
    except Exception as error:
        traceback.print_exc()
        reply = pickle.dumps(("raised", f"{type(error).__name__}: {error}"))
    (folder / "draft").write_bytes(reply)
    (folder / "draft").replace(folder / "reply")


def _forbid_core_dumps() -> None:
    with contextlib.suppress(ImportError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def exit_with(parent: int) -> None:
    """A compile can take minutes and many gigabytes: don't outlive a parent that was killed."""
    if os.name != "posix":
        return  # elsewhere a launcher may stand between the two
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
