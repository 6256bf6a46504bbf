"""A real Ray instance on loopback. Its `NPU` resources are counters, and the work runs on the CPU."""

import os
import signal
import time

import psutil
import pytest
import torch

import perfkit as pk
from perfkit.workers import cluster
from tests.brief import CASES, has_ended, sweep, wait_until

LOCAL_AND_QUIET = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Or Ray finds its address by routing to a public one.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES": "1",  # As on a vllm-ascend cluster.
}


@pytest.fixture(scope="module")
def ray():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in LOCAL_AND_QUIET.items():
            patch.setenv(name, value)
        ray = pytest.importorskip("ray")
        with pytest.raises(pk.ContractError, match=r"call ray\.init"):
            sweep(device="ray:cpu")
        # Even with the dashboard and statistics off, this server asks cloud metadata addresses where it is.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        ray.init(
            "local",
            num_cpus=1,
            num_gpus=0,
            resources={"NPU": 2},
            include_dashboard=False,
            object_store_memory=10**8,
        )
        yield ray
        ray.shutdown()


def test_npus_share_the_cases_and_a_killed_actor_costs_no_row(ray, tmp_path):
    def logged(abs, angle):
        with (tmp_path / "calls").open("a") as file:
            print(len(abs), os.getpid(), os.environ["ASCEND_RT_VISIBLE_DEVICES"], file=file)
        # Both devices must take part, and then one is lost in the middle of a case.
        while len({line.split()[2] for line in (tmp_path / "calls").read_text().splitlines()}) < 2:
            time.sleep(0.01)
        if len(abs) == 4 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").write_text(str(os.getpid()))
            # Above the worker are its monitor, the fork server and the actor.
            psutil.Process().parents()[2].send_signal(signal.SIGKILL)
            signal.pause()
        return torch.polar(abs, angle)

    launchers = cluster.cluster_launchers("ray:npu", "sweep")
    assert [launcher.device for launcher in launchers] == ["npu:0", "npu:0"]
    for launcher in launchers:
        launcher.device = "cpu"
    results = sweep(CASES, ["vendor", pk.register(pk.Polar, "logged", logged)], device=launchers)
    assert results["case"].tolist() == [repr(case) for case in CASES for _ in range(2)]
    assert pk.compare(results)["pairs"].tolist() == [8] * 12
    calls = [line.split() for line in (tmp_path / "calls").read_text().splitlines()]
    killed = (tmp_path / "killed").read_text()
    assert {device for *_, device in calls} == {"0", "1"}
    assert len({(rows, pid) for rows, pid, _ in calls if (rows, pid) != ("4", killed)}) == len(CASES)
    wait_until(lambda: all(has_ended(int(pid)) for _, pid, _ in calls))
    wait_until(lambda: ray.available_resources().get("NPU") == 2)


def test_a_machine_is_one_cpu_device_and_a_crash_there_is_a_row(ray):
    pk.register(pk.Polar, "crash", lambda abs, angle: os.abort())
    results = sweep(CASES[0], ["vendor", "crash"], device="ray:cpu")
    assert results["status"].tolist() == ["ok", "failed"]
    assert "SIGABRT" in results["reason"][1]


@pytest.mark.parametrize(("device", "words"), [("ray:cuda", "resource GPU"), ("ray:tpu", "'ray:npu'")])
def test_a_device_that_the_cluster_lacks_is_refused(ray, device, words):
    with pytest.raises(pk.ContractError, match=words):
        sweep(device=device)
