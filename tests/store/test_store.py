import dataclasses
import json
import math
import os
import resource
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timezone
from pathlib import Path

import pandas as pd
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import perfkit as pk
from perfkit.devices.cpu import Cpu
from perfkit.plain import plain
from perfkit.store.file import VERSION, Record, Store
from perfkit.workers import dependencies
from tests import brief
from tests.brief import CASE, CASES

FIXTURES = Path(__file__).parents[1] / "stored"


@pytest.fixture
def store(tmp_path):
    return tmp_path / "new folder" / "run.jsonl"


@pytest.fixture
def sweep(store):
    def stored(cases=CASE, variants=("vendor", "reference"), **options):
        return brief.sweep(cases, variants, **{"store": store, "isolate": False} | options)

    return stored


def test_load_and_a_second_call_give_the_same_table(sweep, store):
    cases = [
        *pk.grid(pk.Indexer, quant=[None, "int8"], batch=2, kv_len=[(20, 9), 30], name='a "b"\n\u2028µ'),
        pk.Case.from_inputs("polar", **CASE.inputs()),
    ]
    options = {"interleave": "quant", "counters": "pipe", "effort": pk.Effort(max_rounds=2)}
    variants = ["reference", "tiled", pk.Variant("tiled", key_tile=0)]
    first = sweep(cases, variants, **options)
    assert set(first["status"]) == {"ok", "rejected", "skipped"}
    written = store.read_bytes()
    for table in (pk.load(store), sweep(cases, variants, **options)):
        pd.testing.assert_frame_equal(table, first, check_exact=True)
        assert table.map(repr).equals(first.map(repr))
    assert store.read_bytes() == written


@pytest.mark.parametrize(
    "change",
    [
        {"cache": "cold"},
        {"seed": 1},
        {"soc": "950"},
        {"counters": "pipe"},
        {"effort": pk.Effort(max_rounds=9)},
        {"cases": dataclasses.replace(CASE, preallocate=True)},
        {"variants": [pk.Variant("simd", tile=16, label="mine")]},
        {"variants": [pk.Variant("simt", label="mine")]},
    ],
)
def test_other_settings_are_measured_again(sweep, change):
    options = {"variants": [pk.Variant("simd", tile=8, label="mine")]}
    assert sweep(**options)["run"][0] != sweep(**options | change)["run"][0]


def test_another_chip_version_or_perfkit_is_measured_again(sweep, monkeypatch):
    runs = {sweep()["run"][0]}
    monkeypatch.setattr(Cpu, "software", lambda _: {"torch_version": "9"})
    runs.add(sweep()["run"][0])
    monkeypatch.setitem(vars(sys.modules["perfkit.devices"].find_device("cpu")), "chip", "another")
    runs.add(sweep()["run"][0])
    monkeypatch.setattr(dependencies, "perfkit_digest", lambda: "another release")
    runs.add(sweep()["run"][0])
    assert len(runs) == 4


def test_load_hides_a_run_only_behind_a_true_repeat(sweep, store):
    def run(factor=1, **options):
        pk.register(pk.Polar, "mine", lambda abs, angle: torch.polar(abs * factor / factor, angle))
        return sweep(CASE, ["vendor", "mine"], **options)["run"][0]

    runs = [run(), run(2), run(seed=1), run(tags={"commit": "a1"}), run(tolerance=1e-3), run()]
    assert pk.load(store, history=True)["run"].nunique() == 6
    assert set(pk.load(store)["run"]) == set(runs[1:])


@pytest.mark.parametrize("tags", [{"commit": "a1b2", "try": 2}, "a1b2", ("nightly", "a1b2")])
def test_a_row_has_its_time_its_tags_and_its_tolerance(sweep, store, tags):
    before = datetime.now(timezone.utc).replace(microsecond=0)
    sweep(tags=tags, tolerance=1e-3)
    row = pk.load(store).iloc[0]
    assert before <= datetime.fromisoformat(row["measured_at"]) <= datetime.now(timezone.utc)
    assert (row["tags"], row["tolerance"], row["reason_code"]) == (tags, 1e-3, "")


def test_a_file_cut_anywhere_keeps_its_whole_lines_and_resumes(sweep, store):
    full = sweep(CASES[:2])
    whole = store.read_bytes()
    first_end = whole.index(b"\n") + 1
    for end in (1, 12, 30, first_end - 2, first_end + 1, first_end + 300, len(whole) - 2):
        store.write_bytes(whole[:end])
        kept = 2 * (end > first_end)
        with pytest.warns(UserWarning, match=f"line {1 + kept // 2} is torn"):
            assert pk.load(store)["run"].tolist() == full["run"].tolist()[:kept]
        with pytest.warns(UserWarning, match="torn"):
            resumed = sweep(CASES[:2])
        assert (resumed["run"] == full["run"]).sum() == kept
        assert len(store.read_text().splitlines()) == 2
        assert pk.load(store).equals(resumed)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.rstrip(),
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n", "\n  \n"),
        lambda text: "\ufeff" + text.replace("\n", "\n\ufeff", 1),
    ],
)
def test_a_file_that_an_editor_saved_loads_and_takes_more(sweep, store, saved):
    first = sweep(CASES[:2])
    store.write_bytes(saved(store.read_text()).encode())
    more = sweep(CASES[:3])
    assert more[:4].equals(first)
    assert pk.load(store).equals(more)


