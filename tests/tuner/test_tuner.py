"""The search, on a clock that each tiling sets, so that the best one is known."""

import dataclasses
import itertools
import json
import math
import random
import types
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import perfkit as pk
from perfkit.devices import sampling
from perfkit.devices.cpu import Cpu
from perfkit.measure import recorder
from perfkit.show.tuning_plots import field_importance, tiling_map
from perfkit.stats.samples import samples_of
from perfkit.tuner import race, runner
from perfkit.tuner.space import Space, default_space
from perfkit.tuner.tuning import VERSION
from tests.brief import CASE


@dataclasses.dataclass(frozen=True)
class Tiles:
    rows: int = pk.knob(range(1, 2**24), 32)
    columns: int = pk.knob(range(1, 2**24), 32)
    idle: bool = False


class Clock:
    """An object, since a store takes a kernel whose variables have changed for another kernel."""

    def __init__(self, noise=0.01, seed=0):
        self.now_s, self.calls, self.limit, self._noise, self._rng = (
            0.0,
            [],
            math.inf,
            noise,
            random.Random(seed),
        )

    def __reduce_ex__(self, protocol):
        return "Clock"

    def spend(self, tiling, time_us):
        self.calls.append(tiling)
        if len(self.calls) > self.limit:
            raise KeyboardInterrupt
        self.now_s += time_us * self._rng.lognormvariate(0, self._noise) / 1e6

    def time_us(self, call):
        start_s = self.now_s
        call()
        return (self.now_s - start_s) * 1e6 or 1.0


def bowl(tiling, size):
    """Fastest with as many rows as a case has times 4, and 4 columns."""
    return 1000 * (
        1 + 0.1 * math.log2(tiling.rows / size / 4) ** 2 + 0.05 * math.log2(tiling.columns / 4) ** 2
    )


@pytest.fixture
def clocked(monkeypatch, no_waiting):
    def register(cost_us=bowl, **options):
        clock = Clock(**options)

        def kernel(abs, angle, tiling):
            clock.spend(tiling, time_us := cost_us(tiling, len(abs)))
            return torch.polar(abs, angle if time_us else -angle)

        pk.register(pk.Polar, "mine", kernel, Tiles)
        monkeypatch.setattr(Cpu, "time_us", lambda _, call: clock.time_us(call))
        for module in (race, runner, recorder):
            monkeypatch.setattr(module, "time", types.SimpleNamespace(perf_counter=lambda: clock.now_s))
        return clock

    return register


def tune(case=CASE, variant="mine", **options):
    usual = {"device": "cpu", "cache": "warm", "budget_s": 2, "isolate": False, "progress": False}
    return pk.tune(case, variant, **usual | options)


@pytest.mark.parametrize("seed", range(3))
def test_it_finds_the_best_from_the_default_within_its_budget(clocked, seed):
    clock = clocked(seed=seed)
    tuning = tune(seed=seed)
    assert (tuning.best.tiling["rows"], tuning.best.tiling["columns"]) == (256, 4)
    assert tuning.speedup == pytest.approx(bowl(Tiles(), 64) / 1000, rel=0.02)
    assert (clock.calls[0], tuning.size) == (Tiles(), 11 * 11 * 2)
    assert len(tuning.tilings) < tuning.size / 2
    assert clock.now_s < 2.2
    assert tuning.importance().index.tolist() == ["rows", "columns", "idle"]
    assert tuning.importance()["idle"] < 1.1
    assert eval(tuning.code) == tuning.best


def test_slow_tilings_leave_early_and_bad_ones_never_win(clocked):
    def cost_us(tiling, _):
        if tiling.rows == 4:
            raise pk.ContractError("mine", "rows", 4, "does not fit")
        return (
            {1: 0, 8: 90_000, 16: 700}.get(tiling.rows)
            if tiling.rows in (1, 8, 16)
            else 1000 / (tiling.rows != 2)
        )

    clocked(cost_us)
    tuning = tune(space={"rows": [0, 1, 2, 4, 8, 16]}, budget_s=math.inf)
    races = tuning.trials.query("stage == 'race'").set_index("variant")
    statuses = [races["status"][f"mine(rows={rows})"] for rows in (0, 1, 2, 4, 8, 16)]
    assert statuses == ["rejected", "wrong", "failed", "rejected", "ok", "ok"]
    assert len(races["samples_us"]["mine(rows=8)"]) == 1 < len(races["samples_us"]["mine(rows=16)"])
    assert tuning.best == pk.Variant("mine", rows=16)
    assert "2 rejected" in repr(tuning)
    assert (tuning.outcome, tuning.reason) == ("improved", "")


