"""The panel's buttons, menus and messages."""

import html
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import ipywidgets as widgets

from perfkit.display import short, without_maths
from perfkit.errors import ContractError, Unavailable


class Menu(widgets.Dropdown):
    """A menu whose options change. It calls `on_choice` only when the user chooses."""

    def __init__(self, on_choice: Callable[..., None], **look: Any) -> None:
        super().__init__(**look)
        self._on_choice = on_choice
        self.observe(on_choice, "value")

    def offer(self, options: Mapping[str, Any], value: Any) -> None:
        self.unobserve(self._on_choice, "value")
        with self.hold_sync():
            self.options = tuple(options.items())
            self.value = value
        self.observe(self._on_choice, "value")


class Action(widgets.ToggleButton):
    """A button for slow work. It stays down meanwhile, so that a double-click starts the work once."""

    def __init__(self, description: str, while_busy: str, work: Callable[[], None], **look: Any) -> None:
        super().__init__(description=description, layout={"flex": "0 0 auto"}, **look)
        self._while_idle = description
        self._while_busy = while_busy
        self._work = work
        self.observe(self._run, "value")

    def click(self) -> None:
        self.value = True

    def _run(self, change: Any) -> None:
        if not change.new:
            return
        self.description, self.disabled = self._while_busy, True
        try:
            self._work()
        finally:
            self.description, self.disabled, self.value = self._while_idle, False, False


class Notice(widgets.HTML):
    """Shows an error beside the controls that caused it."""

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Show what the block raises, since a notebook hides errors from a widget's callback."""
        self.value = ""
        try:
            yield
        except KeyboardInterrupt:
            self.say("Stopped.", is_error=False)
        except Exception as error:
            words = short(str(error) if isinstance(error, ContractError) else reason_of(error))
            # The notebook's environment need not be on PATH.
            words = words.replace("`perfkit ", f"`{shlex.quote(sys.executable)} -m perfkit ")
            self.say(words, is_error=not isinstance(error, Unavailable))

    def say(self, words: str, is_error: bool = True) -> None:
        colour = "#D55E00" if is_error else "#888888"
        style = f"border-left: 3px solid {colour}; padding: 0.3em 0.8em; line-height: 1.35"
        self.value = without_maths(f'<span role="alert">{html.escape(words)}</span>', style)


def reason_of(error: Exception) -> str:
    return error.reason if isinstance(error, ContractError) else f"{type(error).__name__}: {error}"
