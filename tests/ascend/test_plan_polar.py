import math
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import perfkit as pk
from perfkit.operators.polar.interleave import wrong_share

# Upstream's unit tests run on 64 vector cores with the whole 256 KiB of UB.
FIXTURE = pk.chip("Ascend950PR_9589", ub_bytes=262144)


def plan(abs, angle, build, soc=FIXTURE, **tiling):
    return pk.plan(pk.Polar(abs, angle), pk.Variant("vendor", build=build, **tiling), soc)


@st.composite
def shape_pairs(draw):
    sizes = draw(st.lists(st.sampled_from([1, 2, 3, 7, 64, 1100]), max_size=5))
    abs, angle = ([size if draw(st.booleans()) else 1 for size in sizes] for _ in range(2))
    return tuple(abs), tuple(angle[draw(st.integers(0, len(sizes))) :])


@pytest.mark.parametrize(
    ("abs", "angle", "simt", "key", "dims", "split", "blocks"),
    [
        ((16, 7, 14), (16, 7, 14), (24, 32), 8, [1568], {"tileNum": 128}, 7),
        ((15, 5), (1, 5), (1, 11), 0, [15, 5], {"ubSplitAxis": 0, "tiles": 1}, 1),
        (
            *((1, 3, 1, 7, 1, 5, 1, 1), (3, 3, 3, 7, 8, 5, 10, 1), (1181, 16)),
            *(0, [3, 3, 3, 7, 8, 5, 10], {"ubSplitAxis": 2, "tiles": 27}, 27),
        ),
        ((1, 1, 1, 1, 1), (16, 1, 4, 4, 8), (32, 0), 8, [2048], {"tileNum": 128, "scalarFlag": 1}, 8),
        ((2, 3, 1, 4), (2, 1, 5, 1), (1, 56), 0, [2, 3, 5, 4], {"ubSplitAxis": 0, "tiles": 1}, 1),
    ],
)
def test_upstreams_unit_cases(abs, angle, simt, key, dims, split, blocks):
    threads, vectors = plan(abs, angle, "simt"), plan(abs, angle, "simd")
    assert (threads.fields["elementsPerCore"], threads.fields["formerCore"]) == simt
    assert (threads.block_dim, threads.tiling_key, threads.workspace_bytes) == (64, 0, 0)
    assert (vectors.block_dim, vectors.tiling_key, vectors.workspace_bytes) == (blocks, key, 16777216)
    assert vectors.fields["dims"] == dims
    assert split.items() <= vectors.fields.items()


def test_upstreams_failing_shapes_get_no_plan():
    with pytest.raises(pk.ContractError, match="broadcast"):
        plan((3, 5), (4, 5), "simt")
    with pytest.raises(pk.ContractError, match="rank"):
        plan((1,) * 9, (1,), "simt")


def test_the_simt_struct():
    made = plan((2, 3, 1, 4), (2, 1, 5, 1), "simt")
    assert made.fields == {
        **{"totalElements": 120, "elementsPerCore": 1, "coreNum": 64, "formerCore": 56, "dimNum": 4},
        "mergedStride": [60, 20, 4, 1, 1, 1, 1, 1],
        "absStride": [12, 4, 0, 1, 0, 0, 0, 0],
        "angleStride": [5, 0, 1, 0, 0, 0, 0, 0],
        "yStride": [60, 20, 4, 1, 0, 0, 0, 0],
    }
    assert struct.unpack_from("<5q", bytes(made)) == (120, 1, 64, 56, 4)
    for offset, name in {40: "mergedStride", 104: "absStride", 168: "angleStride", 232: "yStride"}.items():
        assert list(struct.unpack_from("<8q", made.tiling_bytes, offset)) == made.fields[name]
    assert len(bytes(made)) == 296


def test_few_and_very_many_elements():
    few = plan((5,), (), "simt")
    assert (few.block_dim, few.fields["coreNum"], few.idle_cores) == (5, 64, 59)
    assert struct.unpack_from("<q", bytes(plan((2**20, 2**15 + 1), (1,), "simt"))) == (2**35 + 2**20,)
    for build in ("simt", "simd"):
        empty = plan((0, 4), (4,), build)
        assert (empty.block_dim, empty.workspace_bytes, empty.idle_cores) == (0, 0, 64)


@pytest.mark.parametrize(
    ("elements", "tile", "blocks"), [(8191, 128, 32), (100_000, 1536, 33), (2**24, 5440, 63)]
)
def test_one_axis(elements, tile, blocks):
    assert bytes(plan((elements,), (1,), "simd")) == struct.pack("<qihh", elements, tile, blocks, 2)


@pytest.mark.parametrize(
    ("abs", "angle", "key", "tile"),
    [
        ((64, 1023), (1023,), 0, 5440),
        ((64, 1024), (1024,), 3, 4096),
        ((64, 8192), (8192,), 2, 4096),
        ((64, 8192), (64, 1), 0, 5440),
        ((2, 1, 1024), (1, 2, 1024), 4, 4096),
        ((2, 1, 2, 1024), (1, 2, 1, 1024), 5, 4096),
        ((2, 1, 2, 1, 2, 1), (1, 2, 1, 2, 1, 2), 1, 5440),
    ],
)
def test_schedules(abs, angle, key, tile):
    made = plan(abs, angle, "simd")
    assert (made.tiling_key, made.tiling["tile"]) == (key, tile)


