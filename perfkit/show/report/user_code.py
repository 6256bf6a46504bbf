"""The start of a script: it imports the user's code, or stops at a marked place until that is defined."""

import sys
from collections import Counter
from collections.abc import Sequence

from perfkit.show.report.recorded import is_name

_DEFINED = """\
if missing := [name for name in {names!r} if name not in globals()]:
    raise NameError(f"Define {{', '.join(missing)}} under YOUR CODE, or run this where they are defined.")"""
_REGISTERED = """\
registered = [kernel.name for operator in [{classes}] for kernel in kernels_of(operator)]
if missing := [name for name in {names!r} if name not in registered]:
    raise NameError(f"Register {{', '.join(missing)}} under YOUR CODE, or run this where that is done.")"""
_REDEFINED = """
# YOUR CODE: these were defined again after the runs: {names!r}.
# Go back to their earlier code, and then delete the next line.
raise NameError("Go back to the earlier code that is named under YOUR CODE.")"""


class UserCode:
    """What a script needs from the user. Text from a table goes into a comment only as a `repr`."""

    def __init__(self, redefined: Sequence[str] = ()) -> None:
        self.kernels: dict[str, None] = {}
        """The names that the user registered."""
        self._redefined = list(redefined)
        self._imports: dict[str, None] = {}
        self._undefined: dict[str, str] = {}
        self._numbered: dict[tuple[str, object], str] = {}
        self._counts: Counter[str] = Counter()

    def add(self, name: str, modules: set[str], meaning: str) -> None:
        module = min(modules)
        if len(modules) == 1 and _can_import(module, name):
            self._imports[f"from {module} import {name}"] = None
        else:
            self._undefined.setdefault(name, meaning)

    def new_name(self, kind: str, key: object, meaning: str) -> str:
        """Return a name such as `env_1` for a value that a table does not hold. One key has one name."""
        if (kind, key) not in self._numbered:
            self._counts[kind] += 1
            self._numbered[kind, key] = f"{kind}_{self._counts[kind]}"
            self._undefined[self._numbered[kind, key]] = meaning
        return self._numbered[kind, key]

    def lines(self, class_names: Sequence[str]) -> list[str]:
        lines = ["from perfkit.core.registry import kernels_of"] if self.kernels else []
        lines += self._imports
        if self._redefined:
            lines.append(_REDEFINED.format(names=self._redefined))
        if self._undefined or self.kernels:
            lines.append(
                "\n# YOUR CODE: define or import these here, or run this script where they are defined."
            )
            lines += [f"#   {name}: {meaning}" for name, meaning in self._undefined.items()]
            lines += [
                f"#   {name!r}: its call of pk.register or pk.register_upstream" for name in self.kernels
            ]
            lines.append("")
        if self._undefined:
            lines.append(_DEFINED.format(names=list(self._undefined)))
        if self.kernels and class_names:
            lines.append(_REGISTERED.format(classes=", ".join(class_names), names=list(self.kernels)))
        return lines


def _can_import(module: str, name: str) -> bool:
    """Return whether another process could run `from module import name`, as far as can be known here."""
    package = module.partition(".")[0]
    # No user's code is in the standard library, and a file must not make a script call `os.system`.
    if (
        not all(map(is_name, module.split(".")))
        or package.startswith("_")
        or package in sys.stdlib_module_names
    ):
        return False
    loaded = sys.modules.get(module)
    return loaded is None or (getattr(loaded, "__spec__", None) is not None and hasattr(loaded, name))
