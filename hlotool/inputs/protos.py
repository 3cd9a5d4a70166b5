"""Finds the modules in a binary proto: on its own, wrapped by XLA, or inside a profile."""

from __future__ import annotations

import re
from functools import partial

from hlotool.hlo.errors import HloError
from hlotool.inputs import converted, xplane
from hlotool.inputs.choice import Candidate, Dump
from hlotool.inputs.raw import FORMS_HINT
from hlotool.inputs.wire import Message, WireError

# HloSnapshot holds an HloProto in its field 1, and that holds an HloModuleProto in its own.
_WRAPPED, _MAX_WRAPPERS = 1, 2
_NAME, _COMPUTATIONS, _PROGRAM_SHAPE = 1, 3, 4


def modules_in_proto(data: bytes, source: str | None) -> list[Candidate]:
    try:
        if xplane.is_profile(data):
            return _modules_in_profile(data, source)
        found = module_in_proto(memoryview(data), source)
    except WireError as error:
        message = f"this is binary data, and if it is a proto it is cut short or damaged: {error}"
        raise HloError(message, source=source, hint=f"Copy it again, in binary mode. {FORMS_HINT}") from error
    if found is None:
        raise HloError("this is a proto, but it holds no HLO module", source=source, hint=FORMS_HINT)
    return [found]


def read_proto_text(text: str, source: str | None) -> Dump:
    # Test files put `//` comments in, which the format doesn't have.
    text = re.sub(r"(?m)^[ \t]*//.*", "", text)
    return modules_in_proto(converted.proto_from_text(text, source), source)[0].read()


def module_in_proto(data: memoryview, source: str | None) -> Candidate | None:
    message = Message(data)
    for _ in range(_MAX_WRAPPERS + 1):
        if _is_module(message):
            return Candidate(message.text(_NAME), len(data), partial(converted.from_proto, data, source))
        data = message.blob(_WRAPPED)
        try:
            message = Message(data)
        except WireError:
            break
    return None


def _is_module(message: Message) -> bool:
    """A module's field 1 is a name, where a wrapper's is a message."""
    has_name = len(message.blob(_NAME)) < 4096 and message.text(_NAME).isprintable()
    return has_name and bool(message.blobs(_COMPUTATIONS)) and bool(message.blobs(_PROGRAM_SHAPE))


def _modules_in_profile(data: bytes, source: str | None) -> list[Candidate]:
    chip = xplane.chip(data)

    def read(module: Candidate) -> Dump:
        dump = module.read()
        dump.is_excerpt = True
        dump.hints |= {"chip": chip} if chip else {}
        return dump

    modules = filter(None, (module_in_proto(proto, source) for proto in xplane.hlo_protos(data).values()))
    found = [Candidate(module.name, module.size, partial(read, module)) for module in modules]
    if not found:
        hint = "Give the program's dump; `hlotool compare` reads this profile's times."
        raise HloError("this profile holds no HLO module", source=source, hint=hint)
    return found
