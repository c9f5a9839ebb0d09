"""The ops: JAX primitives, each with a reference in plain JAX, and kernels for its lowering."""
