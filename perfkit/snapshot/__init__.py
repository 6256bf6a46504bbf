"""Copying the caller's code and settings into another process. docs/workers.md states the rule."""
