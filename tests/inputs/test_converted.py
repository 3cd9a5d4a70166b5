"""Protos and StableHLO, which jaxlib converts in a child process."""

import gzip

import numpy as np
import pytest

import hlotool
from hlotool.xla import schemas

TPU_STAGE = "dump_tpu/module_0000.jit_tiny.cl_933746096.after_codegen"


def field(number, payload):
    """A length-delimited protobuf field."""
    length, size = b"", len(payload)
    while size >= 0x80:
        length, size = length + bytes([size & 0x7F | 0x80]), size >> 7
    return bytes([number << 3 | 2]) + length + bytes([size]) + payload


def lines(module):
    return [str(instruction) for instruction in module.instructions()]


@pytest.mark.parametrize("wrappers", [0, 1, 2], ids=["HloModuleProto", "HloProto", "HloSnapshot"])
def test_a_proto_is_the_module_that_xla_printed(forms, wrappers):
    data = (forms / "module_proto.pb").read_bytes()
    for _ in range(wrappers):
        data = field(1, data)
    assert lines(hlotool.parse(gzip.compress(data))) == lines(hlotool.load(forms / "plain.hlo"))


def test_a_proto_in_a_dump_folder_gets_the_folders_machine(forms):
    module = hlotool.load(forms / f"{TPU_STAGE}.hlo.pb")
    assert lines(module) == lines(hlotool.load(forms / f"{TPU_STAGE}.txt"))
    assert module.hints["chip"] == "v5e"


def test_a_proto_keeps_its_device_count_and_large_constants():
    import jax

    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    array = jax.ShapeDtypeStruct((16, 50), "float32", sharding=sharding)
    compiled = jax.jit(lambda a: (a * np.arange(50.0) ** 2).sum()).lower(array).compile()
    proto = compiled.runtime_executable().hlo_modules()[0].as_serialized_hlo_module_proto()
    module = hlotool.parse(proto)
    assert module.num_partitions == 8
    assert "2304, 2401" in str(module)
    # The schema that we ship has every field that this jaxlib writes.
    message = schemas.read_message("xla.HloModuleProto", proto)
    size = message.ByteSize()
    message.DiscardUnknownFields()
    assert message.ByteSize() == size


def test_protos_that_hold_no_whole_module(forms):
    with pytest.raises(hlotool.HloError, match="cut short"):
        hlotool.parse((forms / "module_proto.pb").read_bytes()[:2000])
    with pytest.raises(hlotool.HloError, match="holds no HLO module"):
        hlotool.load(next((forms / "dump_cpu").glob("*memory-usage-report.pb")))
    with pytest.raises(hlotool.HloError, match="reading the proto"):
        hlotool.parse(field(1, b"m") + field(3, field(1, b"c")) + field(4, b""))


PROTO_TEXT = """hlo_module {
  name: "m" entry_computation_name: "e" entry_computation_id: 3
  computations {
    name: "e" id: 3 root_id: 2
    instructions { name: "a" opcode: "parameter" id: 1 shape { element_type: F32 } }
    instructions { name: "b" opcode: "negate" id: 2 operand_ids: 1 shape { element_type: F32 } }
  }
  host_program_shape { parameters { element_type: F32 } parameter_names: "a" result { element_type: F32 } }
}
"""


def test_a_text_proto():
    assert lines(hlotool.parse(PROTO_TEXT)) == ["%a = f32[] parameter(0)", "%b = f32[] negate(%a)"]
    with pytest.raises(hlotool.HloError, match="operand_idz") as caught:
        hlotool.parse(PROTO_TEXT.replace("operand_ids", "operand_idz"))
    assert caught.value.line == 6


@pytest.mark.parametrize("form", ["text", "bytecode", "portable", "fenced", "repr", "logged"])
def test_stablehlo(forms, form):
    from jax.interpreters import mlir
    from jaxlib import _jax
    from jaxlib.mlir import ir

    text = (forms / "lowered_debug.stablehlo.mlir").read_text()
    with mlir.make_ir_context():
        held = {
            "text": lambda: text,
            "bytecode": lambda: mlir.module_to_bytecode(ir.Module.parse(text)),
            "portable": lambda: _jax.mlir.serialize_portable_artifact(text, "1.9.0", True),
            "fenced": lambda: f"Look:\n```mlir\n{text}```\nWhy?",
            "repr": lambda: repr(text),
            "logged": lambda: "".join(f"I0102 03:04:05.6 7 a.cc:8] {line}\n" for line in text.splitlines()),
        }[form]()
    module = hlotool.parse(held)
    assert [each.opcode for each in module.entry.instructions] == ["parameter", "parameter", "dot", "tanh"]
    assert 'op_name="jit(tiny)/tanh"' in str(module.entry.root)
    assert "sharding={replicated}" in str(module)


def test_bad_stablehlo_gets_the_users_line(forms):
    text = (forms / "lowered.stablehlo.mlir").read_text().replace("stablehlo.tanh", "stablehlo.tanz")
    with pytest.raises(hlotool.HloError, match="tanz") as caught:
        hlotool.parse(f"Look:\n```\n{text}\n```")
    assert caught.value.line == 7
