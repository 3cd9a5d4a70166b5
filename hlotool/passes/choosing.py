"""From what the user gives as a pipeline to passes that can run.

A pass is given as a name, `FILE.py:NAME` or `MODULE:NAME`, each with options in parentheses, or as a
`Pass`, a subclass of it, or a function.
"""

from __future__ import annotations

import difflib
import functools
import importlib
import inspect
import re
import runpy
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from hlotool.hlo import HloError
from hlotool.passes.registry import PASSES, built_in
from hlotool.rewrite.base import FunctionPass, Pass
from hlotool.rewrite.manager import failure
from hlotool.rewrite.options import parse_options

PassLike = str | Pass | type[Pass] | Callable[..., object]

_COMMA_OUTSIDE_PARENTHESES = re.compile(r",(?![^()]*\))")
_WITH_OPTIONS = re.compile(r"(.*?)\(([^()]*)\)", re.DOTALL)
_SPELLING = (
    "Write a pass as NAME, FILE.py:NAME or MODULE:NAME, with any options as NAME(key=value,key=value)."
)


def choose_passes(passes: PassLike | Iterable[PassLike]) -> list[Pass]:
    """A string may list several with commas. "none" stands for no pass."""
    given = [passes] if isinstance(passes, str) or not isinstance(passes, Iterable) else list(passes)
    chosen = []
    for item in given:
        if not isinstance(item, str):
            chosen.append(_instance(item, "", getattr(item, "__name__", repr(item))))
        elif item.strip() != "none":
            chosen += [_from_text(text.strip()) for text in _COMMA_OUTSIDE_PARENTHESES.split(item)]
    return chosen


def _from_text(text: str) -> Pass:
    match = _WITH_OPTIONS.fullmatch(text)
    name, options = (match[1].strip(), match[2]) if match else (text, "")
    if name in PASSES:
        return _instance(built_in(name), options, name)
    home, _, attribute = name.rpartition(":")
    if home and attribute.isidentifier():
        return _instance(_load(home, attribute), options, attribute)
    close = difflib.get_close_matches(name, PASSES, n=1)
    raise HloError(
        f"there is no pass named {name!r}" + (f"; did you mean {close[0]}?" if close else ""),
        hint=f"The built-in passes are {', '.join(sorted(PASSES))}. {_SPELLING}",
    )


def _instance(found: object, options: str, name: str) -> Pass:
    if isinstance(found, Pass):
        if options.strip():
            raise HloError(f"the pass {name} already has its options", hint="Name its class instead.")
        return found
    is_class = isinstance(found, type)
    if not callable(found) or (isinstance(found, type) and not issubclass(found, Pass)):
        raise HloError(
            f"{name} is not a pass", hint="Give a subclass of hlotool.Pass, or a function of a module."
        )
    keywords = parse_options(options, found, name)
    if not is_class:
        return FunctionPass(functools.partial(found, **keywords) if keywords else found)
    try:
        made: Pass = found(**keywords)
    except (TypeError, ValueError) as error:
        raise failure(f"the pass {name} can't be set up", error) from error
    return made


def _load(home: str, attribute: str) -> object:
    is_file = home.endswith(".py")
    if is_file and not Path(home).is_file():
        raise HloError(f"there is no file {home}", hint=_SPELLING)
    # As `python FILE` and `python -m MODULE` would, so that it can import what lies beside it.
    folder = str(Path(home).resolve().parent if is_file else Path.cwd())
    sys.path.append(folder)
    try:
        names = (
            runpy.run_path(home, run_name="hlotool_pass") if is_file else vars(importlib.import_module(home))
        )
    except Exception as error:
        raise failure(f"{home} can't be loaded", error) from error
    finally:
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index(folder)]
    if attribute not in names:
        passes = [
            n for n, v in names.items() if isinstance(v, type) and issubclass(v, Pass) and v is not Pass
        ]
        functions = [
            n for n, v in names.items() if inspect.isfunction(v) and v.__module__ == names["__name__"]
        ]
        raise HloError(
            f"{home} has no {attribute}", hint=f"It has: {', '.join(passes + functions) or 'no pass'}."
        )
    return names[attribute]
