"""A user's operator and plain functions, from their definition to a sweep, a tuning and a file."""

import itertools
import random
import subprocess
import sys
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import perfkit as pk
from perfkit.core.case_data import case_columns, case_data_of
from perfkit.core.tensors import copied
from perfkit.core.text import case_from_text
from tests import brief

sweep = partial(brief.sweep, isolate=False)


def eager(x, weight):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight


def fused(x, weight):
    return torch.nn.functional.rms_norm(x, x.shape[-1:], weight, 1e-6)


def blocked(x, weight, rows=4):
    return torch.cat([fused(block, weight) for block in x.split(rows)])


@pk.operator(reference=eager, flops=lambda tokens, dim: 4 * tokens * dim)
def Norm(tokens: int, dim: int = 32, dtype=torch.float32):
    return {"x": torch.randn(tokens, dim, dtype=dtype), "weight": torch.randn(dim, dtype=dtype)}


def statuses(results):
    return dict(zip(results["variant"], results["status"], strict=True))


def test_functions_are_variants_and_bytes_come_from_the_tensors():
    cases = pk.grid(Norm, tokens=8, dtype=[torch.float32, torch.bfloat16])
    results = brief.sweep(
        cases, ["reference", fused, pk.Variant(blocked, rows=2), blocked, lambda x, weight: x]
    )
    assert results["variant"].tolist()[:5] == ["reference", "fused", "blocked(rows=2)", "blocked", "lambda"]
    assert results["status"].tolist() == ["ok", "ok", "ok", "ok", "wrong"] * 2
    assert results["tiling"].tolist()[:4] == [{}, {}, {"rows": 2}, {"rows": 4}]
    assert results["bytes"].tolist() == [4 * (2 * 256 + 32)] * 5 + [2 * (2 * 256 + 32)] * 5
    assert [case.bytes for case in cases] == [2176, 1088]
    assert (set(results["flops"]), set(results["op"])) == ({1024}, {"Norm"})
    assert set(pk.compare(results)["baseline"]) == {"reference"}


def test_a_script_defines_an_operator_with_its_globals_and_default_dtype(tmp_path):
    (tmp_path / "mine.py").write_text("""
import torch, perfkit as pk
SHIFT = 1
torch.set_default_dtype(torch.float64)

@pk.operator(reference=lambda x: x + SHIFT)
def Shift(n): return {"x": torch.randn(n)}

def two(x): return x + 2
for SHIFT, expected in ((1, "wrong"), (2, "ok")):
    rows = pk.sweep(Shift(5), ["reference", two], "cpu", "warm", store="run.jsonl", reuse=True)
    assert rows["status"].tolist() == ["ok", expected], rows["reason"].tolist()
    assert rows["bytes"].tolist() == [80, 80] and rows["tflops"].isna().all()
""")
    subprocess.run([sys.executable, "mine.py"], cwd=tmp_path, check=True)


def test_inputs_are_seeded_and_the_callers_generators_are_left_alone():
    @pk.operator(reference=lambda a, b, c: a)
    def Drawn():
        return {"a": torch.rand(3), "b": torch.tensor(np.random.rand(3)), "c": torch.tensor(random.random())}  # noqa: NPY002

    torch.manual_seed(5)
    first, again, other = Drawn().inputs(), Drawn().inputs(), Drawn().inputs(seed=1)
    assert torch.equal(torch.rand(2), torch.rand(2, generator=torch.Generator().manual_seed(5)))
    assert all(torch.equal(first[name], again[name]) for name in "abc")
    assert not any(torch.equal(first[name], other[name]) for name in "abc")


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(9),
        lambda: torch.randn(9, generator=torch.Generator().manual_seed(0)),
        lambda: torch.ones(random.randrange(1, 999)),
    ],
    ids=["random", "fixed", "of a random size"],
)
def test_the_second_inputs_catch_a_cached_result(make):
    cache = {}

    @pk.operator(reference=lambda x: x.sin())
    def Sine():
        return {"x": make()}

    def cached(x):
        return cache.setdefault(x.data_ptr(), x.sin())

    results = sweep(Sine(), ["reference", cached])
    assert results["status"].tolist() == ["ok", "wrong"]
    assert "hard inputs" in results["reason"][1]


