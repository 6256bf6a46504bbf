"""Which physical device a name means, and which processes have it open.

This calls the libraries behind `npu-smi` and `nvidia-smi`, because those programs take up to seconds.
"""

import ctypes
import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

_DCMI_LIBRARIES = ("libdcmi.so", "/usr/local/Ascend/driver/lib64/driver/libdcmi.so")
_NVML_LIBRARY = "libnvidia-ml.so.1"
_DEVICE_NODES = Path("/dev")
_MAX_CARDS = 64
_MAX_PROCESSES = 1024


class _DcmiProcess(ctypes.Structure):
    _fields_ = (("pid", ctypes.c_int), ("memory_bytes", ctypes.c_ulong))


class _NvmlProcess(ctypes.Structure):
    _fields_ = (("pid", ctypes.c_uint), ("memory_bytes", ctypes.c_ulonglong), ("mig_ids", ctypes.c_uint * 2))


def physical_name(name: str) -> str:
    """Return a name that is the same in every program, such as `npu5` for `npu:0`. Opens no device."""
    kind, _, number = name.partition(":")
    if kind == "cpu":
        return kind
    index = int(number or 0)
    if kind == "cuda":
        with suppress(OSError, RuntimeError, LookupError):
            return (torch.cuda._raw_device_uuid_nvml() or [])[torch.cuda._get_nvml_device_index(index)]
        return f"cuda{_entry(re.findall(r'[^,/ ]+', os.environ.get('CUDA_VISIBLE_DEVICES', '')), index)}"
    # A container numbers its NPUs from 0, but their files keep the machine's numbers.
    numbers = [node.name.removeprefix("davinci") for node in _DEVICE_NODES.glob("davinci*")]
    return f"npu{_entry(sorted(filter(str.isdigit, numbers), key=int), _logical_id(index))}"


def processes_on(name: str) -> list[int] | None:
    """Return the driver's id of each process that has this accelerator open, or None if it does not say."""
    kind, _, number = name.partition(":")
    try:
        return (_npu_processes if kind == "npu" else _cuda_processes)(int(number or 0))
    except (OSError, AttributeError):
        return None


def _logical_id(index: int) -> int:
    return int(_entry(re.findall(r"\d+", os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "")), index))


def _entry(entries: list[str], index: int) -> str:
    return entries[index] if index < len(entries) else str(index)


def _npu_processes(index: int) -> list[int]:
    processes, count = (_DcmiProcess * _MAX_PROCESSES)(), ctypes.c_int(_MAX_PROCESSES)
    card, chip = _card_and_chip(_logical_id(index))
    _call(_dcmi().dcmi_get_device_resource_info, card, chip, processes, ctypes.byref(count))
    return [process.pid for process in processes[: count.value]]


@cache
def _card_and_chip(logical_id: int) -> tuple[int, int]:
    cards, card_count = (ctypes.c_int * _MAX_CARDS)(), ctypes.c_int()
    _call(_dcmi().dcmi_get_card_list, ctypes.byref(card_count), cards, _MAX_CARDS)
    for card in cards[: card_count.value]:
        chip_count, chip_id = ctypes.c_int(), ctypes.c_int()
        _call(_dcmi().dcmi_get_device_num_in_card, card, ctypes.byref(chip_count))
        for chip in range(chip_count.value):
            _call(_dcmi().dcmi_get_device_logic_id, ctypes.byref(chip_id), card, chip)
            if chip_id.value == logical_id:
                return card, chip
    raise OSError(f"the driver lists no NPU {logical_id}")


@cache
def _dcmi() -> ctypes.CDLL:
    for path in _DCMI_LIBRARIES:
        with suppress(OSError):
            library = ctypes.CDLL(path)
            _call(library.dcmi_init)
            return library
    raise OSError("the NPU driver's library cannot be used")


def _cuda_processes(index: int) -> list[int]:
    processes, count = (_NvmlProcess * _MAX_PROCESSES)(), ctypes.c_uint(_MAX_PROCESSES)
    handle, nvml = ctypes.c_void_p(), _nvml()
    uuid = f"GPU-{torch.cuda.get_device_properties(index).uuid}"
    _call(nvml.nvmlDeviceGetHandleByUUID, uuid.encode(), ctypes.byref(handle))
    _call(nvml.nvmlDeviceGetComputeRunningProcesses_v3, handle, ctypes.byref(count), processes)
    return [process.pid for process in processes[: count.value]]


@cache
def _nvml() -> ctypes.CDLL:
    library = ctypes.CDLL(_NVML_LIBRARY)
    _call(library.nvmlInit_v2)
    return library


def _call(function: Any, *arguments: Any) -> None:
    if code := function(*arguments):
        raise OSError(f"{function.__name__} returned {code}")
