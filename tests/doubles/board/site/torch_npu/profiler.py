"""`torch_npu.profiler`, after the wheel's profiler/ folder. It prints its errors, and does not raise."""

import csv
import fcntl
import json
import os
import shutil
import socket
import subprocess
import time
from datetime import datetime
from enum import Enum
from pathlib import Path

import torch

from torch_npu import npu
from torch_npu.timeline import FOLDER, board, next_number, on_the_board

ProfilerActivity = Enum("ProfilerActivity", ["CPU", "NPU"])
_DTYPES = {torch.float32: "FLOAT", torch.bfloat16: "DT_BF16", torch.float64: "DOUBLE"}
# profiler/analysis/prof_common_func/_csv_headers.py
_RENAMED = {
    "Op Name": "Name",
    "OP Type": "Type",
    "Task Type": "Accelerator Core",
    "Task Start Time(us)": "Start Time(us)",
    "Task Duration(us)": "Duration(us)",
    "Task Wait Time(us)": "Wait Time(us)",
}
_destination = {}


class ProfilerLevel:
    Level0, Level1, Level2, Level_none = "Level0", "Level1", "Level2", "Level_none"


class AiCMetrics:
    PipeUtilization = "ACL_AICORE_PIPE_UTILIZATION"
    ArithmeticUtilization = "ACL_AICORE_ARITHMETIC_UTILIZATION"
    Memory = "ACL_AICORE_MEMORY_BANDWIDTH"
    MemoryL0 = "ACL_AICORE_L0B_AND_WIDTH"
    MemoryUB = "ACL_AICORE_MEMORY_UB"
    ResourceConflictRatio = "ACL_AICORE_RESOURCE_CONFLICT_RATIO"
    L2Cache = "ACL_AICORE_L2_CACHE"
    MemoryAccess = "ACL_AICORE_MEMORY_ACCESS"
    AiCoreNone = "ACL_AICORE_NONE"


class ExportType:
    Db, Text = "db", "text"


class _ExperimentalConfig:
    def __init__(
        self,
        profiler_level=ProfilerLevel.Level0,
        aic_metrics=AiCMetrics.PipeUtilization,
        l2_cache=False,
        msprof_tx=False,
        mstx=False,
        data_simplification=True,
        record_op_args=False,
        op_attr=False,
        gc_detect_threshold=None,
        export_type=ExportType.Text,
    ):
        if profiler_level == ProfilerLevel.Level0 and aic_metrics != AiCMetrics.AiCoreNone:
            _say(
                "WARNING",
                "Please use level1 or level2 if you want to collect aic metrics, reset aic metrics to None!",
            )
            aic_metrics = AiCMetrics.AiCoreNone
        self._profiler_level, self._aic_metrics = profiler_level, aic_metrics
        self._data_simplification = data_simplification


def tensorboard_trace_handler(dir_name=None, worker_name=None, analyse_flag=True, async_mode=False):
    _destination.update(folder=Path(dir_name or "."), worker=worker_name or socket.gethostname())

    def handler_fn(prof_inst):
        if analyse_flag:
            prof_inst._analyse()

    return handler_fn


