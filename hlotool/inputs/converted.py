"""The forms that only XLA can turn into HLO text: protos and StableHLO."""

from __future__ import annotations

import math
import re
from typing import Any

from hlotool.hlo.errors import HloError
from hlotool.inputs.choice import Dump
from hlotool.inputs.wire import Message, WireError, varints

_TEXT_HINT = "Give the module as HLO text: compiled.as_text(), or a .txt from --xla_dump_to."
_VERSION_HINT = f"If it is whole, it may need a newer jaxlib. {_TEXT_HINT}"
# How MLIR and protobuf each give a place.
_PLACE = re.compile(r'(?:"?-"?|<unknown>|ParseError): ?([1-9]\d*):(\d+)\)? ?:? ?')

# HloModuleProto's fields, and then DeviceAssignmentProto's and OpSharding's.
_OUTPUT_SHARDING, _PARAMETER_SHARDINGS, _DEVICE_ASSIGNMENT = 12, 14, 15
_REPLICAS, _PARTITIONS = 1, 2
_TILE_DIMENSIONS, _TUPLE_SHARDINGS = 3, 5


def from_proto(module_proto: memoryview, source: str | None) -> Dump:
    text = _convert("proto_to_text", bytes(module_proto), "reading the proto", source)
    return _dump(text, source, *_device_counts(module_proto))


def proto_from_text(text: str, source: str | None) -> bytes:
    return bytes(_convert("encode_proto_text", text, "reading the text proto", source))


def from_stablehlo(program: str | bytes, source: str | None) -> Dump:
    text = _convert("stablehlo_to_text", program, "converting StableHLO", source)
    attributes = program if isinstance(program, str) else ""
    counts = (
        re.search(rf"mhlo\.num_{what} = (\d{{1,9}})", attributes) for what in ("replicas", "partitions")
    )
    return _dump(text, source, *(int(count[1]) if count else 1 for count in counts))


def _convert(function: str, data: str | bytes, doing: str, source: str | None) -> Any:
    from hlotool.xla.worker import run_in_child

    try:
        return run_in_child(f"hlotool.xla.convert:{function}", data, doing=doing)
    except HloError as error:
        place = _PLACE.search(error.message)
        line, column = (int(place[1]), int(place[2])) if place else (None, None)
        cause = _PLACE.sub("", error.message.partition("\n")[0]).replace("JaxRuntimeError: UNKNOWN: ", "")
        raise HloError(cause, source=source, line=line, column=column, hint=_VERSION_HINT) from error


def _dump(text: str, source: str | None, replicas: int, partitions: int) -> Dump:
    """XLA keeps the device counts beside the module, so its printout would be that of one device."""
    header, newline, body = text.partition("\n")
    for key, count in (("replica_count", replicas), ("num_partitions", partitions)):
        if count > 1 and f", {key}=" not in header:
            header += f", {key}={count}"
    return Dump(header + newline + body, f"{source or 'the input'} (as XLA prints it)")


def _device_counts(module_proto: memoryview) -> tuple[int, int]:
    try:
        module = Message(module_proto)
        assignment = Message(module.blob(_DEVICE_ASSIGNMENT))
        shardings = [*module.messages(_OUTPUT_SHARDING), *module.messages(_PARAMETER_SHARDINGS)]
        shardings += [part for sharding in shardings for part in sharding.messages(_TUPLE_SHARDINGS)]
        tiles = [math.prod(varints(sharding.blob(_TILE_DIMENSIONS))) for sharding in shardings]
    except WireError:
        return 1, 1
    return assignment.integer(_REPLICAS), assignment.integer(_PARTITIONS) or max(tiles, default=1)
