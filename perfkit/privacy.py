"""Masking this machine's user, host and home folder in files that get shared."""

import re
import socket
from functools import cache
from pathlib import Path

import psutil

HOME, USER, HOST = "~", "<user>", "<host>"

_WORD = re.compile(r"""(?:<user>|<host>|[^\s'"`,;=()\[\]{}<>\\])+""")
# A single slash between two words, as in `1/root`, makes a path only if a file's ending follows.
_PRIVATE_WORD = re.compile(r"^(-\w|[~.]*|.*:)/|/.*/|/.*\.[a-z]|\w@\w|_\d{14,}_ascend_")


def masked(text: str) -> str:
    """Mask the names inside paths, capture folder names and `user@host`. Other words stay as typed."""
    return _WORD.sub(lambda word: _masked_word(word[0]) if _PRIVATE_WORD.search(word[0]) else word[0], text)


def unmasked(text: str) -> str:
    """Put this machine's names in place of the masks."""
    names = {mask: name for name, mask in reversed(_private_names().items())}
    return re.sub(r"~(?=/|$)|<user>|<host>", lambda mask: names.get(mask[0], mask[0]), text)


def _masked_word(word: str) -> str:
    # A mask maps to itself, or a user called `user` would be masked again.
    masks = {USER: USER, HOST: HOST} | _private_names()
    names = "|".join(map(re.escape, sorted(masks, key=len, reverse=True)))
    return re.sub(rf"(?:(?<![^\W_])|(?<=^-\w))({names})(?![^\W_])", lambda name: masks[name[1]], word)


@cache
def _private_names() -> dict[str, str]:
    host = socket.gethostname()
    masks = {str(Path.home()): HOME, psutil.Process().username(): USER, Path.home().name: USER}
    masks |= {host: HOST, host.split(".")[0]: HOST}
    # A container's user may be only a number, and its home the root folder.
    return {name: mask for name, mask in masks.items() if len(name) > 1 and not name.isdigit()}


anonymous = anonymous_if_path = masked
