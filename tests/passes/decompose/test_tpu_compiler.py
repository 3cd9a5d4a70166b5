"""The real TPU compiler on either side of the pass."""

import pytest

import hlotool
from tests.passes.decompose.cases import decompose, matmul

pytestmark = pytest.mark.tpu
MACHINE = {"chip": "v5p", "topology": "2x2x1"}
FOUR = [[0, 1, 2, 3]]


def compiled(module):
    import jax

    from hlotool.xla.dtypes import numpy_dtype
    from hlotool.xla.embedding import embed
    from hlotool.xla.portable import portable

    module = portable(module)
    mesh, rows = jax.sharding.AbstractMesh((4,), ("device",)), jax.sharding.PartitionSpec("device")
    call, sharding = embed(module), jax.sharding.NamedSharding(mesh, rows)
    mapped = jax.shard_map(lambda *x: call(*x), mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
    arguments = [
        jax.ShapeDtypeStruct(
            (4 * shape.dims[0], *shape.dims[1:]), numpy_dtype(shape.dtype), sharding=sharding
        )
        for shape in (parameter.shape for parameter in module.entry.parameters)
    ]
    return hlotool.parse(hlotool.dump(mapped, *arguments, stage="compiled", **MACHINE))


def test_rings_survive_the_compiler_with_a_matmul_beside_each_transfer():
    before = matmul(4, (1, 2048, 1024, 2048), lhs=(1, FOUR), scatter=(2, FOUR), dtype="bf16")
    rings, _ = decompose(before, direction="one", form="unrolled")
    after = compiled(rings)
    assert not after.find("all-gather", "all-reduce", "reduce-scatter")
    assert len(after.find("collective-permute-start")) == 6
    order = after.entry.instructions
    for done in after.find("collective-permute-done"):
        meanwhile = order[order.index(done.operands[0]) : order.index(done)]
        assert any(other.attr("kind") == "kOutput" for other in meanwhile), done.name


def test_a_compiled_dump_is_rewritten_to_the_same_results(assert_same_results):
    source = hlotool.parse(matmul(4, (1, 256, 128, 512), lhs=(1, FOUR), scatter=(2, FOUR)))
    before = compiled(source)
    after, context = decompose(before, direction="both", form="rolled")
    assert len(context.changes) == 2
    assert_same_results(before, after)
