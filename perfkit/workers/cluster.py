"""Devices on other machines. A Ray actor holds each one, and passes requests to worker processes there."""

import importlib
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from perfkit.devices import DEVICE_KINDS
from perfkit.errors import ContractError, require_among
from perfkit.workers.processes import Processes, packed, unpacked
from perfkit.workers.sites import POLL_S, Cancelled, DeviceLost, Env, RequestFailed, Site

PREFIX = "ray:"
WAIT_FOR_DEVICE_S = 600
_RESOURCES = {"npu": "NPU", "cuda": "GPU", "cpu": "CPU"}


def cluster_sites(name: str, op: str) -> list[Site]:
    """A site for each accelerator of the cluster, or for `ray:cpu`, each whole machine."""
    require_among(op, "device", name, [PREFIX + kind for kind in DEVICE_KINDS])
    try:
        ray = importlib.import_module("ray")
    except ImportError as error:
        raise ContractError(
            op, "device", name, "expected Ray to be installed: it is the extra `ray`"
        ) from error
    if not ray.is_initialized():
        raise ContractError(op, "device", name, "expected a connection to a cluster: call ray.init first")
    kind = name.removeprefix(PREFIX)
    counts = {
        node["NodeID"]: int(node["Resources"].get(_RESOURCES[kind], 0))
        for node in ray.nodes()
        if node["Alive"]
    }
    if not any(counts.values()):
        raise ContractError(op, "device", name, f"expected a cluster with the resource {_RESOURCES[kind]}")
    if kind == "cpu":
        pinned = importlib.import_module("ray.util.scheduling_strategies").NodeAffinitySchedulingStrategy
        return [
            RaySite("cpu", num_cpus=cores, scheduling_strategy=pinned(node, soft=False))
            for node, cores in counts.items()
            if cores
        ]
    # Ray shows an actor only the accelerator that it holds, so that one is always number 0.
    needs: dict[str, Any] = {"resources": {"NPU": 1}} if kind == "npu" else {"num_gpus": 1}
    return [RaySite(f"{kind}:0", num_cpus=0, **needs) for _ in range(sum(counts.values()))]


class RaySite(Site):
    def __init__(self, device: str, **needs: Any) -> None:
        self.device, self._needs, self._ray = device, needs, importlib.import_module("ray")

    @contextmanager
    def claim(self, is_wanted: Callable[[], bool]) -> Iterator[None]:
        self._is_wanted = is_wanted
        self._actor = self._ray.remote(_Relay).options(**self._needs).remote(self.device)
        try:
            self._ask("start", [], patience_s=WAIT_FOR_DEVICE_S)
            yield
        finally:
            self._ray.kill(self._actor)

    def start(self, envs: Sequence[Env]) -> None:
        self._ask("start", envs)

    def call(self, env: Env, timeout_s: float, *request: Any) -> Any:
        return unpacked(self._ask("exchange", env, timeout_s, packed(request, env)))

    def stop(self, env: Env) -> None:
        self._ask("stop", env)

    def _ask(self, *request: Any, patience_s: float = float("inf")) -> Any:
        pending, deadline_s = self._actor.relay.remote(*request), time.monotonic() + patience_s
        while not self._ray.wait([pending], timeout=POLL_S)[0]:
            if not self._is_wanted():
                raise Cancelled
            if time.monotonic() > deadline_s:
                raise DeviceLost(f"Ray had no {self.kind} free for {patience_s:g} s")
        try:
            answer = self._ray.get(pending)
        except self._ray.exceptions.RayError as error:
            raise DeviceLost(f"Ray lost the actor that held a {self.kind}: {error}") from error
        if isinstance(answer, Exception):
            raise answer
        return answer


class _Relay:
    def __init__(self, device: str) -> None:
        self._processes = Processes(device)

    def relay(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self._processes, method)(*arguments)
        except (RequestFailed, ContractError) as error:
            # Raised, it would arrive wrapped in one of Ray's own errors.
            return error
