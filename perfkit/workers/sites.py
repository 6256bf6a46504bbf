"""The interface to a device's workers, one for each `env`, wherever they run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from perfkit.errors import ContractError
from perfkit.results import Status
from perfkit.workers.worker import Outcome, Worker, outcome_of

Env = tuple[tuple[str, str], ...]

POLL_S = 0.2


class RequestFailed(Exception):
    """A request raised, or could not be sent. The worker is still there."""

    def __init__(self, outcome: Outcome, refusal: ContractError | None = None) -> None:
        super().__init__(outcome, refusal)
        self.outcome, self.refusal = outcome, refusal


class WorkerLost(RequestFailed):
    """The worker crashed or hung, and is gone with all that it held."""

    def __init__(self, reason: str) -> None:
        super().__init__(Outcome(Status.FAILED, reason))
        self.args = (reason,)


class DeviceLost(RuntimeError):
    """A cluster lost the device. What replaces it may be another, so the case has to start again."""


class Cancelled(Exception):
    """The sweep no longer wants this device."""


class Site(ABC):
    device: str

    @property
    def kind(self) -> str:
        return self.device.partition(":")[0]

    def threads(self, env: Env) -> int | None:
        """How many threads a worker's torch is to use, if not its own default."""
        return None

    @abstractmethod
    def claim(self, is_wanted: Callable[[], bool]) -> AbstractContextManager[None]:
        """Hold the device. Any wait raises `Cancelled` once `is_wanted` turns false."""

    @abstractmethod
    def start(self, envs: Sequence[Env]) -> None:
        """Have a worker for each `env`, with the code and the environment as they are now."""

    @abstractmethod
    def call(self, env: Env, timeout_s: float, *request: Any) -> Any:
        """A `Worker` method's name and arguments, or `begin` and a new `Worker`'s arguments."""

    @abstractmethod
    def stop(self, env: Env) -> None: ...


class Host:
    """The far side of `Site.call`."""

    def answer(self, method: str, *arguments: Any) -> Any:
        try:
            if method == "begin":
                self._worker = Worker(*arguments)
                return self._worker.serve("describe")
            return self._worker.serve(method, *arguments)
        except (Exception, SystemExit) as error:
            refusal = error if method == "begin" and isinstance(error, ContractError) else None
            raise RequestFailed(outcome_of(error), refusal) from None


class InProcess(Site):
    """The caller's own process, where a debugger works and nothing limits a crash or a hang."""

    def __init__(self, device: str) -> None:
        self.device, self._host = device, Host()

    @contextmanager
    def claim(self, is_wanted: Callable[[], bool]) -> Iterator[None]:
        yield

    def start(self, envs: Sequence[Env]) -> None:
        if any(envs):
            raise ContractError("sweep", "isolate", False, "expected True, since a variant has an env")

    def call(self, env: Env, timeout_s: float, *request: Any) -> Any:
        return self._host.answer(*request)

    def stop(self, env: Env) -> None:
        """This process cannot be replaced."""


def callers_threads(env: Env) -> int | None:
    return None if any(name.endswith("_NUM_THREADS") for name, _ in env) else torch.get_num_threads()
