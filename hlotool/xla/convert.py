"""Has jaxlib print a proto or StableHLO as HLO text. XLA may abort, so call these through `worker`."""

from __future__ import annotations

import mmap
from pathlib import Path
from typing import Any

import jaxlib
from jaxlib import _hlo, _jax

_SCHEMA = "xla/service/hlo.proto"
# The messages that XLA writes as text, each tried in turn.
_TEXT_MESSAGES = ("HloProto", "HloModuleProto", "HloSnapshot", "HloUnoptimizedSnapshot")


def proto_to_text(module_proto: bytes) -> str:
    return _printed(_hlo.HloModule.from_serialized_hlo_module_proto(module_proto))


def stablehlo_to_text(program: str | bytes) -> str:
    """Takes MLIR text, bytecode, or a portable artifact."""
    computation = _jax.mlir.mlir_module_to_xla_computation(program, use_tuple_args=False, return_tuple=False)
    return _printed(computation.as_hlo_module())


def encode_proto_text(text: str) -> bytes:
    """The binary form of a .pbtxt."""
    from google.protobuf import descriptor_pool, message_factory, text_format

    pool = descriptor_pool.DescriptorPool()
    _add_schema(pool, _SCHEMA, _native_library())
    errors = []
    for name in _TEXT_MESSAGES:
        message = message_factory.GetMessageClass(pool.FindMessageTypeByName(f"xla.{name}"))()
        try:
            return text_format.Parse(text, message).SerializeToString()
        except text_format.ParseError as error:
            errors.append(error)
    # The message that got furthest is the one that was meant.
    raise max(errors, key=lambda error: error.GetLine() or 0)


def _printed(module: Any) -> str:
    options = _hlo.HloPrintOptions()
    options.print_large_constants = True
    return str(module.to_string(options))


def _native_library() -> mmap.mmap:
    """jaxlib has no Python classes for XLA's protos, but its C++ carries their schemas."""
    files = Path(jaxlib.__file__).parent.iterdir()
    with max(files, key=lambda path: path.stat().st_size).open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _add_schema(pool: Any, name: str, library: mmap.mmap) -> None:
    from google.protobuf import descriptor_pb2

    schema = descriptor_pb2.FileDescriptorProto.FromString(_embedded_schema(name, library))
    for dependency in schema.dependency:
        _add_schema(pool, dependency, library)
    pool.Add(schema)


def _embedded_schema(name: str, library: mmap.mmap) -> bytes:
    """A FileDescriptorProto, from its name (field 1, then the package's tag) to its last field, `syntax`."""
    start = library.find(b"\n" + bytes([len(name)]) + name.encode() + b"\x12")
    syntax = b"b\x06proto3"
    end = library.find(syntax, max(start, 0))
    if start < 0 or end < 0:
        raise LookupError(f"this jaxlib doesn't carry the schema {name}")
    return library[start : end + len(syntax)]
