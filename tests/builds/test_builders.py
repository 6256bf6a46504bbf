"""Kernels that are built for each tiling, with the system's compiler."""

import ctypes
import os
import signal
import subprocess
import sys
import sysconfig
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import perfkit as pk
from perfkit import cli
from perfkit.builds.sources import named_sources, source_digests
from tests.brief import CASE, CASES, has_ended, sweep, wait_until

KERNEL = """
#include <math.h>
#include "sign.h"
#if TILE == 13
#error "13 does not divide a row"
#endif
void polar(const float *abs, const float *angle, float *out, long rows, long columns) {
    for (long start = 0; start < columns; start += TILE) {
        long end = start + TILE < columns ? start + TILE : columns;
        float cosines[TILE], sines[TILE];
        for (long j = start; j < end; j++) {
            cosines[j - start] = cosf(angle[j]);
            sines[j - start] = SIGN * sinf(angle[j]);
        }
        for (long i = 0; i < rows; i++)
            for (long j = start; j < end; j++) {
                out[2 * (i * columns + j)] = abs[i * columns + j] * cosines[j - start];
                out[2 * (i * columns + j) + 1] = abs[i * columns + j] * sines[j - start];
            }
    }
}
"""


@dataclass
class Tile:
    tile: int = pk.knob((1, 13, 64, 1024), default=1)


@cache
def library_in(folder):
    return ctypes.CDLL(str(folder / "kernel.so"))


def c_polar(abs, angle, built):
    out = torch.empty(abs.shape, dtype=torch.complex64)
    pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (abs, angle, out)]
    library_in(built).polar(*pointers, *map(ctypes.c_long, abs.shape))
    return out


def eager(abs, angle):
    return torch.polar(abs, angle)


def touch(tiling, folder):
    (folder / "built").touch()


class Project:
    """A C kernel in a folder, and the list of tilings that its builder was called for."""

    def __init__(self, folder):
        self.source, self.header, self._log = folder / "polar.c", folder / "sign.h", folder / "built.txt"
        self.source.write_text(KERNEL)
        self.header.write_text("#define SIGN 1\n")
        self._log.touch()

    def register(self, flag="-O2", **options):
        source, log = self.source, self._log

        def builder(tiling, folder):
            with log.open("a") as file:
                print(tiling.tile, file=file)
            command = ["cc", flag, "-shared", "-fPIC", f"-DTILE={tiling.tile}", source, "-lm"]
            subprocess.run([*command, "-o", folder / "kernel.so"], check=True, capture_output=True)

        return pk.register(pk.Polar, "c", c_polar, Tile, builder=builder, **{"sources": [source]} | options)

    def built(self):
        tiles = sorted(map(int, self._log.read_text().split()))
        self._log.write_text("")
        return tiles


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def tiles(*values, name="c"):
    return pk.grid(pk.Variant, name=name, tile=list(values))


def test_a_c_kernel_is_tuned_and_each_tiling_is_built_once(project):
    case = pk.Polar((512, 1024), (1024,))
    tuning = pk.tune(case, project.register(), "cpu", budget_s=5, cache="warm", progress=False)
    assert project.built() == [1, 13, 64, 1024]
    by_tile = tuning.tilings.set_index("variant")["status"].to_dict()
    assert by_tile == {"c": "ok", "c(tile=13)": "failed", "c(tile=64)": "ok", "c(tile=1024)": "ok"}
    rows = pk.copy_floor(sweep(CASE, [tuning.best, "reference"]))
    assert rows["floor_us"].notna().all()
    assert Path(rows["build_folder"][0], "kernel.so").exists()
    inputs = CASE.inputs()
    torch.testing.assert_close(pk.ops.polar(**inputs, variant=tuning.best), torch.polar(**inputs))
    assert project.built() == []


def test_a_failed_build_is_a_row_with_the_end_of_its_log(project, build_folder):
    project.register()
    rows = sweep(CASES[:2], [*tiles(13, 64, 7), "c", pk.Variant("c", tile=1)])
    assert rows["reason_code"].tolist() == ["build_failed", "", "invalid", "", ""] * 2
    assert "cc exited with status 1" in rows["reason"][0]
    assert "13 does not divide a row" in rows["reason"][0]
    assert (rows["status"][0], rows["tiling"][0]) == ("failed", {"tile": 13})
    assert project.built() == [1, 13, 64]
    assert sum(path.is_dir() for path in build_folder.iterdir()) == 2
    with pytest.raises(pk.ContractError, match="13 does not divide"):
        pk.ops.polar(**CASE.inputs(), variant=pk.Variant("c", tile=13))


