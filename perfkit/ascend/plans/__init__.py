"""Upstream's host tiling, one module for each operator."""
