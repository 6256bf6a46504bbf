"""Packages that are built from a checkout, and which build the runtime then takes."""

import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import perfkit as pk
from perfkit.ascend.tools import upstream
from perfkit.ascend.tools.package_builder import build_target
from perfkit.builds.builds import Builds
from perfkit.core.registry import find_kernel
from perfkit.measure import which_build
from perfkit.measure.which_build import UNKNOWN, judged
from perfkit.workers.outcome import Outcome
from tests.doubles.operator_tree import make_checkout

CASE_TYPES = {"polar": pk.Polar, "indexer": pk.Indexer, "attention": pk.SparseAttention}
SIMT_HEADER = "math/polar/op_kernel/arch35/polar_simt.h"


@pytest.fixture
def checkout(tmp_path):
    return make_checkout(tmp_path / "ops math")


def built(variant, case_type=pk.Polar):
    return Builds("test", isolate=False, progress=False).of(case_type, [variant], "npu")[0].build_result


def values_in(result):
    assert not result.failure
    [kernel] = result.folder.rglob("kernel.o")
    return kernel.read_text().strip()


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("operator", "options", "tiling", "values"),
    [
        ("polar", {"soc": "950"}, {}, "simt 1024"),
        ("polar", {"build": "simt"}, {"threads": 256}, "simt 256"),
        ("polar", {"build": "simd"}, {}, "simd 0 0 0"),
        ("polar", {"build": "simd"}, {"prefer_multi_core": True, "extra_buffers": 4}, "simd 0 4 1"),
        ("polar", {"soc": "950", "revision": "HEAD~"}, {"extra_bytes": 4096}, "simd 4096 0 0"),
        ("polar", {"soc": "Ascend910B4"}, {"tile": 512, "min_per_core": 4096}, "512 4096"),
        ("lightning_indexer", {"soc": "950"}, {}, "4 1"),
        ("lightning_indexer", {"soc": "950"}, {"query_tile": 2}, "2 0"),
        ("quant_lightning_indexer", {"soc": "950"}, {"small_tile_tokens": 256}, "2"),
        ("sparse_flash_attention", {"soc": "A2"}, {"key_tile": 128}, "32 128"),
        ("kv_quant_sparse_flash_attention", {"soc": "A3"}, {"key_tile": 256}, "32 256"),
    ],
)
def test_each_knob_reaches_the_package_and_nothing_else_changes(
    checkout, tmp_path, monkeypatch, operator, options, tiling, values
):
    for name in ("ASCEND_OPP_PATH", "ASCEND_CUSTOM_OPP_PATH"):
        monkeypatch.setenv(name, str(tmp_path / "cann"))
    before = contents(tmp_path)
    variant = pk.register_upstream(operator, checkout, **options).with_tiling(**tiling)
    result = built(variant, CASE_TYPES[operator.split("_")[-1]])
    assert values_in(result) == values
    [package] = (result.folder / "vendors").iterdir()
    assert result.env == (("ASCEND_CUSTOM_OPP_PATH", str(package)),)
    assert [path.name for path in result.folder.iterdir()] == ["vendors"]
    assert contents(tmp_path) == before


def test_an_edit_of_the_checkout_rebuilds_but_its_build_folders_do_not_count(checkout):
    simt, simd = (pk.register_upstream("polar", checkout, build=build) for build in ("simt", "simd"))
    first = built(simt), built(simd)
    subprocess.run(["bash", "build.sh", "--soc=ascend950", "--ops=polar"], cwd=checkout, check=True)
    assert built(simt) == first[0]
    header = checkout / SIMT_HEADER
    header.write_bytes(header.read_bytes().replace(b"= 1024;\r", b"= 96;\r"))
    assert (values_in(built(simt)), built(simd)) == ("simt 96", first[1])


@pytest.mark.parametrize(
    ("file", "old", "new", "reason"),
    [
        (SIMT_HEADER, b"int32_t POLAR_THREAD_DIM", b"int32_t THREAD_NUM", "polar_simt.h, and found 0"),
        (SIMT_HEADER, b"constexpr bool", b"int POLAR_THREAD_DIM = 1;\nconstexpr bool", "and found 2"),
        ("build.sh", b"test -d third_party", b"test -d nowhere", "bash exited with status 1"),
        ("build.sh", b"cat - install.sh > $out", b"cat - install.sh > math", "one .run file, and it wrote 0"),
        ("install.sh", b"--install-path=*", b"--prefix=*", "one package, and it wrote 0"),
        ("install.sh", b"kernel.o", b"kernel.json", "has no kernel"),
        ("install.sh", b"libcust_opmaster", b"libother", "has no tiling library"),
    ],
)
def test_a_tree_that_differs_fails_and_installs_nothing(
    checkout, tmp_path, monkeypatch, file, old, new, reason
):
    monkeypatch.setenv("ASCEND_OPP_PATH", str(tmp_path / "cann"))
    (checkout / file).write_bytes((checkout / file).read_bytes().replace(old, new))
    result = built(pk.register_upstream("polar", checkout, build="simt").with_tiling(threads=512))
    assert reason in result.failure
    assert not (tmp_path / "cann").exists()