def test_false_none_and_lists_of_tensors_reach_the_kernel():
    def total(parts, negate=True, bias=1):
        return (-sum(parts) if negate else sum(parts)) + (bias or 0)

    @pk.operator(reference=total)
    def Total():
        return {"parts": [torch.randn(4), torch.randn(4)], "negate": False, "bias": None}

    def right(parts, negate, bias):
        return parts[0] + parts[1]

    def destructive(parts, negate, bias):
        return parts[0].add_(parts[1])

    def popping(parts, negate, bias):
        return parts[0] + parts.pop()

    results = sweep(Total(), [destructive, popping, right])
    assert statuses(results) == {"destructive": "wrong", "popping": "wrong", "right": "ok"}
    assert "parts.0" in results["reason"][0]


@pytest.mark.parametrize("options", [{"cache": "cold"}, {"cache": "warm"}, {"counters": "pipe"}], ids=str)
def test_every_call_of_an_in_place_operator_starts_from_the_same_values(options):
    seen = set()

    def add_norm(x, residual):
        return residual.add_(x) * 2

    @pk.operator(reference=add_norm)
    def AddNorm():
        return {"x": torch.randn(64), "residual": torch.randn(64)}

    def right(x, residual):
        seen.add(float(residual[0]))
        return add_norm(x, residual)

    def not_updating(x, residual):
        return (residual + x) * 2

    def updating_both(x, residual):
        return residual.copy_(x.add_(residual)) * 2

    results = sweep(
        AddNorm(), [right, not_updating, updating_both], effort=pk.Effort(max_rounds=2), **options
    )
    assert statuses(results) == {"right": "ok", "not_updating": "wrong", "updating_both": "wrong"}
    assert len(seen) == 2
    assert set(results["bytes"]) == {4 * 256}


def test_a_timed_call_that_skips_its_update_is_caught():
    calls = itertools.count()

    def write(cache, row):
        cache[2] = row

    @pk.operator(reference=write)
    def Write():
        return {"cache": torch.zeros(4, 8), "row": torch.randn(8)}

    def returning(cache, row):
        return cache.index_copy_(0, torch.tensor([2]), row[None])

    def tiring(cache, row):
        if next(calls) < 20:
            write(cache, row)

    results = sweep(Write(), [returning, tiring], effort=pk.Effort(min_rounds=20, max_rounds=20))
    assert statuses(results) == {"returning": "ok", "tiring": "wrong"}


def test_a_subclass_adds_a_contract_and_a_check():
    class AnyOrder(pk.Checker):
        def __init__(self, x, k):
            self.outputs, self._best = (
                [pk.Output("indices", (k,), torch.int64)],
                set(x.topk(k).indices.tolist()),
            )

        def compare(self, tensors):
            if set(tensors[0].tolist()) != self._best:
                raise pk.Mismatch("other positions")
            return 0.0

    @dataclass(frozen=True)
    class Top(pk.Case):
        size: int
        k: int = 3

        def make_inputs(self, generator):
            return {"x": torch.randn(self.size, generator=generator)}

        def check_inputs(self, inputs, soc=None, contents=True):
            if self.k > self.size:
                raise pk.ContractError("Top", "k", self.k, "expected at most size")
            return dict(inputs)

        def reference(self, x):
            return x.topk(self.k).indices

        def checker(self, inputs):
            return AnyOrder(inputs["x"], self.k)

    pk.register(Top, "sorted", lambda x: x.argsort()[-3:])
    results = brief.sweep([Top(9), Top(9, 2), Top(2)], interleave=True)
    assert results["status"].tolist() == ["ok", "ok", "ok", "wrong", "rejected", "rejected"]
    assert (results["case"][0], results["bytes"][0]) == ("Top(size=9, k=3)", 36 + 24)


