"""A stand-in for torch_npu. Importing it changes torch and the clock for the rest of the process."""

from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from torch_npu import _C, kernels, npu, profiler, tensors, timeline
from torch_npu.kernels import run_for

__all__ = ["_C", "get_npu_format", "hifloat8", "npu", "profiler", "run_for"]
__version__ = "2.13.0+standin"

hifloat8 = 290


def get_npu_format(tensor):
    return 2


_setup_privateuseone_for_python_backend("npu", npu)
timeline.install()
tensors.install()
kernels.install()
