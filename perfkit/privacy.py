"""Masking user names, host names and home folders in files that get shared.

A name is masked only inside a path, a capture folder's name or `user@host`, since it may also be an
ordinary word, as in "square root".
"""

import re
import socket
from functools import cache

import psutil

from perfkit.files import expanded

HOME, USER, HOST = "~", "<user>", "<host>"

# Text may be a repr, where a line break is written `\n`. A compiler's option may touch its path, as in `-I/`.
_AFTER_PREFIX = r"(?<=\\[nrt]|-[IL])"
_PATH_START = rf"""(?:(?<![^\s'"`=:,;(\[{{])|{_AFTER_PREFIX})"""
_HOME_END = r"""(?=[/'"]|\Z)"""
# The search takes linear time, because each branch can start at only one position in a word, and each
# repeated class excludes the separator that follows it.
_PATH_OR_CAPTURE = re.compile(
    rf"""
    (?: {_PATH_START} (?:~|\.\.?)? /(?=\S)                    # /a, ~/a or ../a
      | \\? (?<![\w.<>@:/-])
        (?: [\w.<>@:-]* :/                                    # host:/a or http://a
          | [\w.<>@:-]* /+ [\w.<>@:-]+? (?: / | \.[a-z] )     # a/b/c or a/b.so, but not 1/b
          | [\w.<>@:-]*? \d (?: _ascend_(?:pt|ms) | \.pt\.trace )  # a capture, which is named after its host
        )
    )
    [^\s'"`\\,;]*
    (?: [ ,;] [^\s'"`\\,;/]* / [^\s'"`\\,;]* )*               # the rest of a path such as /a/my runs/b
    """,
    re.VERBOSE,
)
# These are never masked, even in a path on a host that is called npu.
_PRODUCT_NAMES = ("torch_npu", "torch-npu", "libtorch_npu", "npu-smi")
_ANY_HOME = re.compile(
    rf"""(?:(?<![\w.-])(?:/[\w.-]+)*?)?/(?:home|Users)/(?!\.)[^/\s'"`\\:,;)]+|{_PATH_START}/root(?![\w.(-])"""
)
_ANY_CAPTURE_HOST = re.compile(r"(?<![\w.<>-])[\w.<>-]+(?=_\d+_\d{14,}_ascend_(?:pt|ms))")
_FOLDERS = re.compile(rf"""(?:(?<![\w.])|{_AFTER_PREFIX})~?/(?:[^/\s'"`:,;]+/)+""")
_IP_ADDRESS = re.compile(r"(?<![\w.])(?:10|127|172|192)(?:\.\d{1,3}){3}(?![\w.])")


def masked(text: str) -> str:
    """Replace this machine's user, host and home folder with masks. Masked text does not change again."""
    masks: dict[str, str] = {}
    for name, mask in _private_names().items():
        if mask == HOME:
            text = re.sub(_PATH_START + re.escape(name) + _HOME_END, HOME, text)
        else:
            # A mask maps to itself, or a user called `user` would be masked twice.
            masks |= {name: mask, mask: mask}
    masks |= {name: name for name in _PRODUCT_NAMES if name not in masks}
    names = "|".join(re.escape(name) for name in sorted(masks, key=len, reverse=True))
    in_path = re.compile(rf"(?:(?<![A-Za-z0-9])|{_AFTER_PREFIX}|(?=<))(?:{names})(?:(?![A-Za-z0-9])|(?<=>))")
    in_address = rf"(?:(?<![\w.>-])|{_AFTER_PREFIX})(?:{names})(?=@[\w<])|(?<=[\w>]@)(?:{names})(?![\w<-])"

    def mask_of(name: re.Match[str]) -> str:
        return masks[name[0]]

    text = _PATH_OR_CAPTURE.sub(lambda path: in_path.sub(mask_of, path[0]), text)
    return re.sub(in_address, mask_of, text)


def unmasked(text: str) -> str:
    """Replace the masks with this machine's names. A path that was typed with `~` comes back in full."""
    names = {mask: name for name, mask in _private_names().items()}
    return re.sub(rf"{_PATH_START}~{_HOME_END}|<[a-z.-]+>", lambda mask: names.get(mask[0], mask[0]), text)


def fully_masked(text: str) -> str:
    """Like `masked`, and also mask anyone's home folder and any capture's host. This cannot be undone."""
    return masked(_ANY_CAPTURE_HOST.sub(HOST, _ANY_HOME.sub(HOME, text)))


def anonymous(text: str) -> str:
    """Return text for strangers. Each path keeps only its last part, and no name stays, even as a word."""
    text = _FOLDERS.sub(".../", fully_masked(text))
    for name, mask in _private_names().items():
        text = re.sub(rf"(?<![\w<]){re.escape(name)}(?![\w>]|:\d)", mask, text)
    return _IP_ADDRESS.sub("<address>", text)


@cache
def _private_names() -> dict[str, str]:
    """Return each name with its mask. No two names share a mask, so `unmasked` can tell them apart."""
    home, host = expanded("~"), socket.gethostname()
    # Where two names are equal, the later mask is used.
    masks = {str(home): HOME, home.name: "<home-name>", host: "<host.domain>", host.split(".")[0]: HOST}
    masks[psutil.Process().username()] = USER
    # A container's user may be only a number, and its home the root folder.
    return {name: mask for name, mask in masks.items() if len(name) > 1 and not name.isdigit()}