def test_links_are_copied_as_files_and_broken_ones_are_left_out(checkout, tmp_path):
    downloads = (checkout / "third_party/opbase").rename(tmp_path / "opbase")
    (checkout / "third_party/opbase").symlink_to(downloads)
    (checkout / "compile_commands.json").symlink_to("build/nothing")
    (checkout / SIMT_HEADER).rename(checkout / "math/real.txt")
    (checkout / SIMT_HEADER).symlink_to("../../../real.txt")
    before = contents(tmp_path)
    variant = pk.register_upstream("polar", checkout, build="simt").with_tiling(threads=128)
    assert values_in(built(variant)) == "simt 128"
    assert contents(tmp_path) == before


def test_each_dtype_has_its_own_log_and_sizes_share_one(monkeypatch):
    monkeypatch.setattr(which_build, "_log_of_one_call", lambda session, job: repr(job[0]))
    session = SimpleNamespace(kind="npu", runtime_logs={})
    variant = pk.Variant("mine", env={"ASCEND_CUSTOM_OPP_PATH": "/v/a"})
    cases = pk.grid(pk.Pipeline, quant=[None, "int8", "fp8"], kv_len=[4096, 8192])
    logs = [which_build.runtime_log(session, (case, variant)) for case in cases]
    assert len(set(logs)) == 3
    assert all((f"'{case.quant}'" in log) == bool(case.quant) for case, log in zip(cases, logs, strict=True))


def test_a_users_own_edit(checkout):
    def edits(tiling):
        return [pk.Edit("math/**/*.cpp", '"simt %d"', f'"{tiling["word"]} %d"')]

    builder = pk.PackageBuilder(checkout, "polar", "950", edits, options=["-j2"])
    variant = pk.register(pk.Polar, "mine", lambda abs, angle, word="a": None, builder=builder)
    assert values_in(built(variant.with_tiling(word=r"$1\\1"))) == r"$1\1 1024"


@pytest.mark.parametrize(
    ("operator", "soc", "tiling", "reason"),
    [
        ("polar", "950", {"cores": 8}, "use Variant('vendor', cores="),
        ("polar", "950", {"merge_axes": True}, "new kernel code"),
        ("polar", "950", {"threads": 96}, "expected 128, 256"),
        ("polar", "950", {"thread": 256}, "its fields are threads"),
        ("lightning_indexer", "950", {"key_tile": 256}, "128 KiB of UB"),
        ("lightning_indexer", "950", {"query_tile": 8}, "expected 2, got 8"),
        ("sparse_flash_attention", "A2", {"key_tile": 1024}, "expected 128, 256 or 512"),
        ("sparse_flash_attention", "950", {"key_tile": 256}, "ignores the host's value"),
    ],
)
def test_other_knobs_are_refused_with_the_reason(checkout, operator, soc, tiling, reason):
    variant = pk.register_upstream(operator, checkout, soc=soc).with_tiling(**tiling)
    kernel = find_kernel(CASE_TYPES[operator.split("_")[-1]], variant.name, "npu", operator)
    with pytest.raises(pk.ContractError, match=re.escape(reason)):
        kernel.checked_tiling(variant, operator)


@pytest.mark.parametrize(
    ("changes", "argument"),
    [
        ({"operator": "Polar"}, "operator"),
        ({"checkout": "."}, "checkout"),
        ({"build": "fast"}, "build"),
        ({"build": "simd", "soc": "A2"}, "build"),
        ({"build": "simd", "revision": "HEAD"}, "checkout"),
        ({"revision": "--all"}, "revision"),
        ({"soc": None}, "soc"),
        ({"soc": "A2/A3"}, "soc"),
        ({"third_party": "nowhere"}, "third_party"),
        ({"options": "-j8"}, "options"),
    ],
)
def test_bad_arguments_are_refused_before_any_build(checkout, changes, argument):
    with pytest.raises(pk.ContractError) as caught:
        pk.register_upstream(**{"operator": "polar", "checkout": checkout, "soc": "950"} | changes)
    assert caught.value.argument == argument


