"""The forms that only XLA can turn into HLO text: protos and StableHLO."""

from __future__ import annotations

import math
import re
from typing import Any

from hlotool.hlo.errors import HloError
from hlotool.inputs.choice import Dump

TEXT_HINT = "Give the module as HLO text: compiled.as_text(), or a .txt from --xla_dump_to."
_VERSION_HINT = f"If it is whole, it may need a newer jaxlib. {TEXT_HINT}"
# How MLIR gives a place.
_PLACE = re.compile(r'(?:"?-"?|<unknown>): ?([1-9]\d*):(\d+)\)? ?:? ?')


def from_proto(module: Any, source: str | None) -> Dump:
    """From an HloModuleProto."""
    text = _convert("proto_to_text", module.SerializeToString(), "reading the proto", source)
    shardings = [module.spmd_output_sharding, *module.spmd_parameters_shardings]
    shardings += [part for sharding in shardings for part in sharding.tuple_shardings]
    tiles = max(math.prod(sharding.tile_assignment_dimensions) for sharding in shardings)
    devices = module.device_assignment
    return _dump(text, source, devices.replica_count, devices.computation_count or tiles)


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
