"""Reading sparse attention's case from a launch in a profile."""

from perfkit.core.case import Case
from perfkit.operators.attention.case import SparseAttention
from perfkit.operators.batch.profile_rows import read_batch
from perfkit.profiles.cases import CapturedLaunch


def read_launch(launch: CapturedLaunch) -> tuple[Case, list[str]]:
    if launch.input_dtypes[3:4] not in ([], [""], ["int32"]):
        raise launch.other_operator("its fourth input is not the indices")
    return read_batch(SparseAttention, launch, indices=launch.input_shapes[3:4], dtype_input=0)