@pytest.mark.parametrize("other_us", [1000, 1100, 5000])
def test_the_default_can_be_shown_to_be_best(clocked, other_us):
    clocked(lambda tiling, _: 1000 if tiling.rows == 32 else other_us)
    tuning = tune(space={"rows": [1, 2, 32]})
    assert (tuning.outcome, tuning.best) == ("default_is_best", tuning.default)
    assert "inconclusive" not in repr(tuning)


@pytest.mark.parametrize(("budget_s", "noise", "code"), [(0, 0.01, "budget"), (60, 0.5, "noise")])
def test_a_tuning_that_cannot_tell_says_why(clocked, tmp_path, budget_s, noise, code):
    clocked(lambda *_: 1000, noise=noise)
    tuning = tune(space={"rows": range(1, 5)}, budget_s=budget_s)
    tuning.save(path := tmp_path / "best.json")
    for result in (tuning, pk.Tuning.load(path)):
        assert (result.outcome, result.reason_code, result.best) == ("inconclusive", code, tuning.default)
        assert f"inconclusive: {result.reason}" in repr(result)
    assert json.loads(path.read_text())["outcome"] == "inconclusive"


@pytest.mark.parametrize(
    ("waiting_rows", "share", "best_rows", "code"),
    [(1, 1, 32, "waiting"), (32, 1, 32, "waiting"), (1, 0.7, 1, ""), (2, 1, 1, "waiting")],
)
def test_waiting_for_a_core_does_not_choose_the_winner(
    clocked, monkeypatch, waiting_rows, share, best_rows, code
):
    """One tiling waits in a share of its calls. Without that, rows=1 is four times as fast as the others."""
    rng, waits_us = random.Random(0), []

    def cost_us(tiling, _):
        waits_us.append(20_000 * (tiling.rows == waiting_rows and rng.random() < share))
        return (250 if tiling.rows == 1 else 1000) + waits_us[-1]

    clocked(cost_us)
    monkeypatch.setattr(sampling, "wait_between", lambda *_: waits_us[-1])
    monkeypatch.setattr(sampling, "MAX_REPEATING_S", math.inf)
    tuning = tune(space={"rows": [1, 2, 32]}, budget_s=10)
    assert (tuning.best.tiling.get("rows", 32), tuning.reason_code) == (best_rows, code)


@pytest.mark.parametrize("text", ["{home}/a.o", "~/a.o", "-I{home}/include", "square root", "<user>/a/b"])
def test_a_saved_tuning_has_no_home_folder_and_loads_the_same_winner(tmp_path, text):
    text, path = text.format(home=Path.home()), tmp_path / "best.json"
    tuning = pk.Tuning.load(Path(__file__).parents[1] / "stored/tuning_v1.json")
    best = pk.Variant("simd", binary=text, flags=(1, (text,)))
    tables = {name: getattr(tuning, name).assign(variant=best.label) for name in ("trials", "tilings")}
    dataclasses.replace(tuning, best=best, default=best, **tables).save(path)
    assert f"{Path.home()}/" not in path.read_text()
    loaded = pk.Tuning.load(path)
    assert (loaded.best, loaded.default) == (best, best)
    assert "0 tilings were tried" in repr(loaded)


def test_among_equal_tilings_the_default_stays_and_the_gain_has_no_bias(clocked):
    in_races, afresh, kept = [], [], 0
    for seed in range(8):
        clocked(lambda *_: 1000, noise=0.1, seed=seed)
        tuning = tune(seed=seed, space={"rows": range(1, 17)})
        kept += tuning.best == tuning.default and tuning.speedup == 1
        in_races.append(
            pk.compare(tuning.trials.query("stage == 'race'")).groupby("run")["speedup"].max().mean()
        )
        afresh.append(pk.compare(tuning.trials.query("stage == 'confirm'"), "mine")["speedup"].iloc[-1])
    assert kept >= 7
    assert abs(np.mean(afresh) - 1) < 0.02 < np.mean(in_races) - 1


def test_in_heavy_noise_it_finds_a_narrow_best_and_proves_a_small_gain(clocked):
    found = 0
    for seed in range(8):
        clocked(lambda tiling, _: 950 if tiling.rows == 5 else 1000, noise=0.06, seed=seed)
        found += tune(seed=seed, space={"rows": range(1, 17)}, budget_s=3).best.tiling == {"rows": 5}
    assert found >= 7