def test_a_variant_stays_registered_when_its_operator_is_defined_again():
    for attempt in range(2):

        @pk.operator(reference=eager)
        def Again():
            return Norm(2).inputs()

        if attempt == 0:
            pk.register(Again, "mine", blocked)
    assert statuses(sweep(Again())) == {"reference": "ok", "mine": "ok"}
    assert sweep(Again(), pk.Variant("mine", rows=1))["tiling"][0] == {"rows": 1}


@pytest.mark.parametrize("name", ["Polar", "polar", "Indexer", "lightning_indexer", "SparseFlashAttention"])
def test_a_built_in_operator_cannot_be_replaced(name):
    def make():
        return {}

    make.__name__ = name
    with pytest.raises(pk.ContractError, match="built-in operator"):
        pk.operator(reference=eager)(make)
    with pytest.raises(pk.ContractError, match="built-in operator"):
        type(name, (pk.Polar,), {})
    assert case_from_text("Polar(abs=2, angle=2)", "test") == pk.Polar(2, 2)


def test_a_function_cannot_pass_for_a_built_in_variant():
    def vendor(abs, angle):
        return torch.polar(abs, angle)

    def reference(x, weight):
        return eager(x, weight)

    for case, function in ((brief.CASE, vendor), (Norm(2), reference)):
        with pytest.raises(pk.ContractError, match="no built-in variant"):
            sweep(case, function)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: pk.operator(), "reference"),
        (lambda: pk.operator(eager, rtol=-1), "rtol"),
        (lambda: pk.operator(eager)(Norm), "function that makes the inputs"),
        (lambda: pk.operator(eager, flops=lambda rows: rows)(lambda tokens: {}), "flops.*rows"),
        (lambda: pk.operator(eager, flops=lambda n: "many")(lambda n: {})(1), "flops.*many"),
        (lambda: pk.operator(eager)(lambda device: {}), "field.*device"),
        (lambda: pk.operator(eager)(lambda name: {}), "field.*name"),
        (lambda: pk.operator(eager)(lambda *sizes: {}), "by name"),
        (lambda: pk.operator(eager)(lambda: torch.ones(1))().inputs(), "dict of keyword"),
        (lambda: pk.operator(eager)(lambda: {"x": np.ones(1)})().inputs(), "from_numpy"),
        (lambda: pk.operator(eager)(lambda: {"x": torch.ones(1, device="meta")})().inputs(), "CPU tensor"),
        (lambda: pk.operator(lambda x: None)(lambda: {"x": torch.ones(1)})().bytes, "nothing can be checked"),
        (lambda: pk.operator(lambda x: 1.0)(lambda: {"x": torch.ones(1)})().bytes, "must return tensors"),
        (lambda: pk.operator(eager)(lambda: {"m": torch.nn.Linear(1, 1)})().inputs(), "pass its weights"),
        (lambda: Norm("64"), "tokens.*integer"),
        (lambda: Norm(2, dtype=torch.ones(1)), "make tensors inside"),
        (lambda: sweep(Norm), "this is its class"),
        (lambda: sweep(Norm(2), "fused"), "the function itself"),
        (lambda: sweep(Norm(2), pk.Variant(blocked, row=2)), "no tiling field 'row': its fields are rows$"),
        (lambda: sweep(Norm(2), [blocked, partial(blocked, rows=1)]), "label="),
    ],
)
def test_mistakes_are_named(attempt, message):
    with pytest.raises(pk.ContractError, match=message):
        attempt()


def test_what_goes_wrong_in_a_case_is_in_its_rows():
    @pk.operator(reference=lambda x: x.no_such_method())
    def Broken(size):
        return {"x": torch.randn(size)}

    results = sweep([Broken(2), Broken(10**13)], "reference")
    assert results["reason_code"].tolist() == ["raised", "too_large"]
    assert "reference of Broken raised AttributeError" in results["reason"][0]
    assert "one of the case's inputs" in sweep(Norm(2), pk.Variant(blocked, weight=2))["reason"][0]


