"""Load a report's sources, and turn each into parts."""

import json
import os
from collections.abc import Sequence
from typing import Any, TypeAlias

import pandas as pd

from perfkit.devices.capture import Capture
from perfkit.errors import ContractError, require_among
from perfkit.files import expanded
from perfkit.profiles.profile import Profile
from perfkit.profiles.read import read_profile
from perfkit.show.report.files import stored_format
from perfkit.show.report.parts import Part
from perfkit.show.report.privacy import Mask
from perfkit.show.report.profiles import profile_part
from perfkit.show.report.runs import runs_part
from perfkit.show.report.sweeps import sweep_parts
from perfkit.show.report.tunings import tuning_part
from perfkit.store import file as store
from perfkit.tuner import tuning
from perfkit.tuner.tuning import Tuning

Source: TypeAlias = pd.DataFrame | Tuning | Profile | Capture | store.StorePath


def parts_of(sources: Sequence[Source], baseline: str | None, mask: Mask) -> list[Part]:
    loaded = list(map(_loaded, sources))
    parts = []
    if baseline:
        tables = [content for content in loaded if isinstance(content, pd.DataFrame) and "status" in content]
        labels = dict.fromkeys(label for table in tables for label in table.get("variant", ()))
        require_among("report", "baseline", baseline, list(labels) or [None])
    for source, content in zip(sources, loaded, strict=True):
        if isinstance(content, Tuning):
            parts.append(tuning_part(content, mask))
        elif isinstance(content, Profile):
            parts.append(profile_part(content, source, mask))
        elif "regression" in content and "status" not in content:
            parts.append(runs_part(mask.table(content), mask))
        else:
            is_here = baseline and baseline in set(content.get("variant", ()))
            parts += sweep_parts(mask.table(content), mask, mask.value(baseline) if is_here else None)
    return parts


def _loaded(source: Any) -> pd.DataFrame | Tuning | Profile:
    if isinstance(source, pd.DataFrame | Tuning | Profile | Capture):
        return source.profile if isinstance(source, Capture) else source
    if not isinstance(source, str | os.PathLike):
        reason = "expected a results table, a tuning, a profile, or the path of one"
        raise ContractError("report", "sources", type(source), reason)
    path = expanded(source)
    if source == "" or not path.exists():
        raise ContractError("report", "sources", str(source), "expected a file or folder that exists")
    kind = stored_format(path)
    if kind == tuning.FORMAT:
        try:
            env = dict.fromkeys(json.loads(path.read_bytes()).get("env", []), "")
        except (ValueError, TypeError):
            env = {}  # Tuning.load says what is wrong.
        return Tuning.load(path, env)
    return store.load(path) if kind or path.suffix == ".jsonl" else read_profile(path)