@pytest.mark.parametrize("line", [1, 2])
def test_a_damaged_line_costs_only_itself(sweep, store, line):
    sweep(CASES[:3])
    lines = store.read_text().splitlines()
    lines[line - 1] = lines[line - 1][50:] if line == 1 else lines[1].replace('"rows"', '"rose"')
    store.write_text("\n".join(lines))
    with pytest.warns(UserWarning, match=f"line {line} is"):
        assert len(pk.load(store)) == 4


def test_a_full_disk_loses_nothing(sweep, store):
    first = sweep(CASES[:2])
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (store.stat().st_size + 100, limits[1]))
    try:
        with pytest.raises(OSError, match=r"run\.jsonl") as caught:
            sweep(CASES)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert "last_results" in caught.value.__notes__[0]
    assert len(pk.last_results()) == 6
    assert pk.load(store).equals(first)
    assert sweep(CASES)[:4].equals(first)


def test_only_a_run_of_the_same_devices_replaces_another(store):
    for call, device in [
        ("on 0", "npu:0"),
        ("on 1", "npu:1"),
        ("on 2 and 3", "npu:2"),
        ("on 2 and 3", "npu:3"),
    ]:
        row = {"case": "c", "variant": "v", "status": "ok", "device": device, "samples_us": [1.0]}
        Store(store, "sweep").append(Record(call, 0, ["key"], [0], [row]))
    assert pk.load(store)["device"].tolist() == ["npu:0", "npu:1", "npu:3"]


def test_writers_at_once_lose_no_line(store):
    def write(writer):
        own = Store(store, "sweep")
        for number in range(15):
            row = {"case": f"{writer}.{number}", "variant": "v", "status": "ok", "device": "cpu"}
            own.append(Record("call", 0, [row["case"]], [0], [row | {"samples_us": [1.5] * 5000}]))

    with ThreadPoolExecutor(4) as writers:
        list(writers.map(write, range(4)))
    assert pk.load(store)["case"].nunique() == len(store.read_text().splitlines()) == 60


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (json.dumps({"format": "perfkit-results", "version": VERSION + 1}), "upgrade perfkit"),
        ("case,time_us\na,1", "run.jsonl is not a perfkit store"),
        ('{"cells": []}', "run.jsonl is not a perfkit store"),
        ('{\n "cells": []\n}', "run.jsonl is not a perfkit store"),
        ("\x80\x04cos\nsystem\n.", "run.jsonl is not a perfkit store"),
    ],
)
def test_a_newer_or_foreign_file_is_refused_and_left_alone(sweep, store, text, words):
    store.parent.mkdir()
    store.write_text(text)
    for call in (sweep, lambda: pk.load(store)):
        with pytest.raises(pk.ContractError, match=words):
            call()
    assert store.read_text() == text


def test_a_bad_path_is_refused(sweep, tmp_path):
    for call in (
        lambda: sweep(store=tmp_path),
        lambda: sweep(store=3),
        lambda: sweep(store=os.devnull),
    ):
        with pytest.raises(pk.ContractError, match=r"expected (a|the path of a) file"):
            call()
    with pytest.raises(pk.ContractError, match=r"cannot open the store .*none: No such file"):
        pk.load(tmp_path / "none")


def test_no_user_or_host_name_is_stored_and_the_table_keeps_them(sweep, store):
    user, host = psutil.Process().username(), socket.gethostname()
    message = f"{Path.home()}/op.so, /tmp/torchinductor_{user}/a.so for {user}@{host}"

    def tells(abs, angle):
        raise OSError(message)

    assert sweep(CASE, [pk.register(pk.Polar, "tells", tells)])["reason"][0] == f"OSError: {message}"
    assert pk.load(store)["reason"][0] == "OSError: ~/op.so, /tmp/torchinductor_<user>/a.so for <user>@<host>"


@pytest.mark.parametrize("spelt", [str, Path, lambda path: ("-I", str(path))])
def test_a_path_in_a_name_is_masked_in_the_file_and_comes_back_when_reused(sweep, store, spelt):
    path = Path.home() / "build"
    tiling_type = dataclasses.make_dataclass("Tiling", [("folder", object, None)])
    pk.register(pk.Polar, "mine", lambda abs, angle, tiling: torch.polar(abs, angle), tiling_type)
    case = dataclasses.replace(CASE, name=str(path))
    variants = [pk.Variant("mine", folder=spelt(path)), pk.Variant("vendor", label=str(path))]
    results = sweep(case, variants)
    assert str(path) not in store.read_text()
    assert pk.load(store)[["name", "variant"]].iloc[1].tolist() == ["~/build", "~/build"]
    assert sweep(case, variants, reuse=True).equals(results)


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
        max_leaves=8,
    )
)
def test_plain_values_survive_json(value):
    assert repr(plain(json.loads(json.dumps(plain(value), allow_nan=False)))) == repr(plain(value))


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_file_of_each_version_loads(version):
    results = pk.load(FIXTURES / f"results_v{version}.jsonl")
    assert results["status"].tolist() == ["ok", "ok", "rejected"] * 2
    simd = results.iloc[1]
    assert (simd["abs"], simd["tiling"]) == ((64, 8), {"cores": 1, "tile": 8192, "reuse_trig": False})
    assert (len(simd["samples_us"]), simd["time_us"]) == (7, sorted(simd["samples_us"])[3])
    assert math.isnan(results["time_us"][2])
    assert pk.compare(results)["pairs"].tolist() == [7, 7, 0] * 2


def test_a_version_1_file_takes_new_runs(sweep, store):
    store.parent.mkdir()
    store.write_bytes((FIXTURES / "results_v1.jsonl").read_bytes())
    sweep()
    assert pk.load(store)["reason_code"].tolist() == ["", "", "invalid"] * 2 + ["", ""]
