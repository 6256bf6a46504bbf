"""Sharing pieces among devices, which here are only names."""

import threading
from contextlib import nullcontext

import pytest

from perfkit.measure.scheduler import ATTEMPTS, share
from perfkit.workers.sites import Cancelled, DeviceLost
from tests.brief import wait_until


def test_a_lost_piece_is_done_again_however_long_the_sweep():
    tried = []

    def work(_, piece):
        tried.append(piece)
        if tried.count(piece) == 1:
            raise DeviceLost

    share(range(5), ["a"], lambda site, _: nullcontext(site), work)
    assert tried == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]


def test_a_piece_that_always_takes_its_device_down_ends_the_sweep():
    tried = []

    def work(site, _):
        tried.append(site)
        raise DeviceLost("the machine went down")

    with pytest.raises(DeviceLost, match="went down"):
        share([0], ["a"], lambda site, _: nullcontext(site), work)
    assert len(tried) == ATTEMPTS


def test_an_interruption_on_one_device_stops_the_others():
    started, both = [], threading.Barrier(2)

    def work(is_wanted, piece):
        started.append(piece)
        if both.wait(120):
            raise KeyboardInterrupt
        wait_until(lambda: not is_wanted())
        raise Cancelled

    with pytest.raises(KeyboardInterrupt):
        share(range(9), ["a", "b"], lambda _, is_wanted: nullcontext(is_wanted), work)
    assert sorted(started) == [0, 1]
