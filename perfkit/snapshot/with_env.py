"""Which values a variant's `env` decides, and which the caller does."""

from collections.abc import Collection, Mapping
from typing import Any

from perfkit.snapshot.imports import Imported
from perfkit.snapshot.placeholders import NotCopied
from perfkit.snapshot.shared import is_same
from perfkit.snapshot.survey import Place, Survey, names_in


def set_by_env(survey: Survey, env: Collection[str], plain: Imported, with_env: Imported) -> set[Place]:
    """The globals that the variables decide, as imports without them (`plain`) and with them show."""
    places = set()
    for function in survey.functions:
        # Such a function may keep a variable's value in a global when it is first called.
        if names_in(function.__code__, "LOAD_CONST") & set(env):
            home = str(function.__globals__.get("__name__"))
            places |= {(home, name) for name in names_in(function.__code__, "STORE_GLOBAL")}
    for place, callers in survey.digests.items():
        if plain.digests.get(place) == with_env.digests.get(place) or place in plain.varying:
            continue
        if callers != plain.digests.get(place):
            reason = "is set both in the caller and by the variant's env. Reload the module, or drop one"
            raise NotCopied(f"{'.'.join(place)} {reason}")
        places.add(place)
    return places & plain.digests.keys()


def changed_values(values: Mapping[str, Any], fresh: Mapping[str, Any]) -> dict[str, Any]:
    """Those that the caller has changed. The rest are left to the variables."""
    return {name: value for name, value in values.items() if not is_same(value, fresh.get(name))}
