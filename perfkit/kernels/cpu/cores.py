"""Running Numba and PyTorch on a chosen number of cores."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numba
import torch

from perfkit.profiles.traces import OWN_PREFIX

CORE_COUNTS = range(1, numba.config.NUMBA_NUM_THREADS + 1)

# Numba's fallback thread pool aborts the process if two threads enter it together.
_POOL_LOCK = threading.RLock()
_NOT_TRACED = nullcontext()


def default_cores() -> int:
    return min(torch.get_num_threads(), CORE_COUNTS[-1])


@contextmanager
def using_cores(cores: int) -> Iterator[None]:
    """Limit Numba and PyTorch to `cores` threads, and restore the caller's settings afterwards."""
    with _POOL_LOCK:
        # Read torch's count first: starting Numba's pool changes it when they share an OpenMP runtime.
        saved_counts = torch.get_num_threads(), numba.get_num_threads()
        if saved_counts == (cores, cores) and torch.get_num_threads() == cores:
            yield
            return
        _set_threads(cores, cores)
        try:
            yield
        finally:
            _set_threads(*saved_counts)


def traced(name: str) -> AbstractContextManager[object]:
    """Add a Numba kernel to a capture, since torch's profiler records only torch's operators."""
    is_profiling = torch.autograd.profiler._is_profiler_enabled
    return torch.profiler.record_function(OWN_PREFIX + name) if is_profiling else _NOT_TRACED


def _set_threads(for_torch: int, for_numba: int) -> None:
    if numba.get_num_threads() != for_numba:
        numba.set_num_threads(for_numba)
    # Setting torch's count drops its cached oneDNN primitives, even when it is unchanged.
    if torch.get_num_threads() != for_torch:
        torch.set_num_threads(for_torch)
