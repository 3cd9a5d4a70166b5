"""The chunks survive the TPU compiler, and it overlaps them when it is allowed to."""

import json
import subprocess
import sys

import pytest

import hlotool
from hlotool.passes.overdecompose import OverDecompose
from hlotool.rewrite.base import PassContext

TWO_LAYERS = """HloModule m, num_partitions=4
sum { a = bf16[] parameter(0)  b = bf16[] parameter(1)  ROOT c = bf16[] add(a, b) }
ENTRY main {
  x = bf16[1024,256] parameter(0)
  w = bf16[256,256] parameter(1)
  p = bf16[1024,256] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  h = all-reduce(p), channel_id=1, replica_groups={{0,1,2,3}}, use_global_device_ids=true, to_apply=sum
  q = bf16[1024,256] dot(h, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  ROOT y = all-reduce(q), channel_id=2, replica_groups={{0,1,2,3}}, use_global_device_ids=true, to_apply=sum
}"""
# libtpu 0.0.53 allows these on v5e alone.
ASYNCHRONOUS = {
    "xla_enable_async_all_reduce": True,
    "xla_tpu_enable_async_collective_fusion_fuse_all_reduce": True,
}

# In a child, so that libtpu stays out of this process. Importing `embedding` keeps it off the network.
COMPILE = """
import json, sys
from hlotool.xla.embedding import embed
from hlotool.xla.portable import portable
from hlotool.hlo import parse
import jax
from jax.experimental import topologies

mesh = jax.sharding.Mesh(topologies.get_topology_desc("v5e:2x2", "tpu").devices, ("device",))
whole = jax.sharding.NamedSharding(mesh, jax.P())
texts = []
for text, options in json.load(sys.stdin):
    module = portable(parse(text))
    step = jax.shard_map(embed(module), mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    shapes = [parameter.shape.dims for parameter in module.entry.parameters]
    arguments = [jax.ShapeDtypeStruct(dims, "bfloat16", sharding=whole) for dims in shapes]
    texts.append(jax.jit(step).lower(*arguments).compile(compiler_options=options).as_text())
json.dump(texts, sys.stdout)
"""


def without_barriers(module):
    module = module.copy()
    for barrier in module.find("opt-barrier"):
        module.entry.replace(barrier, barrier.operands[0])
    return module


@pytest.mark.tpu
def test_barriers_keep_the_chunks_apart_without_keeping_them_from_overlapping():
    module = hlotool.parse(TWO_LAYERS)
    OverDecompose(chunks=2).run(module, PassContext(None, force=True))
    jobs = [(str(without_barriers(module)), {}), (str(module), {}), (str(module), ASYNCHRONOUS)]
    child = subprocess.run(
        [sys.executable, "-c", COMPILE], input=json.dumps(jobs), capture_output=True, text=True, timeout=600
    )
    assert child.returncode == 0, child.stderr
    merged, apart, overlapped = map(hlotool.parse, json.loads(child.stdout))

    assert [len(op.operands) for op in merged.find("all-reduce")] == [2, 2]
    assert [op.shape.dims for op in apart.find("all-reduce")] == [(512, 256)] * 4
    # On this chip a transfer overlaps a matmul by sharing a fusion with it. The last has none left.
    shared = [c for c in overlapped.computations if c.find("all-reduce") and c.find("convolution")]
    assert len(shared) == 3
