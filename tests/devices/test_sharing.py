import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from perfkit.devices import drivers, find_device, sharing
from perfkit.devices.sharing import Watch
from perfkit.devices.waiting import _LoadReading

ME = os.getpid()
# Larger than any pid of Linux, as if from outside a container.
FOREIGN = [2**23, 2**23 + 1, 2**23 + 2]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("gcc"):
        pytest.skip("no gcc")
    path = tmp_path_factory.mktemp("driver") / "libdrivers.so"
    source = Path(__file__).parents[1] / "doubles/drivers.c"
    subprocess.run(["gcc", "-shared", "-fPIC", source, "-o", path], check=True)
    yield str(path)
    for cached in (drivers._dcmi, drivers._nvml, drivers._card_and_chip):
        cached.cache_clear()


@pytest.fixture(params=["npu", "cuda"])
def device(request, library, monkeypatch):
    monkeypatch.setattr(drivers, "_DCMI_LIBRARIES", ("libmissing.so", library))
    monkeypatch.setattr(drivers, "_NVML_LIBRARY", library)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="1234"))
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "1,3")
    return SimpleNamespace(kind=request.param, name=f"{request.param}:1")


@pytest.fixture
def listing(monkeypatch):
    return lambda *pids: monkeypatch.setenv("DRIVER_PIDS", " ".join(map(str, pids)))


def test_ray_reads_the_same_processes_from_the_stand_in(library, listing, monkeypatch):
    providers = pytest.importorskip("ray.dashboard.modules.reporter.npu_providers")
    monkeypatch.setenv(providers.DCMI_LIBRARY_PATH_ENV, library)
    listing(11, 12)
    dcmi = providers._DcmiLibrary.load()
    assert (dcmi.get_card_list(), dcmi.get_device_count(7), dcmi.get_logic_id(7, 1)) == ([4, 7], 2, 3)
    assert list(dcmi.get_processes(7, 1)) == [11, 12]


def test_another_process_counts_if_it_is_there_at_either_end(device, listing):
    listing(ME)
    watch, answers = Watch(device), []
    for pids in ([ME], [ME, FOREIGN[0]], [ME], [ME]):
        listing(*pids)
        answers.append(watch.saw_others())
    assert answers == [False, True, True, False]


def test_a_driver_that_does_not_answer_gives_no_answer(device):
    assert Watch(device).saw_others() is None


def test_a_program_that_waits_for_this_device_does_not_count(device, listing, monkeypatch, tmp_path):
    monkeypatch.setattr(sharing, "_own_processes", lambda: {ME})
    for name, expected in [(device.name, False), (f"{device.kind}:0", True)]:
        with (
            (tmp_path / sharing.lock_name(name)).open("w") as lock,
            subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=lock) as other,
        ):
            listing(ME, other.pid)
            assert Watch(device).saw_others() is expected


@pytest.mark.parametrize(
    ("listed", "own", "expected"),
    [(0, 1, None), (1, 0, None), (1, 1, False), (2, 1, True), (2, 2, None), (3, 2, True)],
)
def test_in_a_container_processes_are_counted(device, listing, monkeypatch, tmp_path, listed, own, expected):
    monkeypatch.setattr(sharing, "_DRIVER_FILES", (str(tmp_path / "davinci"),))
    listing(*FOREIGN[:listed])
    with (
        (tmp_path / ("davinci0" if own else "other")).open("w") as node,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=node if own == 2 else None),
    ):
        assert Watch(device).saw_others() is expected


def test_an_npu_has_the_same_name_in_every_program(monkeypatch, tmp_path):
    monkeypatch.setattr(drivers, "_DEVICE_NODES", tmp_path)
    for name in ("davinci2", "davinci10", "davinci_manager"):
        (tmp_path / name).touch()
    monkeypatch.delenv("ASCEND_RT_VISIBLE_DEVICES", raising=False)
    assert [drivers.physical_name(name) for name in ("npu:0", "npu:1")] == ["npu2", "npu10"]
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "1")
    assert drivers.physical_name("npu:0") == "npu10"


@pytest.mark.parametrize("visible", ["1", "GPU-bb"])
def test_a_gpu_has_the_same_name_in_every_program(monkeypatch, visible):
    monkeypatch.setattr(torch.cuda, "_raw_device_uuid_nvml", lambda: ["GPU-aaaa", "GPU-bbbb"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert drivers.physical_name("cuda:0") == "GPU-bbbb"


@pytest.mark.parametrize(
    ("elapsed_s", "busy_s", "own_after_s", "expected"),
    [
        (1.0, 0.1, {1: 5.0}, False),
        (1.0, 0.9, {1: 5.0}, True),
        (1.0, 0.9, {1: 5.4, 2: 0.4}, False),
        (1.0, 0.9, {}, None),
        (0.1, 0.1, {1: 5.0}, None),
    ],
)
def test_the_cpu_load_of_own_processes_does_not_count(monkeypatch, elapsed_s, busy_s, own_after_s, expected):
    loads = iter([_LoadReading(0, {0}, 0), _LoadReading(elapsed_s, {0}, elapsed_s - busy_s)])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    monkeypatch.setattr(sharing, "read_load", lambda _: next(loads))
    monkeypatch.setattr(sharing, "_cpu_s_of_own_processes", iter([{1: 5.0}, own_after_s]).__next__)
    monkeypatch.setattr(time, "sleep", None)
    assert Watch(find_device("cpu")).saw_others() is expected


def test_a_worker_knows_its_caller_and_the_other_workers():
    from perfkit.workers.handle import WorkerHandle
    from perfkit.workers.process import WorkerProcess

    worker = SimpleNamespace(device=find_device("cpu"))
    handles = [WorkerHandle(worker, WorkerProcess((), lambda: True)) for _ in range(2)]
    try:
        with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as other:
            answers = [handle.call(120, _own_processes) for handle in handles]
            other.communicate(b"\n")
    finally:
        for handle in handles:
            handle.stop()
    (first, _), (second, own) = answers
    assert {ME, first, second} <= own
    assert not own & {other.pid, psutil.Process().ppid()}


def _own_processes(_worker):
    return os.getpid(), sharing._own_processes()
