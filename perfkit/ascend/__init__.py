"""Ascend's own tools, run as child processes."""
