"""perfkit's own kernels for NPU and CUDA. Only `source/`, the device code, imports Triton."""
