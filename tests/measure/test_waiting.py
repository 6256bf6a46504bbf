"""Waiting for a core, and repeating a disturbed sample, on scripted readings."""

import os
import threading
import types
import weakref
from collections import deque
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from perfkit.devices import sampling, waiting
from perfkit.devices.sampling import MAX_ATTEMPTS, take_sample
from perfkit.devices.waiting import Reading, ThreadTimes, read_threads, wait_between


class Script:
    """A device and a clock. Each attempt has a time and a wait, and takes a millisecond."""

    def __init__(self, patch, attempts):
        self.attempts, self.log, self.now_s = iter(attempts), [], 0.0
        patch.setattr(sampling, "wait_between", lambda *_: self.wait_us)
        patch.setattr(sampling, "let_threads_rest", lambda: None)
        patch.setattr(sampling, "time", types.SimpleNamespace(perf_counter=lambda: self.now_s))

    def flush_cache(self):
        self.log.append("flush")

    def time_us(self, call):
        time_us, self.wait_us = next(self.attempts)
        call()
        self.log.append("timed")
        self.now_s += 0.001
        return time_us


@given(st.lists(st.tuples(st.integers(100, 900), st.integers(0, 99)), min_size=MAX_ATTEMPTS, max_size=9))
def test_the_attempt_that_waited_least_is_kept_whatever_its_time(attempts):
    with pytest.MonkeyPatch.context() as patch:
        script = Script(patch, attempts)
        sample = take_sample(script, lambda: None, "cold")
    made = attempts[: script.log.count("timed")]
    assert all(wait_us > time_us / 100 for time_us, wait_us in made[:-1])
    assert len(made) == MAX_ATTEMPTS or made[-1][1] <= made[-1][0] / 100
    assert (sample.time_us, sample.wait_us) == min(made, key=lambda attempt: attempt[1])
    assert sample.spent_s == pytest.approx(0.001 * len(made))


def test_hooks_run_around_every_attempt_and_their_time_is_not_counted(monkeypatch):
    script, results = Script(monkeypatch, [(100, 50), (100, 0)]), []

    def before():
        assert all(result() is None for result in results)
        script.log.append("before")
        script.now_s += 10

    def after(result):
        results.append(weakref.ref(result))
        script.log.append(f"after {result[0]}")
        script.now_s += 10

    sample = take_sample(script, lambda: np.array([7]), "cold", before, after)
    assert script.log == ["before", "flush", "timed", "after 7"] * 2
    assert sample.spent_s == pytest.approx(0.002)


def test_an_error_in_a_hook_reaches_the_caller(monkeypatch):
    with pytest.raises(ZeroDivisionError):
        take_sample(Script(monkeypatch, [(100, 0)]), lambda: 0, "cold", after=lambda result: 1 / result)


@pytest.mark.parametrize(
    ("threads", "ended_us", "is_busy", "wait_us"),
    [
        pytest.param([(1000, 4000, 1)], 0, False, 4000, id="one thread"),
        pytest.param([(1000, 3000, 1), (1000, 4000, 1)], 0, True, 7000, id="all threads count"),
        pytest.param([(1000, 9000, 1), (1000, 9000, 1)], 0, True, 10_000, id="no more than the call"),
        pytest.param([(9000, 600, 30)], 0, True, 0, id="wake-ups"),
        pytest.param([(5000, 2000, 2)] * 4, 0, False, 0, id="more threads than cores, idle"),
        pytest.param([(5000, 2000, 2)] * 4, 0, True, 8000, id="more threads than cores, busy"),
        pytest.param([(100, 0, 1)], 9000, False, 0, id="threads that ended, idle"),
        pytest.param([(100, 0, 1)], 9000, True, 10_000, id="threads that ended, busy"),
    ],
)
def test_which_waiting_counts(monkeypatch, threads, ended_us, is_busy, wait_us):
    monkeypatch.setattr(waiting, "_cores_of", lambda _: frozenset({0, 1}))
    monkeypatch.setattr(waiting, "_is_machine_busy", lambda *_: is_busy)
    asleep = dict.fromkeys(range(100, 108), ThreadTimes(5, 9000, 1))
    cpu_us = ended_us + sum(run_us for run_us, _, _ in threads)
    end = Reading(cpu_us, asleep | {n: ThreadTimes(*times) for n, times in enumerate(threads)}, cpu_us)
    assert wait_between(Reading(0, asleep, 0), end, 10_000) == wait_us


@pytest.mark.parametrize(("used_by_others", "is_busy"), [(0.1, False), (0.6, True)])
def test_the_machine_is_busy_if_others_use_the_cores(monkeypatch, used_by_others, is_busy):
    now_s = [0.0]

    def read_load(cores):
        return waiting._LoadReading(sum(now_s), cores, sum(now_s) * (len(cores) - used_by_others))

    monkeypatch.setattr(waiting, "read_load", read_load)
    monkeypatch.setattr(waiting, "_load_readings", deque())
    monkeypatch.setattr(waiting, "time", types.SimpleNamespace(sleep=now_s.append))
    assert [waiting._is_machine_busy(frozenset({0, 1}), 0.01) for _ in range(3)] == [is_busy] * 3
    assert sum(now_s) == waiting.LOAD_WINDOW_S


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="no scheduler statistics")
def test_every_thread_is_read():
    stop = threading.Event()
    (thread := threading.Thread(target=stop.wait)).start()
    threads = read_threads().threads
    stop.set()
    assert {os.getpid(), thread.native_id} <= threads.keys()
    assert threads[os.getpid()].run_us > 0


def test_a_system_without_statistics_has_no_waiting(monkeypatch, tmp_path):
    monkeypatch.setattr(waiting, "THREADS_FOLDER", str(tmp_path / "absent"))
    start = read_threads()
    assert wait_between(start, read_threads()._replace(cpu_before_us=start.cpu_after_us + 1e6), 1e6) == 0
