"""The builds that one sweep or tuning needs. They run in parallel, while nothing is timed on these cores."""

import os
import platform
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

from perfkit.builds.cache import Entry
from perfkit.builds.running import run_builder
from perfkit.builds.sources import named_sources, source_digests
from perfkit.core.case import Case
from perfkit.core.kernel import Kernel
from perfkit.core.registry import kernel_for
from perfkit.core.results import ReasonCode
from perfkit.core.variant import BuildResult, Variant
from perfkit.display import progress_bar
from perfkit.errors import Refused, require_integer, require_real
from perfkit.plain import digest
from perfkit.snapshot.caller import Caller
from perfkit.snapshot.contents import Snapshot
from perfkit.snapshot.restore import Context
from perfkit.software import cann_version
from perfkit.workers.handle import InProcess, RequestFailed, WorkerHandle
from perfkit.workers.process import LocalLauncher, WorkerProcess
from perfkit.workers.settings import checked_settings
from perfkit.workers.snapshots import Snapshots, env_of
from perfkit.workers.worker import Worker

TIMEOUT_S = 3600
_COMPILER_VARIABLES = ("CC", "CXX", "CPPFLAGS", "CFLAGS", "CXXFLAGS", "LDFLAGS")
LOG_LINES, LOG_CHARACTERS = 12, 1500


class _Order(NamedTuple):
    """What to build, and where."""

    variant: Variant
    kernel: Kernel
    sources: tuple[Path, ...]
    entry: Entry
    revision: str


