"""A stand-in for msprof that enforces its documented options and imitates its ways of failing.

MSPROF_FAULT picks a failure, MSPROF_KERNELS lists the kernels that the program launches, and each command
line is appended to MSPROF_CALLS.
"""

import fnmatch
import json
import os
import re
import subprocess
import sys
from pathlib import Path

GROUPS = {
    "PipeUtilization": "aiv_vec_ratio",
    "ArithmeticUtilization": "aiv_vec_fp32_ratio",
    "Memory": "aiv_ub_read_bw(GB/s)",
    "MemoryL0": "aic_l0a_read_bw(GB/s)",
    "MemoryUB": "aiv_ub_read_bw_vector(GB/s)",
    "ResourceConflictRatio": "aiv_vec_bank_cflt_ratio",
    "L2Cache": "aiv_write_cache_hit",
}
OPTIONS = {
    "app": {
        "task-time": "on|off|l[0-3]",
        "ai-core": "on|off",
        "aic-metrics": "|".join([*GROUPS, "MemoryAccess"]),
    },
    "op": {"kernel-name": r"[\w*|]{1,1024}", "aic-metrics": f"(({'|'.join(GROUPS)}),?)+"},
    "simulator": {
        "kernel-name": r"[\w*|]{1,1024}",
        "soc-version": "Ascend910B[1-4]",
        "aic-metrics": "((PipeUtilization|ResourceConflictRatio),?)+",
    },
}


def fail(mode, message):
    print(f"[ERROR] {message}")
    # The front end returns 0 whatever msopprof does.
    sys.exit(255 if mode == "app" else 0)


def write(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))


def parse(arguments):
    mode = "simulator" if arguments[:2] == ["op", "simulator"] else "op" if arguments[0] == "op" else "app"
    arguments, options = arguments[list(OPTIONS).index(mode) :], {}
    while arguments[0].startswith("--"):
        name, _, value = arguments.pop(0)[2:].partition("=")
        pattern = (OPTIONS[mode] | {"output": r"""[^"'\\%><|&$;`\n\t]{1,200}"""}).get(name)
        if not (pattern and re.fullmatch(pattern, value)):
            fail(mode, f"Argument --{name}: invalid value {value}")
        options[name] = value
    output = Path(options["output"])
    for folder in (output, *output.parents):
        if folder.is_symlink() or folder.stat().st_mode & 0o022:
            fail(mode, f"{folder} is writable by groups.")
    # Like msprof, it loses the boundaries of arguments that needed quotes.
    return mode, options, " ".join(arguments).split()


def main():
    with Path(os.environ["MSPROF_CALLS"]).open("a") as calls:
        print(json.dumps(sys.argv[1:]), file=calls)
    mode, options, app = parse(sys.argv[1:])
    output, fault = Path(options["output"]), os.environ.get("MSPROF_FAULT")
    if fault == "no driver":
        fail(mode, "Failed to get the device's driver version")
    if subprocess.run(app).returncode and mode == "app":
        print(f"[WARN] An exception has occurred in process {app[0]}")
    kernels = os.environ.get("MSPROF_KERNELS", "Cast,Polar_1a2b_0").split(",")
    groups = options.get("aic-metrics", ",".join(GROUPS)).split(",")
    if mode == "app":
        (output / "PROF_000001_1/device_0/data").mkdir(parents=True)
        if fault == "export":
            return print("[WARN] Export failed: no python3 found")
        header = (
            f"Device_id,Op Name,OP Type,Task Type,Task Start Time(us),Task Duration(us),{GROUPS[groups[0]]}"
        )
        rows = (
            f"0,{name},{name.split('_')[0]},AI_VECTOR_CORE,{place}.5\t,3,0.8"
            for place, name in enumerate(kernels)
        )
        return write(
            output / "PROF_000001_1/mindstudio_profiler_output/op_summary_20260101000000.csv", header, *rows
        )
    prefixes = options.get("kernel-name", "").split("|")
    name = next(
        (name for name in kernels for prefix in prefixes if fnmatch.fnmatch(name, f"{prefix}*")), None
    )
    if name is None:
        fail(mode, "No kernel matched the name")
    if mode == "simulator":
        table = output / "OPPROF_1/simulator/core0.veccore0/core0.veccore0_instr_exe.csv"
        return write(
            table, "instr,addr,pipe,call_count,cycles,running_time(us),detail", "VMUL,0x10,VECTOR,2,64,0.03,x"
        )
    basic = "Op Name,Op Type,Task Duration(us),Block Dim,Device Id,Current Freq,Rated Freq,"
    write(output / "OPPROF_1/OpBasicInfo.csv", basic, f"{name},vector,7,1,0,1800,1800,")
    if fault == "replay":
        fail(mode, "Replay failed")
    for group in groups:
        write(
            output / f"OPPROF_1/{group}.csv",
            f"block_id,sub_block_id,aiv_time(us),{GROUPS[group]},",
            "0,vector0,6,0.8,",
        )
    return print(f"Profiling results saved in {output}")


if __name__ == "__main__":
    main()
