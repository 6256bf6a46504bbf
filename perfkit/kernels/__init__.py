"""Tools that the kernels of all built-in operators use."""