def test_several_axes():
    made = plan((1000, 100), (100,), "simd", cores=4)
    wanted = {"ubFormer": 54, "ubOuter": 19, "ubTail": 28, "blockFormer": 5, "blockNum": 4, "blockTail": 4}
    assert wanted.items() <= made.fields.items()
    assert list(made.cores["elements"][:5]) == [27000, 27000, 27000, 19000, 0]
    with pytest.raises(pk.ContractError, match="layout"):
        bytes(made)


@given(shape_pairs(), st.sampled_from(["simt", "simd"]), st.integers(1, 64))
def test_cores_cover_the_output_once(shapes, build, cores):
    made = plan(*shapes, build, cores=cores)
    starts, sizes = made.cores["start"], made.cores["elements"]
    assert list(starts + sizes) == [*starts[1:], made.case.elements]
    assert starts[0] == 0
    assert (sizes > 0).sum() == made.block_dim <= cores


@given(shape_pairs(), st.booleans(), st.data())
def test_simt_strides_find_the_broadcast_element(shapes, merge_axes, data):
    made = plan(*shapes, "simt", merge_axes=merge_axes)
    flat = left = data.draw(st.integers(0, made.case.elements - 1))
    place = []
    for stride in made.fields["mergedStride"]:
        coordinate, left = divmod(left, stride)
        place.append(coordinate)
    for name, shape in zip(("absStride", "angleStride"), shapes, strict=True):
        own = np.unravel_index(flat, made.case.shape)[made.case.rank - len(shape) :]
        wanted = sum(at % shape[axis] * math.prod(shape[axis + 1 :]) for axis, at in enumerate(own))
        assert np.dot(place, made.fields[name]) == wanted


def test_no_build_is_what_the_chip_ships():
    case = pk.Polar((4096,), (4096,))
    assert pk.plan(case, soc="Ascend950DT_9571").fields["coreNum"] == 56
    assert pk.plan(case, soc="Ascend910B4").fields == {"kernels": ("Sin", "Cos", "Mul", "Mul", "Complex")}
    with pytest.raises(pk.ContractError, match="for Ascend 950"):
        plan((4,), (4,), "simt", "Ascend910B4")


@pytest.mark.parametrize(
    ("build", "tiling", "reason"),
    [
        ("simd", {"tile": 5504}, "needs 264192 bytes of UB, and 262144 are available"),
        ("simd", {"tile": 100}, "steps of 64"),
        ("simd", {"threads": 64}, "no tiling field"),
        ("simt", {"threads": 4096}, "32 to 2048"),
        ("simt", {"cores": 65}, "at most the 64"),
    ],
)
def test_refused_overrides(build, tiling, reason):
    with pytest.raises(pk.ContractError, match=reason) as caught:
        plan((2**20,), (2**20,), build, **tiling)
    assert {caught.value.argument: caught.value.value} == tiling


@pytest.mark.parametrize(
    ("abs", "angle", "blocks"),
    [
        ((8, 8, 64), (8, 1, 64), (1, 32)),
        ((128, 8, 64), (128, 1, 64), (13, 64)),
        ((4, 4), (4,), (1, 1)),
        ((4096, 4096), (4096, 1), (64, 64)),
        ((4096,), (4096,), (16, 16)),
    ],
)
def test_prefer_multi_core_spreads_only_a_small_broadcast(abs, angle, blocks):
    vendors, spread = plan(abs, angle, "simd"), plan(abs, angle, "simd", prefer_multi_core=True)
    assert (vendors.block_dim, spread.block_dim) == blocks
    assert spread.cores["elements"].sum() == spread.case.elements
    assert spread.is_what_if
    assert spread.variant in vendors.neighbours()


def test_prefer_multi_core_keeps_a_smaller_tile_and_names_its_assumption():
    shapes = (128, 8, 64), (128, 1, 64)
    assert "assumed to shrink the tile as for one axis, to 1024" in repr(
        plan(*shapes, "simd", prefer_multi_core=True)
    )
    assert plan(*shapes, "simd", prefer_multi_core=True, tile=512).fields["tiles"] == 128


@pytest.mark.parametrize(("tile", "right"), [(8, 4), (128, 64), (5248, 64)])
def test_interleaving_in_place_gets_only_its_first_step_right(tile, right):
    assert wrong_share(tile) == pytest.approx(1 - right / tile)
    assert wrong_share(tile, in_place=False) == 0


@pytest.mark.parametrize("tile", [0, 12, 8.0, 2**40])
def test_the_replay_takes_only_whole_blocks(tile):
    with pytest.raises(pk.ContractError, match="multiple of 8"):
        wrong_share(tile)


def test_only_the_simd_plan_warns_of_the_interleave():
    assert "may fail the result check" in repr(plan((64,), (64,), "simd"))
    assert "may fail" not in repr(plan((64,), (64,), "simt"))