def test_interruptions_do_not_cost_it_the_best(clocked):
    rng = random.Random(0)
    clocked(lambda tiling, size: bowl(tiling, size) + (rng.random() < 0.15) * rng.uniform(3000, 5000))
    space = {"rows": [32, 64, 256, 1024], "columns": [1, 4, 32]}
    winners = {tune(seed=seed, space=space, budget_s=30).best for seed in range(8)}
    assert winners == {pk.Variant("mine", rows=256, columns=4)}


def test_an_early_leaver_gets_no_credit_for_the_leaders_interruptions():
    leader = [5, 1.1, 5, 5, 1.1, 5, 5, *[1.1] * 12]
    level = race.levels({"leader": np.log(leader), "second": np.log([1.6] * 8), "third": np.log([3.2] * 7)})
    assert np.exp(np.subtract(list(level.values()), level["leader"])) == pytest.approx(
        [1, 1.6 / 1.1, 3.2 / 1.1]
    )


@pytest.mark.parametrize(("challenger_us", "verdict"), [(250, "faster"), (900, "unclear")])
def test_a_large_gain_needs_no_round_in_which_both_were_undisturbed(challenger_us, verdict):
    waits_us = np.tile([0, 8000, 8000, 8000], 5)
    default = samples_of(1000 + waits_us, waits_us)
    challenger = samples_of(challenger_us + waits_us[::-1], waits_us[::-1])
    assert race.judge_gain(default, challenger).verdict == verdict


def test_a_call_over_the_limit_is_skipped_at_once(clocked):
    clock = clocked(lambda tiling, _: 1e6 if tiling.rows == 1 else 1000)
    tuning = tune(space={"rows": [1, 2]}, call_limit_s=0.2, budget_s=30)
    assert tuning.tilings.set_index("variant")["status"]["mine(rows=1)"] == "skipped"
    # Two calls are checked, one fills the cache, and one is timed.
    assert clock.calls.count(Tiles(rows=1)) == 4


def test_it_resumes_though_the_default_fails(clocked, tmp_path):
    clock = clocked(lambda tiling, _: 1000 * tiling.rows / (tiling.rows != 32))
    first = tune(space={"rows": [1, 2]}, store=tmp_path / "tune.jsonl")
    clock.calls.clear()
    assert tune(space={"rows": [1, 2]}, store=tmp_path / "tune.jsonl", reuse=True).best == first.best
    assert clock.calls == []


def test_a_tiling_that_refuses_the_inputs_keeps_its_fields():
    class Picky(Tiles):
        def resolved(self, arguments):
            if self.rows == 1:
                raise pk.ContractError("mine", "rows", 1, "does not fit")
            return self

    pk.register(pk.Polar, "mine", lambda abs, angle, tiling: torch.polar(abs, angle), Picky)
    tilings = tune(space={"rows": [1]}, budget_s=5).tilings
    assert tilings.query("status == 'rejected'")["rows"].tolist() == [1]


def test_a_large_gain_is_confirmed_in_few_rounds(clocked):
    clocked()
    confirming = tune().trials.query("stage == 'confirm'")
    assert confirming["samples_us"].map(len).tolist() == [race.CONFIRM.least_rounds] * 2


@given(st.lists(st.tuples(st.floats(0, 3), st.integers(1, 12)), min_size=1, max_size=6), st.integers(0, 99))
def test_levels_are_free_of_drift_however_early_some_left(tilings, seed):
    drift = np.random.default_rng(seed).normal(0, 0.3, 12)
    timed = {number: level + drift[:rounds] for number, (level, rounds) in enumerate(tilings)}
    errors = np.subtract(list(race.levels(timed).values()), [level for level, _ in tilings])
    assert np.ptp(errors) < 1e-9


def test_the_order_of_candidates_does_not_matter(clocked):
    listed, tried = pk.grid(pk.Variant, name="mine", rows=[None, 8, 64, 256], columns=[1, 4, 64]), []
    for space in (listed, listed[::-1]):
        clocked()
        tuning = tune(space=space)
        tried.append(tuning.trials["variant"].tolist())
    assert tried[0] == tried[1]
    assert set(tried[0]) == {"mine", *(variant.label for variant in listed)}
    assert tuning.best == pk.Variant("mine", rows=256, columns=4)


