"""Which matmuls loop is held against XLA's CPU partitioner, which makes the loops at enormous sizes."""

import re

import pytest

import hlotool
from hlotool.compiler.windowed_einsum import _Judge, site_of
from hlotool.compiler.windows import emit_loop
from hlotool.hlo import Builder
from hlotool.hlo.sources import op_name
from hlotool.passes.cleanup import clean_up
from tests.fixtures.programs import partitioned_text

BOTH = ("a", "b")
# How x[m,k], w[k,n] and x @ w are split over a mesh of a=2, b=8.
LAYOUTS = {
    "fsdp": ((BOTH, None), (BOTH, None), (BOTH, None)),
    "fsdp_by_columns": ((BOTH, None), (None, BOTH), (BOTH, None)),
    "fsdp_gradient": ((None, BOTH), (BOTH, None), (BOTH, None)),
    "fsdp_unused_axis": (("b", None), ("b", None), ("b", None)),
    "fsdp_tensor_up": (("b", None), ("b", "a"), ("b", "a")),
    "fsdp_tensor_down": (("b", "a"), ("a", "b"), ("b", None)),
    "fsdp_tensor_gradient": ((None, "b"), ("b", "a"), ("b", "a")),
    "data_fsdp": ((BOTH, None), ("b", None), (BOTH, None)),
    "data_fsdp_gradient": ((None, BOTH), (BOTH, None), ("b", None)),
    "data_sequence_up": ((BOTH, None), (None, "b"), ("a", "b")),
    "data_sequence_down": (("a", "b"), ("b", None), (BOTH, None)),
    "tensor": ((None, "b"), ("b", None), (None, None)),
}
NO_LOOPS = "xla_jf_spmd_threshold_for_windowed_einsum_mib=1000000"


def matmuls(mesh, layouts, size):
    import jax

    def split(spec):
        return jax.NamedSharding(mesh, jax.P(*spec))

    def step(operands):
        return {name: jax.named_call(jax.numpy.matmul, name=f"<{name}>")(*operands[name]) for name in layouts}

    operands = {
        name: [jax.ShapeDtypeStruct((size, size), "float32", sharding=split(spec)) for spec in specs[:2]]
        for name, specs in layouts.items()
    }
    return jax.jit(step, out_shardings={name: split(specs[2]) for name, specs in layouts.items()}), operands


def mesh_of(*sizes):
    import jax
    import numpy as np

    return jax.sharding.Mesh(np.array(jax.devices()[: np.prod(sizes)]).reshape(sizes), BOTH)


def partitioned(step, *arguments):
    module = hlotool.parse(partitioned_text(step.lower(*arguments), 8))
    module.hints["partitioner"] = "cpu"
    return module


def looping(module):
    return {name for loop in module.find("while") for name in re.findall(r"<(\w+)>", op_name(loop))}


def permutes(module, chip="v6e", topology="2x4", **options):
    estimate = hlotool.estimate(module, chip=chip, topology=topology, **options)
    return [op for op in estimate.ops if op.cost.transfer and op.cost.transfer.kind == "collective-permute"]


def test_the_same_layouts_loop_as_in_xla(monkeypatch):
    import jax

    monkeypatch.setattr(_Judge, "pays", lambda *_: True)  # the CPU's doesn't ask
    mesh = jax.sharding.AbstractMesh((2, 8), BOTH, (jax.sharding.AxisType.Auto,) * 2)
    enormous, usual = (
        hlotool.parse(hlotool.dump(*matmuls(mesh, LAYOUTS, size), chip="v5e")) for size in (1 << 19, 1 << 14)
    )
    assert not looping(usual)
    assert {"fsdp", "fsdp_gradient"} <= looping(enormous) < set(LAYOUTS)
    assert looping(hlotool.estimate(usual).module) == looping(enormous)


@pytest.mark.parametrize("group", [8, 4, 2])
def test_a_loop_computes_what_the_matmul_did(group, assert_same_results):
    layouts = {name: specs for name, specs in LAYOUTS.items() if name.startswith("fsdp_tensor")}
    before = partitioned(*matmuls(mesh_of(8 // group, group), layouts, 32))
    after = before.copy()
    clean_up(after)
    sites = [
        site for collective in after.find("all-gather", "reduce-scatter") if (site := site_of(collective))
    ]
    assert len(sites) == len(layouts)
    for site in sites:
        emit_loop(site)
    for blank in after.find("custom-call"):
        blank.computation.replace(blank, Builder(blank.computation).full(blank.shape, 0))
    clean_up(after)
    assert not after.find("all-gather", "reduce-scatter")
    assert_same_results(before, after)


@pytest.fixture(scope="module")
def fsdp():
    return partitioned(*matmuls(mesh_of(1, 8), {"fsdp": LAYOUTS["fsdp"]}, 16384))


def test_eight_devices_send_a_shard_four_times_each_way_and_once_before(fsdp):
    assert sum(op.runs for op in permutes(fsdp)) == 9
    assert hlotool.estimate(fsdp, chip="v6e").matmul_flops == 2 * 16384**3 // 8


@pytest.mark.parametrize("flag", [NO_LOOPS, "xla_tpu_enable_windowed_einsum_for_all_gather=false"])
def test_flags_turn_it_off(fsdp, flag):
    assert not permutes(fsdp, flags=flag)


def test_the_tpus_partitioner_has_had_its_say(fsdp):
    theirs = fsdp.copy()
    theirs.hints["partitioner"] = "tpu"
    assert not permutes(theirs)


def test_a_matmul_too_short_to_hide_the_ring_keeps_its_all_gather():
    import jax

    step, operands = matmuls(mesh_of(1, 8), {"fsdp": LAYOUTS["fsdp"]}, 16384)
    x, w = operands["fsdp"]
    few_rows = jax.ShapeDtypeStruct((64, 16384), x.dtype, sharding=x.sharding)
    assert not permutes(partitioned(step, {"fsdp": [few_rows, w]}))


def test_a_gather_that_two_matmuls_read_or_that_the_user_wrote_stays():
    import jax

    mesh = mesh_of(1, 8)
    x = jax.ShapeDtypeStruct((16384, 16384), "float32", sharding=jax.NamedSharding(mesh, jax.P("b")))

    @jax.shard_map(mesh=mesh, in_specs=jax.P("b"), out_specs=jax.P("b"))
    def by_hand(x, w):
        return x @ jax.lax.all_gather(w, "b", tiled=True)

    step = jax.jit(lambda x, y, w, v: (x @ w, y @ w, by_hand(x, v)), out_shardings=x.sharding)
    module = partitioned(step, x, x, x, x)
    assert len(module.find("all-gather")) == 2
    assert not permutes(module)


@pytest.mark.parametrize("name", ["transformer_fsdp", "fp8_layer", "ffn_sequence_parallel"])
def test_a_sample_has_as_many_loops_as_its_compile(samples, name):
    predicted = hlotool.estimate(hlotool.load(samples / f"dumps/{name}.partitioned.hlo.xz")).module
    assert len(predicted.find("while")) == len(
        hlotool.load(samples / f"dumps/{name}.compiled.hlo.xz").find("while")
    )


def test_a_collective_of_jaxs_is_the_users_even_if_its_name_has_lost_the_shard_map(fsdp):
    by_hand = fsdp.copy()
    (gather,) = by_hand.find("all-gather")
    gather.attrs["metadata"] = '{op_name="jvp()/while/body/all_gather"}'
    assert not permutes(by_hand)
