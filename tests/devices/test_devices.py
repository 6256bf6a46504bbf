import contextlib
import sys
import types

import pytest
import torch

import perfkit as pk
from perfkit import devices
from perfkit.devices import cpu, find_device
from perfkit.devices.accelerator import Accelerator


@pytest.fixture
def nodes(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "_DEVICE_NODES", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return tmp_path


def test_with_no_accelerator_the_default_is_the_cpu(nodes):
    assert find_device().name == "cpu"


def test_an_unusable_npu_is_an_error_and_not_the_cpu(nodes, monkeypatch):
    (nodes / "davinci3").touch()
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    with pytest.raises(pk.ContractError, match="torch_npu"):
        find_device()


def test_a_missing_index_is_refused():
    with pytest.raises(pk.ContractError, match="no cuda:99"):
        find_device("cuda:99")


def test_a_containers_limit_bounds_free_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(cpu, "_CGROUP", tmp_path)
    (tmp_path / "memory.max").write_text("max\n")
    assert cpu.Cpu().free_bytes() > 10**6
    (tmp_path / "memory.max").write_text("1000000\n")
    assert cpu.Cpu().free_bytes() < 10**6


def test_event_timing_waits_for_the_device_and_gives_microseconds(monkeypatch):
    log = []
    event = types.SimpleNamespace(record=lambda: log.append("record"), elapsed_time=lambda end: 0.25)
    backend = types.SimpleNamespace(
        Event=lambda enable_timing: event, device=contextlib.nullcontext, synchronize=log.append
    )
    monkeypatch.setattr(torch, "npu", backend, raising=False)
    assert Accelerator("npu", 2).time_us(lambda: log.append("call")) == 250
    assert log == [2, "record", "call", "record", 2]
