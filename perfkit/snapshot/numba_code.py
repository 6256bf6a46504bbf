"""Copying Numba's functions with their compiled code, in which the values of globals are fixed."""

import contextlib
from typing import Any

from numba.core import ir
from numba.core.compiler import CompileResult
from numba.core.dispatcher import Dispatcher

from perfkit.snapshot.placeholders import NotCopied
from perfkit.snapshot.shared import SCALARS, is_same


def numba_recipe(value: Any, with_code: bool) -> tuple[Any, ...]:
    # Numba's pickling would give the function a separate copy of its globals.
    recipe = _rebuild_object, (value._reduce_class(), value._reduce_states())
    if with_code and isinstance(value, Dispatcher):
        return *recipe, _compiled_overloads(value), None, None, _add_compiled
    # A ufunc keeps its compiled code in a dispatcher of its own.
    inner = getattr(value, "_dispatcher", value)
    for result in getattr(inner, "overloads", {}).values() if with_code else ():
        _require_same_globals(inner.py_func, result)
    return recipe


def _require_same_globals(function: Any, result: Any) -> None:
    """Raise if a global changed after compiling, since a worker would compile again with the new value."""
    for block in getattr(result.type_annotation, "blocks", {}).values():
        for assignment in block.find_insts(ir.Assign):
            source = assignment.value
            if not (isinstance(source, ir.Global) and type(source.value) in (*SCALARS, tuple)):
                continue
            if not is_same(source.value, function.__globals__.get(source.name, source.value)):
                name = function.__name__
                reason = f"Numba compiled {name} before {source.name} was changed"
                raise NotCopied(f"{reason}. Define {name} again")


def _rebuild_object(kind: Any, state: dict[str, Any]) -> Any:
    return kind._rebuild(**state)


def _compiled_overloads(function: Any) -> tuple[Any, list[Any]]:
    compiled = []
    for result in function.overloads.values():
        parts = None
        # These are the cases that Numba's own disk cache leaves out.
        if not (result.lifted or result.objectmode or result.library.has_dynamic_globals):
            with contextlib.suppress(RuntimeError):
                parts = result._reduce()
        if parts:
            compiled.append(parts)
        else:
            _require_same_globals(function.py_func, result)
    return function.targetctx.codegen().magic_tuple(), compiled


def _add_compiled(function: Any, state: tuple[Any, list[Any]]) -> None:
    processor, compiled = state
    if compiled and not function.overloads and processor == function.targetctx.codegen().magic_tuple():
        function.targetctx.refresh()
        for parts in compiled:
            result = CompileResult._rebuild(function.targetctx, *parts)
            function.targetctx.insert_user_function(result.entry_point, result.fndesc, [result.library])
            function.add_overload(result)
