"""Tools for tiling and launching Triton kernels. Nothing here imports Triton."""