def test_every_chip_has_its_build_target():
    targets = {"910B": "ascend910b", "910C": "ascend910_93", "950PR": "ascend950", "950DT": "ascend950"}
    assert all(build_target(chip.name, "test") == targets[chip.product] for chip in pk.known_chips())


@pytest.mark.parametrize(
    ("quant", "soc", "reason"),
    [
        (None, "Ascend950PR_9589", "lacks its build"),
        ("fp8", "Ascend950PR_9589", "this is quant_lightning_indexer"),
        (None, "Ascend910B4", "on Ascend910B4"),
    ],
)
def test_a_package_serves_only_its_operator_and_chip(checkout, monkeypatch, quant, soc, reason):
    monkeypatch.setattr(upstream, "soc_holding", lambda tensor: soc)
    variant = pk.register_upstream("lightning_indexer", checkout, soc="950")
    case = pk.Indexer(kv_len=64, quant=quant)
    with pytest.raises(pk.ContractError, match=reason):
        find_kernel(case, variant.name, "npu", case.op).launch(variant, case.op, case.outline())


def test_rows_name_the_kernel_that_ran_and_a_package_without_it_is_refused(board, checkout):
    def sweep(other_package):
        simd = pk.register_upstream("polar", checkout, build="simd").with_tiling(prefer_multi_core=True)
        named = pk.Variant("vendor", build="simd", env={"ASCEND_CUSTOM_OPP_PATH": other_package})
        cases = [pk.Polar((64,), (64,)), pk.Polar((128,), (128,))]
        return pk.sweep(cases, [simd, named], "npu", timer="event", effort=pk.Effort(max_rounds=3))

    rows = board.run(sweep, board.package("other", kernel="add"))
    assert rows["status"].tolist() == ["ok", "skipped"] * 2
    assert Path(rows["kernel_file"][2]).read_text() == "simd 0 0 1\n"
    assert re.fullmatch("[0-9a-f]{12}", rows["build_revision"][0])
    assert rows["tiling"][0] == {"prefer_multi_core": True, "extra_bytes": None, "extra_buffers": None}
    assert "the runtime took /usr/local/Ascend/cann/opp/built-in" in rows["reason"][1]


KERNEL = "[INFO] Available bin for op {} is {}/k.o.\n"
FRONT_END = "[PTA]:aclnnPolarGetWorkspaceSize is found in {}/op_api/lib/libcust_opapi.so.\n"


@pytest.mark.parametrize(
    ("log", "types", "is_ok", "file"),
    [
        (KERNEL.format("Polar", "/v/a") + KERNEL.format("Cast", "/cann"), ["Polar"], True, "/v/a/k.o"),
        ("Op[Polar] key 1, bin path is [/v/a/k.o]", ["Polar"], True, "/v/a/k.o"),
        (KERNEL.format("Polar", "/v/ab") + FRONT_END.format("/v/a"), ["Polar"], False, "/v/ab/k.o"),
        (KERNEL.format("Polar", "/cann") + KERNEL.format("Cast", "/v/a"), ["Polar"], False, "/cann/k.o"),
        (FRONT_END.format("/cann"), ["Polar"], False, ""),
        (FRONT_END.format("/v/a"), ["Polar"], True, ""),
        ("another wording", ["Polar"], True, ""),
        (KERNEL.format("Mine", "/v/a") + KERNEL.format("Cast", "/cann"), [], True, "/v/a/k.o"),
        (KERNEL.format("Cast", "/cann"), [], True, ""),
    ],
)
def test_what_a_log_proves(log, types, is_ok, file):
    outcome = judged(Outcome(), log, types, ["/v/a"])
    assert (outcome.is_ok, outcome.kernel_file) == (is_ok, file)
    assert (outcome.reason == UNKNOWN) == (is_ok and not file)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.binary().filter(lambda content: b"/" not in content), st.integers(0, 2))
def test_an_edit_changes_one_match_and_no_other_byte(tmp_path, around, count):
    file, comments = tmp_path / "a.h", b'\n// TILE=1\n/* TILE=1 */ "//" '
    file.write_bytes(before := comments + b"TILE=1" * count + around)
    edit = pk.Edit("*.h", "TILE=1", "TILE=2")
    if count == 1:
        edit.apply(tmp_path)
        assert file.read_bytes() == comments + b"TILE=2" + around
    else:
        with pytest.raises(pk.ContractError, match=f"found {count}"):
            edit.apply(tmp_path)
        assert file.read_bytes() == before
