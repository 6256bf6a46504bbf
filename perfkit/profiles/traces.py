"""Reading torch.profiler's trace of the CPU or of a CUDA device, as a kernel table."""

import json
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import pandas as pd

from perfkit.profiles.columns import kernel_table

OWN_PREFIX = "perfkit::"

Event = dict[str, Any]

_DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset")
_DTYPES = {
    **{"float": "float32", "double": "float64", "c10::Half": "float16", "c10::BFloat16": "bfloat16"},
    **{"int": "int32", "long int": "int64", "long": "int64", "short int": "int16", "short": "int16"},
    **{"signed char": "int8", "unsigned char": "uint8", "bool": "bool"},
    **{"c10::complex<float>": "complex64", "c10::Float8_e4m3fn": "float8_e4m3fn"},
}


def read_trace(path: Path, device: str) -> pd.DataFrame:
    """Return a trace's kernels. On the CPU, these are the outermost torch operators and Numba kernels."""
    trace = json.loads(path.read_bytes(), parse_float=Decimal)
    events = sorted(
        (event for event in trace["traceEvents"] if event.get("ph") == "X"),
        key=lambda event: (event["ts"], -event["dur"]),
    )
    operators = [
        event for event in events if event.get("cat") == "cpu_op" or event["name"].startswith(OWN_PREFIX)
    ]
    if device == "cpu":
        rows = [_row(event, event) | {"core": "CPU"} for event in _outermost(operators)]
    else:
        launcher_of = {event["args"].get("External id"): event for event in operators}
        rows = [
            _row(event, launcher_of.get(event["args"].get("External id") or -1, {}))
            | {
                "core": "CUDA",
                "stream": event["args"].get("stream"),
                "device": f"cuda:{event['args']['device']}",
            }
            for event in events
            if event.get("cat") in _DEVICE_WORK
        ]
    fixed = {"capture": "live", "device": device, "origin": "profile"}
    kernels = kernel_table(pd.DataFrame([fixed | row for row in rows]))
    kernels["start_ns"] += trace.get("baseTimeNanoseconds", 0)
    return kernels


def _outermost(operators: list[Event]) -> Iterator[Event]:
    busy_until: dict[object, Decimal] = {}
    for event in operators:
        if event["ts"] >= busy_until.get(event["tid"], event["ts"]):
            busy_until[event["tid"]] = event["ts"] + event["dur"]
            yield event


def _row(event: Event, operator: Event) -> dict[str, Any]:
    row = {"name": event["name"], "type": operator.get("name")}
    row |= {"start_ns": int(event["ts"] * 1000), "duration_us": float(event["dur"])}
    arguments = operator.get("args", {})
    inputs = zip(arguments.get("Input Dims", ()), arguments.get("Input type", ()), strict=False)
    if tensors := [(",".join(map(str, shape)), _DTYPES[kind]) for shape, kind in inputs if kind in _DTYPES]:
        row["input_shapes"] = ";".join(shape for shape, _ in tensors)
        row["input_dtypes"] = ";".join(dtype for _, dtype in tensors)
    return row
