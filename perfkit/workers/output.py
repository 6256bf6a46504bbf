"""What a worker prints. The caller shows its start, and keeps its end to explain a crash."""

import contextlib
import os
import sys
from collections.abc import Iterator

SHOWN_BYTES = 2**17
_LAST_BYTES = 2**12
_BLOCK_BYTES = 2**20


class Output:
    def __init__(self) -> None:
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._reader, False)
        self._unshown, self._last, self._total_bytes = b"", b"", 0

    @contextlib.contextmanager
    def writer(self) -> Iterator[int]:
        """Yield the worker's end of the pipe, which this process closes after the block."""
        try:
            yield self._writer
        finally:
            os.close(self._writer)

    def fileno(self) -> int:
        return self._reader

    def read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            block = os.read(self._reader, _BLOCK_BYTES)
            if (room := SHOWN_BYTES - self._total_bytes) >= 0:
                self._unshown += block[:room]
                if len(block) > room:
                    self._unshown += b"\n[perfkit: the rest of this worker's output was cut]\n"
            self._total_bytes += len(block)
            self._last = (self._last + block)[-_LAST_BYTES:]

    def show(self) -> None:
        """Print the new output here, since a notebook shows only what its own process prints."""
        self.read()
        if self._unshown:
            print(self._unshown.decode(errors="replace"), end="", file=sys.stderr)
            self._unshown = b""

    def last(self) -> str:
        self.read()
        return self._last.decode(errors="replace")

    def close(self) -> None:
        if self._reader >= 0:
            os.close(self._reader)
            self._reader = -1
