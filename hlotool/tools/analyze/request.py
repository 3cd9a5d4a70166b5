"""What an estimate was asked for, so that it can be asked again with one thing changed."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from hlotool.costmodel.estimate import Estimate
from hlotool.hlo import Module
from hlotool.machine.chip import Chip
from hlotool.machine.flag_text import read_flags
from hlotool.machine.flags import changes_a_default
from hlotool.machine.machine import vmem_limit_bytes
from hlotool.machine.options import ModelOptions, options_of


@dataclass(frozen=True)
class Request:
    module: Module
    options: Mapping[str, Any]
    chip: Chip
    as_is: bool = False

    @property
    def is_of_script(self) -> bool:
        return "--" in self.module.loaded_as

    def changed(self, options: Mapping[str, Any]) -> Request:
        """Flags are added to those given before."""
        flags = read_flags(self.options.get("flags")) | read_flags(options.get("flags"))
        return replace(self, options={**self.options, **options, "flags": flags})

    def command(self, name: str, *arguments: str) -> str:
        """For a shell. A module that came from no file is called step.hlo."""
        given = self.module.loaded_as or ("step.hlo",)
        named, own = 1 + (given[0] == "-m"), given.index("--") if self.is_of_script else len(given)
        flags = read_flags(self.options.get("flags"))
        recorded = self.module.hints.get("flags", "")
        effective = {n: v for n, v in flags.items() if n in recorded or changes_a_default(n, v, self.chip)}
        options = {**self.options, "flags": effective}
        words = [word for keyword, value in options.items() for word in _words(keyword, value)]
        words += ["--as-is"] * (self.as_is and name in ("analyze", "diff"))
        if given[0] == "--sample" and name != "analyze":
            return ""
        words += given[own:] if given[own + 1 :] else ()
        return shlex.join(["hlotool", name, *given[:named], *arguments, *given[named:own], *words])


REQUESTS: WeakKeyDictionary[Estimate, Request] = WeakKeyDictionary()


def _words(keyword: str, value: Any) -> Iterator[str]:
    option = options_of(ModelOptions)[keyword]
    if value is None or (isinstance(value, str | float) and value == option.default):
        return
    name = "--" + (keyword.removesuffix("s") if option.is_mapping else keyword).replace("_", "-")
    if keyword == "vmem_limit":
        texts = [f"{vmem_limit_bytes(value) >> 10}KiB"]
    elif option.is_mapping:
        texts = [f"{key}={_text(each, keyword)}" for key, each in value.items()]
    else:
        texts = [_text(value, keyword)]
    for text in texts:
        yield from (name, text)


def _text(value: Any, keyword: str) -> str:
    if isinstance(value, Chip):
        return value.name
    if isinstance(value, Mapping):
        return ",".join(f"{key}:{figure}" for key, figure in value.items())
    if isinstance(value, str | os.PathLike):
        return str(value)
    if keyword == "custom_calls":
        return f"{value * 1e6:f}us"
    numbers = value.ravel().tolist() if hasattr(value, "ravel") else value
    is_many = isinstance(numbers, list | tuple | range)
    return ("x" if keyword == "topology" else ",").join(map(str, numbers)) if is_many else str(value)
