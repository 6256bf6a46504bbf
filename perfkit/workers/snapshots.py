"""Snapshots of a sweep's cases and variants, for the workers of one device."""

import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from perfkit.core.case import Case
from perfkit.core.kernel import Kernel
from perfkit.core.results import ReasonCode
from perfkit.core.variant import Variant
from perfkit.plain import digest
from perfkit.snapshot.caller import Caller
from perfkit.snapshot.contents import Fingerprint, Snapshot
from perfkit.snapshot.imports import Imported
from perfkit.snapshot.origins import is_installed
from perfkit.snapshot.placeholders import ADVICE, NotCopied
from perfkit.snapshot.restore import Context
from perfkit.snapshot.take import Snapshotter
from perfkit.snapshot.with_env import Imports
from perfkit.workers.handle import (
    HOUSEKEEPING_S,
    DeviceLost,
    Env,
    Launcher,
    RequestFailed,
    WorkerHandle,
)
from perfkit.workers.outcome import Outcome, outcome_of
from perfkit.workers.settings import Settings
from perfkit.workers.turns import Cancelled
from perfkit.workers.worker import Worker

MODULE = "the module "


def env_of(variant: Variant) -> Env:
    return tuple(variant.env.items())


class Snapshots:
    def __init__(self, launcher: Launcher, settings: Settings, caller: Caller) -> None:
        self._launcher, self._settings, self._caller = launcher, settings, caller
        self._imported: dict[object, Imported] = {}
        self._fingerprints: dict[object, Fingerprint] = {}
        self._asked: set[tuple[str, Variant]] = set()

    def case_to_send(self, case: Case) -> Snapshot | Context:
        if not self._launcher.is_isolated:
            return Context(case)
        with _reported_as_not_copied():
            return self._case_snapshotter(case).snapshot()

    def variant_to_send(self, variant: Variant, kernel: Kernel | None) -> Snapshot | Context:
        """Return what a worker needs to run a variant. `kernel` is None for a built-in one."""
        if not self._launcher.is_isolated:
            return Context((variant, kernel))
        with _reported_as_not_copied():
            return self._of_variant(variant, kernel)

    def fingerprint(self, case: Case, variant: Variant, kernel: Kernel | None) -> Fingerprint:
        try:
            with _reported_as_not_copied():
                if case not in self._fingerprints:
                    self._fingerprints[case] = self._case_snapshotter(case).fingerprint()
                if (key := (variant, kernel)) not in self._fingerprints:
                    self._fingerprints[key] = self._variant_snapshotter(variant, kernel).fingerprint()
        except RequestFailed:
            # Code that cannot be told from other code must match no stored row.
            return Fingerprint(uuid.uuid4().hex, True)
        parts = self._fingerprints[case], self._fingerprints[key]
        return Fingerprint(digest(*parts), kernel is not None or any(part.has_users_code for part in parts))

    def describe_code(self, value: object, variant: Variant) -> tuple[str, set[str]]:
        """Return a digest of a value with all the code that it uses, and the paths that this code names."""
        try:
            with _reported_as_not_copied():
                snapshotter = Snapshotter(value, self._caller, variant.env, with_settings=False)
                return snapshotter.fingerprint().digest, snapshotter.named_paths()
        except RequestFailed:
            return uuid.uuid4().hex, set()

    def include(self, module: str, variant: Variant) -> bool:
        """From now on, copy this module for the variant's kernel. Returns False if that was already so."""
        is_new = (module, variant) not in self._asked
        self._asked.add((module, variant))
        return is_new

    def included_digests(self, variant: Variant) -> dict[str, str]:
        """Return digests of the modules that were copied on request, which the fingerprint leaves out."""
        return self.module_digests([MODULE + name for name in self._included(variant)])

    def module_digests(self, entries: Collection[str]) -> dict[str, str]:
        modules = {entry: self._caller.modules.get(entry.removeprefix(MODULE)) for entry in entries}
        return {
            entry: Snapshotter(module, self._caller).fingerprint().digest for entry, module in modules.items()
        }

    def _included(self, variant: Variant | None) -> list[str]:
        return sorted(
            {module for module, asking in self._asked if variant is None or asking.name == variant.name}
        )

    def _case_snapshotter(self, case: Case) -> Snapshotter:
        modules = () if is_installed(type(case).__module__) else self._included(None)
        # The reference must not run under the kernel's autocast or patches.
        return Snapshotter(case, self._caller, modules=modules, with_settings=False)

    def _variant_snapshotter(self, variant: Variant, kernel: Kernel | None) -> Snapshotter:
        return Snapshotter(
            (variant, kernel),
            self._caller,
            variant.env,
            self._included(variant),
            function=kernel and kernel.function,
        )

    def _of_variant(self, variant: Variant, kernel: Kernel | None) -> Snapshot:
        snapshotter = self._variant_snapshotter(variant, kernel)
        if not variant.env:
            return snapshotter.snapshot()
        plain = self._after_import(snapshotter, ())
        if not snapshotter.importable():
            return snapshotter.snapshot(Imports(plain, plain, plain))
        again = self._after_import(snapshotter, (), attempt=2)
        return snapshotter.snapshot(Imports(plain, again, self._after_import(snapshotter, env_of(variant))))

    def _after_import(self, snapshotter: Snapshotter, env: Env, attempt: int = 1) -> Imported:
        users, third_party = snapshotter.importable(), snapshotter.third_party_modules()
        if (key := (*users, *third_party, env, attempt)) not in self._imported:
            worker = Worker(self._launcher.device, self._settings)
            handle = WorkerHandle(worker, self._launcher.launch(env))
            try:
                request = users, third_party, self._caller.files
                self._imported[key] = handle.call(HOUSEKEEPING_S, Worker.describe_imports, *request)
            finally:
                handle.stop()
        return self._imported[key]


@contextmanager
def _reported_as_not_copied() -> Iterator[None]:
    try:
        yield
    except NotCopied as error:
        raise RequestFailed(outcome_of(error)) from None
    except (RequestFailed, Cancelled, DeviceLost):
        raise
    except Exception as error:
        reason = f"it cannot be copied to a worker ({outcome_of(error).reason}). {ADVICE}"
        raise RequestFailed(Outcome(ReasonCode.NOT_COPIED, reason)) from None
