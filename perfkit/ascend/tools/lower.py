"""Compile one launch with triton-ascend 3.2.0 and `bishengir-compile`, up to the stage that needs CANN.

This script runs in a separate process, without torch. It reads `launch.json` in the working folder and writes
the IR there. It ends by becoming the compiler, so the log and the exit status are the compiler's.
"""

import importlib
import inspect
import json
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import ascendnpuir
import triton
import triton.language as tl
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import make_backend
from triton.language.extra import libdevice

# The last stage is not in the wheels. This script replaces it, and shows that the earlier ones finished.
HIVMC = '#!/bin/sh\n[ "$1" = --version ] && echo "hivmc 0.2.0" && exit\ncp "$1" planned.mlir\n'
# These errors mean that the kernel uses what only another Triton has. They say nothing about the chip.
LACKING = r"module 'triton.* has no attribute|unexpected keyword argument|unsupported AST node|fp8|float8"
LAUNCH = json.loads(Path("launch.json").read_text())


def evaluate(expression: str) -> Any:
    """Return the value of an expression from `triton_source.py`."""
    names = {"find": find, "function": function, "pointer": pointer, "constexpr": tl.constexpr}
    return eval(expression, names)


def find(module: str, *attributes: str) -> Any:
    value = importlib.import_module(module)
    for attribute in attributes:
        value = getattr(value, attribute)
    return value


def pointer(dtype: str, address: int) -> Any:
    return SimpleNamespace(dtype=dtype, data_ptr=lambda: address)


@cache
def function(index: int) -> Any:
    """Define one of the user's functions again, in a namespace that has only the names that it uses."""
    described = LAUNCH["functions"][index]
    module = ModuleType(f"function_{index}")
    for path, expression in described["names"].items():
        *parents, name = path.split(".")
        owner = module
        for parent in parents:
            owner = vars(owner).setdefault(parent, ModuleType(parent))
        setattr(owner, name, evaluate(expression))
    # Triton reads a function's source from its file.
    file = Path(f"{module.__name__}.py").absolute()
    file.write_text(described["source"], encoding="utf-8")
    exec(compile(described["source"], file, "exec"), vars(module))
    setattr(module, described["name"], triton.jit(getattr(module, described["name"]), **described["jit"]))
    return getattr(module, described["name"])


def specialise(target: GPUTarget) -> Any:
    """Return the kernel with the signature and specialisations that Triton chooses for the arguments."""
    driver = SimpleNamespace(
        get_current_device=int, get_current_stream=int, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)
    chosen: list[Any] = []

    def record(*arguments: Any, before: bool) -> bool:
        """True stops the launch."""
        _, _, signature, _, constants, _, attributes, _ = arguments
        chosen.extend([signature, constants, *attributes])
        return True

    # The public `cache_hook` takes only constants that JSON can hold.
    triton.JITFunction._call_hook = record
    kernel = evaluate(LAUNCH["kernel"])
    kernel[(1,)](**{name: evaluate(expression) for name, expression in LAUNCH["arguments"].items()})
    return triton.compiler.ASTSource(kernel, *chosen)


def lower(source: Any, target: GPUTarget) -> str:
    backend = make_backend(target)
    options = backend.parse_options(LAUNCH["options"])
    context = ir.context()
    ir.load_dialects(context)
    module = source.make_ir(options, backend.get_codegen_implementation(), {}, context)
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options)
    del stages["npubin"]
    metadata = {"hash": "0", "target": target, **vars(options)}
    for stage in stages.values():
        module = stage(module, metadata)
    return str(module)


def first_cause(error: BaseException) -> str:
    """Return the message of the error that started a chain, on one line, with the code that raised it."""
    code = ""
    while True:
        if getattr(error, "src", None) and hasattr(node := getattr(error, "node", None), "lineno"):
            code = f", in `{error.src.splitlines()[node.lineno - 1].strip()}`"  # type: ignore[attr-defined, union-attr]
        if error.__cause__ is None:
            return " ".join(str(getattr(error, "error_message", None) or error).split()) + code
        error = error.__cause__


def main() -> None:
    # sys.path is not used, because perfkit may be in site-packages, beside torch and another Triton.
    sys.modules["perfkit"] = ModuleType("perfkit")
    sys.modules["perfkit"].__path__ = [str(Path(__file__).parents[2])]
    # In this release the functions of Triton's portable libdevice are empty, and return None.
    for name, _ in inspect.getmembers(libdevice, inspect.isfunction):
        delattr(libdevice, name)
    target = GPUTarget("npu", LAUNCH["soc"], 0)
    try:
        source = specialise(target)
    except Exception as error:
        sys.exit(f"lacking: {first_cause(error)}")
    try:
        text = lower(source, target)
    except subprocess.CalledProcessError as error:
        sys.exit(error.stderr.decode())
    except (triton.CompilationError, AssertionError, AttributeError, KeyError, ValueError) as error:
        cause = first_cause(error)
        is_lacking = re.search(LACKING, cause.partition(", in `")[0])
        sys.exit(f"{'lacking' if is_lacking else 'error'}: {cause}")
    Path("lowered.mlir").write_text(text)
    for script in map(Path, ("hivmc", "hivmc-a5")):
        script.write_text(HIVMC)
        script.chmod(0o700)
    programs = Path(ascendnpuir.__file__).parent / "bin"
    os.environ["PATH"] = os.pathsep.join([str(Path.cwd()), str(programs), os.defpath])
    command = ["bishengir-compile", "lowered.mlir", f"--target={LAUNCH['soc']}", *LAUNCH["flags"]]
    os.execvp(command[0], [*command, "-o", "kernel"])


if __name__ == "__main__":
    main()
