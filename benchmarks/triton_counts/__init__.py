Count = tuple[str, float | bool, str, bool]
"""What is counted, its value, the target or "" if it has none, and whether the target is met."""
