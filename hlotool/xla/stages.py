"""A Program's HLO text at each stage of compilation, each from a child process. Imports no JAX."""

from __future__ import annotations

import functools
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from hlotool.hlo.errors import HloError
from hlotool.xla import schemas
from hlotool.xla.argument_shardings import with_argument_shardings
from hlotool.xla.environment import require_libtpu
from hlotool.xla.program import Program
from hlotool.xla.target import Target
from hlotool.xla.worker import run_in_child, run_in_fork

_COMPILER = "hlotool.xla.compiler"


def lowered_text(program: Program, *, timeout: float | None = None) -> str:
    text: str = run_in_child(
        f"{_COMPILER}:lowered_text", program, doing=f"converting {program.name} to HLO", timeout=timeout
    )
    return text


def partitioned_text(
    program: Program,
    options: Mapping[str, Any] | None = None,
    *,
    tpu: Target | None = None,
    timeout: float | None = None,
    on_output: Callable[[str], None] | None = None,
) -> str:
    """The per-device program, from the CPU compiler's partitioner, or from that of `tpu`.

    Compiler options reach only the TPU's: the CPU compiler refuses flags that it doesn't know.
    """
    with PartitionerWatch(program.devices) as watch:
        if tpu is None or program.devices == 1:  # the TPU compiler doesn't partition for one device
            call: tuple[Any, ...] = ("compile_for_cpu", program, watch.options)
        else:
            require_libtpu("the TPU's partitioner")
            flags = program.compiler_options | dict(options or {})
            call = ("compile_for_tpu", program, flags | watch.options, tpu)
        text: str = watch.run(
            *call,
            doing=f"partitioning {program.name}",
            timeout=timeout,
            environment=_libtpu_flags(program),
            on_output=on_output,
        )
        return text


def partitioned_text_in_worker(
    program: Program, *args: Any, on_output: Callable[[str], None], **options: Any
) -> str:
    """The same, faster, for a worker that partitions many programs and has started no JAX backend."""
    if sys.platform == "linux" and options.get("tpu") is None:
        from hlotool.xla.compiler import compile_for_cpu

        with PartitionerWatch(program.devices) as watch:
            log = run_in_fork(functools.partial(compile_for_cpu, program, watch.options), until=watch.poll)
            if text := watch.poll():
                on_output("\n".join(log))
                return str(text)
    # After a fork that failed, this says why.
    return partitioned_text(program, *args, on_output=on_output, **options)


def compiled_text(
    program: Program, options: Mapping[str, Any] | None = None, *, tpu: Target, timeout: float | None = None
) -> str:
    require_libtpu("the compiled stage")
    text: str = run_in_child(
        f"{_COMPILER}:compile_for_tpu",
        program,
        program.compiler_options | dict(options or {}),
        tpu,
        doing=f"compiling {program.name} for {tpu.chip}",
        timeout=timeout,
        environment=_libtpu_flags(program),
        hint="The partitioned stage stops before the TPU compiler, and can be analyzed too.",
    )
    return text


def _libtpu_flags(program: Program) -> dict[str, str]:
    return {} if program.libtpu_flags is None else {"LIBTPU_INIT_ARGS": program.libtpu_flags}


class PartitionerWatch:
    """Waits for XLA to dump the partitioned module, which it does long before a compile ends.

    XLA hands it to no callback, so its folder has to be watched. The result is text, or a module's proto.
    """

    def __init__(self, devices: int, *, as_proto: bool = False) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="hlotool-")
        # One CPU device has no partitioner, but a pipeline that removes the shardings.
        self._alone = devices == 1
        self._as_proto = as_proto
        self._module: Any = None
        self.options = {
            "xla_dump_to": self._folder.name,
            "xla_dump_hlo_pass_re": ".*" if self._alone else ".*spmd-partitioning",
            "xla_dump_hlo_module_re": ".*",
            "xla_dump_hlo_as_proto" if as_proto else "xla_dump_hlo_as_text": True,
            "xla_dump_large_constants": True,
        }

    def __enter__(self) -> PartitionerWatch:
        return self

    def __exit__(self, *error: object) -> None:
        self._folder.cleanup()

    def poll(self) -> Any:
        """None while XLA has not written all of it."""
        if self._module is None and (path := self._find()):
            self._module = _whole_proto(path) if self._as_proto else _whole_text(path)
            before = next(path.parent.glob("*.before_spmd-partitioning.txt"), None)
            if self._module and before:
                self._module = with_argument_shardings(self._module, _whole_text(before) or "")
        return self._module

    def run(self, function: str, *args: Any, **options: Any) -> Any:
        """Compiles in a child, which is stopped once the partitioner is done. `args` hold our `options`."""
        run_in_child(
            function if ":" in function else f"{_COMPILER}:{function}", *args, until=self.poll, **options
        )
        if self._module is None:
            raise HloError(
                "XLA compiled the module without dumping what its partitioner made",
                hint="Dump the lowered or the compiled stage, and please report your version of jaxlib.",
            )
        return self._module

    def _find(self) -> Path | None:
        dumps = sorted(
            Path(self._folder.name).glob(f"*.after_*.before_*.{'pb' if self._as_proto else 'txt'}")
        )
        if not self._alone:
            return next((path for path in dumps if "spmd-partitioning.before_" in path.name), None)
        removal = [path for path in dumps if ".sharding-removal." in path.name]
        return removal[-1] if removal and removal[-1] != dumps[-1] else None


def _whole_text(path: Path) -> str | None:
    """The entry computation comes last."""
    text = path.read_text(errors="surrogateescape")
    return text if "\nENTRY " in text and text.rstrip().endswith("\n}") else None


def _whole_proto(path: Path) -> bytes | None:
    dump = schemas.read_message("xla.HloProto", path.read_bytes())
    return dump.hlo_module.SerializeToString() if dump and dump.HasField("hlo_module") else None
