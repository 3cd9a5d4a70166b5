"""A tiled matmul as a Pallas TPU kernel, on each device's rows. Off a TPU the kernel is interpreted."""

import jax
import jax.numpy as jnp
from common import P, array, line_of, main
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

SIZES = {"small": (1024, 256, 128, jnp.float32), "full": (32768, 8192, 1024, jnp.bfloat16)}


def kernel(x, weight, out, total):
    @pl.when(pl.program_id(2) == 0)
    def _start():
        total[...] = jnp.zeros_like(total)

    total[...] += jnp.dot(x[...], weight[...], preferred_element_type=jnp.float32)

    @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
    def _finish():
        out[...] = total[...].astype(out.dtype)


def build(size="small", devices=None):
    tokens, width, tile, dtype = SIZES[size]
    mesh = line_of(devices, "data")

    @jax.shard_map(mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"), check_vma=False)
    def tiled_matmul(x, weight):
        return pl.pallas_call(
            kernel,
            out_shape=jax.ShapeDtypeStruct(x.shape, dtype),
            grid=(len(x) // tile, width // tile, width // tile),
            in_specs=[
                pl.BlockSpec((tile, tile), lambda i, j, k: (i, k)),
                pl.BlockSpec((tile, tile), lambda i, j, k: (k, j)),
            ],
            out_specs=pl.BlockSpec((tile, tile), lambda i, j, k: (i, j)),
            scratch_shapes=[pltpu.VMEM((tile, tile), jnp.float32)],
            interpret=jax.default_backend() != "tpu",
        )(x, weight)

    arguments = (array(mesh, (tokens, width), dtype, "data"), array(mesh, (width, width), dtype))
    return jax.jit(tiled_matmul), arguments


if __name__ == "__main__":
    main(build)
