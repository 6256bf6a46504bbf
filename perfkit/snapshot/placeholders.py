"""The errors of copying, and the placeholder for a value that could not be copied."""

from typing import Any, NoReturn

ADVICE = "Make it inside the function or at the top of a module, or pass isolate=False"


class NotCopied(BaseException):
    """A worker cannot run what the caller would. A kernel's `except Exception` must not hide this."""


class ModuleNeeded(NotCopied):
    """The kernel imports a module of the caller's that its code does not name. It must be copied too."""

    def __str__(self) -> str:
        return f"it imports {self.args[0]}, which its code does not name. Import that in the function itself"


class WorkerNeeded(NotCopied):
    """The variant needs a worker of its own, since another has changed something that both use."""


class Missing:
    """Raises on any use. A global that cannot be copied is then an error only if the kernel uses it."""

    __slots__ = ("_reason",)

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise NotCopied(object.__getattribute__(self, "_reason"))

    __getattribute__ = __call__ = __bool__ = __iter__ = __len__ = __getitem__ = __setitem__ = _refuse
    __contains__ = __enter__ = __exit__ = __next__ = __eq__ = __str__ = __index__ = __float__ = _refuse
    __hash__ = _refuse
