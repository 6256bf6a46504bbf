"""Sweeps: sampling variants in rounds, and the rows that come of it."""
