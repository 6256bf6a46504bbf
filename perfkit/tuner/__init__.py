"""Searching for a variant's best tiling."""
