"""An embedding table's training step: a gather forward, a scatter back, and rows split over devices."""

import jax.numpy as jnp
from common import array, line_of, main, mean_square, sgd_step

SIZES = {"small": (64, 8, 16, 4), "full": (4_194_304, 128, 16384, 16)}


def build(size="small", devices=None):
    rows, width, batch, features = SIZES[size]
    mesh = line_of(devices, "rows")
    table = array(mesh, (rows, width), jnp.float32, "rows")

    def loss(table, ids):
        return mean_square(table[ids].sum(axis=1) - 1)

    return sgd_step(loss, table), (table, array(mesh, (batch, features), jnp.int32))


if __name__ == "__main__":
    main(build)
