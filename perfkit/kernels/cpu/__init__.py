"""perfkit's own kernels for the CPU: Numba, and PyTorch's matrix products."""
