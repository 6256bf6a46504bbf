"""The built-in operators. Each folder has a `registration.py`, which `core/registry.py` finds and runs."""
