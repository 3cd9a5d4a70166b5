"""Reads the body of a Pallas kernel. A worker does it, since MLIR's reader can crash on damaged input."""

from __future__ import annotations

import atexit
import os
from functools import cache, lru_cache

from hlotool.hlo.errors import HloError
from hlotool.hlo.kernel import Kernel
from hlotool.xla.worker import ChildError, Worker, WorkerPool

__all__ = ["read_kernel", "warm_up"]

_READER = "hlotool.xla.kernels.mosaic"
_MOST_SECONDS = 30  # a damaged length in the bytecode can ask for any amount of time


def read_kernel(body_base64: str) -> Kernel:
    """Describes a `tpu_custom_call`'s `custom_call_config.body`. Raises HloError if it can't be read."""
    kernel = _read(body_base64)
    if isinstance(kernel, str):
        raise HloError(
            f"the kernel's body can't be read: {kernel}",
            hint="If the dump is intact, install a jaxlib at least as new as the one that made it.",
        )
    return kernel


def warm_up() -> None:
    """Starts loading jaxlib in the background, so that the first `read_kernel` needn't wait for it."""
    _readers(os.getpid()).warm_up()


@cache
def _readers(pid: int) -> WorkerPool:
    """One for each process, so that a fork doesn't share its parent's."""
    return WorkerPool(lambda: Worker(environment={"OPENBLAS_NUM_THREADS": "1"}, preload=(_READER,)))


atexit.register(lambda: _readers(os.getpid()).close())


@lru_cache(maxsize=256)
def _read(body: str) -> Kernel | str:
    """Failures are returned, so that they are cached too: a step calls the same kernel many times."""
    try:
        kernel: Kernel = _readers(os.getpid()).call(
            f"{_READER}:read", body, doing="reading a kernel", timeout=_MOST_SECONDS
        )
    except ChildError:
        return "MLIR's reader crashed on it"
    except HloError as error:
        return error.message
    return kernel