@pytest.mark.parametrize("sources", ["the file", "the folder", "none"])
def test_an_edit_rebuilds_and_no_stored_row_is_reused(project, tmp_path, sources):
    project._log = tmp_path / ".built"
    listed = {"the file": project.source, "the folder": [tmp_path], "none": ()}[sources]
    project.register(sources=listed)
    options = {"store": tmp_path / "run.jsonl", "reuse": True}
    first = sweep(CASE, "c", **options)
    assert sweep(CASE, "c", **options)["run"][0] == first["run"][0]
    assert (first["status"][0], project.built()) == ("ok", [1])
    project.header.write_text("#define SIGN -1\n")
    assert (sweep(CASE, "c", **options)["status"][0], project.built()) == ("wrong", [1])


def test_another_builder_or_a_lost_file_rebuilds_and_another_function_does_not(project):
    folder = Path(sweep(CASE, project.register())["build_folder"][0])
    (folder / "kernel.so").unlink()
    assert sweep(CASE, project.register())["status"][0] == "ok"
    assert project.built() == [1, 1]
    sweep(CASE, project.register("-O1"))
    assert project.built() == [1]
    sweep(CASE, project.register("-O1", flops=lambda case: 1))
    assert project.built() == []


def test_a_build_of_sources_that_changed_meanwhile_is_not_kept(project, build_folder):
    header = project.header

    def builder(tiling, folder):
        touch(tiling, folder)
        header.write_text(header.read_text() + "\n")

    pk.register(pk.Polar, "c", eager, builder=builder, sources=project.source)
    with pytest.raises(pk.ContractError, match=r"sign\.h changed while"):
        sweep(CASE, "c")
    assert not list(build_folder.glob("*.json"))


def test_builds_run_together_and_never_beside_a_call(tmp_path):
    def builder(tiling, folder):
        (tmp_path / f"{tiling['tile']}.building").touch()
        (tmp_path / f"{tiling['tile']}.started").touch()
        # The default is built alone. Each other build ends only when it has seen another one start.
        wait_until(lambda: tiling["tile"] == 1 or len(list(tmp_path.glob("*.started"))) > 2, 30)
        touch(tiling, folder)
        (tmp_path / f"{tiling['tile']}.building").unlink()

    def kernel(abs, angle, tile=1):
        assert not list(tmp_path.glob("*.building"))
        return torch.polar(abs, angle)

    pk.register(pk.Polar, "c", kernel, builder=builder)
    space = {"tile": range(1, 100)}
    tuning = pk.tune(CASE, "c", "cpu", space=space, budget_s=60, cache="warm", max_builds=12, build_workers=2)
    assert tuning.tilings["status"].tolist() == ["ok"] * 12
    assert len(list(tmp_path.glob("*.started"))) == 12


def test_building_counts_against_no_other_limit(monkeypatch):
    """A build moves the caller's clock on by a day."""
    from perfkit.builds.builds import Builds

    days, clock, build = [], time.perf_counter, Builds._build
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + 86400 * len(days))
    monkeypatch.setattr(Builds, "_build", lambda *arguments: days.append(build(*arguments)))
    pk.register(pk.Polar, "c", lambda abs, angle, tile=1: torch.polar(abs, angle), builder=touch)
    tuning = pk.tune(CASE, "c", "cpu", space={"tile": range(1, 12)}, budget_s=600, cache="warm")
    assert len(days) == len(tuning.tilings) == 11


def sleeper(pid_file):
    def builder(tiling, folder):
        touch(tiling, folder)
        subprocess.run(["sh", "-c", f"echo linking; echo $$ > {pid_file}; exec sleep 600"])

    return builder


def test_a_build_past_its_limit_is_stopped_with_its_compiler(tmp_path, build_folder):
    pk.register(pk.Polar, "c", eager, builder=sleeper(tmp_path / "pid"))
    rows = sweep(CASE, ["c", "reference"], build_timeout_s=3)
    assert rows["reason_code"].tolist() == ["build_failed", ""]
    assert "stopped after 3 s; build_timeout_s" in rows["reason"][0]
    assert rows["reason"][0].endswith("linking")
    wait_until(lambda: has_ended(int((tmp_path / "pid").read_text())))
    assert {path.suffix for path in build_folder.iterdir()} == {".lock", ".log"}


