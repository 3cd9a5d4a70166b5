"""Partitions in a fork of this process, which spares each program the second that importing JAX takes.

A compile can only be stopped by ending its process. Use this only in a child of ours that has started no
JAX backend, whose threads wouldn't survive the fork.
"""

from __future__ import annotations

import os
import signal
import sys
import tempfile
import threading
import time
import warnings
from typing import Any, NoReturn

from hlotool.xla import stages
from hlotool.xla.program import Program
from hlotool.xla.worker import exit_with

_POLL_SECONDS = 0.01
_REPLICATED = b"Involuntary full rematerialization"


class Partitioner:
    """Stands in for `stages.partitioned_text`, and falls back on it: that can say why a compile fails."""

    replicated = 0
    """The arrays that XLA could reshard only by replicating them."""

    def __call__(self, program: Program, *args: Any, **options: Any) -> str:
        # Neither libtpu nor other systems' libraries survive a fork.
        if sys.platform == "linux" and options.get("tpu") is None:
            with stages.watch_partitioner(program.devices) as watch, tempfile.TemporaryFile() as log:
                if text := _in_fork(program, watch, log.fileno()):
                    log.seek(0)
                    self.replicated = log.read().count(_REPLICATED)
                    return text
        return stages.partitioned_text(program, *args, **options)


def _in_fork(program: Program, watch: stages.PartitionerWatch, log: int) -> str | None:
    from hlotool.xla.compiler import compile_for_cpu

    def compile_and_exit(parent: int) -> NoReturn:
        try:
            os.dup2(log, 2)
            threading.Thread(target=exit_with, args=(parent,), daemon=True).start()
            compile_for_cpu(program, watch.options)
        finally:
            os._exit(0)

    parent = os.getpid()
    with warnings.catch_warnings(action="ignore"):  # of our one other thread, which holds no lock
        child = os.fork()
    if not child:
        compile_and_exit(parent)
    while not os.waitpid(child, os.WNOHANG)[0]:
        if watch.poll():
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            break
        time.sleep(_POLL_SECONDS)
    return watch.poll()
