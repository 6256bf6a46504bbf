"""The cell magic `%%perfkit`, which `%load_ext perfkit` adds."""

import keyword
import shlex
from typing import Any

from perfkit.errors import ContractError
from perfkit.profiles.profile import Profile


def load_ipython_extension(shell: Any) -> None:
    """Add the cell magic `%%perfkit`. IPython calls this on `%load_ext perfkit`.

    Args:
        shell: The IPython shell.
    """
    from IPython.core.magic_arguments import MagicArgumentParser  # Only a notebook has IPython.

    parser = MagicArgumentParser("%%perfkit", description="Run the cell once, and show its kernels.")
    parser.add_argument("name", nargs="?", help="a variable in which to keep the profile")
    parser.add_argument("-d", "--device", help="cpu, cuda or npu:0; unset, the NPU, else CUDA, else the CPU")
    parser.add_argument("-c", "--counters", default="pipe", help="one group of an NPU's counters")
    parser.add_argument("-k", "--keep", help="a folder in which to keep the profiler's raw output")

    def perfkit(line: str, cell: str) -> Profile:
        from perfkit.devices.capture import profile  # This loads torch, which is slow.

        arguments = parser.parse_args(shlex.split(line))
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
    shell.register_magic_function(perfkit, "cell")
