"""A replay of the last step of upstream's SIMD build, which interleaves its output in place.

The build keeps a tile's real parts in the first half of the output buffer, and its imaginary parts in the
second half (hicann/ops-math `4a522bf2`, `polar_dag.h`). It then gives that buffer to the library's interleave
(hicann/asc-devkit `1e13a96`) as both source and destination. This follows the source, and not a chip.
"""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from perfkit.errors import ContractError, is_integer

REGISTER_ELEMENTS = 64
MAX_TILE = 2**16
FAULT_NOTE = (
    "By a reading of its source, upstream's SIMD build overwrites values while it interleaves its output, "
    "so it may fail the result check on a board. Its predicted time assumes that a repair costs nothing."
)


def wrong_share(tile: int, in_place: bool = True) -> float:
    """Return the share of a tile's complex outputs that are wrong when the loop runs in program order.

    Args:
        tile: The elements in the tile, a multiple of 8.
        in_place: Write to the buffer that is being read, as upstream's polar does.
    """
    if not (is_integer(tile) and tile in range(8, MAX_TILE + 1, 8)):
        raise ContractError("wrong_share", "tile", tile, f"expected a multiple of 8, from 8 to {MAX_TILE}")
    source = np.arange(2 * tile)
    real, imaginary = source[:tile], source[tile:]
    expected = np.column_stack([real, imaginary])
    pairs = (source if in_place else np.empty_like(source)).reshape(tile, 2)
    # The library fills each half of the destination in its own loop, one register of each part at a time.
    for half_start, half_end in ((0, tile // 2), (tile // 2, tile)):
        for start in range(half_start, half_end, REGISTER_ELEMENTS):
            step = slice(start, min(start + REGISTER_ELEMENTS, half_end))
            pairs[step] = np.column_stack([real[step], imaginary[step]])
    return float((pairs != expected).any(axis=1).mean())


def replay_interleave(tiles: Iterable[int]) -> pd.DataFrame:
    """Return the percentage of outputs that upstream's SIMD polar gets wrong, by a replay of its source.

    Args:
        tiles: Tile sizes in elements, each a multiple of 8. Each gets a row.
    """
    rows = {tile: [100 * wrong_share(tile, in_place) for in_place in (True, False)] for tile in tiles}
    columns = ["% wrong, in place", "% wrong, with a separate buffer"]
    return pd.DataFrame.from_dict(rows, "index", columns=columns).rename_axis("tile").round(1)
