"""Devices on other machines. A Ray actor holds each one, and passes requests to worker processes there."""

import importlib
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from perfkit.core.kernel import DEVICE_KINDS
from perfkit.errors import ContractError, Refused, require_among
from perfkit.workers.handle import Channel, DeviceLost, Env, Launcher, RequestFailed
from perfkit.workers.process import WorkerProcess
from perfkit.workers.turns import POLL_S, Cancelled

PREFIX = "ray:"
WAIT_FOR_DEVICE_S = 600
_RESOURCES = {"npu": "NPU", "cuda": "GPU", "cpu": "CPU"}
_VISIBLE_DEVICES = {"NPU": "ASCEND_RT_VISIBLE_DEVICES", "GPU": "CUDA_VISIBLE_DEVICES"}


def cluster_launchers(name: str, op: str) -> list[Launcher]:
    """Return a launcher for each accelerator of the cluster, or for `ray:cpu`, each whole machine."""
    require_among(op, "device", name, [PREFIX + kind for kind in DEVICE_KINDS])
    try:
        ray = importlib.import_module("ray")
    except ImportError as error:
        raise Refused(
            op, f"the device {name} needs Ray, which is not installed: it is the extra `ray`"
        ) from error
    if not ray.is_initialized():
        raise Refused(op, f"the device {name} needs a connection to a cluster: call ray.init first")
    kind = name.removeprefix(PREFIX)
    counts = {
        node["NodeID"]: int(node["Resources"].get(_RESOURCES[kind], 0))
        for node in ray.nodes()
        if node["Alive"]
    }
    if not any(counts.values()):
        raise Refused(
            op, f"the device {name} needs the resource {_RESOURCES[kind]}, and the cluster has none"
        )
    if kind == "cpu":
        pinned = importlib.import_module("ray.util.scheduling_strategies").NodeAffinitySchedulingStrategy
        return [
            RayLauncher("cpu", num_cpus=cores, scheduling_strategy=pinned(node, soft=False))
            for node, cores in counts.items()
            if cores
        ]
    # An actor sees only the accelerator that it holds, so that one is always number 0.
    needs: dict[str, Any] = {"resources": {"NPU": 1}} if kind == "npu" else {"num_gpus": 1}
    return [RayLauncher(f"{kind}:0", num_cpus=0, **needs) for _ in range(sum(counts.values()))]


class RayLauncher(Launcher):
    is_local = False

    def __init__(self, device: str, **needs: Any) -> None:
        self.device, self._needs, self._ray = device, needs, importlib.import_module("ray")

    @contextmanager
    def claim(self, is_wanted: Callable[[], bool]) -> Iterator[None]:
        self._is_wanted = is_wanted
        self.actor = self._ray.remote(_Actor).options(**self._needs).remote()
        try:
            self.result_of(self.actor.ping.remote(), WAIT_FOR_DEVICE_S)
            yield
        finally:
            self._ray.kill(self.actor)

    def launch(self, env: Env) -> Channel:
        return _RayChannel(self, self.result_of(self.actor.launch.remote(env)))

    def result_of(self, pending: Any, limit_s: float = float("inf")) -> Any:
        deadline_s = time.monotonic() + limit_s
        while not self._ray.wait([pending], timeout=POLL_S)[0]:
            if not self._is_wanted():
                raise Cancelled
            if time.monotonic() > deadline_s:
                raise DeviceLost(f"Ray had no {self.kind} free for {limit_s:g} s")
        try:
            result = self._ray.get(pending)
        except self._ray.exceptions.RayError as error:
            raise DeviceLost(f"Ray lost the actor that held a {self.kind}: {error}") from error
        if isinstance(result, Exception):
            raise result
        return result


class _RayChannel(Channel):
    def __init__(self, launcher: RayLauncher, number: int) -> None:
        self._launcher, self._actor, self._number = launcher, launcher.actor, number

    def exchange(self, message: bytes, timeout_s: float) -> bytes:
        return self._launcher.result_of(self._actor.exchange.remote(self._number, message, timeout_s))

    def stop(self) -> None:
        # The actor answers in order, so there is no need to wait. It may also be lost already.
        self._actor.stop.remote(self._number)


class _Actor:
    """Errors are returned, because Ray would wrap a raised one in an error of its own."""

    def __init__(self) -> None:
        self._processes: list[WorkerProcess] = []
        # vllm-ascend tells its users to stop Ray from setting these. Every actor would then use device 0.
        assigned = importlib.import_module("ray").get_runtime_context().get_accelerator_ids()
        for resource, variable in _VISIBLE_DEVICES.items():
            if assigned.get(resource):
                os.environ[variable] = ",".join(assigned[resource])

    def ping(self) -> None:
        """Answers once Ray has found a device for the actor."""

    def launch(self, env: Env) -> int | ContractError:
        try:
            self._processes.append(WorkerProcess(env, lambda: True))
        except ContractError as error:
            return error
        return len(self._processes) - 1

    def exchange(self, number: int, message: bytes, timeout_s: float) -> bytes | RequestFailed:
        try:
            return self._processes[number].exchange(message, timeout_s)
        except RequestFailed as error:
            return error

    def stop(self, number: int) -> None:
        self._processes[number].stop()
