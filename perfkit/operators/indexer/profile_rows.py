"""Reading the indexer's case from a launch in a profile."""

from perfkit.core.case import Case
from perfkit.operators.batch.profile_rows import QUANT_OF_DTYPE, read_batch
from perfkit.operators.indexer.case import Indexer
from perfkit.profiles.cases import CapturedLaunch


def read_launch(launch: CapturedLaunch) -> tuple[Case, list[str]]:
    # With quantised keys, only the weights still have the 16-bit dtype.
    is_quantised = any(dtype in QUANT_OF_DTYPE for dtype in launch.input_dtypes[1:2])
    return read_batch(Indexer, launch, indices=launch.output_shapes[:1], dtype_input=2 if is_quantised else 0)
