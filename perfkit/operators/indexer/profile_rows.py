"""Reading the indexer's case from a launch in a profile."""

from typing import Any

from perfkit.core.case import Case
from perfkit.operators.batch.profile_rows import QUANT_OF_DTYPE, read_batch
from perfkit.operators.indexer.case import Indexer
from perfkit.operators.indexer.contract import QUANT_INDEXER
from perfkit.profiles.cases import CapturedLaunch

METADATA_SHAPE = (1024,)


def read_launch(launch: CapturedLaunch) -> tuple[Case, list[str]]:
    # With quantised keys, only the weights still have the 16-bit dtype.
    is_quantised = any(dtype in QUANT_OF_DTYPE for dtype in launch.input_dtypes[1:2])
    takes_ratio = launch.type in QUANT_INDEXER.other_kernel_types or _has_metadata(launch)
    fields = _fields_with_ratio(launch, is_quantised) if takes_ratio else {}
    return read_batch(Indexer, launch, launch.output_shapes[:1], 2 if is_quantised else 0, **fields)


def _fields_with_ratio(launch: CapturedLaunch, is_quantised: bool) -> dict[str, Any]:
    shapes, dtypes = launch.input_shapes, launch.input_dtypes
    # An indexer selects the compressed keys of a CSA layer.
    ratio = launch.ratio_of("csa", is_default=True)
    has_scale_for_each_key = is_quantised and len(shapes) > 4 and shapes[4] == shapes[1][:-1]
    if launch.type.startswith(QUANT_INDEXER.kernel_type) and not has_scale_for_each_key:
        raise launch.other_operator("it does not have 8-bit keys with one scale for each")
    has_table = any(
        len(shape) == 2 and dtype == "int32" for shape, dtype in zip(shapes, dtypes, strict=False)
    )
    if len(shapes[0]) == 3 and not has_table:
        # Some builds' prefix sums start with 0, and others' do not.
        raise launch.other_operator("it has no block table that shows the number of requests")
    # With float32 weights no input has a 16-bit dtype, and the case's has no effect on the call.
    return {"ratio": ratio} | (
        {"dtype": Indexer.dtype} if is_quantised and dtypes[2:3] == ["float32"] else {}
    )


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