class profile:
    def __init__(
        self,
        *,
        activities=None,
        on_trace_ready=None,
        record_shapes=False,
        profile_memory=False,
        with_stack=False,
        with_flops=False,
        with_modules=False,
        experimental_config=None,
    ):
        self._on_trace_ready, self._config = on_trace_ready, experimental_config or _ExperimentalConfig()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, exe_type, exe_val, exc_tb):
        self.stop()

    @on_the_board
    def start(self):
        self._stamp = datetime.now().strftime("%Y%m%d%H%M%S%f")[:-3]
        self._folder = (
            _destination["folder"] / f"{_destination['worker']}_{os.getpid()}_{self._stamp}_ascend_pt"
        )
        self._folder.mkdir(parents=True)
        self._raw = self._folder / f"PROF_000001_{self._stamp}_{os.getpid():08}NEKMCJOO"
        self._number = next_number("captures")
        board.read_settings(f"capture {self._number}")
        self._lock = (FOLDER / "device_0.lock").open("w")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            # A device takes one collection at a time. The second one gets no data.
            self._lock.close()
            return
        board.drift = board.random.lognormvariate(0, board.settings.drift)
        board.recorded, self._start_us = [], board.host_us

    def stop(self):
        _say(
            "WARNING",
            "Incorrect schedule: Stop profiler while current state is RECORD which may result in incomplete "
            "parsed data.",
        )
        self._finalize()
        if self._on_trace_ready:
            self._on_trace_ready(self)

    @on_the_board
    def _finalize(self):
        npu.synchronize()
        info = {"config": {"experimental_config": vars(self._config)}, "torch_npu_version": "2.13.0"}
        (self._folder / "profiler_info.json").write_text(json.dumps(info))
        if self._lock.closed:
            return
        recorded, board.recorded, board.drift = board.recorded, None, 1.0
        self._lock.close()
        groups = {value: name for name, value in vars(AiCMetrics).items() if isinstance(value, str)}
        raw = {
            "number": self._number,
            "settings": vars(board.settings),
            "level": self._config._profiler_level,
            "group": groups[self._config._aic_metrics],
            "epoch_ns": time.time_ns(),
            "tasks": [
                {"name": task.name, "kind": task.kind, "is_triton": task.is_triton, "stream": stream}
                | {
                    "start_ns": round((start_us - self._start_us) * 1e3),
                    "duration_ns": round(duration_us * 1e3),
                }
                | {"Input": _cells(task.inputs), "Output": _cells(task.outputs), "blocks": task.blocks}
                for task, stream, start_us, duration_us in recorded
            ],
        }
        (self._raw / "device_0/data").mkdir(parents=True)
        (self._raw / "device_0/data/tasks.data").write_text(json.dumps(raw))

    def _analyse(self):
        start = datetime.now()
        _say("INFO", f"Start parsing profiling data in sync mode at: {self._folder}")
        print("|\b", end="", flush=True)  # The spinner.
        self._log("INFO", "CANNExportParser start.")
        if self._raw.is_dir():
            try:
                self._export()
            except Exception as error:
                _say("ERROR", f"Failed to export CANN Profiling data. Error msg: {error}")
                self._log("ERROR", f"Failed to export CANN Profiling data\n{type(error).__name__}: {error}")
                _say("ERROR", "Task [CANNExportParser] run failed.")
            else:
                _say("INFO", f"CANN profiling data parsed in a total time of {datetime.now() - start}")
                self._log("INFO", "CANNExportParser finish.")
                self._write_kernel_details()
        if self._config._data_simplification:
            for name in ("mindstudio_profiler_log", "mindstudio_profiler_output"):
                shutil.rmtree(self._raw / name, ignore_errors=True)
        _say("INFO", f"All profiling data parsed in a total time of {datetime.now() - start}")

    def _export(self):
        command = [shutil.which("msprof"), "--export=on", f"--output={self._raw}"]
        board.spend(board.settings.export_s * 1e6)
        if subprocess.run(command, capture_output=True).returncode:
            raise RuntimeError("Failed to export CANN TEXT Profiling data.")

    def _write_kernel_details(self):
        output = self._folder / "ASCEND_PROFILER_OUTPUT"
        output.mkdir()
        for summary in self._raw.glob("mindstudio_profiler_output/op_summary_*.csv"):
            with (
                summary.open(newline="") as source,
                (output / "kernel_details.csv").open("w", newline="") as file,
            ):
                header, *rows = csv.reader(source)
                csv.writer(file).writerows([[_RENAMED.get(name, name) for name in header], *rows])
        (output / "analyse.done").touch()

    def _log(self, level, message):
        (self._folder / "logs").mkdir(exist_ok=True)
        with (self._folder / f"logs/profiler_{self._stamp}_{os.getpid()}_CANNExportParser.log").open(
            "a"
        ) as file:
            stamp = datetime.now().strftime("%Y-%m-%d-%H:%M:%S.%f")[:-3]
            file.write(f"[{stamp}] [{level}] [AscendProfiler_CANNExportParser:52] {message}\n")


def _cells(tensors):
    shapes = ";".join(",".join(map(str, shape)) for shape, _ in tensors)
    dtypes = ";".join(_DTYPES.get(dtype) or str(dtype).removeprefix("torch.").upper() for _, dtype in tensors)
    return {"Shapes": f'"{shapes}"', "Data Types": dtypes, "Formats": ";".join(["ND"] * len(tensors))}


def _say(level, message):
    print(
        f"{time.strftime('[%Y-%m-%d %H:%M:%S]')} [{level}] [{os.getpid()}] profiler.py: {message}", flush=True
    )
