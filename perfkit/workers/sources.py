"""How a user's module in memory differs from its file, which is all that a fresh import would see."""

import ast
import contextlib
import inspect
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple


class Source(NamedTuple):
    """`literals` are set once, to a value that depends on nothing. `flags` are tested and then set."""

    literals: dict[str, Any]
    flags: set[str]
    functions: set[tuple[Any, ...]]


def source_of(module: ModuleType) -> Source | None:
    """None if the module no longer matches its file, or has none to read."""
    if (path := Path(str(module.__file__))).suffix != ".py":
        return None
    try:
        source = _parsed(path, path.stat().st_ctime_ns)
    except (OSError, SyntaxError, ValueError):
        return None
    return source if {_behaviour(code) for code in _code_in(module)} <= source.functions else None


@lru_cache(maxsize=1024)
def _parsed(path: Path, changed_ns: int) -> Source:
    tree = ast.parse(path.read_bytes())
    functions = set(map(_behaviour, _nested(compile(tree, path, "exec", dont_inherit=True))))
    return Source(_literals(tree), set(_flags(tree)), functions)


def _literals(tree: ast.Module) -> dict[str, Any]:
    statements = [one for one in tree.body if not isinstance(one, ast.FunctionDef | ast.ClassDef)]
    nodes = [node for statement in statements for node in ast.walk(statement)]
    written = [node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    # `OPTIONS["x"] = ...` and `OPTIONS.update(...)` write too.
    reached = [node.value for node in nodes if isinstance(node, ast.Subscript | ast.Attribute)]
    writes = Counter(node.id for node in (*written, *reached) if isinstance(node, ast.Name))
    values: dict[str, Any] = {}
    for statement in statements:
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            alone = ast.Module([ast.copy_location(ast.Assign([*targets], statement.value), statement)], [])
            # With no names to call on, only plain values and arithmetic get through.
            with contextlib.suppress(Exception):
                own: dict[str, Any] = {}
                exec(compile(alone, "", "exec"), {"__builtins__": {}}, own)
                values |= own
    return {name: value for name, value in values.items() if writes[name] == 1}


def _flags(tree: ast.Module) -> Iterator[str]:
    for function in ast.walk(tree):
        if isinstance(function, ast.FunctionDef):
            nodes = list(ast.walk(function))
            tests = [part for node in nodes if isinstance(node, ast.If) for part in ast.walk(node.test)]
            assigned = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
            yield from assigned & {part.id for part in tests if isinstance(part, ast.Name)}


def _code_in(module: ModuleType) -> Iterator[CodeType]:
    members = list(vars(module).values())
    members += [member for kind in members if issubclass(type(kind), type) for member in vars(kind).values()]
    for member in members:
        function = inspect.getattr_static(member, "__wrapped__", member)
        if type(function) is FunctionType and function.__code__.co_filename == module.__file__:
            yield from _nested(function.__code__)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _behaviour(code: CodeType) -> tuple[Any, ...]:
    """Without line numbers, which a new comment would move."""
    constants = tuple(constant for constant in code.co_consts if not isinstance(constant, CodeType))
    return code.co_qualname, code.co_code, code.co_names, constants
