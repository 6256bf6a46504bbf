"""Reading compressed attention's case from a launch in a profile."""

from typing import Any

from perfkit.core.case import Case
from perfkit.operators.batch.profile_rows import read_batch
from perfkit.operators.batch.quant import LATENT_DIM
from perfkit.operators.compressed_attention.case import CompressedAttention
from perfkit.operators.compressed_attention.kernel_types import OUT_OF_SCOPE
from perfkit.profiles.cases import CapturedLaunch

Shape = tuple[int, ...]
# The position of `ori_sparse_indices`, in a profile that keeps an empty slot for each absent input.
WINDOW_INDICES = 3


def read_launch(launch: CapturedLaunch) -> tuple[Case, list[str]]:
    if launch.type in OUT_OF_SCOPE:
        raise launch.other_operator(OUT_OF_SCOPE[launch.type])
    query, dtype = launch.input_shapes[0], launch.input_dtypes[0]
    # An absent optional input may have an empty slot or no slot, so inputs are found by dtype and rank.
    caches = _shapes_of(launch, dtype, (3, 4))
    indices = _shapes_of(launch, "int32", (len(query),))
    tables = _shapes_of(launch, "int32", (2,))
    lengths = _shapes_of(launch, "int32", (1,))
    if len(query) not in (3, 4) or not lengths:
        raise launch.missing_shapes("query, caches and lengths")
    if len(caches) not in (1, 2) or any(shape[-1] != LATENT_DIM for shape in (query, *caches)):
        raise launch.other_operator(f"it does not have one or two 16-bit caches with rows of {LATENT_DIM}")
    is_in_windows_slot = launch.input_shapes[WINDOW_INDICES : WINDOW_INDICES + 2] == [*indices[:1], ()]
    if len(indices) >= len(caches) or (indices and is_in_windows_slot):
        raise launch.other_operator("a list of keys replaces its window")
    if len(tables) not in (0, len(caches)) or (tables and len(caches[0]) != 4):
        raise launch.other_operator("it does not have one block table for each paged cache")

    mode = "csa" if indices else "hca" if len(caches) == 2 else "swa"
    has_lse = any(len(shape) == len(query) for shape in launch.output_shapes[1:2])
    fields: dict[str, Any] = {"mode": mode, "return_lse": has_lse}
    if mode != "swa":
        fields["ratio"] = launch.ratio_of(mode, is_default=mode == "csa")
    # Only the window's pages of the first cache need exist, so the last cache says more about the lengths.
    # The first lengths of a TND query are prefix sums that start with 0.
    requests = (lengths[0][0] - 1,)
    one_cache = launch._replace(
        input_shapes=[query, caches[-1], requests, *tables[-1:]],
        input_dtypes=[dtype, dtype, "int32", "int32"],
    )
    return read_batch(CompressedAttention, one_cache, indices or [(0,)], 0, **fields)


def _shapes_of(launch: CapturedLaunch, dtype: str, ranks: tuple[int, ...]) -> list[Shape]:
    """Return the shapes of such inputs after the query. An empty tensor stands for an absent one."""
    inputs = zip(launch.input_shapes[1:], launch.input_dtypes[1:], strict=False)
    return [shape for shape, other in inputs if other == dtype and len(shape) in ranks and all(shape)]
