"""Finds the modules in a proto: on its own, wrapped by XLA, or inside a profile."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

from hlotool.hlo.errors import HloError
from hlotool.inputs import converted, xplane
from hlotool.inputs.choice import Candidate, Dump
from hlotool.inputs.events import Profile
from hlotool.inputs.raw import FORMS_HINT
from hlotool.xla import schemas

# The messages that XLA writes, and where each has its module.
_MODULE_IN: dict[str, Callable[[Any], Any]] = {
    "xla.HloProto": attrgetter("hlo_module"),
    "xla.HloModuleProto": lambda module: module,
    "xla.HloSnapshot": attrgetter("hlo.hlo_module"),
    "xla.HloUnoptimizedSnapshot": attrgetter("hlo_module"),
}


def modules_in_proto(data: bytes, source: str | None) -> list[Candidate]:
    if found := _module_in_proto(data, source):
        return [found]
    if profile := xplane.read_xplane(data, source or "", with_events=False):
        return _modules_in_profile(profile, source)
    if schemas.is_whole_proto(data):
        raise HloError("this is a proto, but it holds no HLO module", source=source, hint=FORMS_HINT)
    message = "this is binary data, and if it is a proto it is cut short or damaged"
    raise HloError(message, source=source, hint=f"Copy it again, in binary mode. {FORMS_HINT}")


def read_proto_text(text: str, source: str | None) -> Dump:
    from google.protobuf import text_format

    # Test files put `//` comments in, which the format doesn't have.
    text = re.sub(r"(?m)^[ \t]*//.*", "", text)
    errors = []
    for name, module_in in _MODULE_IN.items():
        try:
            return converted.from_proto(module_in(text_format.Parse(text, schemas.new_message(name))), source)
        except text_format.ParseError as error:
            errors.append(error)
        except RecursionError:
            errors.append(text_format.ParseError("it is nested too deeply"))
    meant = max(errors, key=lambda error: error.GetLine() or 0)  # the message that got furthest
    cause = re.sub(r"^\d+:\d+ : ", "", str(meant))[:300]
    raise HloError(
        f"can't read the text proto: {cause}",
        source=source,
        line=meant.GetLine(),
        column=meant.GetColumn(),
        hint=f"If it is whole, it may be newer than hlotool. {converted.TEXT_HINT}",
    )


def _module_in_proto(data: bytes, source: str | None) -> Candidate | None:
    for name, module_in in _MODULE_IN.items():
        if (message := schemas.read_message(name, data)) is None:
            continue
        module = module_in(message)
        if module.name.isprintable() and module.computations and module.HasField("host_program_shape"):
            return Candidate(module.name, module.ByteSize(), partial(converted.from_proto, module, source))
    return None


def _modules_in_profile(profile: Profile, source: str | None) -> list[Candidate]:
    def read(module: Candidate) -> Dump:
        return replace(module.read(), hints={"chip": profile.chip} if profile.chip else {}, is_excerpt=True)

    modules = filter(None, (_module_in_proto(proto, source) for proto in profile.hlo_protos.values()))
    found = [replace(module, read=partial(read, module)) for module in modules]
    if not found:
        hint = "Give the program's dump; `hlotool compare` reads this profile's times."
        raise HloError("this profile holds no HLO module", source=source, hint=hint)
    return found
