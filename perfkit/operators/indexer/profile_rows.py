"""Reading the indexer's case from a launch in a profile."""

from perfkit.core.case import Case
from perfkit.operators.batch.profile_rows import QUANT_OF_DTYPE, read_batch
from perfkit.operators.indexer.case import Indexer
from perfkit.profiles.cases import CapturedLaunch

METADATA_SHAPE = (1024,)


def read_launch(launch: CapturedLaunch) -> tuple[Case, list[str]]:
    if _has_metadata(launch):
        raise launch.other_operator("it takes metadata, as DeepSeek-V4's indexer of compressed keys does")
    # With quantised keys, only the weights still have the 16-bit dtype.
    is_quantised = any(dtype in QUANT_OF_DTYPE for dtype in launch.input_dtypes[1:2])
    return read_batch(Indexer, launch, indices=launch.output_shapes[:1], dtype_input=2 if is_quantised else 0)


def _has_metadata(launch: CapturedLaunch) -> bool:
    """Return whether there are more integer inputs than two lengths and then a block table."""
    inputs = zip(launch.input_shapes, launch.input_dtypes, strict=False)
    integer_shapes = [shape for shape, dtype in inputs if dtype == "int32" and shape]
    ranks = [len(shape) for shape in integer_shapes]
    if ranks not in ([], [1], [1, 1], [2], [1, 2], [1, 1, 2]):
        return True
    if METADATA_SHAPE not in integer_shapes:
        return False
    # Lengths and the block table have one row for each request, and so has a padded query.
    query = launch.input_shapes[0]
    return len({shape[0] for shape in integer_shapes + ([query] if len(query) == 4 else [])}) > 1
