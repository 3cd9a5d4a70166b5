"""Keeps Orbax from saving zeros, which a real run would then resume from.

It writes from C++ and to buckets, where no audit hook sees it.
"""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

_ORBAX = "orbax.checkpoint"
_SAVERS = ("Checkpointer", "AsyncCheckpointer", "CheckpointManager")


def skip_saves(on_skip: Callable[[], None]) -> None:
    sys.meta_path.insert(0, _Finder(on_skip))


class _Finder:
    """Orbax takes seconds to import, so it is patched only if the script imports it."""

    def __init__(self, on_skip: Callable[[], None]) -> None:
        self._on_skip = on_skip
        self._is_searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != _ORBAX or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                self._patch(module)

            spec.loader.exec_module = execute_and_patch
        return spec

    def _patch(self, orbax: Any) -> None:
        def skip(*args: Any, **kwargs: Any) -> bool:
            self._on_skip()
            return False  # what a manager says of a step that it doesn't save

        def skip_in_background(*args: Any, **kwargs: Any) -> Future[bool]:
            done: Future[bool] = Future()
            done.set_result(skip())
            return done

        for saver in _SAVERS:
            if hasattr(orbax, saver):
                getattr(orbax, saver).save = skip
        functions = getattr(orbax, "v1", None)
        for name in dir(functions):
            if name.startswith("save"):
                setattr(functions, name, skip_in_background if name.endswith("async") else skip)
