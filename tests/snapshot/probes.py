"""Kernels that record a value in their worker, so a test can set it beside the caller's."""

import tempfile
from pathlib import Path

import perfkit as pk
from tests.brief import sweep

KERNEL = """
{top}
def value():
    {inside}
    return {expression}

def kernel(abs, angle):
    import torch
    with open({log!r}, "a") as log:
        log.write(repr(value()) + "\\n")
    return torch.polar(abs, angle)
"""


class Probe:
    """A notebook cell with a kernel that evaluates `expression` in every call."""

    def __init__(self, expression, top="", inside="pass", name="mine"):
        self._folder = tempfile.TemporaryDirectory()
        self.log, self.name, self.names = Path(self._folder.name, "log"), name, {"__name__": "__main__"}
        exec(KERNEL.format(top=top, inside=inside, expression=expression, log=str(self.log)), self.names)
        pk.register(pk.Polar, name, self.names["kernel"])

    def here(self):
        return repr(self.names["value"]())

    def seen(self):
        """The values that calls have recorded since this was last asked."""
        values = set(self.log.read_text().splitlines())
        self.log.unlink()
        return values

    def in_worker(self, variant=None, **options):
        row = sweep(variants=variant or self.name, effort=pk.Effort(max_rounds=2), **options).iloc[0]
        assert row["status"] == "ok", row["reason"]
        (value,) = self.seen()
        return value

    def refusal(self, variant=None):
        row = sweep(variants=variant or self.name).iloc[0]
        assert (row["status"], row["reason_code"]) == ("failed", "not_copied"), row["reason"]
        return row["reason"]
