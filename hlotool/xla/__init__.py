"""The only package that imports jax, jaxlib or libtpu. Importing it alone loads none of them."""
