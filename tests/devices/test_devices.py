import sys

import pytest
import torch

import perfkit as pk
from perfkit import devices
from perfkit.devices import cpu, find_device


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
