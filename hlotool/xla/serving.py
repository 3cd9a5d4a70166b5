"""The child's side of a `Worker`: requests come on standard input, and replies leave on standard output."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import pickle
import pkgutil
import queue
import signal
import sys
import threading
import traceback
import warnings
from typing import IO

from hlotool.hlo.errors import HloError

GREETING = b"hlotool replies follow\n"


def serve(preload: list[str]) -> None:
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # What runs here reads nothing, and all that it prints goes to the log.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    replies.write(GREETING)
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    waiting: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        receive(requests, waiting)
        kill_group(os.getpid())  # the parent is gone, and a compile can take minutes and many gigabytes

    threading.Thread(target=listen, daemon=True).start()
    for module in preload:
        importlib.import_module(module)
    while True:
        send(replies, _answer(waiting.get()))


def fork(pipes: list[str], environment: dict[str, str]) -> int:
    """Starts another worker, with these as its standard streams, and returns its process id."""
    ends = [os.open(path, os.O_WRONLY if stream else os.O_RDONLY) for stream, path in enumerate(pipes)]
    gc.freeze()  # or the fork's collections would copy every page
    with warnings.catch_warnings(action="ignore"):  # of our other thread, which only waits
        pid = os.fork()
    if pid:
        os.setpgid(pid, pid)
        for end in ends:
            os.close(end)
        return pid
    try:
        for stream, end in enumerate(ends):
            os.dup2(end, stream)
            os.close(end)
        os.environ.update(environment)
        serve([])
    finally:
        os._exit(1)


def _answer(request: bytes) -> bytes:
    try:
        function, args = pickle.loads(request)
        if isinstance(function, str):
            function = pkgutil.resolve_name(function)
        return pickle.dumps(("returned", function(*args)))
    except HloError as error:
        return pickle.dumps(("refused", error))
    except BaseException as error:
        traceback.print_exc()
        return pickle.dumps(("raised", f"{type(error).__name__}: {error}"))


def send(pipe: IO[bytes], message: bytes) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def receive(pipe: IO[bytes], messages: queue.SimpleQueue[bytes]) -> None:
    """Until the other side is gone."""
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            messages.put(pickle.load(pipe))


def kill_group(leader: int) -> None:
    """Ends a worker and the processes that it started, such as a script's data loaders."""
    with contextlib.suppress(OSError):  # all have ended already
        if sys.platform == "win32":
            os.kill(leader, signal.SIGTERM)
        else:
            os.killpg(leader, signal.SIGKILL)
