"""An Ascend NPU, profiled through `torch_npu.profiler`."""

import importlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

from perfkit.chips import known_chips
from perfkit.devices.accelerator import Accelerator
from perfkit.devices.logs import cause
from perfkit.errors import CaptureError, ContractError
from perfkit.profiles.read import read_profile
from perfkit.software import cann_version, custom_op_path


class Npu(Accelerator):
    # Events include launch gaps, which overstate a short kernel several times over.
    timers = ("kernel", "event")
    has_counters = True

    @property
    def soc(self) -> str:
        return self.chip

    @property
    def cache_bytes(self) -> int:
        # torch_npu may report 0. If the chip is also not in the table, the largest known L2 is enough.
        l2_bytes = {known.name: known.l2_bytes for known in known_chips()}
        return super().cache_bytes or l2_bytes.get(self.chip, max(l2_bytes.values()))

    def software(self) -> dict[str, str]:
        return super().software() | {
            "torch_npu_version": importlib.import_module("torch_npu").__version__,
            "cann_version": cann_version(),
            "custom_op_path": custom_op_path(),
        }

    @contextmanager
    def recording(self, folder: Path, group: str | None) -> Iterator[None]:
        if not shutil.which("msprof"):
            raise CaptureError(
                "torch_npu's profiler needs msprof on PATH: source CANN's set_env.sh before starting"
            )
        profiler = importlib.import_module("torch_npu").profiler
        # Level0 would silently drop the counters, types and shapes.
        config = profiler._ExperimentalConfig(
            profiler_level=profiler.ProfilerLevel.Level1,
            aic_metrics=getattr(profiler.AiCMetrics, group or "AiCoreNone"),
        )
        with profiler.profile(
            activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU],
            # A worker name keeps the host's name out of the folder's.
            on_trace_ready=profiler.tensorboard_trace_handler(str(folder), worker_name="perfkit"),
            experimental_config=config,
        ):
            yield
            self.synchronise()

    def read_recording(self, folder: Path) -> pd.DataFrame:
        try:
            return read_profile(folder).kernels.assign(capture="live")
        except ContractError as error:
            # The profiler hides its exceptions, so missing files are the only sign.
            log = "\n".join(file.read_text(errors="replace") for file in sorted(folder.rglob("*.log")))
            raise CaptureError(
                "torch_npu's profiler left no kernel table. Either no kernel ran, another capture held the "
                f"device, or the export failed. Reading said: {error.reason}. {cause(log)}"
            ) from error
