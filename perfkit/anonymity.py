"""Keeping this machine's user, host and home folder out of text, since stores and reports get shared."""

import re
import socket
from functools import cache
from pathlib import Path

import psutil


def anonymous(text: str) -> str:
    for name, mask in _private_names().items():
        text = re.sub(rf"(?<![^\W_]|<){re.escape(name)}(?![^\W_])", mask, text)
    return text


def anonymous_if_path(text: str) -> str:
    """For names and values. A host called `simd` must not rename a variant."""
    return anonymous(text) if "/" in text else text


@cache
def _private_names() -> dict[str, str]:
    host = socket.gethostname()
    masks = {str(Path.home()): "~", host: "<host>", host.split(".")[0]: "<host>"}
    masks |= {Path.home().name: "<user>", psutil.Process().username(): "<user>"}
    # A container's user may be only a number, and its home the root folder.
    return {name: mask for name, mask in masks.items() if len(name) > 1 and not name.isdigit()}
