"""The self-test's checks of a board pass on a good stand-in, and fail where their assumption is broken."""

import socket
from pathlib import Path

import pytest

from perfkit.checkup import assumptions
from perfkit.privacy import anonymous


def check(name, small_flush=False):
    from unittest import mock

    from perfkit.devices import find_device

    device = find_device("npu")
    with mock.patch.object(device, "flush_cache", (lambda: None) if small_flush else device.flush_cache):
        (result,) = getattr(assumptions, name)(device)
    return result


@pytest.mark.parametrize(
    ("name", "quirk", "state", "words"),
    [
        ("markers", {}, "ok", "by their shape"),
        ("markers", {"has_shapes": False}, "ok", "by their name"),
        ("markers", {"dropped": ["log"]}, "FAILED", "[[0], [1], [1]]"),
        ("lost_launches", {"lost_launches": {0: 0, 1: 2, 2: 6}}, "ok", "[0, 2, 6]"),
        ("lost_launches", {"lost_launches": {1: 8}}, "FAILED", "[0, 2, 0] after"),
        ("cache_flush", {}, "ok", "when warm"),
        ("cache_flush", {"cache_speedup": 1}, "skipped", "does not show"),
        ("copies", {}, "ok", "4 KiB in 0."),
        ("copies", {"dropped": ["copy"]}, "FAILED", "in 0.0"),
    ],
)
def test_an_assumption(board, name, quirk, state, words):
    board.set(**quirk)
    result = board.run(check, name)
    assert result.state == state
    assert words in result.detail


def test_a_flush_that_evicts_nothing_fails(board):
    assert board.run(check, "cache_flush", small_flush=True).state == "FAILED"


@pytest.mark.parametrize(("event_us", "state"), [(215, "ok"), (400, "FAILED"), (100, "FAILED")])
def test_timers_must_agree(event_us, state):
    assert assumptions.timer_agreement({"kernel": 200, "event": event_us}).state == state


def test_the_file_for_a_bug_report_has_no_folder_name_or_address():
    text = f"{socket.gethostname()} (10.2.3.4): /data/secret-model/vendors/my_math, {Path.home()}/plans/a.so"
    assert anonymous("cc -I/data/alice/include") == "cc -I.../include"
    assert anonymous(f"{text}; CANN 8.3.0.1, npu:0").endswith(
        "> (<address>): .../my_math, .../a.so; CANN 8.3.0.1, npu:0"
    )
