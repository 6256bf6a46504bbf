import base64
import dataclasses
import re
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

import perfkit as pk
from perfkit import Indexer, SparseAttention
from perfkit.chips import known_chips

A3, A5 = "Ascend910_9391", "Ascend950DT_9582"
requests = st.lists(st.tuples(st.integers(0, 20), st.integers(0, 3000)), min_size=1, max_size=12)


def ragged(kind, lengths, **fields):
    q_len, kv_len = zip(*lengths, strict=True)
    return kind(q_len=q_len, kv_len=kv_len, **fields)


@pytest.mark.parametrize(
    ("fields", "soc", "tiling"),
    [
        ({}, A3, (8, 512, True)),
        ({"topk": 3072}, A3, (4, 512, False)),
        ({"topk": 8192}, A3, (2, 512, False)),
        ({"quant": "int8"}, A3, (4, 2048, True)),
        ({}, A5, (4, 128, False)),
        ({"topk": 4096}, A5, (2, 128, False)),
        ({"quant": "fp8", "q_len": 64}, A5, (2, 128, False)),
        ({"quant": "fp8", "q_len": 65}, A5, (4, 128, False)),
        ({"quant": "fp8", "q_len": (33, 1), "layout_query": "BSND"}, A5, (4, 128, False)),
    ],
)
def test_indexer_tiles(fields, soc, tiling):
    made = pk.plan(Indexer(kv_len=9000, **fields), soc=soc)
    assert tuple(made.fields[name] for name in ("query_tile", "key_tile", "split_keys")) == tiling
    assert made.block_dim == pk.chip(soc).cube_cores


@pytest.mark.parametrize(
    ("case", "soc", "workspace_bytes"),
    [
        (Indexer(kv_len=400_000), A3, 24 * 2361344),
        (Indexer(kv_len=10, quant="int8"), "Ascend910B4", 20 * 2361344),
        (Indexer(kv_len=400_001), A5, 32 * 16 * 400_128),
        (Indexer(kv_len=2**30, batch=4), A5, 32 * 16 * 2**30),
        (Indexer(kv_len=(100, 200), layout_kv="TND"), A5, 32 * 16 * 384),
        (Indexer(kv_len=1025, page_size=1024), A5, 32 * 16 * 2048),
        (Indexer(kv_len=327_680, quant="int8"), A5, 32 * 4 * 327_680 * 4),
        (Indexer(kv_len=327_680, quant="fp8"), A5, 32 * 4 * 327_680 * 2),
        (SparseAttention(kv_len=9000), A3, 24 * (12 * 128 * 512 + 8 * 512 * 128 + 2365440)),
        (SparseAttention(kv_len=100, heads=8, batch=3), A3, 24 * (12 * 32 * 128 + 8 * 512 * 32 + 2365440)),
        (
            SparseAttention(kv_len=100, heads=8, batch=3, layout_query="BSND", layout_kv="BSND"),
            *(A3, 24 * (12 * 16 * 128 + 8 * 512 * 16 + 2365440)),
        ),
        (SparseAttention(kv_len=9000, quant="int8"), A3, 24 * (12 * 128 * 512 + 16 * 576 * 128 + 2364416)),
        (SparseAttention(kv_len=9000, heads=64), A5, 442368 * 32),
        (SparseAttention(kv_len=9000), A5, 442368 * 16),
        (SparseAttention(kv_len=9000, quant="fp8", batch=3), A5, 442368 * 16 + 8 * 2048 * 3),
        (SparseAttention(kv_len=9000, quant="fp8", heads=64, causal=False), A5, 0),
        (SparseAttention(kv_len=9000, quant="fp8", heads=64, page_size=48), A5, 0),
        (SparseAttention(kv_len=57344 * 16, quant="fp8", heads=64, page_size=16), A5, 8 * 2048),
        (SparseAttention(kv_len=57344 * 16 + 1, quant="fp8", heads=64, page_size=16), A5, 0),
    ],
)
def test_workspace(case, soc, workspace_bytes):
    assert pk.plan(case, soc=soc).workspace_bytes == workspace_bytes


@pytest.mark.parametrize(
    ("case", "soc", "key"),
    [
        (Indexer(kv_len=9), A3, (27, 27, 3, 1, 1, 2, 0)),
        (Indexer(kv_len=9, quant="hifloat8", layout_kv="TND"), A5, (34, 34, 3, 0, 1, 1)),
        (SparseAttention(kv_len=9, heads=16, block_size=8), A3, (0, 1, 1, 2, 0, 0)),
        (SparseAttention(kv_len=9, heads=16, block_size=8, quant="int8"), A3, (0, 1, 1, 2, 1, 0, 0)),
        (SparseAttention(kv_len=9, quant="fp8", layout_query="BSND"), A5, (0, 1, 0, 2, 1, 1, 1)),
    ],
)
def test_tiling_key(case, soc, key):
    assert pk.plan(case, soc=soc).tiling_key == key