values = (
    st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text() | st.booleans() | st.none()
)


@given(
    st.recursive(
        values | st.sampled_from([torch.bfloat16, torch.int8]),
        lambda item: st.tuples(item, item),
        max_leaves=4,
    )
)
def test_a_row_gives_its_case_back(value):
    case = Norm(3, dtype=value)
    row = case_columns(case) | {"case": "not read"}
    assert case_data_of(row, "test").build("test") == case


def test_a_field_that_json_cannot_hold_is_never_rebuilt_as_text():
    with pytest.raises(pk.ContractError, match="only the text"):
        case_data_of(case_columns(Norm(3, dtype=torch.sin)), "test").build("test")


def test_a_function_as_a_field_prints_the_same_in_every_run():
    assert (
        repr(Norm(1, dtype=torch.nn.functional.silu))
        == "Norm(tokens=1, dim=32, dtype=torch.nn.functional.silu)"
    )
    lambdas = [Norm(1, dtype=lambda: 1), Norm(1, dtype=lambda: 2)]
    assert repr(lambdas[0]) != repr(lambdas[1])


@pytest.mark.parametrize("tokens", [1, 16])
def test_the_second_inputs_are_not_normalised_already(tokens):
    def no_norm(x, weight):
        return x * weight

    def layer_norm(x, weight):
        return torch.nn.functional.layer_norm(x, x.shape[-1:], weight)

    def without_the_tail(x, weight):
        return x * torch.rsqrt(x[:, :-512].pow(2).mean(-1, keepdim=True)) * weight

    results = sweep(Norm(tokens, 4096, torch.bfloat16), [fused, no_norm, layer_norm, without_the_tail])
    assert results["status"].tolist() == ["ok", "wrong", "wrong", "wrong"]


def test_the_second_inputs_keep_what_the_users_function_ensures():
    @pk.operator(reference=lambda matrix, shares: torch.linalg.cholesky(matrix) * shares)
    def Factor():
        noise = torch.randn(8, 20)
        return {"matrix": noise @ noise.T, "shares": torch.randn(8).softmax(0)}

    hard = Factor().hard_inputs(Factor().inputs())
    assert torch.equal(hard["matrix"], hard["matrix"].T)
    assert float(hard["shares"].sum()) == pytest.approx(1)


def test_a_view_is_right_only_where_the_reference_gives_one():
    def matrix():
        return {"x": torch.randn(4, 6)}

    def view(x):
        return x.t()

    def expanded(x):
        return (x[:1] * 2).expand(4, 6)

    for reference, kernel, status in (
        (lambda x: x.t().contiguous(), view, "wrong"),
        (lambda x: x[:1].repeat(4, 1) * 2, expanded, "wrong"),
        (view, view, "ok"),
        (expanded, expanded, "ok"),
    ):
        assert sweep(pk.operator(reference)(matrix)(), kernel)["status"][0] == status


def test_an_empty_tensor_is_an_output_or_working_memory_and_is_never_zero():
    @pk.operator(reference=lambda x, out, workspace: torch.sum(x, 0, out=out))
    def Sum(size):
        return {"x": torch.randn(2, size), "out": torch.empty(size), "workspace": torch.empty(size)}

    def staged(x, out, workspace):
        out.copy_(torch.add(x[0], x[1], out=workspace))

    def not_zeroing(x, out, workspace):
        out.add_(x[0]).add_(x[1])

    results = sweep(Sum(2**18), [staged, not_zeroing])
    assert statuses(results) == {"staged": "ok", "not_zeroing": "wrong"}
    assert set(results["bytes"]) == {3 * 4 * 2**18}


