"""A top-1 expert layer's training step: tokens go to their experts and back by all-to-all."""

import jax
import jax.numpy as jnp
from common import array, constrain, line_of, main, mean_square, sgd_step

# Groups of tokens, tokens in a group, experts, and each expert's places for one group's tokens.
SIZES = {
    "small": (16, 16, 8, 4, 16, 32, jnp.float32),
    "full": (32, 1024, 8, 256, 4096, 14336, jnp.bfloat16),
}


def route(scores, capacity):
    """For each token, a one-hot of its expert and place there: all zero if the expert is full."""
    chosen = jax.nn.one_hot(scores.argmax(-1), scores.shape[-1], dtype=jnp.int32)
    place = jnp.cumsum(chosen, axis=1) * chosen - 1
    return jax.nn.one_hot(place, capacity, dtype=scores.dtype)


def build(size="small", devices=None):
    groups, tokens, experts, capacity, width, hidden, dtype = SIZES[size]
    mesh = line_of(devices, "expert")
    weights = (
        array(mesh, (width, experts), dtype),
        array(mesh, (experts, width, hidden), dtype, "expert"),
        array(mesh, (experts, hidden, width), dtype, "expert"),
    )

    def loss(weights, x):
        router, up, down = weights
        scores = jax.nn.softmax(x @ router)
        routes = route(scores, capacity)
        sent = constrain(mesh, jnp.einsum("gtec,gtw->gecw", routes, x), "expert")
        sent = constrain(mesh, sent, None, "expert")
        inner = jax.nn.gelu(jnp.einsum("gecw,ewh->gech", sent, up))
        back = constrain(mesh, jnp.einsum("gech,ehw->gecw", inner, down), None, "expert")
        back = constrain(mesh, back, "expert")
        return mean_square(x + jnp.einsum("gtec,gecw->gtw", routes * scores[..., None], back))

    return sgd_step(loss, weights), (weights, array(mesh, (groups, tokens, width), dtype, "expert"))


if __name__ == "__main__":
    main(build)