def test_one_tiling_for_several_cases_with_a_field_held(clocked):
    clocked(lambda tiling, size: 1000 * math.exp(0.1 * math.log2(tiling.rows / size) ** 2))
    cases = [pk.Polar((size, 8), (8,)) for size in (4, 64)]
    tuning = tune(cases, pk.Variant("mine", columns=7, idle=True))
    assert tuning.best == pk.Variant("mine", rows=16, columns=7, idle=True)
    assert tuning.speedup == pytest.approx(math.exp(0.1), rel=0.02)


def test_a_default_that_fails_and_a_finalist_that_goes_wrong(clocked):
    def cost_us(tiling, _):
        return (
            0
            if tiling.rows == 32 or (tiling.rows == 1 and clock.calls.count(tiling) > 15)
            else 1000 * tiling.rows
        )

    clock = clocked(cost_us)
    tuning = tune(space={"rows": [1, 2, 3]})
    assert (tuning.best.tiling, math.isnan(tuning.speedup)) == ({"rows": 2}, True)
    with pytest.raises(pk.ContractError, match=r"no tiling of mine works, of 2 tried.*scaled error"):
        tune(space={"columns": [1]})


def test_it_resumes_from_a_store(clocked, tmp_path):
    clock, store = clocked(), tmp_path / "tune.jsonl"
    clock.limit = 250
    with pytest.raises(KeyboardInterrupt):
        tune(store=store, budget_s=1.5)
    kept, clock.limit = pk.load(store, history=True)["run"].unique().tolist(), math.inf
    whole = tune(store=store, budget_s=1.5)
    assert whole.trials["run"].unique().tolist()[: len(kept)] == kept != kept[:1]
    clock.calls.clear()
    again = tune(store=store, budget_s=1.5, reuse=True)
    assert (clock.calls, again.best, again.speedup) == ([], whole.best, whole.speedup)
    assert pk.load(store).query("status != 'skipped'").reset_index(drop=True).equals(whole.trials)
    longer = tune(store=store, budget_s=2.5, reuse=True)
    assert set(longer.tilings["variant"]) > set(whole.tilings["variant"])
    assert longer.trials["run"].unique().tolist()[: len(kept)] == kept
    assert not set(tune(store=store, budget_s=1.5).trials["run"]) & set(kept)


def test_a_tuning_saves_reloads_and_draws(clocked, tmp_path):
    clocked()
    tuning, path = tune(space={"rows": [0, 32, 256], "columns": [4, 32]}), tmp_path / "best.json"
    for _ in range(2):
        tuning.save(path)
    loaded = pk.Tuning.load(path)
    assert (loaded.best, repr(loaded)) == (tuning.best, repr(tuning))
    pd.testing.assert_frame_equal(loaded.trials, tuning.trials)
    cells = {text.get_position(): text.get_text() for text in tiling_map(loaded, "rows", "columns").texts}
    assert (cells[0, 0], cells[1, 1]) == ("rejected", "1.00")
    assert float(cells[2, 0]) == pytest.approx(2.35, rel=0.03)
    assert [label.get_text() for label in field_importance(loaded).get_yticklabels()] == ["rows", "columns"]
    plt.close("all")
    secret = dataclasses.replace(tuning, best=pk.Variant("mine", env={"TOKEN": "a-secret"}))
    secret.save(path)
    assert "a-secret" not in path.read_text() + repr(secret) + secret._repr_html_()
    assert pk.Tuning.load(path, secret.best.env).best == secret.best
    with pytest.raises(pk.ContractError, match="TOKEN"):
        pk.Tuning.load(path)
    path.write_text(json.dumps({"format": "perfkit-tuning", "version": VERSION + 1}))
    with pytest.raises(pk.ContractError, match="upgrade"):
        pk.Tuning.load(path)
    path.write_text("an hour of results")
    with pytest.raises(pk.ContractError, match="expected a new file"):
        tuning.save(path)


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_saved_tuning_of_each_version_loads(version):
    tuning = pk.Tuning.load(Path(__file__).parents[1] / f"stored/tuning_v{version}.json")
    assert (tuning.best, tuning.default) == (pk.Variant("simd", tile=4096), pk.Variant("simd", tile=1))
    assert tuning.speedup_lo < tuning.speedup < tuning.speedup_hi
    assert (tuning.outcome, set(tuning.trials["reason_code"])) == ("improved", {""})


