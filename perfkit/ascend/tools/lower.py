"""Compile one launch with triton-ascend 3.2.0 and `bishengir-compile`, up to the stage that needs CANN.

This script runs in a separate process, without torch. It reads `launch.json` in the working folder and writes
the IR there. It ends by becoming the compiler, so the log and the exit status are the compiler's.
"""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import ascendnpuir
import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import make_backend

# The last stage is not in the wheels. This script replaces it, and shows that the earlier ones finished.
HIVMC = '#!/bin/sh\n[ "$1" = --version ] && echo "hivmc 0.2.0" && exit\ncp "$1" planned.mlir\n'
# The local memory that later triton-ascend releases give a SIMT kernel.
SIMT_LOCAL_BYTES = 122880


def lower(kernel: Any, launch: dict[str, Any]) -> tuple[str, Any]:
    """Return the kernel's IR and the parsed options."""
    target = GPUTarget("npu", launch["soc"], 0)
    backend = make_backend(target)
    driver = SimpleNamespace(
        get_current_device=int, get_current_stream=int, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)
    compiled: dict[str, Any] = {}

    def record(compile: dict[str, Any], **_: Any) -> bool:
        """Keep the signature and specialisations that Triton chose. True stops the launch."""
        compiled.update(compile)
        return True

    triton.JITFunction.cache_hook = record
    arguments = {name: _argument(value) for name, value in launch["arguments"].items()}
    # Later releases work these out from the device.
    is_950 = launch["is_950"]
    options = launch["options"] | {
        "compile_on_910_95": is_950,
        "enable_select_analysis": is_950,
        "enable_auto_bind_sub_block": not is_950,
    }
    kernel[(1,)](**arguments, **options)

    parsed = backend.parse_options(options)
    context = ir.context()
    ir.load_dialects(context)
    source = triton.compiler.ASTSource(
        kernel, compiled["signature"], compiled["constants"], *compiled["configs"]
    )
    module = source.make_ir(parsed, backend.get_codegen_implementation(), {}, context)
    stages: dict[str, Any] = {}
    backend.add_stages(stages, parsed)
    del stages["npubin"]
    metadata = {"hash": "0", "target": target, **vars(parsed)}
    for stage in stages.values():
        module = stage(module, metadata)
    return str(module), parsed


def flags(options: Any) -> list[str]:
    if options.force_simt_only:
        return [
            *("--enable-hivm-compile=false", "--enable-triton-ir-compile", "--pure-simt"),
            *(f"--num-warps={options.num_warps}", f"--threads-per-warp={options.warp_size}"),
            f"--shared-mem-dynamic-size={SIMT_LOCAL_BYTES}",
        ]
    return [
        *("--enable-hfusion-compile=true", "--enable-triton-kernel-compile=true"),
        f"--enable-auto-multi-buffer={options.multibuffer}",
        f"--enable-auto-bind-sub-block={options.enable_auto_bind_sub_block}",
        # Without this, the compiler drops multi-buffering to make a tile fit, and so passes another tiling.
        "--enable-tuning-mode",
        *(("--disable-ffts", "--enable-print-memory-allocated-size") if options.compile_on_910_95 else ()),
    ]


def _argument(value: Any) -> Any:
    if isinstance(value, dict):
        return SimpleNamespace(dtype=value["dtype"], data_ptr=lambda: value["address"])
    return value


def main() -> None:
    launch = json.loads(Path("launch.json").read_text())
    # sys.path is not used, because perfkit may be in site-packages, beside torch and another Triton.
    sys.modules["perfkit"] = ModuleType("perfkit")
    sys.modules["perfkit"].__path__ = [str(Path(__file__).parents[2])]
    module, _, name = launch["kernel"].rpartition(".")
    try:
        text, options = lower(getattr(importlib.import_module(module), name), launch)
    except subprocess.CalledProcessError as error:
        sys.exit(error.stderr.decode())
    except triton.CompilationError as error:
        while isinstance(error.__cause__, Exception):
            error = error.__cause__
        sys.exit(f"error: {getattr(error, 'error_message', error)}")
    Path("lowered.mlir").write_text(text)
    for script in map(Path, ("hivmc", "hivmc-a5")):
        script.write_text(HIVMC)
        script.chmod(0o700)
    programs = Path(ascendnpuir.__file__).parent / "bin"
    os.environ["PATH"] = os.pathsep.join([str(Path.cwd()), str(programs), os.defpath])
    command = [
        "bishengir-compile",
        "lowered.mlir",
        f"--target={launch['soc']}",
        *flags(options),
        "-o",
        "kernel",
    ]
    os.execvp(command[0], command)


if __name__ == "__main__":
    main()
