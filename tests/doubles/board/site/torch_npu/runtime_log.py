"""The runtime's INFO lines that name an operator's files (Ascend/op-plugin 517f2e7d, hicann/opbase aa3cd74b).

The lines wait in C's buffer, so a process that is killed leaves none of them.
"""

import ctypes
import os
from functools import cache
from pathlib import Path

CANN = Path("/usr/local/Ascend/cann")


def log_launch(operator):
    if os.environ.get("ASCEND_GLOBAL_LOG_LEVEL") in ("0", "1") and "ASCEND_PROCESS_LOG_PATH" in os.environ:
        _log_once(operator)


@cache
def _log_once(operator):
    kind = operator.title().replace("_", "")
    packages = map(Path, filter(None, os.environ.get("ASCEND_CUSTOM_OPP_PATH", "").split(":")))
    kernels = ((package, file) for package in packages for file in package.glob(f"op_impl/**/{operator}/*.o"))
    package, kernel = next(kernels, (None, CANN / f"opp/built-in/op_impl/ai_core/tbe/kernel/{kind}.o"))
    library = package / "op_api/lib/libcust_opapi.so" if package else CANN / "lib64/libopapi.so"
    lines = f"[INFO] APP: [PTA]:aclnn{kind} is found in {library}.\n"
    if operator == "polar":
        lines += f"[INFO] OP: Available bin for op {kind} is {kernel}.\n"
    else:
        lines += f"[INFO] OP: Op[{kind}] get bin info, bin path is {kernel}\n"
    folder = Path(os.environ["ASCEND_PROCESS_LOG_PATH"], "debug/plog")
    folder.mkdir(parents=True, exist_ok=True)
    libc = ctypes.CDLL(None)
    libc.fopen.restype = ctypes.c_void_p
    file = libc.fopen(bytes(folder / f"plog-{os.getpid()}.log"), b"a")
    libc.fputs(lines.encode(), ctypes.c_void_p(file))
