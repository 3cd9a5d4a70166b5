import re

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

import hlotool
from hlotool.tools import dump as dumping
from hlotool.xla import environment


def matmul(x, weight):
    return x @ weight


def split_rows(devices, rows=1024):
    sharding = NamedSharding(AbstractMesh((devices,), ("x",)), P("x"))
    return jax.ShapeDtypeStruct((rows, rows), jnp.bfloat16, sharding=sharding)


def comment(text):
    return text.splitlines()[1]


def test_terabyte_arrays_are_partitioned_for_more_devices_than_this_process_has():
    x = split_rows(64, rows=2**20)
    text = hlotool.dump(matmul, x, x, chip="v6e", vmem_limit="64MiB")
    assert comment(text) == (
        "// hlotool: chip=v6e topology=8x8 slices=1 mesh=64 vmem_limit=65536KiB partitioner=cpu"
    )
    assert re.search(rf"bf16\[{2**20 // 64},{2**20}\]\S* dot\(", text)
    assert __file__ in text
    assert any(i.opcode == "all-gather" for i in hlotool.parse(text).entry.instructions)


def test_a_jitted_function_keeps_its_static_and_donated_arguments():
    scale = jax.jit(lambda x, *, by: x * by, static_argnames="by", donate_argnums=0)
    text = hlotool.dump(scale, jnp.ones(4), kwargs={"by": 3.0}, stage="lowered", chip="v5e")
    assert comment(text) == "// hlotool: chip=v5e topology=1x1 slices=1"
    assert "constant(3)" in text
    assert "may-alias" in text
    assert __file__ in text


def test_a_kernel_learns_its_chip_and_lowers_for_one_device():
    seen = []

    def double(x):
        seen.append(pltpu.get_tpu_info().vmem_capacity_bytes)

        def kernel(x, out):
            out[...] = x[...] * 2

        return pl.pallas_call(kernel, out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

    assert "tpu_custom_call" in hlotool.dump(double, jnp.ones((8, 128)), chip="v5p")
    hlotool.dump(double, jnp.ones((8, 128)), chip="v6e", stage="lowered")
    assert seen == [64 * 2**20, 128 * 2**20]


@pytest.mark.tpu
def test_v4_compiles_as_one_device_a_chip():
    text = hlotool.dump(matmul, split_rows(4), split_rows(4), stage="compiled", chip="v4", topology="2x2x1")
    assert "is_scheduled=true" in text
    assert "num_partitions=4" in text
    assert "megacore_config" in text
    assert __file__ in text


@pytest.mark.tpu
def test_the_tpus_partitioner_can_be_asked_for():
    text = hlotool.dump(matmul, split_rows(4), split_rows(4), chip="v6e", partitioner="tpu")
    assert comment(text).endswith("partitioner=tpu")
    assert re.search(r"bf16\[256,1024\]\S* dot\(", text)


@pytest.mark.tpu
def test_one_device_needs_no_partitioner_of_the_tpus():
    text = hlotool.dump(matmul, split_rows(1), split_rows(1), chip="v6e", partitioner="tpu")
    assert re.search(r"bf16\[1024,1024\]\S* dot\(", text)


@pytest.mark.tpu
def test_offload_covers_a_gather_over_several_axes():
    mesh = jax.sharding.AbstractMesh((8,), ("x",))
    rows = jax.ShapeDtypeStruct((2048, 1024), "bfloat16", sharding=jax.NamedSharding(mesh, jax.P("x")))
    gather = jax.shard_map(
        lambda x: jax.lax.all_gather(x, "x", tiled=True), mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x")
    )
    text = hlotool.dump(
        gather, rows, stage="compiled", chip="v5p", topology="2x2x2", collectives="sparsecore"
    )
    ops = hlotool.estimate(hlotool.parse(text)).ops
    assert [op.cost.transfer.driver for op in ops if op.resource == "ici"] == ["sparsecore"]


def test_machine_options_become_compiler_flags(monkeypatch):
    flags = {}
    monkeypatch.setattr(environment, "has_libtpu", lambda: True)
    monkeypatch.setattr(dumping.stages, "compiled_text", lambda _, given, **__: flags.update(given) or "")
    options = {"vmem_limit": "48MiB", "collectives": "sparsecore", "compiler_options": {"mine": 1}}
    hlotool.dump(jnp.sin, 1.0, stage="compiled", chip="7x", **options)
    assert flags["xla_tpu_scoped_vmem_limit_kib"] == 48 * 1024
    assert flags["xla_tpu_enable_sparse_core_collective_offload_all_gather"]
    assert not flags["xla_tpu_enable_async_collective_fusion_fuse_all_gather"]
    assert flags["mine"] == 1


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"stage": "optimized"}, "unknown stage"),
        ({"chip": "v9"}, "v9"),
        ({"chip": "v6e", "topology": "2x2"}, "64"),
        ({"stage": "compiled"}, r"pip install 'jax\[tpu\]'"),
    ],
)
def test_bad_options_are_refused(monkeypatch, options, complaint):
    monkeypatch.setattr(environment, "has_libtpu", lambda: False)
    with pytest.raises(hlotool.HloError, match=complaint):
        hlotool.dump(matmul, split_rows(64), split_rows(64), **options)


def test_a_callback_into_python_is_refused():
    with pytest.raises(hlotool.HloError, match=r"jax\.debug\.print"):
        hlotool.dump(lambda x: jax.debug.print("{}", x), 1.0)
