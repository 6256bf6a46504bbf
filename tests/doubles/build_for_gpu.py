"""Build for a GPU that is not there. Run as a script, since Triton must not be in its interpreter."""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

import perfkit as pk
from perfkit.core.registry import find_kernel
from perfkit.kernels.triton.target import Target, aiming_at

# Compute capability, multiprocessors and opt-in shared memory, from NVIDIA's CUDA programming guide.
GPUS = {"H100": (9, 0, 132, 227 * 1024), "A10": (8, 6, 72, 99 * 1024)}


def build(case, variant, gpu):
    major, minor, count, shared_bytes = GPUS[gpu]
    architecture, built = GPUTarget("cuda", 10 * major + minor, 32), []
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: gpu, get_current_stream=id, get_current_target=lambda: architecture
        )
    )

    def compile_step(step):
        kernel = step.function().warmup(grid=(step.programs,), **step.arguments, **step.options)
        with tempfile.NamedTemporaryFile() as cubin:
            cubin.write(kernel.asm["cubin"])
            cubin.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name])
        built.append(
            {
                "kernel": kernel.name,
                "target": re.search(r"\.target (sm_\d+)", kernel.asm["ptx"])[1],
                "spare_shared_bytes": shared_bytes - kernel.metadata.shared,
                "wrapped": [
                    name
                    for name, kind in kernel.src.signature.items()
                    if kind == "i32" and step.arguments[name] >= 2**31
                ],
                "stack_bytes": int(re.search(rb"STACK:(\d+)", usage)[1]),
                "registers": int(re.search(rb"REG:(\d+)", usage)[1]),
                "instructions": sorted(
                    set(re.findall(r"wgmma|mma\.sync|cp\.async|sin\.approx|\.v4", kernel.asm["ptx"]))
                ),
            }
        )

    properties = SimpleNamespace(
        name=gpu,
        major=major,
        minor=minor,
        multi_processor_count=count,
        shared_memory_per_block_optin=shared_bytes,
    )
    arguments = case.check_inputs(case.outline(), contents=False)
    with aiming_at(Target.of_gpu(properties, compile_step)):
        kernel = find_kernel(type(case), variant.name, "cuda", case.op)
        kernel.launch(variant, case.op, arguments).function(**arguments)
    return built


if __name__ == "__main__":
    jobs = [eval(job, {name: getattr(pk, name) for name in pk.__all__}) for job in sys.argv[1:]]
    print(json.dumps([build(*job) for job in jobs]))
