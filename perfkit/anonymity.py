"""Keeping this machine's user, host and home folder out of text, since stores and reports get shared."""

import re
import socket
from functools import cache
from pathlib import Path

import psutil


def anonymous(text: str) -> str:
    # A mask maps to itself, or a user called `user` would be masked again.
    masks = {"<user>": "<user>", "<host>": "<host>"} | _private_names()
    names = "|".join(map(re.escape, sorted(masks, key=len, reverse=True)))
    # A name may follow an escape, in the repr of a compiler's output.
    return re.sub(rf"(?:(?<![^\W_])|(?<=\\[nrt]))({names})(?![^\W_])", lambda found: masks[found[1]], text)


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
