"""Switching one piece of shared state between a variant's values and the worker's own."""

from collections.abc import Mapping
from typing import Any

from perfkit.snapshot.placeholders import NotCopied, WorkerNeeded
from perfkit.snapshot.shared import Opaque, SharedState

_initial_values: dict[str, dict[Any, Any]] = {}
_permanent_changes: dict[str, "Switch"] = {}
"""For each state that a variant changed in a way that cannot be undone, that variant's switch."""


def forget_changes() -> None:
    """Forget permanent changes. In the caller's process, those of an earlier sweep are now its state."""
    _permanent_changes.clear()


class Switch:
    """Sets a variant's values of one state in `enter`, and restores the worker's in `leave`."""

    def __init__(self, state: SharedState) -> None:
        self.state = state
        self.is_watching = True
        self._values: dict[Any, Any] = {}
        # The caller's values that could not be set.
        self._unmatched: dict[Any, Any] = {}
        # The whole state before `enter`, and after it.
        self._outside: dict[Any, Any] | None = None
        self._inside: dict[Any, Any] = {}

    def require_unchanged(self) -> None:
        if _permanent_changes.get(self.state.name, self) is not self:
            raise WorkerNeeded(f"another variant has changed {self.state.name}")

    def enter(self) -> None:
        if self.is_watching or self._values:
            self._outside = self._inside = self.state.read()
            self._set(self._values)

    def apply_callers_values(self, callers_values: Mapping[Any, Any]) -> None:
        """Set all the values that the caller has changed, or none of them.

        A flag such as `is_loaded` must not be set without the object that it describes.
        """
        initial = _initial_values.setdefault(self.state.name, self._outside or {}) if callers_values else {}
        changed = {name: callers_values[name] for name in self.state.differences(callers_values, initial)}
        current = self.state.read()
        if any(_is_opaque(name, changed, current) for name in self.state.differences(changed, current)):
            self._unmatched = changed
        else:
            plain = {name: value for name, value in changed.items() if type(value) is not Opaque}
            self._values |= plain
            self._set(plain)

    def require_callers_values(self) -> None:
        """Raise if values that could not be set still differ after a call, which may have created them."""
        current = self.state.read() if self._unmatched else {}
        for name in self.state.differences(self._unmatched, current):
            # A private cache that only one side has filled says nothing about what is computed.
            is_unfilled_cache = _is_empty(current[name]) and type(self._unmatched[name]) is Opaque
            if not (is_unfilled_cache and self.state.is_private(name)):
                raise NotCopied(
                    f"{name} in {self.state.name} differs between the caller and a worker, and cannot be "
                    "copied. Set it inside the function, reload after an edit, or pass isolate=False"
                )

    def leave(self) -> None:
        if self._outside is None:
            return
        outside = self._outside
        self._outside = None
        current = self.state.read()
        changed = self.state.differences(self._inside, current)
        opaque = [name for name in changed if _is_opaque(name, self._inside, current)]
        # Filling an empty cache harms no other variant, unless other values changed with it.
        if opaque and not (opaque == changed and all(_is_empty(self._inside[name]) for name in opaque)):
            _permanent_changes[self.state.name] = self
        if self.state.name not in _permanent_changes:
            self._values |= {name: current[name] for name in changed if name not in opaque}
            self.state.update({name: outside[name] for name in self._values if name in outside}, current)
        else:
            self._values = {}

    def _set(self, values: Mapping[Any, Any]) -> None:
        if values:
            self.state.update(values, self._inside)
            self._inside = self.state.read()


def _is_opaque(name: Any, *sides: Mapping[Any, Any]) -> bool:
    return any(type(side[name]) is Opaque for side in sides)


def _is_empty(value: Any) -> bool:
    return not any(value) if type(value) is bytes else not value
