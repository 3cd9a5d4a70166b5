"""Starts a worker as a fork of another, which has done the imports. That takes milliseconds, not seconds."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from hlotool.hlo.errors import HloError


class Forked:
    """As much of `subprocess.Popen` as a `Worker` uses. `ask` calls a function in the parent. Linux only."""

    def __init__(self, ask: Callable[..., Any], environment: Mapping[str, str]) -> None:
        self._ask = ask
        self.returncode: int | None = None
        (requests, stdin), (stdout, replies), (stderr, log) = os.pipe(), os.pipe(), os.pipe()
        self.stdin, self.stdout = os.fdopen(stdin, "wb"), os.fdopen(stdout, "rb")
        self.stderr = os.fdopen(stderr, "rb")
        theirs = (requests, replies, log)
        try:
            paths = [f"/proc/{os.getpid()}/fd/{end}" for end in theirs]
            self.pid: int = ask("hlotool.xla.serving:fork", paths, dict(environment))
        except BaseException:
            for ours in (self.stdin, self.stdout, self.stderr):
                ours.close()
            raise
        finally:
            for end in theirs:
                os.close(end)

    def poll(self) -> int | None:
        return self.returncode if self.returncode is not None or self._is_running() else self.wait()

    def wait(self) -> int:
        if self.returncode is None:
            try:
                self.returncode = os.waitstatus_to_exitcode(self._ask("os:waitpid", self.pid, 0)[1])
            except HloError:  # the parent is gone, and the status with it
                self.returncode = -signal.SIGKILL
        return self.returncode

    def _is_running(self) -> bool:
        try:
            state = Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b")")[2].split()[0]
        except OSError:
            return False
        return state != b"Z"
