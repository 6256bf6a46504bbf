"""The caller's end of a worker, wherever that worker runs."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Concatenate, ParamSpec, TypeVar

from perfkit.errors import ContractError
from perfkit.snapshot.placeholders import NotCopied
from perfkit.workers.outcome import Outcome, outcome_of
from perfkit.workers.settings import Settings
from perfkit.workers.turns import turn
from perfkit.workers.worker import Worker

Env = tuple[tuple[str, str], ...]
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# For steps that run no variant: starting, making inputs, and a profiler's export.
HOUSEKEEPING_S = 900


class RequestFailed(Exception):
    """A request raised. `cause` is the error itself, if it is one that the caller can act on."""

    def __init__(self, outcome: Outcome, cause: ContractError | NotCopied | None = None) -> None:
        super().__init__(outcome, cause)
        self.outcome, self.cause = outcome, cause


class WorkerLost(RequestFailed):
    """The worker crashed or hung, and its inputs and variants are lost."""


class DeviceLost(RuntimeError):
    """A cluster lost the device. What replaces it may be another, so the case has to start again."""


class Channel(ABC):
    """Carries bytes to a worker's process and back."""

    @abstractmethod
    def exchange(self, message: bytes, timeout_s: float) -> bytes: ...

    @abstractmethod
    def stop(self) -> None: ...


class WorkerHandle:
    """Without a channel, the worker stays in this process."""

    def __init__(self, worker: Worker, channel: Channel | None) -> None:
        self._channel = channel
        self._unsent: Worker | None = worker

    def call(
        self,
        timeout_s: float,
        method: Callable[Concatenate[Worker, Arguments], Result],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        """Run a method of the worker, as in `handle.call(60, Worker.time, job)`."""
        if self._channel is None:
            return answer(self._unsent, method, arguments, keywords)
        message, self._unsent = pickle.dumps((self._unsent, method, arguments, keywords)), None
        reply = pickle.loads(self._channel.exchange(message, timeout_s))
        if isinstance(reply, RequestFailed):
            raise reply
        return reply

    def stop(self) -> None:
        if self._channel:
            self._channel.stop()


def answer(worker: Any, method: Callable[..., Result], arguments: Any, keywords: Any) -> Result:
    """Run a request in the worker. This is the other end of `WorkerHandle.call`."""
    try:
        with worker.device.current():
            return method(worker, *arguments, **keywords)
    except (Exception, SystemExit, NotCopied) as error:
        caller_can_act = isinstance(error, NotCopied) or (
            method is Worker.describe and isinstance(error, ContractError)
        )
        raise RequestFailed(outcome_of(error), error if caller_can_act else None) from None  # type: ignore[arg-type]


class Launcher(ABC):
    """Starts workers on one device."""

    device: str
    is_isolated = True
    """Whether its workers are other processes."""
    is_local = True

    @property
    def kind(self) -> str:
        return self.device.partition(":")[0]

    def new_worker(self, settings: Settings, records_reads: bool) -> Worker:
        return Worker(self.device, settings, records_reads)

    @abstractmethod
    def claim(self, is_wanted: Callable[[], bool]) -> AbstractContextManager[None]:
        """Reserve the device. Any wait raises `Cancelled` once `is_wanted` turns false."""

    @abstractmethod
    def launch(self, env: Env) -> Channel | None:
        """Start a clean worker with these extra variables. This returns before the worker is ready."""


class InProcess(Launcher):
    """The caller's own process, where a debugger works and nothing limits a crash or a hang."""

    is_isolated = False

    def __init__(self, device: str) -> None:
        self.device = device

    def claim(self, is_wanted: Callable[[], bool]) -> AbstractContextManager[None]:
        return turn(self.device, is_wanted, runs_variants_here=True)

    def launch(self, env: Env) -> None:
        if env:
            raise ContractError("sweep", "isolate", False, "expected True, since a variant has an env")
