"""XLA's and the profiler's protobuf messages, for which jaxlib has no Python classes.

schemas.binpb holds xla/service/hlo.proto and tsl/profiler/protobuf/xplane.proto as of jaxlib 0.12.2.
`protoc --include_imports --descriptor_set_out=schemas.binpb` on those two files of XLA makes a newer one.
A binary proto keeps the fields that are newer than that; a text proto with one is refused.

protobuf is imported on first use, since most inputs are text.
"""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any


@cache
def _classes() -> dict[str, Any]:
    from google.protobuf import descriptor_pb2, message_factory

    schemas = descriptor_pb2.FileDescriptorSet.FromString(Path(__file__).with_suffix(".binpb").read_bytes())
    return message_factory.GetMessages(list(schemas.file))


def new_message(name: str) -> Any:
    return _classes()[name]()


def read_message(name: str, data: bytes) -> Any | None:
    """None if the bytes are no whole message of that type."""
    from google.protobuf.message import DecodeError

    try:
        return _classes()[name].FromString(data)
    except DecodeError:
        return None


def is_whole_proto(data: bytes) -> bool:
    """A message with only numbers in it skips every nested one unread."""
    return read_message("google.protobuf.Duration", data) is not None
