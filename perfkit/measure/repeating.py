"""What a row records so that it can be measured again: its sweep's settings, and which code it ran."""

import json
import uuid
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from perfkit.core.registry import is_built_in
from perfkit.core.results import Row
from perfkit.errors import ContractError, as_list
from perfkit.plain import digest, json_object, plain
from perfkit.snapshot.survey import Survey
from perfkit.workers.session import Job, Session
from perfkit.workers.settings import Effort

Interleave = bool | str | Sequence[str]

_DIGEST_CHARACTERS = 12


class RepeatColumns:
    """Makes these columns for the jobs of one call. Each piece of code is read once, before it has run."""

    def __init__(self, interleave: Interleave) -> None:
        self._interleave = interleave if isinstance(interleave, bool | str) else as_list(interleave)
        self._digests: dict[object, str] = {}

    def of(self, session: Session, job: Job) -> Row:
        case, variant = job
        settings = session.settings
        recorded = {
            "effort": asdict(settings.effort),
            "seed": settings.seed,
            "soc": settings.soc,
            "counters": settings.counter_groups or None,
            "interleave": self._interleave,
            "isolate": session.is_isolated,
        }
        columns: Row = {"settings_json": json.dumps(recorded, default=plain)}
        if not is_built_in(type(case)):
            columns["operator_digest"] = self._digest_of(type(case), type(case))
        try:
            kernel = session.kernel_of(job)
        except ContractError:
            kernel = None
        # The reference is a part of the operator.
        if kernel and kernel.name != "reference":
            code = kernel.function, kernel.tiling
            columns["kernel_digest"] = self._digest_of(
                kernel, (*code, kernel.prepare) if kernel.prepare else code
            )
        if names := tuple(variant.with_build_result(None).env):
            columns["env_names"] = names
        return columns

    def _digest_of(self, key: object, code: Any) -> str:
        if key not in self._digests:
            try:
                self._digests[key] = _code_digest(code)
            except Exception:
                # It can still run in this process. It must not be taken for the code of another call.
                self._digests[key] = uuid.uuid4().hex[:_DIGEST_CHARACTERS]
        return self._digests[key]


def _code_digest(code: Any) -> str:
    """Return a digest of the code and the globals that it uses, whichever file or notebook it is in."""
    survey = Survey(with_caches=False)
    parts = {("", survey.add(code)[0])}
    for (module, name), value in survey.globals.items():
        # A list is usually a log that the code appends to. A second name for a function changes nothing.
        if not (name.startswith("__") or isinstance(value, list)):
            parts.add(("" if callable(value) else name, survey.digests[module, name]))
    return digest(sorted(parts))[:_DIGEST_CHARACTERS]


def recorded_settings(row: Row) -> dict[str, Any]:
    """Return the arguments of `sweep` in a row's `settings_json`. An older or damaged row gives none."""
    recorded = json_object(str(row.get("settings_json")))
    try:
        settings = {
            name: plain(recorded[name]) for name in ("seed", "soc", "counters", "interleave", "isolate")
        }
        return {"effort": Effort(**recorded["effort"]), **settings}
    except (ContractError, KeyError, TypeError):
        return {}
