"""Values as a results table and a store hold them."""

import hashlib
import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np


def plain(value: Any, as_text: Callable[[str], str] = str) -> Any:
    """Return a value that JSON can hold exactly, with tuples for arrays. Any other value becomes text."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, Mapping):
        return {str(name): plain(item, as_text) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return tuple(plain(item, as_text) for item in value)
    if type(value) is str:
        return as_text(value)
    if value is None or type(value) in (bool, int) or (type(value) is float and math.isfinite(value)):
        return value
    return as_text(getattr(value, "__qualname__", None) or str(value))


def digest(*parts: Any) -> str:
    """Return a hash of the values' `repr`, which must describe them completely."""
    return hashlib.sha256(repr(parts).encode(errors="replace")).hexdigest()[:24]


def json_object(text: str | bytes) -> dict[str, Any]:
    """Parse a JSON object. Return an empty dict if the text is anything else."""
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}
