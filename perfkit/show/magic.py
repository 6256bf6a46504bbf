"""The cell magic `%%perfkit`, which `%load_ext perfkit` adds."""

import keyword
import re
import shlex
from functools import partial
from typing import Any

from perfkit.errors import ContractError
from perfkit.profiles.profile import Profile

# Quoted text is matched first, so that a # in it stays.
_QUOTED_OR_COMMENT = r"""("[^"]*"|'[^']*')|(?:^|\s)#.*"""


def load_ipython_extension(shell: Any) -> None:
    """Add the cell magic `%%perfkit`. IPython calls this on `%load_ext perfkit`.

    Args:
        shell: The IPython shell.
    """
    # Only a notebook has IPython.
    from IPython.core.magic import no_var_expand
    from IPython.core.magic_arguments import MagicArgumentParser

    parser = MagicArgumentParser("%%perfkit", description="Run the cell once, and show its kernels.")
    parser.add_argument("name", nargs="?", help="a variable in which to keep the profile")
    add_option = partial(parser.add_argument, type=_text_or_none)
    add_option("-d", "--device", help="cpu, cuda or npu:0; unset, the NPU, else CUDA, else the CPU")
    add_option("-c", "--counters", default="pipe", help="one group of an NPU's counters")
    add_option("-k", "--keep", help="a folder in which to keep the profiler's raw output")
    parser.add_argument("-h", "--help", action="store_true", help="show this text, and do not run the cell")

    def perfkit(line: str, cell: str) -> Profile | None:
        # IPython expands no variable in a line whose comment has an unknown one, so the comment goes first.
        line = shell.var_expand(re.sub(_QUOTED_OR_COMMENT, r"\1", line), depth=2)
        arguments = parser.parse_args(shlex.split(line))
        if arguments.help:
            print(parser.format_help())
            return None
        from perfkit.devices.capture import profile  # This loads torch, which is slow.

        if arguments.name is not None and (
            not arguments.name.isidentifier() or keyword.iskeyword(arguments.name)
        ):
            raise ContractError("%%perfkit", "name", arguments.name, "expected a name for a Python variable")
        source = shell.transform_cell(cell)
        # Caching the source lets a traceback show the cell's lines.
        code = shell.compile(source, shell.compile.cache(source), "exec")
        with profile(arguments.device, arguments.counters, arguments.keep) as capture:
            exec(code, shell.user_global_ns, shell.user_ns)
        if arguments.name:
            shell.user_ns[arguments.name] = capture.profile
        return capture.profile

    perfkit.__doc__ = parser.format_help()
    shell.register_magic_function(no_var_expand(perfkit), "cell")
    shell.input_transformers_cleanup.append(_with_body_for_help)


def _text_or_none(word: str) -> str | None:
    """`$device` becomes the word None if the variable is None."""
    return None if word == "None" else word


def _with_body_for_help(lines: list[str]) -> list[str]:
    """IPython refuses a cell magic that has no body, before the magic sees `--help`."""
    asks_for_help = len(lines) == 1 and re.match(r"%%perfkit\s+(-h|--help)\b", lines[0])
    return [*lines, "\n"] if asks_for_help else lines
