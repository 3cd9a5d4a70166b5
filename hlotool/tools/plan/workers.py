"""Where programs are partitioned, compiled and timed: in child processes here, or on a Dask cluster."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from hlotool import __version__
from hlotool.hlo.errors import HloError
from hlotool.tools.plan.lowering import Processes
from hlotool.tools.plan.timing import Job
from hlotool.xla.worker import Worker, WorkerPool

_CONNECT_SECONDS = 10
_DOING = {"partitioned": "partitioning and timing", "compiled": "compiling and timing"}


class LocalWorkers:
    takes_local_cores = True

    def __init__(self, jobs: int, processes: Processes) -> None:
        self._threads = ThreadPoolExecutor(jobs)
        self._children = WorkerPool(processes.start)

    def submit(self, job: Job, timeout: float | None) -> Future[Any]:
        return self._threads.submit(_time, self._children, job, timeout)

    def close(self) -> None:
        self._children.close()
        self._threads.shutdown(cancel_futures=True)


class DaskCluster:
    takes_local_cores = False

    def __init__(self, address: str, log: Callable[[str], None]) -> None:
        try:
            from distributed import Client
        except ImportError as error:
            raise HloError(
                "running on a cluster needs Dask", hint="Install it with: pip install 'hlotool[dask]'"
            ) from error
        try:
            self._client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise HloError(
                f"can't reach a Dask scheduler at {address}: {error}",
                hint="Give the address that `dask scheduler` prints, such as tcp://HOST:8786.",
            ) from error
        self._executor = self._client.get_executor(pure=False)
        threads = sum(self._client.nthreads().values())
        log(f"The cluster runs {threads} at once" if threads else "The cluster has no workers yet: waiting")

    def submit(self, job: Job, timeout: float | None) -> Future[Any]:
        try:
            future: Future[Any] = self._executor.submit(_time_on_cluster, job, timeout, __version__)
        except Exception as error:
            raise HloError(
                f"lost the Dask scheduler: {error}", hint="A saved search goes on from here."
            ) from error
        return future

    def close(self) -> None:
        self._executor.shutdown(wait=False)
        self._client.close()


def _time(children: Worker | WorkerPool, job: Job, timeout: float | None) -> Any:
    return children.call("hlotool.tools.plan.timing:run", job, doing=_DOING[job.stage], timeout=timeout)


def _time_on_cluster(job: Job, timeout: float | None, version: str) -> Any:
    """In a child of the Dask worker, which XLA then can't crash or hang."""
    if version != __version__:
        raise HloError(f"the Dask worker has hlotool {__version__}, not {version}")
    with (
        tempfile.TemporaryDirectory(prefix="hlotool-", ignore_cleanup_errors=True) as temporary,
        contextlib.closing(Worker(environment={"TMPDIR": temporary})) as worker,
    ):
        return _time(worker, job, timeout)
