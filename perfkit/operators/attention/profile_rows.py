"""Reading sparse attention's case from a launch in a profile."""

from perfkit.core.case import Case
from perfkit.operators.attention.case import SparseAttention
from perfkit.operators.batch.profile_rows import read_batch
from perfkit.profiles.cases import CapturedLaunch


def read_launch(launch: CapturedLaunch) -> tuple[Case, list[str]]:
    if launch.input_dtypes[3:4] not in ([], [""], ["int32"]):
        raise launch.other_operator("its fourth input is not the indices")
    # The rope tensors come after the indices, and have the query's dtype. An 8-bit cache has none.
    query_dtype, *_ = dtypes = launch.input_dtypes
    later = zip(launch.input_shapes[4:], dtypes[4:], strict=False)
    rope = dtypes[1:2] != [query_dtype] or any(shape and dtype == query_dtype for shape, dtype in later)
    return read_batch(SparseAttention, launch, launch.input_shapes[3:4], dtype_input=0, rope=rope)
