"""Calls a Python function on each module in the middle of XLA's compilation of it."""

from __future__ import annotations

import contextlib
import re
import threading
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from hlotool.hlo import Module, parse
from hlotool.xla import schemas
from hlotool.xla.convert import proto_to_text, text_to_proto
from hlotool.xla.environment import protect_process

protect_process()

import jax  # noqa: E402
from jax._src import compilation_cache  # noqa: E402
from jax.extend import xla as jax_xla  # noqa: E402
from jaxlib import _hlo, _jax  # noqa: E402

_COMPILED_EVENT = "/jax/core/compile/backend_compile_duration"
# Fields of HloModuleProto that HLO text has no place for. Without the shardings JAX can't read the results.
_NOT_IN_TEXT = ("cross_program_prefetches", "spmd_output_sharding", "spmd_parameters_shardings")


@dataclass
class Hook:
    """`rewrite` gets a module and its platform, and returns a new one, or None to leave it alone."""

    rewrite: Callable[[Module, str], Module | None]
    wants: Callable[[str], bool]
    """Whether to rewrite the module of this name."""
    missed: list[str] = field(default_factory=list)
    """Wanted modules that XLA compiled without calling us."""
    failure: BaseException | None = None
    _called: set[str] = field(default_factory=set)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def transform(self, proto: bytes, platform: str) -> bytes | None:
        name = _hlo.HloModule.from_serialized_hlo_module_proto(proto).name
        if not self.wants(name):
            return None
        with self._lock:  # XLA may compile on several threads
            self._called.add(_letters(name))
            try:
                after = self.rewrite(parse(proto_to_text(proto), name), platform)
                return None if after is None else text_to_proto(str(after)) + _not_in_text(proto)
            except BaseException as error:
                self.failure = self.failure or error
                raise

    def note_compiled(self, event: str, seconds: float, **facts: Any) -> None:
        name = re.sub(r"[^\w.-]", "_", str(facts.get("fun_name", ""))).rstrip("_")
        if event == _COMPILED_EVENT and self.wants(name):
            if _letters(name) not in self._called:
                self.missed.append(name)
            self._called.discard(_letters(name))


@contextlib.contextmanager
def registered(hook: Hook, *, after_scheduler: bool) -> Iterator[None]:
    """On the CPU compiler, and on the TPU's if it has been loaded."""
    stage = jax_xla.PipelineStage.POST_SCHEDULER if after_scheduler else jax_xla.PipelineStage.PRE_SCHEDULER
    name = f"hlotool-{uuid.uuid4().hex[:8]}"
    with contextlib.ExitStack() as undo:
        undo.enter_context(_without_caches())
        for platform in _platforms():
            where = {"name": name, "stage": stage, "platforms": platform}
            jax_xla.register_hlo_module_transformation(_callback(hook, platform), **where)
            undo.callback(jax_xla.clear_hlo_module_transformation, **where)
        listener = hook.note_compiled
        jax.monitoring.register_event_duration_secs_listener(listener)
        undo.callback(jax.monitoring.unregister_event_duration_listener, listener)
        try:
            yield
        except jax.errors.JaxRuntimeError:
            # XLA has flattened the pass's exception into a string.
            if hook.failure is None:
                raise
            raise hook.failure from hook.failure.__cause__


def why_missed() -> str:
    return (
        f"This is jaxlib {jax.lib.__version__}. The TPU compiler calls Python passes only in newer ones "
        "(0.12 does, 0.10 doesn't), and only if its devices or topology were made before the `with`. "
        "hlotool.jit works on every version."
    )


def _callback(hook: Hook, platform: str) -> Callable[[bytes], bytes | None]:
    return lambda proto: hook.transform(proto, platform)


def _platforms() -> list[str]:
    jax.devices()  # on a real TPU, this is what loads its compiler
    has_tpu_compiler = _jax.pjrt_plugin_loaded("tpu") and _jax.pjrt_plugin_initialized("tpu")
    return ["cpu", "tpu"] if has_tpu_compiler else ["cpu"]


@contextlib.contextmanager
def _without_caches() -> Iterator[None]:
    """No cache has the hook in its key: none may answer for it, or keep what was compiled under it."""

    def forget(*, use_persistent_cache: bool) -> None:
        jax.config.update("jax_enable_compilation_cache", use_persistent_cache)
        compilation_cache.reset_cache()  # in memory only; JAX otherwise reads that setting once
        jax.clear_caches()

    was_used = jax.config.jax_enable_compilation_cache
    forget(use_persistent_cache=False)
    try:
        yield
    finally:
        forget(use_persistent_cache=was_used)


def _not_in_text(proto: bytes) -> bytes:
    """The part of a module that printing loses. Appended to a module's bytes, it joins that module."""
    module = schemas.new_message("xla.HloModuleProto").FromString(proto)
    kept = {field.name: value for field, value in module.ListFields() if field.name in _NOT_IN_TEXT}
    return bytes(type(module)(**kept).SerializeToString())


def _letters(name: str) -> str:
    """JAX and XLA spell a name's punctuation differently."""
    return re.sub(r"[^A-Za-z0-9]", "", name)
