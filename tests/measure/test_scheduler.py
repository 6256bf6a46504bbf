"""Sharing pieces among devices, which here are only names."""

import threading

import pytest

from perfkit.measure.scheduler import ATTEMPTS, share
from perfkit.workers.handle import DeviceLost
from perfkit.workers.turns import Cancelled
from tests.brief import wait_until


def test_a_lost_piece_is_done_again_however_long_the_sweep():
    tried = []

    def serve(_, pieces):
        for piece in pieces:
            tried.append(piece)
            if tried.count(piece) == 1:
                raise DeviceLost

    share(range(5), ["a"], serve)
    assert tried == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]


def test_a_piece_that_always_takes_its_device_down_ends_the_sweep():
    tried = []

    def serve(_, pieces):
        tried.append(next(iter(pieces)))
        raise DeviceLost("the machine went down")

    with pytest.raises(DeviceLost, match="went down"):
        share([0], ["a"], serve)
    assert len(tried) == ATTEMPTS


def test_a_device_with_nothing_left_to_do_takes_the_piece_of_one_that_is_lost_for_good():
    done, taken = [], threading.Event()

    def serve(device, pieces):
        if device == "healthy":
            taken.wait(120)
            done.extend(pieces)
        elif not taken.is_set():
            next(iter(pieces))
            taken.set()
            wait_until(lambda: done)
        if device == "failing":
            raise DeviceLost

    share([0, 1], ["failing", "healthy"], serve)
    assert done == [1, 0]


def test_an_interruption_on_one_device_stops_the_others():
    started, both = [], threading.Barrier(2)

    def serve(_, pieces):
        started.append(next(iter(pieces)))
        if both.wait(120):
            raise KeyboardInterrupt
        wait_until(lambda: not pieces.has_work())
        raise Cancelled

    with pytest.raises(KeyboardInterrupt):
        share(range(9), ["a", "b"], serve)
    assert sorted(started) == [0, 1]
