"""Measuring: sweeps, workers and verdicts. Nothing here names an operator."""
