"""Child processes that stay for many calls, so that Python and JAX start once. Imports no JAX."""

from __future__ import annotations

import pickle
import shutil
import signal
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from hlotool.hlo.errors import HloError
from hlotool.xla.environment import child_environment
from hlotool.xla.worker import Child, ChildError, answer

_POLL_SECONDS = 0.01


class Residents:
    """Like `run_in_child`, from any number of threads. Each call takes an idle child or starts one.

    A child that crashes, hangs or raises anything but an HloError is not used again.
    """

    def __init__(self, devices: int = 1) -> None:
        self._devices = devices
        self._lock = threading.Lock()
        self._idle: list[_Resident] = []
        self._closed = False

    def call(self, function: str, *args: Any, doing: str, timeout: float | None) -> Any:
        with self._lock:
            if self._closed:
                raise HloError(f"{doing} was cancelled")
            resident = self._idle.pop() if self._idle else _Resident(self._devices)
        sound = True
        try:
            resident.post(function, args)
            resident.child.wait(timeout, lambda: self._closed or resident.has_replied() or None)
            if not resident.has_replied():
                resident.child.stop()
            return resident.child.result(doing, timeout, None)
        except BaseException as error:
            sound = isinstance(error, HloError) and not isinstance(error, ChildError)
            raise
        finally:
            with self._lock:
                if sound and not self._closed:
                    self._idle.append(resident)
                else:
                    resident.stop()

    def close(self) -> None:
        """Also ends the calls that are under way."""
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop().stop()


class _Resident:
    def __init__(self, devices: int) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="hlotool-"))
        (self._folder / "request").write_bytes(pickle.dumps((_stay, (self._folder,))))
        # What its own children leave behind goes when this folder does.
        self.child = Child(self._folder, child_environment(devices) | {"TMPDIR": str(self._folder)}, None)

    def post(self, function: str, args: tuple[Any, ...]) -> None:
        (self._folder / "unsent").write_bytes(pickle.dumps((function, args)))
        (self._folder / "unsent").replace(self._folder / "next")

    def has_replied(self) -> bool:
        return (self._folder / "reply").exists()

    def stop(self) -> None:
        self.child.stop()
        shutil.rmtree(self._folder, ignore_errors=True)


def _stay(folder: Path) -> None:
    """The child's side."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches us too, but is the parent's to act on
    while True:
        if (folder / "next").exists():
            (folder / "next").replace(folder / "request")
            answer(folder)
        time.sleep(_POLL_SECONDS)
