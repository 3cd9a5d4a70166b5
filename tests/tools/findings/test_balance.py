import jax
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

import hlotool
from tests.fixtures.findings import (
    array,
    dumped,
    of_kind,
    splash_kernel,
)

MESH = AbstractMesh((4,), ("x",), axis_types=(AxisType.Auto,))


def context_parallel(pieces):
    mask = splash.CausalMask((8192, 8192))
    mask.q_sequence = np.arange(8192, dtype=np.int32).reshape(8, -1)[pieces].ravel()
    kernel = splash_kernel(mask, 4, 1024, shards=4)
    rows, whole = PartitionSpec(None, "x"), PartitionSpec()
    specs = kernel.manual_sharding_spec(NamedSharding(MESH, rows)), rows, whole, whole
    run = jax.shard_map(lambda k, *qkv: k(*qkv), mesh=MESH, in_specs=specs, out_specs=rows, check_vma=False)
    arguments = (
        array(4, 8192, 128, sharding=NamedSharding(MESH, rows)),
        *[array(4, 8192, 128, sharding=NamedSharding(MESH, whole))] * 2,
    )
    return dumped(lambda *qkv: run(kernel, *qkv), *arguments)


def test_the_last_device_has_15_blocks_where_the_mean_is_9():
    before, after = context_parallel([*range(8)]), context_parallel([0, 7, 1, 6, 2, 5, 3, 4])
    finding = hlotool.findings(before)[0]
    assert finding.kind == "unbalanced-kernel" and f"{15 / 9:.2f} times" in finding.title
    assert finding.gain_seconds == pytest.approx(before.step_seconds - after.step_seconds, rel=0.25)
    assert of_kind(after, "unbalanced-kernel") == []