def test_the_rest_of_a_cache_does_not_hide_an_error_in_the_rows_written():
    def write(cache, key, factor=1.0):
        cache[:4] = key * factor

    @pk.operator(reference=write)
    def Write():
        return {"cache": torch.randn(1024, 64).bfloat16(), "key": torch.randn(4, 64).bfloat16()}

    assert sweep(Write(), [write, pk.Variant(write, factor=1.1)])["status"].tolist() == ["ok", "wrong"]


def test_inputs_that_share_memory_still_share_it():
    def append_then_read(cache, keys, row):
        cache[0] = row
        return keys.sum(0)

    @pk.operator(reference=append_then_read)
    def Append():
        cache = torch.randn(4, 8)
        return {"cache": cache, "keys": cache[:, 2:6], "row": torch.randn(8)}

    def read_then_append(cache, keys, row):
        total = keys.sum(0)
        cache[0] = row
        return total

    assert statuses(sweep(Append(), [append_then_read, read_then_append])) == {
        "append_then_read": "ok",
        "read_then_append": "wrong",
    }

    @pk.operator(reference=lambda q, k: q * k)
    def Packed():
        return dict(zip("qk", torch.randn(3, 8).chunk(2, -1), strict=True))

    def from_the_base(q, k):
        return q.as_strided((3, 2, 4), (8, 4, 1)).prod(1)

    results = sweep(Packed(), from_the_base)
    assert (results["status"][0], results["bytes"][0]) == ("ok", 4 * 36)


@given(
    st.lists(
        st.tuples(
            st.sampled_from([torch.uint8, torch.int16, torch.int64]),
            st.integers(0, 9),
            st.integers(0, 9),
            st.integers(1, 3),
        ),
        min_size=1,
        max_size=4,
    )
)
def test_a_write_to_a_copy_shows_where_it_would_in_the_original(slices):
    memory = torch.arange(256, dtype=torch.uint8)
    views = [memory.view(dtype)[start : start + size : step] for dtype, start, size, step in slices]
    copies = copied({"views": views}, "cpu")["views"]
    for tensors in (copies, views):
        assert torch.equal(memory, torch.arange(256, dtype=torch.uint8))
        tensors[0].add_(1)
    assert all(map(torch.equal, copies, views))


def test_a_backward_pass_is_an_operator():
    @pk.operator(reference=lambda x: torch.autograd.grad(x.sin().sum(), x))
    def Backward():
        return {"x": torch.randn(16, requires_grad=True)}

    assert set(sweep(Backward(), ["reference", lambda x: x.cos()])["status"]) == {"ok"}


def test_a_field_with_no_annotation_takes_a_fraction_in_a_file(tmp_path):
    @pk.operator(reference=eager)
    def Window(share=None):
        return {}

    cases = [Window(value) for value in (0.5, 0.125, 1e-6, 3)]
    pk.write_cases(cases, tmp_path / "cases.csv")
    assert pk.read_cases(tmp_path / "cases.csv") == cases


def test_a_subclass_of_an_operator_chooses_its_hard_values():
    class WithZeros(Norm):
        def hard_values(self, inputs, generator):
            return {"x": torch.zeros_like(inputs["x"])}

    def no_epsilon(x, weight):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True)) * weight

    assert sweep([Norm(4), WithZeros(4)], no_epsilon)["status"].tolist() == ["ok", "wrong"]


@pytest.mark.parametrize(
    "make",
    [
        lambda size: torch.rand(size, size, generator=torch.Generator()),
        lambda size: torch.zeros(size=(size, size), dtype=torch.int8),
        lambda size: torch.full([size, size], 1.0),
        lambda size: torch.randint(0, 10**15, (size, size)),
    ],
)
def test_a_tensor_that_would_not_fit_is_never_made(make):
    @pk.operator(reference=lambda x: x + 1)
    def Square(size):
        return {"x": make(size)}

    assert sweep([Square(2), Square(10**7)])["reason_code"].tolist() == ["", "too_large"]