def test_a_built_in_kernel_in_a_worker():
    tuning = tune(pk.Indexer(q_len=4, kv_len=300, topk=16), "tiled", isolate=True, budget_s=1)
    assert tuning.fields == ["cores", "query_tile", "key_tile"]
    assert set(tuning.trials["status"]) == {"ok"}
    assert set(tuning.trials["stage"]) - {"semifinal"} == {"default", "race", "final", "confirm"}


@pytest.mark.parametrize(
    ("field", "used", "values"),
    [
        (pk.knob(range(1, 2**24)), 100, [4, 8, 16, 32, 64, 100, 128, 256, 512, 1024, 2048]),
        (pk.knob(range(48, 1000, 48)), 96, [48, 96, 144, 240, 528, 960]),
        (pk.knob(range(1, 5)), 4, [1, 2, 3, 4]),
        (pk.knob(("b", "a")), "b", ["a", "b"]),
        (pk.knob(range(1, 999), search=(3, 700)), 64, [3, 64, 700]),
        (pk.knob(range(0, 20)), None, [0, 1, 2, 4, 8, 16, 19]),
        (2, 2, [1, 2, 4, 8, 16, 32, 64]),
    ],
)
def test_the_space_of_a_tiling_class(field, used, values):
    tiling_type = dataclasses.make_dataclass("Tiling", [("size", int, field), ("note", str, "not searched")])
    assert default_space(dataclasses.fields(tiling_type), pk.Variant("mine"), [{"size": used}]).axes == {
        "size": values
    }


@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.randoms(use_true_random=True))
def test_every_point_is_proposed_once(sizes, rng):
    space, tried = Space(pk.Variant("mine"), {f"f{axis}": range(size) for axis, size in enumerate(sizes)}), []
    while points := space.next_points(tried[::-1], set(tried), 8, 2, rng):
        tried += points
    assert len({space.variant(point) for point in tried}) == len(tried) == math.prod(sizes)


@pytest.mark.parametrize(
    ("options", "argument"),
    [
        ({"variant": "vendor"}, "variant"),
        ({"variant": pk.Variant("mine", rows=1, columns=1, idle=True)}, "variant"),
        ({"case": []}, "case"),
        ({"budget_s": -1}, "budget_s"),
        ({"space": {"rose": [1]}}, "rose"),
        ({"space": {"name": ["a"]}}, "name"),
        ({"space": {"rows": []}}, "space"),
        ({"space": {"rows": range(10**12)}}, "space"),
        ({"space": {"rows": itertools.count(1)}}, "space"),
        ({"space": [pk.Variant("simd")]}, "space"),
        ({"space": "rows"}, "space"),
        ({"space": {}}, "space"),
        ({"device": ["cpu", "cpu"]}, "device"),
    ],
)
def test_bad_arguments_are_named(clocked, options, argument):
    clocked()
    with pytest.raises(pk.ContractError) as caught:
        tune(**options)
    assert caught.value.argument == argument


@pytest.mark.parametrize("call_s", [0.05, 0.3])
def test_a_slow_kernel_keeps_to_the_budget_and_gets_a_verdict(clocked, call_s):
    clock = clocked(lambda tiling, _: 1e6 * call_s * (1 if tiling.rows == 32 else 0.8))
    tuning = tune(budget_s=30)
    assert tuning.speedup == pytest.approx(1.25, rel=0.02)
    # The default's checks, warm-up and first sample come before the budget starts.
    assert clock.now_s < 30 * 1.1 + 11 * call_s


def test_keyword_arguments_are_tuned_and_a_saved_tuning_takes_its_function_back(clocked, tmp_path):
    clock = clocked()

    @pk.operator(reference=lambda x, axis: x.sum(axis))
    def Sum(size):
        return {"x": torch.randn(size, 4), "axis": 1}

    def blocked(x, axis=1, rows=32, columns=32, eps=1e-6):
        clock.spend(None, bowl(Tiles(rows, columns), len(x)))
        return x.sum(axis)

    def without_default(x, axis, rows):
        return blocked(x, axis, rows)

    tuning = tune(Sum(64), blocked)
    assert (tuning.code, tuning.fields) == ("pk.Variant(blocked, columns=4, rows=256)", ["rows", "columns"])
    assert tune(Sum(64), without_default, space={"rows": [8, 256, 4096]}).best.tiling == {"rows": 256}
    tuning.save(tmp_path / "best.json")
    assert pk.Tuning.load(tmp_path / "best.json", function=blocked).best == tuning.best
    with pytest.raises(pk.ContractError, match="the function blocked"):
        pk.Tuning.load(tmp_path / "best.json", function=without_default)