@given(requests, st.sampled_from([A3, A5]), st.booleans(), st.sampled_from([None, "int8"]))
def test_indexer_shares_match_a_listing_of_every_unit(lengths, soc, causal, quant):
    made = pk.plan(ragged(Indexer, lengths, causal=causal, quant=quant), soc=soc)
    cores, query_tile, key_tile, split = made.tiling.values()
    units = []
    for q_len, kv_len in lengths:
        for first in range(0, q_len if kv_len else 0, query_tile):
            keys = max(1, min(kv_len, kv_len - q_len + first + query_tile)) if causal else kv_len
            parts = [min(key_tile, keys - start) for start in range(0, keys, key_tile)] if split else [keys]
            units += [min(query_tile, q_len - first) * part for part in parts]
    counts, pending = (
        [len(units) // cores + (core < len(units) % cores) for core in range(cores)],
        iter(units),
    )
    assert list(made.cores["units"]) == counts
    assert list(made.cores["pairs"]) == [sum(next(pending) for _ in range(count)) for count in counts]
    assert made.idle_cores == max(0, cores - len(units))


@given(requests, st.sampled_from([(A3, 128, 1), (A5, 64, 1), (A5, 128, 2)]), st.booleans())
def test_attention_shares_match_a_listing_of_every_token(lengths, setting, causal):
    soc, heads, sharers = setting
    made = pk.plan(ragged(SparseAttention, lengths, heads=heads, topk=1000, causal=causal), soc=soc)
    keys = [
        min(1000, max(0, kv_len - q_len + row + 1) if causal else kv_len)
        for q_len, kv_len in lengths
        for row in range(q_len)
    ]
    each = -(-len(keys) // (made.block_dim // sharers))
    wanted = [sum(keys[core // sharers * each :][:each]) for core in range(made.block_dim)]
    assert list(made.cores["keys"]) == wanted


@given(requests, st.integers(1, 9), st.sampled_from([32, 64]), st.integers(4, 32))
def test_what_ifs_neither_lose_nor_add_work(lengths, kv_splits, head_tile, cores):
    case = ragged(SparseAttention, lengths, heads=96)
    work = pk.plan(
        case, pk.Variant("vendor", kv_splits=kv_splits, head_tile=head_tile, cores=cores), A5
    ).cores
    assert (work["keys"] * work["heads"]).sum() * 2176 == case.flops
    assert not work["units"][cores:].any()


def test_one_split_row_is_merged_on_its_first_core():
    assert list(pk.plan(Indexer(kv_len=65536), soc=A3).cores["merges"]) == [23] + [0] * 23
    assert not pk.plan(Indexer(kv_len=65536, batch=24), soc=A3).cores["merges"].any()


def test_a_users_tensors_set_the_padding_and_the_selection():
    inputs = Indexer(kv_len=100, heads=8).inputs()
    inputs["block_table"] = inputs["block_table"].repeat(1, 40)
    assert pk.plan(pk.Case.from_inputs("lightning_indexer", **inputs), soc=A5).workspace_bytes == 512 * 5120
    inputs = SparseAttention(kv_len=100, heads=8, batch=2).inputs()
    inputs["sparse_indices"][1, :, 7:] = -1
    made = pk.plan(pk.Case.from_inputs("sparse_flash_attention", **inputs), soc=A3)
    assert list(made.cores["keys"][:3]) == [100, 7, 0]


def test_the_vendors_largest_tiles_fit_every_chip():
    cases = [Indexer(kv_len=9000, q_len=99, topk=topk) for topk in (2048, 4096, 8192)]
    cases += [SparseAttention(kv_len=9000), Indexer(kv_len=9000, q_len=99, quant="int8")]
    for chip in known_chips():
        assert all(need <= size for case in cases for need, size in pk.plan(case, soc=chip).buffers.values())


@pytest.mark.parametrize(
    ("case", "tiling", "soc", "argument", "reason"),
    [
        (Indexer(kv_len=9), {"key_tile": 2048}, A3, "key_tile", "655360 bytes of L1, and 524288 are"),
        (Indexer(kv_len=9), {"query_tile": 16}, A5, "query_tile", "524288 bytes of L0C, and 262144 are"),
        (Indexer(kv_len=9), {"cores": 25}, A3, "cores", "at most the 24"),
        (Indexer(kv_len=9), {"key_tile": 0}, A3, "key_tile", "steps of 16"),
        (Indexer(kv_len=9), {"build": "simd"}, A5, "build", "only polar"),
        (Indexer(kv_len=9), {}, pk.chip(A5, ub_bytes=1024), "soc", "bytes of UB"),
        (SparseAttention(kv_len=9), {"key_tile": 512}, A5, "key_tile", "bytes of L1"),
        (SparseAttention(kv_len=9), {"head_tile": 1}, A5, "head_tile", "need 128 cores"),
        (SparseAttention(kv_len=9), {"cores": 1}, A5, "cores", "need 2 cores"),
        (Indexer(kv_len=9), {}, pk.chip(A3, vector_cores=24), "soc", "two vector cores"),
        (SparseAttention(kv_len=9), {}, pk.chip(A5, vector_cores=96), "soc", "two vector cores"),
        (Indexer(kv_len=9, heads=12), {}, A5, "query", "head count"),
        (Indexer(kv_len=9, quant="fp8"), {}, A3, "query", "dtype"),
        (SparseAttention(kv_len=9, heads=48), {}, A3, "query", "head count"),
        (SparseAttention(kv_len=9, block_size=2), {}, A5, "sparse_block_size", "expected 1"),
        (SparseAttention(kv_len=9, topk=10**30), {}, A5, "case", "at most"),
        (Indexer(kv_len=9, batch=10**12), {}, A5, "batch", "at most"),
        (Indexer(kv_len=2**31), {}, A5, "kv_len", "int32"),
        (pk.Pipeline(kv_len=9), {"key_tile": 128}, A5, "key_tile", "cores"),
        ([Indexer(kv_len=9)], {}, A5, "case", "one case"),
    ],
)
def test_refusals(case, tiling, soc, argument, reason):
    with pytest.raises(pk.ContractError, match=reason) as caught:
        pk.plan(case, pk.Variant("vendor", **tiling), soc)
    assert caught.value.argument == argument


def test_perfkits_own_kernels_have_no_plan():
    with pytest.raises(pk.ContractError, match="expected 'vendor'"):
        pk.plan(Indexer(kv_len=9), "tiled")


def test_a_case_beyond_the_chips_memory_says_so():
    case = SparseAttention(batch=512, kv_len=400_000)
    assert "more than the chip's" in repr(pk.plan(case, soc=A3))
    assert not pk.plan(dataclasses.replace(case, batch=8), soc=A3).notes


def test_neighbours_change_one_field_each():
    made = pk.plan(SparseAttention(kv_len=9000, heads=16), soc=A5)
    changes = [change for variant in made.neighbours() for change in variant.tiling.items()]
    sizes = [("head_tile", 8), ("head_tile", 32), ("key_tile", 64), ("key_tile", 256)]
    assert changes == [("cores", 16), *sizes, ("kv_splits", 2)]
    assert pk.Variant("vendor", split_keys=False) in pk.plan(Indexer(kv_len=9), soc=A3).neighbours()


def test_neighbours_and_the_vendors_own_values_are_accepted():
    case = SparseAttention(kv_len=100, layout_kv="TND")
    made = pk.plan(case, soc=A3)
    assert made.tiling["key_tile"] == 100
    assert pk.plan(case, pk.Variant("vendor", **made.tiling), A3).tiling == made.tiling
    tilings = [pk.plan(case, variant, A3).tiling for variant in made.neighbours()]
    assert {each["key_tile"] for each in tilings} == {48, 100, 192}
    assert {each["head_tile"] for each in tilings} == {64, 128}


def test_polars_other_build_is_a_neighbour():
    case = pk.Polar((4096,), (4096,))
    assert pk.Variant("vendor", build="simd") in pk.plan(case, soc=A5).neighbours()
    assert not pk.plan(case, soc=A3).neighbours()


def test_a_plan_shows_a_table_and_a_bar_for_each_core():
    case = Indexer(kv_len=(4000, 2000), name="<script>")
    page = pk.plan(case, pk.Variant("vendor", label="<i>"), pk.chip(A5, name="<u>"))._repr_html_()
    assert not re.search("<(script|i|u)>", page)
    assert "<th>idle_cores</th><td>30</td>" in page
    picture = ElementTree.fromstring(base64.b64decode(re.search(r'base64,([^"]+)', page)[1]))
    heights = [float(shape.get("height")) for shape in picture if shape.tag.endswith("rect")][1:]
    assert (len(heights), heights[0]) == (32, 2 * heights[1])


@pytest.mark.parametrize("kind", [Indexer, SparseAttention, pk.Pipeline])
def test_a_plan_says_when_there_are_no_more_keys_than_top_k(kind):
    short, mixed, long = (pk.plan(kind(kv_len=kv_len)).notes for kv_len in (2048, (2048, 9, 2049), 2049))
    assert [note.partition(" no more keys than top-k")[0] for note in short + mixed] == [
        *("There are", "In 2 of 3 requests there are")
    ]
    assert long == ()
