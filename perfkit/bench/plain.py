"""Values as a results table and a store hold them: plain data that names no user or host."""

import math
import re
import socket
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import psutil


def plain(value: Any) -> Any:
    """What JSON can give back exactly, with tuples for its arrays. Anything else becomes text."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, Mapping):
        return {str(name): plain(item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return tuple(map(plain, value))
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    return anonymous(getattr(value, "__qualname__", None) or str(value))


def anonymous(text: str) -> str:
    """Messages quote paths and machines, and stores get shared."""
    for name, mask in _private_names().items():
        text = re.sub(rf"(?<![^\W_]|<){re.escape(name)}(?![^\W_])", mask, text)
    return text


@cache
def _private_names() -> dict[str, str]:
    host = socket.gethostname()
    masks = {str(Path.home()): "~", host: "<host>", host.split(".")[0]: "<host>"}
    masks |= {Path.home().name: "<user>", psutil.Process().username(): "<user>"}
    # A container's user may be only a number, and its home the root folder.
    return {name: mask for name, mask in masks.items() if len(name) > 1 and not name.isdigit()}