class Builds:
    def __init__(
        self,
        op: str,
        timeout_s: float = TIMEOUT_S,
        workers: int | None = None,
        isolate: bool = True,
        progress: bool = True,
    ) -> None:
        self._op, self._progress = op, progress
        self._timeout_s = require_real(op, "build_timeout_s", timeout_s, 0.001)
        cores = len(os.sched_getaffinity(0))
        self._workers = cores if workers is None else require_integer(op, "build_workers", workers, 1)
        # A builder needs no accelerator, so its worker opens none.
        self._launcher = LocalLauncher("cpu") if isolate else InProcess("cpu")
        self._settings = checked_settings(op, "cold", None, None, None, 0, None)
        self._snapshots: Snapshots | None = None
        self._digests: dict[tuple[Path, ...], dict[str, str]] = {}
        self._orders: dict[tuple[Variant, Kernel], _Order] = {}
        self._results: dict[Path, BuildResult] = {}
        self._first_with: dict[str, _Order] = {}
        self._is_stopped = threading.Event()

    def of(
        self,
        case: Case | type[Case],
        variants: Sequence[Variant],
        device_kind: str,
        has_cpu_turn: bool = False,
    ) -> list[Variant]:
        """Build what these variants need, and return each with its build."""
        orders = [self._order_for(case, variant, device_kind) for variant in variants]
        missing = {}
        for order in filter(None, orders):
            if order.entry.folder not in self._results:
                if result := order.entry.finished():
                    self._results[order.entry.folder] = result
                else:
                    missing[order.entry.folder] = order
        if missing:
            with nullcontext() if has_cpu_turn else self._launcher.claim(lambda: True):
                self._build_all(list(missing.values()))
        return [
            variant.with_build_result(order and self._result_of(order))
            for variant, order in zip(variants, orders, strict=True)
        ]

    def one(self, case: Case | type[Case], variant: Variant, device_kind: str) -> Variant:
        """Return a variant with its build. Raises if the build fails."""
        [built] = self.of(case, [variant], device_kind)
        if built.build_result and built.build_result.failure:
            raise Refused(self._op, f"{variant.label}: {built.build_result.failure}")
        return built

    def _order_for(self, case: Case | type[Case], variant: Variant, device_kind: str) -> _Order | None:
        try:
            kernel = kernel_for(case, variant, device_kind, self._op)
            tiling = kernel.builder and kernel.tiling_to_build(variant)
        except Exception:
            # There is nothing to build. Running the variant raises the same error, and reports it.
            return None
        if kernel.builder and (variant, kernel) not in self._orders:
            self._snapshots = self._snapshots or Snapshots(self._launcher, self._settings, Caller())
            code, paths = self._snapshots.describe_code((kernel.builder, tiling), variant)
            listed = [*kernel.sources, *getattr(kernel.builder, "sources", ())]
            sources = tuple(dict.fromkeys([*listed, *named_sources(paths)]))
            if sources not in self._digests:
                self._digests[sources] = self._read(sources)
            tools = platform.machine(), cann_version(), *map(os.environ.get, _COMPILER_VARIABLES)
            key = digest(code, self._digests[sources], env_of(variant), tools)
            revision = getattr(kernel.builder, "revision", "")
            self._orders[variant, kernel] = _Order(
                variant, kernel, sources, Entry(kernel.name, key), revision
            )
        return self._orders.get((variant, kernel))

    def _result_of(self, order: _Order) -> BuildResult:
        result = self._results[order.entry.folder]._replace(revision=order.revision)
        first = self._first_with.setdefault(result.contents, order)
        if result.failure or first.entry.folder == order.entry.folder:
            return result
        # This also happens when `make` finds an older output that is up to date.
        return result._replace(remark=f"its build has the same files as that of {first.variant.label}")

    def _read(self, sources: tuple[Path, ...]) -> dict[str, str]:
        try:
            return source_digests(sources)
        except OSError as error:
            raise Refused(self._op, f"one of the builder's sources cannot be read: {error}") from None

    def _build_all(self, orders: Sequence[_Order]) -> None:
        assert self._snapshots
        copies = {}
        for order in orders:
            try:
                copies[order] = self._snapshots.variant_to_send(order.variant, order.kernel)
            except RequestFailed as failure:
                self._results[order.entry.folder] = BuildResult(failure=failure.outcome.reason)
        with progress_bar(self._progress, total=len(copies), desc="build", unit="tiling", leave=False) as bar:
            if not self._launcher.is_isolated:
                for order, copy in copies.items():
                    self._build(order, copy)
                    bar.update()
                return
            with ThreadPoolExecutor(self._workers) as threads:
                try:
                    for done in as_completed(threads.submit(self._build, *pair) for pair in copies.items()):
                        done.result()
                        bar.update()
                except BaseException:
                    self._is_stopped.set()
                    threads.shutdown(cancel_futures=True)
                    raise

    def _build(self, order: _Order, copy: Snapshot | Context) -> None:
        entry, failure = order.entry, ""
        with entry.locked(self._is_wanted):
            # Another program may have built it meanwhile.
            if not entry.finished():
                entry.begin()
                try:
                    env = self._call_builder(order, copy)
                    self._require_same_sources(order.sources)
                    entry.finish(env)
                except RequestFailed as error:
                    failure = self._why_it_failed(error, entry.log)
            self._results[entry.folder] = entry.finished() or BuildResult(failure=failure)

    def _call_builder(self, order: _Order, copy: Snapshot | Context) -> dict[str, str]:
        env = env_of(order.variant)
        is_isolated = self._launcher.is_isolated
        channel = WorkerProcess(env, self._is_wanted) if is_isolated else self._launcher.launch(env)
        handle = WorkerHandle(Worker("cpu", self._settings), channel)
        try:
            # The time to start the worker does not count.
            handle.call(TIMEOUT_S, Worker.free_bytes)
            return handle.call(self._timeout_s, run_builder, copy, order.entry.folder, order.entry.log)
        finally:
            handle.stop()

    def _require_same_sources(self, sources: tuple[Path, ...]) -> None:
        """A build of newer sources must not be kept under the digest of the older ones."""
        if changed := self._read(sources).items() ^ self._digests[sources].items():
            reason = (
                f"{min(changed)[0]} changed while kernels were being built from it. If you edited it, run "
                "this again. If the builder wrote it, remove it, and let it write only into its folder"
            )
            raise Refused(self._op, reason)

    def _why_it_failed(self, error: RequestFailed, log: Path) -> str:
        reason = error.outcome.reason.removeprefix("builder: ")
        if error.outcome.code == ReasonCode.TIMED_OUT:
            reason = f"it was stopped after {self._timeout_s:g} s; build_timeout_s sets this limit"
        lines = log.read_text(errors="replace").strip().splitlines()
        end = "\n".join(lines[-LOG_LINES:])[-LOG_CHARACTERS:]
        return f"its build failed: {reason}" + (f". {log} ends with:\n{end}" if end else "")

    def _is_wanted(self) -> bool:
        return not self._is_stopped.is_set()
