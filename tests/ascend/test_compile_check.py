"""perfkit's kernels through Huawei's real compiler."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import perfkit as pk
from perfkit import Variant
from perfkit.ascend.tools import compiler, toolchain
from perfkit.show.report import review

A2, A3, A5 = "Ascend910B4", "Ascend910_9391", "Ascend950PR_9589"
WORKLOADS = Path(__file__).parents[2] / "data/workloads"
VECTORS = pk.Polar(2**24, 2**24)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """The installed wheels with no verdicts yet, so that the compiler really runs."""
    if not toolchain.is_installed():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("run `perfkit toolchain install`")
    folder = tmp_path_factory.mktemp("toolchain")
    (folder / "wheels").symlink_to(toolchain.folder() / "wheels")
    return folder


@pytest.fixture
def installed(cache, monkeypatch):
    monkeypatch.setattr(toolchain, "folder", lambda: cache)


def assert_all_pass(cases, variant, soc):
    """In one call, a launch that several cases share is compiled once."""
    table = pk.compile_check(cases, variant, soc)
    assert table.loc[~table["ok"], ["case", "reason"]].to_numpy().tolist() == []
    assert all(check.kernels for check in table["check"])
    return [kernel for check in table["check"] for kernel in check.kernels]


@pytest.mark.parametrize("soc", [A2, A3, A5])
def test_default_tilings_pass_on_production_shapes(installed, soc):
    cases = [case for name in ("deepseek_v32", "glm5") for case in pk.read_cases(WORKLOADS / f"{name}.csv")]
    if soc == A5:
        cases += [type(case)(**case.fields() | {"quant": "fp8"}) for case in cases if case.quant]
    kernels = assert_all_pass(cases, "tiled", soc)
    assert {kernel.kernel for kernel in kernels if kernel.scalar_loops} == {"attention_pack"}


@pytest.mark.parametrize("soc", [A2, A3, A5])
def test_polar_passes_on_every_pattern_without_scalar_loops(installed, soc):
    largest = {case.name: case for case in pk.read_cases(WORKLOADS / "polar.csv")}
    kernels = assert_all_pass([*largest.values(), pk.Polar(2**31 + 5, ()), pk.Polar((), ())], "simd", soc)
    kernels += assert_all_pass([largest["RoPE"]], Variant("simd", reuse_trig=True), soc)
    if soc == A5:
        kernels += assert_all_pass([largest["equal"], largest["rank 8"]], "simt", soc)
    assert not any(kernel.scalar_loops for kernel in kernels)


@pytest.mark.parametrize("soc", [A2, A5])
def test_other_layouts_and_outputs_pass(installed, soc):
    sizes = {"q_len": (3, 1), "kv_len": 3000, "heads": 8, "dtype": "float16"}
    cases = [pk.Indexer(**sizes, page_size=48, ratio=4), pk.Pipeline(**sizes, layout_kv="TND", causal=False)]
    for kind, more in (
        (pk.Indexer, {"return_value": True}),
        (pk.SparseAttention, {"return_softmax_lse": True}),
    ):
        case = kind(**sizes, layout_query="BSND", layout_kv="BSND")
        inputs = {name: value for name, value in case.inputs().items() if "lengths" not in name}
        more |= {"sinks": torch.zeros(8)} if (kind, soc) == (pk.SparseAttention, A5) else {}
        cases.append(pk.Case.from_inputs(case.op, **inputs, **more))
    cases += [pk.SparseAttention(**sizes, block_size=4)] * (soc == A2)
    cases.append(pk.CompressedAttention(**sizes, return_lse=True))
    assert_all_pass(cases, "tiled", soc)


@pytest.mark.parametrize("soc", [A2, A5])
def test_dense_attention_passes_with_no_gather(installed, soc):
    cases = [pk.DenseAttention(kv_len=32768), pk.DenseAttention(q_len=4, kv_len=3000, heads=8)]
    assert not any(kernel.scalar_loops for kernel in assert_all_pass(cases, "tiled", soc))


def test_an_oversize_tile_fails_with_its_bytes(installed):
    check = pk.compile_check(VECTORS, Variant("simd", tile=8192), A2)
    assert not check
    assert check.available_bytes == pk.chip(A2).ub_bytes < check.needed_bytes
    assert f"needs {check.needed_bytes:,} bytes of unified buffer, and 196,608" in check.reason
    assert "guarantee" not in repr(check)
    assert "may accept it" in repr(check)
    assert not pk.compile_check(VECTORS, Variant("simd", tile=2**15), A5).ok
    huge = Variant("tiled", head_tile=128, key_tile=256)
    assert pk.compile_check(pk.SparseAttention(q_len=64, kv_len=8192), huge, A3).needed_bytes > 196608


def test_polars_default_tile_would_fit_twice_on_a_950(installed):
    tile = pk.compile_check(VECTORS, "simd", A5).tiling["tile"]
    assert pk.compile_check(VECTORS, Variant("simd", tile=2 * tile), A5).ok


def test_a_crash_of_the_compiler_is_a_verdict(installed, monkeypatch):
    log = "PLEASE submit a bug report and include the crash backtrace.\n #0 0x00005627c7a91615 (/a/path)"
    monkeypatch.setattr(compiler, "run_logged", lambda *_, **__: (-6, log))
    assert pk.compile_check(VECTORS, Variant("simd", tile=32), A2).reason.startswith(
        "polar_simd: the compiler crashes"
    )


def test_multibuffering_reaches_the_memory_plan(installed):
    single, double = (pk.compile_check(VECTORS, Variant("simd", multibuffer=on), A5) for on in (False, True))
    assert single.kernels[0].ub_bytes != double.kernels[0].ub_bytes


def test_a_pass_is_cached_across_shapes_and_claims_no_guarantee(installed, monkeypatch):
    first = pk.compile_check(VECTORS, "simd", A5)
    assert 0 < first.kernels[0].ub_bytes <= pk.chip(A5).ub_bytes
    assert first.tiling == {"cores": 64, "multibuffer": True, "tile": 2048, "reuse_trig": False}
    assert "evidence, not a guarantee" in repr(first)
    monkeypatch.setattr(compiler, "run_logged", None)
    assert pk.compile_check(pk.Polar(2**20, 2**20), "simd", A5) == first


def test_only_a_size_verdict_says_fits(installed):
    for name, fits in (("simd", True), ("simt", False)):
        check = pk.compile_check(VECTORS, name, A5)
        assert (check.ok, check.size_checked) == (True, fits)
        for text in (repr(check), review.compiled([VECTORS], [Variant(name)], A5)):
            assert ("fits" in text, "no size verdict" in text) == (fits, not fits)


def test_a_variant_that_launches_no_triton_kernel_is_an_error():
    pk.register(pk.Polar, "tiled", lambda abs, angle: torch.polar(abs, angle))
    for case, name in ((VECTORS, "tiled"), (pk.Polar(0, 0), "simd")):
        with pytest.raises(pk.ContractError, match="Triton kernel"):
            pk.compile_check(case, name, A5)
        assert "was not compiled" in review.compiled([case], [Variant(name)], A5)


def test_a_read_only_toolchain_still_gives_verdicts(cache, tmp_path, monkeypatch):
    (tmp_path / "wheels").symlink_to(cache / "wheels")
    # A file stands in for a read-only folder, since root ignores permissions.
    (tmp_path / "verdicts").touch()
    monkeypatch.setattr(toolchain, "folder", lambda: tmp_path)
    assert pk.compile_check(VECTORS, "simd", A2).ok


def test_a_timeout_or_a_killed_compiler_leaves_no_verdict(installed, monkeypatch):
    variant = Variant("simd", tile=64)
    with pytest.raises(pk.ToolchainError, match="timeout"):
        pk.compile_check(VECTORS, variant, A2, timeout_s=0)
    with monkeypatch.context() as patch, pytest.raises(pk.ToolchainError, match="-9"):
        patch.setattr(compiler, "run_logged", lambda *_, **__: (-9, ""))
        pk.compile_check(VECTORS, variant, A2)
    assert pk.compile_check(VECTORS, variant, A2).ok


@pytest.mark.parametrize(
    ("case", "variant", "soc", "reason"),
    [
        (VECTORS, "simt", A3, "no SIMT unit"),
        (VECTORS, Variant("simd", warps=8), A5, "for CUDA"),
        (VECTORS, Variant("simd", tile=3000), A5, "2048, 4096"),
        (pk.Indexer(kv_len=64, quant="fp8"), "tiled", A2, "float8_e4m3fn"),
        (pk.SparseAttention(kv_len=64, quant="hifloat8"), "tiled", A5, "hifloat8"),
    ],
)
def test_what_a_chip_would_refuse_fails_before_compiling(case, variant, soc, reason):
    check = pk.compile_check(case, variant, soc)
    assert not check.ok
    assert reason in check.reason


@pytest.mark.parametrize(
    ("arguments", "argument"),
    [
        (("polar", "simd", A2), "case"),
        ((VECTORS, "vendor", A2), "variant"),
        ((VECTORS, Variant("simd", tiles=64), A2), "tiles"),
        ((VECTORS, "simd", "A2"), "soc"),
    ],
)
def test_a_mistaken_argument_is_named(arguments, argument):
    with pytest.raises(pk.ContractError) as raised:
        pk.compile_check(*arguments)
    assert raised.value.argument == argument


def test_a_missing_or_failed_install_says_what_to_do(tmp_path, monkeypatch):
    def failing_pip(command, **options):
        (command[command.index("--target") + 1] / "half a wheel").touch()
        return subprocess.CompletedProcess(command, 1, "", "ERROR: No matching distribution")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(subprocess, "run", failing_pip)
    with pytest.raises(pk.ToolchainError, match="No matching distribution"):
        toolchain.install()
    assert list(toolchain.folder().iterdir()) == []
    with pytest.raises(pk.ToolchainError, match="perfkit toolchain install"):
        pk.compile_check(VECTORS, "simd", A2)


@pytest.mark.parametrize(("crashes", "passes"), [(2, True), (3, False)])
def test_a_crash_is_a_verdict_only_if_it_repeats(installed, monkeypatch, crashes, passes):
    # The compiler printed this once, for a kernel that it accepted before and after.
    failures = [(-6, 'Assertion `abstractType && "Malformed type storage object."\' failed.')] * crashes
    run = compiler.run_logged
    monkeypatch.setattr(
        compiler, "run_logged", lambda *args, **options: failures.pop() if failures else run(*args, **options)
    )
    # A tile that no other test uses, so that no verdict is cached.
    check = pk.compile_check(VECTORS, pk.Variant("simd", tile=2 ** (3 + crashes)), A3)
    assert (check.ok, failures) == (passes, [])


@pytest.mark.parametrize(("quant", "row_parts"), [(None, (1024, 128)), ("int8", (512, 128, 32))])
def test_a_step_of_attention_has_the_counts_of_its_ir(installed, quant, row_parts):
    case = pk.SparseAttention(q_len=64, kv_len=8192, quant=quant)
    pack, tiles = pk.compile_check(case, Variant("tiled", kv_splits=1), A2).kernels
    (packing,) = (step for step in pack.loops if "PACK_TILE" in step.loop)
    loads = {copy.bytes: copy.repeats for copy in packing.transfers if copy.source == "GM"}
    # The step also loads its positions, at 4 bytes for each key.
    loads[4 * 32] -= 1
    assert (loads, packing.scalar_loads) == (dict.fromkeys(row_parts, 32), 32)
    assert sum(copy.repeats for copy in packing.transfers if copy.destination == "GM") == 3
    cube, vector = (step for step in tiles.loops if "split_keys" in step.loop)
    assert ("GM", "L1", 128 * 1024, 1) in cube.transfers
    for step in (cube, vector):
        assert (step.scalar_loads, step.scalar_stores, step.scalar_ub_accesses, step.handshakes) == (
            0,
            0,
            0,
            3,
        )
    assert (cube.core, pack.both_vector_cores, tiles.both_vector_cores) == ("cube", None, True)
    assert all(step.is_complete for step in (*pack.loops, *tiles.loops))


def test_the_950_splits_a_tile_over_two_vector_cores_as_a_real_launch_does(installed):
    check = pk.compile_check(pk.Indexer(q_len=64, kv_len=8192), "tiled", A5)
    assert (check.ok, check.tiling["key_tile"], check.kernels[0].both_vector_cores) == (True, 128, True)
    # The compiler overlaps two steps of this loop, and the counts are still of one.
    steps = check.loops.query("kernel == 'indexer_scores' and depth == 3")
    assert list(steps["transfers"]) == ["1 × 32,768 B GM→L1, 1 × 65,536 B L0C→UB", "1 × 512 B UB→GM"]


def test_perfkits_kernels_are_checked_without_triton(installed, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("triton") or name.endswith("triton_kernel")]:
        monkeypatch.setitem(sys.modules, name, None)
    assert pk.compile_check(VECTORS, "simd", A5).ok
