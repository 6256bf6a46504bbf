"""Which values a variant's `env` decides, and which the caller does."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from perfkit.snapshot.imports import Imported
from perfkit.snapshot.placeholders import NotCopied
from perfkit.snapshot.shared import is_same
from perfkit.snapshot.survey import GlobalKey, Survey, names_in


class Imports(NamedTuple):
    """The same modules, imported without the variables, without them again, and with them.

    The second import shows the parts of a value that always differ, such as a time.
    """

    plain: Imported
    again: Imported
    with_env: Imported


def set_by_env(survey: Survey, env: Collection[str], imports: Imports) -> set[GlobalKey]:
    """Return the globals whose values depend on the variables in `env`."""
    dependent = set()
    reads_env = bool(survey.names & set(env) and survey.names & {"environ", "getenv"})
    # A function without arguments that sets a global is filling a cache, maybe from a variable.
    caches = {
        (str(function.__globals__.get("__name__")), name)
        for function in survey.functions
        for name in names_in(function.__code__, "STORE_GLOBAL")
        if not function.__code__.co_argcount or names_in(function.__code__, "LOAD_CONST") & set(env)
    }
    empty = survey.checksums_of({}), survey.checksums_of([])
    for key in survey.globals.keys() & imports.plain.checksums.keys():
        plain, again, with_env = (imported.checksums.get(key, []) for imported in imports)
        is_by_env = not _agrees(with_env, plain, again)
        is_by_caller = not _agrees(survey.checksums_of(survey.globals[key]), plain, again)
        if is_by_caller and (is_by_env or (reads_env and plain in empty)):
            reason = "was changed in the caller, and may also depend on the variant's env. Reload its module"
            raise NotCopied(f"{'.'.join(key)} {reason}")
        if is_by_env or (reads_env and key in caches):
            dependent.add(key)
    return dependent


def changed_values(values: Mapping[str, Any], fresh: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values that the caller has changed. The variables decide the others."""
    return {name: value for name, value in values.items() if not is_same(value, fresh.get(name))}


def _agrees(checksums: list[int], plain: list[int], again: list[int]) -> bool:
    """Return whether checksums equal the plain import's, in the parts where two plain imports agree."""
    if len(checksums) != len(plain) or len(again) != len(plain):
        return checksums == plain
    return all(
        part == first for part, first, second in zip(checksums, plain, again, strict=True) if first == second
    )
