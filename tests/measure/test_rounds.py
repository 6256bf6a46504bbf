"""Stopping and warm-up, on scripted times."""

import itertools
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

import perfkit as pk
from perfkit.devices.sampling import Sample, take_sample, warm_up
from perfkit.measure.rounds import Rounds, sample_in_rounds
from perfkit.stats.intervals import estimate

pytestmark = pytest.mark.usefixtures("no_waiting")


class ScriptedDevice:
    def __init__(self, times_us):
        self.times_us, self.log = iter(times_us), []

    def time_us(self, call):
        self.log.append("timed")
        return next(self.times_us)

    def flush_cache(self):
        self.log.append("flush")


def sampled(run_block, costs_s, effort, rounds_per_block=1):
    rounds = Rounds(costs_s, effort, seed=0)
    sample_in_rounds(run_block, [rounds], lambda done: rounds_per_block)
    return rounds.series


def counts(noise, spent_s, effort):
    rng, orders = random.Random(0), []

    def run_round(order):
        orders.append(tuple(order))
        return [Sample(rng.gauss(100, noise), spent_s[job]) for job in order]

    series = sampled(run_round, dict.fromkeys(spent_s, 0), effort)
    return [len(own.samples_us) for own in series.values()], orders


def test_sampling_stops_when_tight_and_not_before():
    free = {"a": 0, "b": 0}
    assert counts(0.01, free, pk.Effort())[0] == [10, 10]
    assert 10 < counts(3, free, pk.Effort())[0][0] < 200
    assert counts(30, free, pk.Effort())[0] == [200, 200]


def test_a_slow_variant_leaves_at_its_budget_and_the_rest_go_on():
    assert counts(30, {"slow": 1, "fast": 0}, pk.Effort(budget_s=9, max_rounds=20))[0] == [9, 20]


def test_a_slow_variant_gets_enough_rounds_for_a_verdict_unless_fewer_are_asked_for():
    spent_s = {"slow": 4, "fast": 0}
    assert counts(30, spent_s, pk.Effort(max_rounds=20))[0] == [7, 20]
    assert counts(30, spent_s, pk.Effort(min_rounds=3, max_rounds=20))[0] == [3, 20]


@pytest.mark.parametrize(("wait_us", "rounds"), [(0.5, 10), (50, 200)])
def test_equal_times_that_waited_are_not_precise(wait_us, rounds):
    series = sampled(lambda _: [Sample(100, 0, wait_us=wait_us)], {"a": 0}, pk.Effort())
    assert series["a"].waits_us == [wait_us] * rounds


def test_a_block_holds_whole_rounds():
    blocks = []

    def run_block(order):
        blocks.append(order)
        return [Sample(len(blocks) * place + 1, 0) for place in range(len(order))]

    sampled(run_block, {"a": 0, "b": 0}, pk.Effort(max_rounds=25), rounds_per_block=20)
    assert [len(block) for block in blocks] == [40, 10]
    assert all(set(blocks[0][start : start + 2]) == {"a", "b"} for start in range(0, 40, 2))


@given(st.lists(st.sampled_from([0, 0.0625, 0.25, 2]), min_size=1, max_size=4), st.integers(2, 60))
def test_blocks_give_each_job_the_rounds_that_single_rounds_do(costs_s, rounds_per_block):
    rng = random.Random(0)

    def lengths(rounds_per_block):
        def run_block(order):
            return [Sample(rng.uniform(1, 100), costs_s[job]) for job in order]

        effort = pk.Effort(precision=0, max_rounds=50)
        series = sampled(run_block, dict(enumerate(costs_s)), effort, rounds_per_block)
        return [len(own.samples_us) for own in series.values()]

    assert lengths(rounds_per_block) == lengths(1)


def test_groups_share_blocks_and_stop_on_their_own():
    rng, blocks = random.Random(0), []

    def run_block(order):
        blocks.append(set(order))
        return [Sample(rng.gauss(100, 20) if job == "noisy" else 100, 0) for job in order]

    groups = [Rounds({job: 0}, pk.Effort(max_rounds=30), seed=0) for job in ("noisy", "steady")]
    sample_in_rounds(run_block, groups, lambda done: 20)
    assert ([group.done for group in groups], blocks) == ([30, 20], [{"noisy", "steady"}, {"noisy"}])


def test_rounds_are_shuffled():
    assert set(counts(30, dict.fromkeys("abc", 0), pk.Effort())[1]) == set(itertools.permutations("abc"))


@pytest.mark.parametrize(
    ("times_us", "calls"),
    [
        ([10] * 9, 5),
        ([9000, 4000, 2000, 900, 400, 100, 10, 10, 10], 8),
        ([4e6] * 9, 2),
        ([0] * 9, 5),
        ([9e6, 10, 10, 10], 3),
    ],
)
def test_warm_up_lasts_until_calls_stop_speeding_up(times_us, calls):
    device = ScriptedDevice(times_us)
    warm_up(device, lambda: None, budget_s=5)
    assert len(device.log) == calls


@pytest.mark.parametrize(("cache", "before"), [("cold", "flush"), ("warm", "call")])
def test_the_cache_is_prepared_outside_the_timed_call(cache, before):
    device = ScriptedDevice([7])
    assert take_sample(device, lambda: device.log.append("call"), cache).time_us == 7
    assert device.log == [before, "timed"]


@pytest.mark.parametrize("count", range(6, 60))
def test_the_interval_is_the_narrowest_that_covers_95_percent(count):
    median, lo, hi = estimate(np.random.default_rng(0).permutation(count))
    assert median - lo == hi - median
    assert 2 * binom.cdf(lo, count, 0.5) <= 0.05 < 2 * binom.cdf(lo + 1, count, 0.5)
