"""A script's own command line, with a place for each choice. It is a list of words, and no shell sees it."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hlotool.hlo.errors import HloError
from hlotool.machine.flag_text import command_line, flags_in_environment
from hlotool.machine.machine import Machine
from hlotool.machine.throughput import read_tokens
from hlotool.tools.dump import compiler_flags
from hlotool.tools.plan.space import Candidate
from hlotool.xla.planning.source import Label
from hlotool.xla.script.capture import Script

_PLACE = re.compile(r"\{([\w.-]+)\}")
_BUILD, _AXES = re.compile(rb"\bbuild\b|import \*"), re.compile(rb"\bAXES\b|import \*")


def is_command(script: Script, args: Sequence[str], names: Collection[str], has_axes: bool) -> bool:
    """Whether the script is run as it stands, or is one with a `build` and AXES."""
    if script.text is None or places_in(args) & set(names):
        return True
    return not (_BUILD.search(script.text) and (has_axes or _AXES.search(script.text)))


def places_in(words: Sequence[str]) -> set[str]:
    return {name for word in words for name in _PLACE.findall(word)}


def filled(word: str, values: Mapping[str, object]) -> str:
    """Other braces stay as they are, and so do those inside a value."""
    return _PLACE.sub(lambda place: str(values.get(place[1], place[0])), word)


@dataclass(frozen=True)
class Command:
    script: Script
    args: tuple[str, ...]
    choices: Mapping[str, Mapping[Label, Any]]
    module: str | None
    """The jitted function to time, if not the largest."""

    def check(self, names: Collection[str]) -> None:
        held = places_in([*self.args, self.module or ""])
        if unused := [name for name in names if name not in held]:
            raise HloError(
                f"no argument of the script holds {{{unused[0]}}}",
                hint=f"Put it where the script takes it, as in `-- --{unused[0]}={{{unused[0]}}}`. "
                "Or give the script AXES and a `build(mesh, ...)`.",
            )

    def unfilled(self, names: Collection[str]) -> list[str]:
        return sorted(places_in([*self.args, self.module or ""]) - set(names))

    def arguments(self, candidate: Candidate) -> list[str]:
        """A word that is one empty choice is left out, so that a switch can be a choice."""
        values = self._values(candidate)
        return [text for word in self.args if (text := filled(word, values)) or not word]

    def function(self, candidate: Candidate) -> str | None:
        return self.module and filled(self.module, self._values(candidate))

    def launch(self, candidate: Candidate) -> str:
        return shlex.join(["python", *self.script.words, *self.arguments(candidate)])

    def _values(self, candidate: Candidate) -> dict[str, Any]:
        return candidate.mesh | {name: self.choices[name][label] for name, label in candidate.choices.items()}


def flags_to_launch(machine: Machine) -> str:
    """The assignment of LIBTPU_INIT_ARGS under which the estimate holds. Empty if no flag is set."""
    flags = flags_in_environment(os.environ.get("LIBTPU_INIT_ARGS")) | compiler_flags(machine)
    return f"LIBTPU_INIT_ARGS={shlex.quote(' '.join(command_line(flags)))}" if flags else ""


def given_tokens(formula: str | float, candidate: Candidate, machine: Machine) -> float:
    """A product or quotient of numbers, choices, axes and the count of devices."""
    text = filled(str(formula), {"devices": machine.devices} | candidate.mesh | candidate.choices)
    return read_tokens(text, "step")
