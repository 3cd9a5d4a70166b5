"""Turns MLIR bytecode into text in a child process, because MLIR's reader can crash on damaged input."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import subprocess
import sys
import threading
from pathlib import Path


class UndecodableError(Exception):
    pass


class Decoder:
    """One child serves every request, and is replaced if it dies."""

    def __init__(self) -> None:
        self._forget()

    def _forget(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._lock = threading.RLock()

    def start(self) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._child is None or self._child.poll() is not None:
                self.stop()
                self._child = subprocess.Popen(
                    [sys.executable, "-P", str(Path(__file__).with_name("child.py"))],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
                )
            return self._child

    def stop(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            child.kill()
            with contextlib.suppress(OSError), child:
                pass  # leaving the block closes the pipes and reaps the child

    def decode(self, body_base64: str) -> str:
        with self._lock:
            try:
                reply = self._ask(body_base64)
            except (OSError, ValueError) as error:
                self.stop()
                raise UndecodableError("MLIR's reader crashed on it") from error
            except BaseException:
                self.stop()  # after an interrupt, the pending reply would answer the next request
                raise
        if "error" in reply:
            raise UndecodableError(reply["error"])
        return reply["text"]

    def _ask(self, body_base64: str) -> dict[str, str]:
        child = self.start()
        assert child.stdin and child.stdout
        child.stdin.write(json.dumps(body_base64).encode() + b"\n")
        child.stdin.flush()
        reply: dict[str, str] = json.loads(child.stdout.readline())
        return reply


DECODER = Decoder()
atexit.register(DECODER.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=DECODER._forget)
