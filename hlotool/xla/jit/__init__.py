"""`hlotool.jit`: JAX lowers a function, XLA partitions it, we rewrite it, and JAX compiles the result."""
