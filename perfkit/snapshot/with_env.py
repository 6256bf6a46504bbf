"""Which values a variant's `env` decides, and which the caller does."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from perfkit.snapshot.imports import Imported
from perfkit.snapshot.placeholders import NotCopied
from perfkit.snapshot.shared import is_same
from perfkit.snapshot.survey import Place, Survey, names_in


class Imports(NamedTuple):
    """The same modules, imported without the variables, without them again, and with them.

    The second import shows the parts of a value that always differ, such as a time.
    """

    plain: Imported
    again: Imported
    with_env: Imported


def set_by_env(survey: Survey, env: Collection[str], imports: Imports) -> set[Place]:
    """The globals that the variables decide."""
    places, reads_env = set(), _reads_at_run_time(survey, env)
    # A function without arguments that sets a global is filling a cache, maybe from a variable.
    caches = {
        (str(function.__globals__.get("__name__")), name)
        for function in survey.functions
        for name in names_in(function.__code__, "STORE_GLOBAL")
        if not function.__code__.co_argcount or names_in(function.__code__, "LOAD_CONST") & set(env)
    }
    empty = survey.summary_of({}), survey.summary_of([])
    for place in survey.globals.keys() & imports.plain.summaries.keys():
        plain, again, with_env = (imported.summaries.get(place, []) for imported in imports)
        is_by_env = not _agrees(with_env, plain, again)
        is_by_caller = not _agrees(survey.summary_of(survey.globals[place]), plain, again)
        if is_by_caller and (is_by_env or (reads_env and plain in empty)):
            reason = "was changed in the caller, and may also depend on the variant's env. Reload its module"
            raise NotCopied(f"{'.'.join(place)} {reason}")
        if is_by_env or (reads_env and place in caches):
            places.add(place)
    return places


def changed_values(values: Mapping[str, Any], fresh: Mapping[str, Any]) -> dict[str, Any]:
    """Those that the caller has changed. The rest are left to the variables."""
    return {name: value for name, value in values.items() if not is_same(value, fresh.get(name))}


def _reads_at_run_time(survey: Survey, env: Collection[str]) -> bool:
    return bool(survey.names & set(env) and survey.names & {"environ", "getenv"})


def _agrees(summary: list[int], plain: list[int], again: list[int]) -> bool:
    """Whether a summary equals that of the plain import, where that does not vary by itself."""
    if len(summary) != len(plain) or len(again) != len(plain):
        return summary == plain
    return all(
        part == first for part, first, second in zip(summary, plain, again, strict=True) if first == second
    )
