"""A sweep that takes a moment, and the means to watch processes."""

import time

import psutil

import perfkit as pk

CASE = pk.Polar((64, 8), (8,))
CASES = [pk.Polar((rows, 8), (8,)) for rows in range(1, 7)]


def sweep(cases=CASE, variants=None, **options):
    quick = {"device": "cpu", "cache": "warm", "effort": pk.Effort(max_rounds=8), "progress": False}
    return pk.sweep(cases, variants, **quick | options)


def wait_until(is_so, patience_s=120):
    deadline_s = time.monotonic() + patience_s
    while not is_so():
        assert time.monotonic() < deadline_s
        time.sleep(0.02)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
