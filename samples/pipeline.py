"""A training step through a pipeline with one stage a device: microbatches move on by a permute a tick."""

import jax
import jax.numpy as jnp
from common import P, array, line_of, main, mean_square, sgd_step

SIZES = {"small": (4, 8, 16, 32, jnp.float32), "full": (8, 2048, 4096, 16384, jnp.bfloat16)}


def build(size="small", devices=None):
    microbatches, tokens, width, hidden, dtype = SIZES[size]
    mesh = line_of(devices, "stage")
    stages = mesh.size
    weights = (
        array(mesh, (stages, width, hidden), dtype, "stage"),
        array(mesh, (stages, hidden, width), dtype, "stage"),
    )

    @jax.shard_map(mesh=mesh, in_specs=(P("stage"), P()), out_specs=P(), check_vma=False)
    def loss(weights, inputs):
        up, down = (w[0] for w in weights)
        stage = jax.lax.axis_index("stage")

        def tick(arrived, time):
            x = jnp.where(stage == 0, inputs[jnp.minimum(time, microbatches - 1)], arrived)
            y = x + jax.nn.gelu(x @ up) @ down
            finished = (stage == stages - 1) & (time >= stage)
            onward = jax.lax.ppermute(y, "stage", [(i, i + 1) for i in range(stages - 1)])
            return onward, jnp.where(finished, mean_square(y), 0)

        _, losses = jax.lax.scan(tick, jnp.zeros_like(inputs[0]), jnp.arange(microbatches + stages - 1))
        return jax.lax.psum(losses.sum(), "stage") / microbatches

    return sgd_step(loss, weights), (weights, array(mesh, (microbatches, tokens, width), dtype))


if __name__ == "__main__":
    main(build)