SCRIPT = """
import pathlib, subprocess, torch
import perfkit as pk

def builder(tiling, folder):
    assert not list(folder.iterdir())
    (folder / "half").touch()
    subprocess.run(["sh", "-c", "test -e pid || { echo $$ > pid.new; mv pid.new pid; exec sleep 600; }"])
    (folder / "whole").touch()

def kernel(abs, angle, built, tile=1):
    assert (built / "whole").exists()
    return torch.polar(abs, angle)

pk.register(pk.Polar, "c", kernel, builder=builder)
"""


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_build_is_made_again(tmp_path, monkeypatch, request, build_folder, signal_number):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("built_kernels.py").write_text(SCRIPT)
    command = [
        "sweep",
        "Polar(abs=(4, 8), angle=(8,))",
        "-v",
        "c",
        "--device",
        "cpu",
        "--kernels",
        "built_kernels.py",
    ]
    command += ["--budget-s", "0.1", "--build-timeout-s", "300", "--build-workers", "1"]
    root = str(Path(pk.__file__).parents[1])
    program = subprocess.Popen(
        [sys.executable, "-m", "perfkit", *command],
        env=os.environ | {"PYTHONPATH": root},
        # A shell starts a job in the background with this signal ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    request.addfinalizer(program.kill)
    wait_until(lambda: Path("pid").exists() or program.poll() is not None)
    program.send_signal(signal_number)
    program.wait(60)
    wait_until(lambda: has_ended(int(Path("pid").read_text())))
    assert not list(build_folder.glob("*.json"))
    shown = CliRunner().invoke(cli.app, command)
    del sys.modules["built_kernels"]
    assert shown.exit_code == 0, shown.output
    assert len(list(build_folder.glob("*.lock"))) == 1


def test_the_variables_that_a_builder_returns_are_set_for_its_run():
    def kernel(abs, angle, tile=1):
        assert os.environ["TILE"] == str(tile)
        return torch.polar(abs, angle)

    def builder(tiling, folder):
        return {"TILE": str(tiling["tile"])}

    pk.register(pk.Polar, "c", kernel, builder=builder)
    rows = sweep(CASE, tiles(2, 3))
    assert rows[["variant", "status"]].values.tolist() == [["c(tile=2)", "ok"], ["c(tile=3)", "ok"]]
    with pytest.raises(pk.ContractError, match="process of its own"):
        pk.ops.polar(**CASE.inputs(), variant="c")
    with pytest.raises(pk.ContractError, match="isolate"):
        sweep(CASE, "c", isolate=False)


LOADED_ONCE = {
    "a second library": """
        echo 'int inner() { return TILE; }' | cc -xc -shared -fPIC -DTILE=$1 - -o libinner.so
        echo 'int inner(); int tile() { return inner(); }' |
            cc -xc -shared -fPIC - -L. -linner -Wl,-rpath,'$ORIGIN' -o kernel.so""",
    "a global function": """
        echo 'int inner() { return TILE; } int tile() { return inner(); }' |
            cc -xc -shared -fPIC -DTILE=$1 - -o kernel.so""",
    "an inline variable": """
        echo 'inline int size = TILE; extern "C" int tile() { return size; }' |
            g++ -xc++ -std=c++17 -shared -fPIC -DTILE=$1 - -o kernel.so""",
    "an extension module": f"""
        printf '%s\\n' '#include <Python.h>' \
            'static PyModuleDef d = {{PyModuleDef_HEAD_INIT, "built_tile", 0, -1}};' \
            'PyMODINIT_FUNC PyInit_built_tile() {{ PyObject *m = PyModule_Create(&d);' \
            'PyModule_AddIntConstant(m, "TILE", TILE); return m; }}' |
            cc -xc -shared -fPIC -DTILE=$1 -I{sysconfig.get_path("include")} - -o built_tile.so""",
    "a Python module": "echo TILE = $1 > built_tile.py",
}


@pytest.mark.parametrize("kind", LOADED_ONCE)
def test_each_tiling_runs_its_own_build(kind):
    """A process loads each of these once for its name, so the first build could run for the second."""
    script, mode = LOADED_ONCE[kind], ctypes.RTLD_GLOBAL if "global" in kind else ctypes.RTLD_LOCAL

    def builder(tiling, folder):
        subprocess.run(["bash", "-ec", script, "build", str(tiling["tile"])], cwd=folder, check=True)

    def kernel(abs, angle, built, tile=1):
        if (built / "kernel.so").exists():
            assert ctypes.CDLL(built / "kernel.so", mode).tile() == tile
        else:
            sys.path.insert(0, str(built))
            built_tile = __import__("built_tile").TILE
            assert built_tile == tile
        return torch.polar(abs, angle)

    pk.register(pk.Polar, "c", kernel, builder=builder)
    assert sweep(CASE, tiles(2, 3))["reason"].tolist() == ["", ""]


@pytest.mark.parametrize(
    ("builder", "reason"),
    [
        (lambda tiling, folder: None, "wrote nothing"),
        (lambda tiling, folder: "A=b", "a dict of environment variables"),
        (lambda tiling, folder: {"A": 1}, "with int"),
        (lambda tiling, folder: {"ASCEND_CUSTOM_OPP_PATH": folder}, "the built-in operator would run"),
        (lambda tiling, folder: os.abort(), "SIGABRT"),
        (lambda tiling: None, "TypeError"),
    ],
)
def test_a_builders_mistake_costs_one_row(builder, reason):
    pk.register(pk.Polar, "c", eager, builder=builder)
    rows = sweep(CASE, ["c", "reference"])
    assert rows["reason_code"].tolist() == ["build_failed", ""]
    assert reason in rows["reason"][0]


def test_tilings_whose_builds_are_the_same_say_so():
    def builder(tiling, folder):
        (folder / "built").write_text(str(min(tiling["tile"], tiling["limits"][1])))

    pk.register(pk.Polar, "c", lambda abs, angle, tile=1, limits=(1, 2): eager(abs, angle), builder=builder)
    reasons = sweep(CASE, ["c", *tiles(1, 2, 3)], isolate=False)["reason"].tolist()
    assert reasons == ["", "", "", "its build has the same files as that of c(tile=2)"]


def test_the_c_files_that_a_builder_names_are_found(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("src").mkdir()
    for name in ("a.c", "src/b.c", "src/other.c", "src/log.txt"):
        Path(name).touch()
    texts = ["cc -O2 a.c -o ", str(tmp_path / "src"), "b.c", "log.txt", "\0.c", "x" * 999 + ".c"]
    assert named_sources(texts) == [tmp_path / "a.c", tmp_path / "src/b.c"]


def test_a_sweep_of_all_variants_builds_in_this_process_if_asked(project):
    project.register()
    rows = sweep(CASE, isolate=False).set_index("variant")
    assert (rows["status"]["c"], project.built()) == ("ok", [1])


@dataclass
class ByShape(Tile):
    def resolved(self, arguments):
        return self


@pytest.mark.parametrize(
    ("options", "argument"),
    [
        ({"builder": "make"}, "builder"),
        ({"sources": [__file__]}, "builder"),
        ({"builder": touch, "sources": ["no_such.c"]}, "sources"),
        ({"builder": touch, "sources": [3]}, "sources"),
        ({"builder": touch, "tiling": ByShape}, "tiling"),
    ],
)
def test_bad_arguments_are_refused_when_registering(options, argument):
    with pytest.raises(pk.ContractError) as caught:
        pk.register(pk.Polar, "c", eager, **options)
    assert caught.value.argument == argument


@pytest.mark.parametrize("argument", ["build_timeout_s", "build_workers", "max_builds"])
def test_bad_limits_are_refused(argument):
    with pytest.raises(pk.ContractError, match=argument):
        pk.tune(CASE, "simd", "cpu", **{argument: 0})


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sets(st.integers(0, 5)), min_size=6, max_size=6))
def test_the_sources_are_the_headers_that_can_be_reached(tmp_path, includes):
    for number, others in enumerate(includes):
        (tmp_path / f"{number}.h").write_text("".join(f'# include "./{other}.h"\n' for other in others))
    reached = {0}
    for _ in includes:
        reached = reached.union(*(includes[number] for number in reached))
    assert {int(Path(file).stem) for file in source_digests([tmp_path / "0.h"])} == reached
