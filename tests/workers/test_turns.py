"""Programs take turns on a device. The other programs are forked, since importing torch takes seconds."""

import multiprocessing
import os
import signal
import stat
import threading
from contextlib import ExitStack

import pytest

import perfkit as pk
from perfkit.devices.sharing import open_files
from perfkit.workers import process, turns
from perfkit.workers.dependencies import environment_digest
from perfkit.workers.turns import Cancelled, turn
from tests.brief import CASE, CASES, sweep

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def locks(tmp_path, monkeypatch):
    monkeypatch.setenv("PERFKIT_LOCK_DIR", str(tmp_path / "locks"))
    monkeypatch.setattr(turns, "POLL_S", 0.005)
    return tmp_path / "locks"


@pytest.fixture
def other_program():
    """Starts a program that takes a device and keeps it. Returns once it has the device, or waits for it."""
    with ExitStack() as stack:

        def start(device="cpu", cores=None, **variables):
            has_asked, has_device = FORK.Event(), FORK.Event()

            def run():
                os.environ.update(variables)
                if cores:
                    os.sched_getaffinity = lambda _: cores
                with turn(device, lambda: has_asked.set() or True):
                    has_device.set()
                    has_asked.set()
                    signal.pause()

            program = FORK.Process(target=run)
            program.start()
            program.has_device = has_device
            stack.callback(program.join)
            stack.callback(program.kill)
            assert has_asked.wait(60)
            return program

        yield start


def is_free(device="cpu"):
    try:
        with turn(device, lambda: False):
            return True
    except Cancelled:
        return False


@pytest.mark.parametrize("isolate", [True, False])
def test_a_sweep_says_once_that_it_waits_and_runs_when_the_holder_is_killed(
    other_program, isolate, monkeypatch, capsys
):
    holder, sleeps = other_program(), []

    class Clock:
        def sleep(_):
            sleeps.append(holder.is_alive())
            if len(sleeps) == 3:
                holder.kill()
                holder.join()

    monkeypatch.setattr(turns, "time", Clock)
    assert sweep(CASE, "vendor", isolate=isolate)["status"].item() == "ok"
    assert sleeps == [True] * 3
    assert capsys.readouterr().err == f"perfkit is waiting for cpu, which process {holder.pid} is using.\n"
    # The fork server is still running.
    assert other_program().has_device.is_set()


def test_ctrl_c_ends_a_tunings_wait_and_gives_up_its_place(other_program, monkeypatch):
    holder = other_program()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            turns, "time", type("Clock", (), {"sleep": lambda _: signal.default_int_handler(2, None)})
        )
        pk.tune(CASE, "simd", device="cpu", progress=False)
    assert not [path for path in open_files(os.getpid()) if path.endswith("perfkit-cpu.lock")]
    holder.kill()
    holder.join()
    assert other_program().has_device.is_set()


def test_the_program_that_waited_is_next(other_program):
    holder, waiting = other_program(), other_program()
    os.kill(waiting.pid, signal.SIGSTOP)
    holder.kill()
    holder.join()
    assert not is_free()
    os.kill(waiting.pid, signal.SIGCONT)
    assert waiting.has_device.wait(60)


@pytest.mark.parametrize(("cores", "expected"), [({1, 3}, True), ({1, 2}, False)])
def test_programs_on_other_cores_do_not_wait(other_program, monkeypatch, cores, expected):
    other_program(cores={0, 2})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: cores)
    assert is_free() is expected


@pytest.mark.parametrize(
    ("kind", "variable"), [("npu", "ASCEND_RT_VISIBLE_DEVICES"), ("cuda", "CUDA_VISIBLE_DEVICES")]
)
def test_the_lock_is_for_the_physical_device(other_program, monkeypatch, kind, variable):
    other_program(f"{kind}:0", **{variable: "1"})
    monkeypatch.setenv(variable, "0,1")
    assert (is_free(f"{kind}:0"), is_free(f"{kind}:1"), is_free()) == (True, False, True)


def test_a_sweep_on_two_devices_does_not_wait_for_the_busy_one(other_program):
    other_program("npu:0")
    results = sweep(CASES[:2], "vendor", device=[process.LocalLauncher("npu:0"), "cpu"])
    assert results["status"].tolist() == ["ok", "ok"]


@pytest.mark.parametrize("isolate", [True, False])
def test_a_variant_may_sweep(isolate, locks):
    def sweeps(abs, angle):
        # It asks for the caller's lock. Waiting would raise Cancelled.
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PERFKIT_LOCK_DIR", str(locks))
            with turn("cpu", lambda: False):
                return pk.ops.polar(abs, angle, variant="vendor")

    assert sweep(CASE, sweeps, isolate=isolate, effort=pk.Effort(max_rounds=1))["reason"].item() == ""


def test_a_variant_in_this_process_does_not_wait_for_another_device(other_program):
    other_program("npu:0")
    with turn("cpu", lambda: False, runs_variants_here=True):
        assert is_free("npu:0")
    assert not is_free("npu:0")


def test_a_forked_child_neither_waits_nor_keeps_the_lock(other_program):
    with turn("cpu", lambda: False):
        assert other_program().has_device.is_set()
    assert other_program().has_device.is_set()


def test_the_lock_lasts_until_the_last_thread_is_done(other_program, monkeypatch):
    monkeypatch.setattr(turns, "_is_inside_a_turn", lambda: False)
    with turn("cpu", lambda: False):
        thread = threading.Thread(target=is_free)
        thread.start()
        thread.join()
        waiting = other_program()
        assert not waiting.has_device.is_set()
    assert waiting.has_device.wait(60)


def test_every_user_can_lock_the_file(locks):
    assert is_free()
    assert stat.S_IMODE((locks / "perfkit-cpu.lock").stat().st_mode) == 0o666


def test_without_a_usable_folder_it_warns_and_goes_on(locks, capsys):
    locks.touch()
    assert is_free()
    assert "cannot take turns" in capsys.readouterr().err


def test_stores_and_fork_servers_do_not_depend_on_the_folder(monkeypatch, tmp_path):
    seen = []
    for name in "ab":
        monkeypatch.setenv("PERFKIT_LOCK_DIR", str(tmp_path / name))
        worker = process.WorkerProcess((), lambda: True)
        worker.stop()
        seen.append((environment_digest(), worker._server))
    assert seen[0] == seen[1]
