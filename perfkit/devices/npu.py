"""An Ascend NPU, profiled through `torch_npu.profiler`."""

import importlib
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path

import pandas as pd

from perfkit.chips import known_chips
from perfkit.devices.accelerator import Accelerator
from perfkit.devices.logs import cause
from perfkit.errors import CaptureError, ContractError
from perfkit.profiles.copies import read_copies
from perfkit.profiles.read import read_profile
from perfkit.software import cann_version, custom_op_path

# Public logs of small captures show exports of 3.0 to 4.7 s.
EXPORT_S = 4.0
# The profiler prints this warning whenever it is used without a schedule.
_ROUTINE_WARNING = "Incorrect schedule: Stop profiler"


class Npu(Accelerator):
    # Events also count their own cost and the gaps between kernels, which overstate a short kernel.
    timers = ("kernel", "event", "graph")
    graph_class = "NPUGraph"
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
            # Otherwise the table that has the copies is deleted.
            data_simplification=False,
        )
        profile = profiler.profile(
            activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU],
            # A worker name keeps the host's name out of the folder's.
            on_trace_ready=profiler.tensorboard_trace_handler(str(folder), worker_name="perfkit"),
            experimental_config=config,
        )
        with ExitStack() as running:
            with _logged(folder):
                running.enter_context(profile)
            try:
                yield
                self.synchronise()
            finally:
                with _logged(folder):
                    running.close()

    def read_recording(self, folder: Path) -> pd.DataFrame:
        try:
            kernels = read_profile(folder).kernels
        except ContractError as error:
            if any(folder.rglob("kernel_details.csv")):
                raise CaptureError(f"the profiler's kernel table cannot be read: {error.reason}") from error
            # The profiler hides its exceptions, so missing files are the only sign.
            log = "\n".join(file.read_text(errors="replace") for file in sorted(folder.rglob("*.log")))
            raise CaptureError(
                "torch_npu's profiler left no kernel table. Either no kernel ran, another capture held the "
                f"device, or the export failed. {cause(log)}"
            ) from error
        copies = [read_copies(path).assign(device=self.name) for path in folder.rglob("task_time*.csv")]
        tables = [kernels, *(table for table in copies if len(table))]
        return pd.concat(tables, ignore_index=True).assign(capture="live")


@contextmanager
def _logged(folder: Path) -> Iterator[None]:
    """Keep what the profiler prints in a file, and show only its errors and unusual warnings."""
    path = folder / "printed.log"
    with path.open("a+", encoding="utf-8") as log:
        start = log.tell()
        with redirect_stdout(log):
            yield
        log.seek(start)
        for line in log:
            if re.search(r"\[(ERROR|WARNING)\]", line) and _ROUTINE_WARNING not in line:
                print(line, end="", file=sys.stderr)
