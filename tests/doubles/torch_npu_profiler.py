"""A stand-in for `torch_npu.profiler`. Each torch operator becomes a kernel with a scripted time."""

import csv
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

DURATIONS_US = {"polar": 30, "_to_copy": 4, "sum": 500}
COUNTERS = {"PipeUtilization": "aiv_vec_ratio", "Memory": "aiv_ub_read_bw(GB/s)"}
TYPES = {torch.int32: "INT32", torch.float32: "FLOAT"}

ProfilerActivity = SimpleNamespace(CPU="cpu", NPU="npu")
ProfilerLevel = SimpleNamespace(Level1="Level1")
AiCMetrics = SimpleNamespace(AiCoreNone=None, **{group: group for group in COUNTERS})
_ExperimentalConfig = SimpleNamespace

exports = []
lost = set()
"""Names of kernels that the export drops, or "all" for an export that fails."""
lost_at_start = []
"""For each capture, how many rows it loses from its start."""


def tensorboard_trace_handler(dir_name, worker_name):
    return Path(dir_name, f"{worker_name}_1_20260101000000000_ascend_pt")


class profile(TorchDispatchMode):
    def __init__(self, *, activities, on_trace_ready, experimental_config):
        super().__init__()
        self._folder, self._group, self._rows = on_trace_ready, experimental_config.aic_metrics, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        tensors = [value for value in args if isinstance(value, torch.Tensor)]
        if name == "zeros":
            # On an NPU this is an allocation and a fill, whose input is the new tensor.
            name, tensors = "ZerosLike", [function(*args, **kwargs or {})]
        duration_us = DURATIONS_US.get(name, 1)
        row = {
            "Name": f"aclnn_{name}",
            "Type": name,
            "Accelerator Core": "AI_VECTOR_CORE",
            "Duration(us)": duration_us,
        }
        row["Input Shapes"] = '"' + ";".join(",".join(map(str, tensor.shape)) for tensor in tensors) + '"'
        row["Input Data Types"] = ";".join(TYPES.get(tensor.dtype, "DOUBLE") for tensor in tensors)
        row |= {COUNTERS[self._group]: duration_us / 100} if self._group else {}
        # An in-place operator is followed by a copy, so a marker is two kernels.
        for _ in range(0 if name in lost else 2 if name.endswith("_") else 1):
            self._rows.append(row | {"Start Time(us)": f"{1780295077845342 + 1000 * len(self._rows)}.431\t"})
        return function(*args, **kwargs or {})

    def __exit__(self, *error):
        super().__exit__(*error)
        exports.append(self._group)
        (self._folder / "PROF_000001_1/device_0").mkdir(parents=True)
        del self._rows[: lost_at_start.pop(0) if lost_at_start else 0]
        if "all" in lost:
            (self._folder / "logs").mkdir()
            (self._folder / "logs/profiler_1.log").write_text("[INFO] Parsing\n[ERROR] Export failed\n")
        elif self._rows:
            (self._folder / "ASCEND_PROFILER_OUTPUT").mkdir()
            with (self._folder / "ASCEND_PROFILER_OUTPUT/kernel_details.csv").open("w", newline="") as file:
                writer = csv.DictWriter(file, list(self._rows[0]))
                writer.writeheader()
                # Nothing may depend on the order of rows.
                writer.writerows(reversed(self._rows))
