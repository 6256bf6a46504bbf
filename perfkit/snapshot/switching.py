"""Switching one piece of shared state between a variant's values and the worker's own."""

from collections.abc import Mapping
from typing import Any

from perfkit.snapshot.placeholders import NotCopied, WorkerNeeded
from perfkit.snapshot.shared import Opaque, SharedState

_first_values: dict[str, dict[Any, Any]] = {}
_changed_for_good: dict[str, "Switch"] = {}
"""For each state that a variant changed in a way that cannot be undone, that variant's switch."""


def forget_changes() -> None:
    """In the caller's own process, what an earlier sweep changed for good is now the caller's state."""
    _changed_for_good.clear()


class Switch:
    def __init__(self, state: SharedState) -> None:
        self.state, self.is_watching = state, True
        self._values: dict[Any, Any] = {}
        self._unmatched: dict[Any, Any] = {}
        self._outside: dict[Any, Any] | None = None
        self._inside: dict[Any, Any] = {}

    def require_intact(self) -> None:
        if _changed_for_good.get(self.state.name, self) is not self:
            raise WorkerNeeded(f"another variant has changed {self.state.name}")

    def enter(self) -> None:
        if self.is_watching or self._values:
            self._outside = self._inside = self.state.read()
            self._set(self._values)

    def take(self, callers_values: Mapping[Any, Any]) -> None:
        """Set all the values that the caller has changed, or none of them.

        A flag such as `is_loaded` must not come without the object that it stands for.
        """
        first = _first_values.setdefault(self.state.name, self._outside or {}) if callers_values else {}
        changed = {name: callers_values[name] for name in self.state.differences(callers_values, first)}
        current = self.state.read()
        if any(_is_opaque(name, changed, current) for name in self.state.differences(changed, current)):
            self._unmatched = changed
        else:
            plain = {name: value for name, value in changed.items() if type(value) is not Opaque}
            self._values |= plain
            self._set(plain)

    def require_callers_values(self) -> None:
        """After a call, which may have made the objects that `take` could not set."""
        current = self.state.read() if self._unmatched else {}
        for name in self.state.differences(self._unmatched, current):
            # A private cache that only one side has filled says nothing about what is computed.
            if not (
                self.state.is_private(name)
                and _is_empty(current[name])
                and type(self._unmatched[name]) is Opaque
            ):
                raise NotCopied(
                    f"{name} in {self.state.name} differs between the caller and a worker, and cannot be "
                    "copied. Set it inside the function, reload after an edit, or pass isolate=False"
                )

    def leave(self) -> None:
        if self._outside is None:
            return
        outside, self._outside, current = self._outside, None, self.state.read()
        changed = self.state.differences(self._inside, current)
        opaque = [name for name in changed if _is_opaque(name, self._inside, current)]
        # Filling an empty cache harms no other variant, unless other values changed with it.
        if opaque and not (opaque == changed and all(_is_empty(self._inside[name]) for name in opaque)):
            _changed_for_good[self.state.name] = self
        if self.state.name not in _changed_for_good:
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
