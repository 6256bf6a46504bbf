"""Tools for CPU kernels that are written with Numba."""
