import jax
import jax.numpy as jnp

AXES = {"data": [2, 4], "tensor": [1, 2]}


def build(mesh):
    if mesh.shape["tensor"] > 1:
        raise ValueError("one head doesn't divide")
    x = jax.ShapeDtypeStruct((4096, 512), jnp.bfloat16, sharding=jax.NamedSharding(mesh, jax.P("data")))
    return jax.jit(lambda x: x.T @ x), (x,), 4096
